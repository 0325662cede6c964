//go:build !amd64 || race

package commit

import "sync/atomic"

// Store32 sets *p after every earlier store, and before every later one.
func Store32(p *uint32, value uint32) { atomic.StoreUint32(p, value) }

// Store64 is Store32 for 64 bits.
func Store64(p *uint64, value uint64) { atomic.StoreUint64(p, value) }
