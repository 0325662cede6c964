package commit

import (
	"sync/atomic"
	"testing"
)

// BenchmarkCommand makes five commit stores, about as many as one I/O.
func BenchmarkCommand(b *testing.B) {
	var state uint32
	var fetched, posted uint64
	b.Run("commit", func(b *testing.B) {
		for b.Loop() {
			Store32(&state, 1)
			Store64(&fetched, fetched+1)
			Store32(&state, 2)
			Store64(&posted, posted+1)
			Store32(&state, 0)
		}
	})
	b.Run("atomic", func(b *testing.B) {
		for b.Loop() {
			atomic.StoreUint32(&state, 1)
			atomic.StoreUint64(&fetched, fetched+1)
			atomic.StoreUint32(&state, 2)
			atomic.StoreUint64(&posted, posted+1)
			atomic.StoreUint32(&state, 0)
		}
	})
}
