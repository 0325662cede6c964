package intent

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Record is one volume's write intents, and implements remote.Intents. Any goroutine may use it. A poller may call
// Writing, Raise, Settle and SetFlushOwed, which take no lock.
type Record struct {
	path  string
	now   func() int64
	state atomic.Pointer[state] // in mapping, while there is one
	users atomic.Int32          // calls without the lock that may be using mapping

	mu      sync.Mutex
	mapping []byte
}

// Writing records that the process is about to send a write.
func (r *Record) Writing() {
	r.users.Add(1)
	defer r.users.Add(-1)
	atomic.StoreUint64(&r.state.Load().Writing, 1)
}

// Raise records that a write may land on the blocks from first up to end, with no deadline until Settle gives one.
// If the process ends first, the next one counts a fence time from its own start.
func (r *Record) Raise(first, end uint64) (id int) {
	r.users.Add(1)
	defer r.users.Add(-1)
	return r.state.Load().begin(first, end, r.now())
}

// Settle says for how much longer the write of one Raise may land.
func (r *Record) Settle(id int, left time.Duration) {
	var deadline int64
	if left > 0 {
		deadline = r.now() + int64(left)
	}
	r.users.Add(1)
	defer r.users.Add(-1)
	r.state.Load().Ranges[id].finish(deadline)
}

// SetFlushOwed records whether the host's next flush must fail.
func (r *Record) SetFlushOwed(owed bool) {
	var word uint64
	if owed {
		word = 1
	}
	r.users.Add(1)
	defer r.users.Add(-1)
	atomic.StoreUint64(&r.state.Load().FlushOwed, word)
}

// FlushOwed returns what this process, or else an earlier one, last set.
func (r *Record) FlushOwed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return atomic.LoadUint64(&r.state.Load().FlushOwed) != 0
}

// Inherited calls fence for each range in which an earlier process's write may still land. It returns for how long
// that is true of the writes which were in flight, and which the front end will replay. Call it before any Raise.
func (r *Record) Inherited(fence func(first, end uint64, left time.Duration)) (inFlight time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, now := r.state.Load(), r.now()
	for i := range s.Ranges {
		blocks := &s.Ranges[i]
		if left := atomic.LoadInt64(&blocks.Deadline) - now; left > 0 {
			fence(atomic.LoadUint64(&blocks.First), atomic.LoadUint64(&blocks.End), time.Duration(left))
		}
	}
	return time.Duration(max(s.InFlightUntil-now, 0))
}

// Remaining is how long it will be until the last deadline has passed.
func (r *Record) Remaining() (longest time.Duration) {
	r.Inherited(func(_, _ uint64, left time.Duration) { longest = max(longest, left) })
	return longest
}

// NotReplayed is for a volume whose front end has turned out not to replay the
// writes that were in flight. It reports whether one of them may still land.
func (r *Record) NotReplayed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, now := r.state.Load(), r.now()
	until := s.InFlightUntil
	s.add(0, everyBlock, until, now)
	atomic.StoreInt64(&s.InFlightUntil, 0)
	return until > now
}

// Close leaves the record to the next process. Every write must have ended or been fenced. Later calls change only a copy.
func (r *Record) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	last := r.state.Swap(new(state))
	for r.users.Load() != 0 {
		runtime.Gosched() // Each has a few stores to go.
	}
	atomic.StoreUint64(&last.Writing, 0)
	atomic.StoreInt64(&last.InFlightUntil, 0)
	r.state.Store(new(*last))
	if r.mapping != nil {
		_ = unix.Munmap(r.mapping) // It fails only for what is not mapped.
		r.mapping = nil
	}
}

// Remove closes and deletes the record of a volume on which no write can land.
func (r *Record) Remove() {
	r.Close()
	os.Remove(r.path) // One that stays costs the next process a wait at worst.
}
