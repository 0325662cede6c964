package remote

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
)

// span is the blocks from first up to end.
type span struct{ first, end uint64 }

var everyBlock = span{0, math.MaxUint64}

func compareSpans(a, b span) int {
	return cmp.Or(cmp.Compare(a.first, b.first), cmp.Compare(a.end, b.end))
}

// writeFences is the spans of one volume in which an old write may still land. Any goroutine may use it.
type writeFences struct {
	count atomic.Int32 // while it is zero, I/O takes no lock

	changed func(fenced bool) // may be nil
	lifted  func()

	mu      sync.Mutex
	spans   []span // sorted; equal spans are separate fences
	longest uint64 // no span is longer
	gone    chan struct{}
}

// covers reports whether s overlaps a write fence.
func (f *writeFences) covers(s span) bool { return f.count.Load() != 0 && f.overlaps(s) }

func (f *writeFences) overlaps(s span) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	from, _ := slices.BinarySearchFunc(f.spans, span{first: s.first - min(s.first, f.longest)}, compareSpans)
	for _, fence := range f.spans[from:] {
		if fence.first >= s.end {
			break
		}
		if fence.end > s.first {
			return true
		}
	}
	return false
}

func (f *writeFences) raise(s span) {
	f.mu.Lock()
	defer f.mu.Unlock()
	at, _ := slices.BinarySearchFunc(f.spans, s, compareSpans)
	f.spans = slices.Insert(f.spans, at, s)
	f.longest = max(f.longest, s.end-s.first)
	if f.count.Add(1) == 1 {
		f.gone = make(chan struct{})
		f.report(true)
	}
}

// lift undoes one raise of s.
func (f *writeFences) lift(s span) {
	f.mu.Lock()
	at, found := slices.BinarySearchFunc(f.spans, s, compareSpans)
	if !found {
		panic("remote: write fence lifted twice")
	}
	f.spans = slices.Delete(f.spans, at, at+1)
	if f.count.Add(-1) == 0 {
		f.longest = 0
		f.report(false)
		close(f.gone)
	}
	f.mu.Unlock()
	f.lifted()
}

func (f *writeFences) report(fenced bool) {
	if f.changed != nil {
		f.changed(fenced)
	}
}

// wait returns once no write fence is left.
func (f *writeFences) wait(ctx context.Context) error {
	f.mu.Lock()
	count, gone := len(f.spans), f.gone
	f.mu.Unlock()
	if count == 0 {
		return nil
	}
	select {
	case <-gone:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("writes may still land on the target: %w", ctx.Err())
	}
}
