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

	// Writing is set before the process's first write. From then on any block may have one in flight.
	Writing uint64
	// InFlightUntil is when the writes that earlier processes had in flight can no longer land.
	InFlightUntil int64
	// QuiescedUntil is a time before which the process sends no write.
	QuiescedUntil int64

	Ranges [maxRanges]blockRange
}

// blockRange is the blocks from First up to End, where a write that was given up may land.
type blockRange struct {
	First, End uint64
	Deadline   int64
	Pending    int64 // how many of its writes have no deadline yet
}

const everyBlock = math.MaxUint64

func (r *blockRange) live(now int64) bool { return r.Pending > 0 || r.Deadline > now }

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
	next := state{Format: format1, Clock: at.clock}
	latest := at.now + at.fenceTime // for a write that the last process sent as it died
	sameClock := last.Clock == at.clock
	sentNothing := sameClock && at.now < last.QuiescedUntil
	deadline := func(stored int64, pending bool) int64 {
		if pending && !sentNothing || stored != 0 && !sameClock {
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
		s.begin(first, end, now).finish(deadline)
	}
}

// begin covers some blocks until finish is called on the range that it returns.
func (s *state) begin(first, end uint64, now int64) *blockRange {
	r := s.rangeFor(first, end, now)
	if r.live(now) {
		first, end = min(first, r.First), max(end, r.End)
	}
	atomic.StoreUint64(&r.First, first)
	atomic.StoreUint64(&r.End, end)
	atomic.AddInt64(&r.Pending, 1)
	return r
}

// finish gives the write of one begin its deadline. With zero, it can no longer land.
func (r *blockRange) finish(deadline int64) {
	atomic.StoreInt64(&r.Deadline, max(r.Deadline, deadline))
	atomic.AddInt64(&r.Pending, -1)
}

// rangeFor returns a range that is free, or else the one that must grow least.
func (s *state) rangeFor(first, end uint64, now int64) (nearest *blockRange) {
	var least uint64
	for i := range s.Ranges {
		r := &s.Ranges[i]
		if !r.live(now) {
			return r
		}
		if growth := r.First - min(first, r.First) + max(end, r.End) - r.End; nearest == nil || growth < least {
			nearest, least = r, growth
		}
	}
	return nearest
}
