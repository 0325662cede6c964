package intent

import (
	"math"
	"sync/atomic"
)

const (
	// format1 starts a record. A file that starts otherwise counts as lost.
	format1 = 0x6e706964_77690001
	// maxRanges keeps a record within one page.
	maxRanges = 120
)

// state is the layout of a record's file, in the machine's byte order. Times are in nanoseconds.
type state struct {
	Format uint64
	Clock  uint64 // tells the clock of these times from any other

	// Writing is set before the process sends its first write. From then on any block may have one in flight.
	Writing uint64
	// InFlightUntil is when the writes that earlier processes had in flight can no longer land.
	InFlightUntil int64
	// FlushOwed is 1 while the host has yet to hear of a failure, which its next flush must report.
	FlushOwed uint64

	Ranges [maxRanges]blockRange
}

// blockRange is the blocks from First up to End, where a write that was given up may land.
type blockRange struct {
	First, End uint64
	Deadline   int64
	Pending    int64 // how many of its writes have no deadline yet
}

const everyBlock = math.MaxUint64

// claimed is a range's Pending while one caller replaces its blocks.
const claimed = 1 << 40

func (r *blockRange) live(now int64) bool {
	return atomic.LoadInt64(&r.Pending) > 0 || atomic.LoadInt64(&r.Deadline) > now
}

// restart is what a new process knows, apart from a volume's record.
type restart struct {
	clock     uint64
	now       int64
	fenceTime int64
	lost      bool  // the record may be missing or out of date
	deadFor   int64 // the last process has been dead for at least this long
	replays   bool  // the front end runs the writes that were in flight again, and each then waits by itself
}

// mayStillLand answers "may an old write still land, where, and until when?" with the new process's record.
func mayStillLand(last state, at restart) state {
	next := state{Format: format1, Clock: at.clock, FlushOwed: last.FlushOwed}
	latest := at.now + at.fenceTime // for a write that the last process sent as it died
	sameClock := last.Clock == at.clock
	deadline := func(stored int64, pending bool) int64 {
		if pending || stored != 0 && !sameClock {
			return latest
		}
		return stored
	}
	for _, r := range last.Ranges {
		next.add(r.First, r.End, deadline(r.Deadline, r.Pending > 0), at.now)
	}
	if at.lost && at.deadFor < at.fenceTime {
		next.add(0, everyBlock, latest, at.now)
	}
	switch until := deadline(last.InFlightUntil, last.Writing != 0); {
	case !at.replays:
		next.add(0, everyBlock, until, at.now)
	case until > at.now:
		next.InFlightUntil = until
	}
	return next
}

// add covers some blocks until a deadline, unless that has passed.
func (s *state) add(first, end uint64, deadline, now int64) {
	if deadline > now {
		s.Ranges[s.begin(first, end, now)].finish(deadline)
	}
}

// begin covers some blocks until finish is called on the range whose index it returns. Pollers may call both at
// once, and none waits for another.
func (s *state) begin(first, end uint64, now int64) int {
	for {
		if index := s.rangeFor(first, end, now); s.Ranges[index].join(first, end, now) {
			return index
		}
	}
}

// join adds a write to the range. It fails if another caller got there first.
func (r *blockRange) join(first, end uint64, now int64) bool {
	switch pending := atomic.LoadInt64(&r.Pending); {
	case pending >= claimed:
		return false
	case pending > 0:
		if !atomic.CompareAndSwapInt64(&r.Pending, pending, pending+1) {
			return false
		}
		r.widen(first, end)
		return true
	case !atomic.CompareAndSwapInt64(&r.Pending, pending, claimed):
		return false
	case atomic.LoadInt64(&r.Deadline) > now:
		r.widen(first, end)
	default:
		atomic.StoreUint64(&r.First, first)
		atomic.StoreUint64(&r.End, end)
	}
	atomic.StoreInt64(&r.Pending, 1)
	return true
}

func (r *blockRange) widen(first, end uint64) {
	for old := atomic.LoadUint64(&r.First); old > first && !atomic.CompareAndSwapUint64(&r.First, old, first); {
		old = atomic.LoadUint64(&r.First)
	}
	for old := atomic.LoadUint64(&r.End); old < end && !atomic.CompareAndSwapUint64(&r.End, old, end); {
		old = atomic.LoadUint64(&r.End)
	}
}

// finish gives the write of one begin its deadline. With zero, it can no longer land.
func (r *blockRange) finish(deadline int64) {
	for old := atomic.LoadInt64(&r.Deadline); old < deadline && !atomic.CompareAndSwapInt64(&r.Deadline, old, deadline); {
		old = atomic.LoadInt64(&r.Deadline)
	}
	atomic.AddInt64(&r.Pending, -1)
}

// rangeFor returns a range that is free, or else the one that must grow least.
func (s *state) rangeFor(first, end uint64, now int64) (nearest int) {
	least := uint64(math.MaxUint64)
	for i := range s.Ranges {
		r := &s.Ranges[i]
		if !r.live(now) {
			return i
		}
		from, to := atomic.LoadUint64(&r.First), atomic.LoadUint64(&r.End)
		if growth := from - min(first, from) + max(end, to) - to; growth <= least && atomic.LoadInt64(&r.Pending) < claimed {
			nearest, least = i, growth
		}
	}
	return nearest
}
