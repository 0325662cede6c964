package remote

import (
	"math"
	"math/bits"
	"sync/atomic"
)

// span is the blocks from first up to end.
type span struct{ first, end uint64 }

var everyBlock = span{0, math.MaxUint64}

// spanTable is a set of spans that any goroutine may use without waiting for another. Equal spans are separate
// entries. It grows by a chunk when it is full, and never shrinks.
type spanTable struct{ head atomic.Pointer[spanChunk] }

type spanChunk struct {
	taken, valid atomic.Uint64 // a bit for each of spans
	spans        [64]struct{ first, end atomic.Uint64 }
	next         atomic.Pointer[spanChunk]
}

// spanEntry is a span's place in a table.
type spanEntry struct {
	chunk *spanChunk
	bit   uint64
}

func (t *spanTable) add(s span) spanEntry {
	for link := &t.head; ; link = &link.Load().next {
		if link.Load() == nil {
			link.CompareAndSwap(nil, new(spanChunk))
		}
		c := link.Load()
		for taken := c.taken.Load(); taken != math.MaxUint64; taken = c.taken.Load() {
			if at := bits.TrailingZeros64(^taken); c.taken.CompareAndSwap(taken, taken|1<<at) {
				c.spans[at].first.Store(s.first)
				c.spans[at].end.Store(s.end)
				c.valid.Or(1 << at)
				return spanEntry{c, 1 << at}
			}
		}
	}
}

func (e spanEntry) remove() {
	if e.chunk.valid.Load()&e.bit == 0 {
		panic("remote: write fence lifted twice")
	}
	e.chunk.valid.And(^e.bit)
	e.chunk.taken.And(^e.bit)
}

// overlaps sees every span that is in the table for the whole call. It may be wrong about an entry that is removed meanwhile.
func (t *spanTable) overlaps(s span) bool {
	for c := t.head.Load(); c != nil; c = c.next.Load() {
		for valid := c.valid.Load(); valid != 0; valid &= valid - 1 {
			if other := &c.spans[bits.TrailingZeros64(valid)]; other.first.Load() < s.end && s.first < other.end.Load() {
				return true
			}
		}
	}
	return false
}
