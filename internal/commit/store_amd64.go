//go:build !race

package commit

// An amd64 CPU keeps stores in order, so only the compiler needs a barrier, and a
// call that it cannot inline is one. An atomic store would be XCHG, which waits for all earlier stores.

// Store32 sets *p after every earlier store, and before every later one.
//
//go:noinline
func Store32(p *uint32, value uint32) { *p = value }

// Store64 is Store32 for 64 bits.
//
//go:noinline
func Store64(p *uint64, value uint64) { *p = value }
