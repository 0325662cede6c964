package commit

import "sync/atomic"

// Counter has one writer at a time, and any number of readers. It spares the writer a locked instruction.
type Counter struct{ value uint64 }

// Add is for the writer.
func (c *Counter) Add(n uint64) { Store64(&c.value, c.value+n) }

// Load is for anyone.
func (c *Counter) Load() uint64 { return atomic.LoadUint64(&c.value) }
