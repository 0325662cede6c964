package intent

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"unsafe"
)

func ranges(all ...blockRange) (array [maxRanges]blockRange) {
	copy(array[:], all)
	return array
}

func TestMayStillLand(t *testing.T) {
	const now, fence, latest, otherClock = 100, 15, 115, 1
	whole := func(deadline int64) state { return state{Ranges: ranges(blockRange{0, everyBlock, deadline, 0})} }
	some := func(deadline, pending int64) [maxRanges]blockRange {
		return ranges(blockRange{8, 16, deadline, pending})
	}
	for name, c := range map[string]struct {
		last state
		at   restart
		want state
	}{
		"never written":                   {},
		"in flight":                       {state{Writing: 1}, restart{}, whole(latest)},
		"in flight, replayed":             {state{Writing: 1}, restart{replays: true}, state{InFlightUntil: latest}},
		"in flight before, replayed":      {state{InFlightUntil: 104}, restart{replays: true}, state{InFlightUntil: 104}},
		"in flight before, host gone":     {state{InFlightUntil: 104}, restart{}, whole(104)},
		"in flight long ago":              {state{InFlightUntil: 99}, restart{}, state{}},
		"range keeps blocks and deadline": {state{Ranges: some(104, 0)}, restart{}, state{Ranges: some(104, 0)}},
		"replay does not cover a range":   {state{Ranges: some(104, 0)}, restart{replays: true}, state{Ranges: some(104, 0)}},
		"range has expired":               {state{Ranges: some(now, 0)}, restart{}, state{}},
		"range had no deadline yet":       {state{Ranges: some(0, 1)}, restart{}, state{Ranges: some(latest, 0)}},
		"range on another clock":          {state{Clock: otherClock, Ranges: some(3, 0)}, restart{}, state{Ranges: some(latest, 0)}},
		"lost":                            {state{}, restart{lost: true, replays: true}, whole(latest)},
		"lost in a short reboot":          {state{}, restart{lost: true, deadFor: fence - 1}, whole(latest)},
		"lost in a long reboot":           {state{}, restart{lost: true, deadFor: fence}, state{}},
	} {
		c.at.now, c.at.fenceTime, c.want.Format = now, fence, format1
		if got := mayStillLand(c.last, c.at); got != c.want {
			t.Errorf("%s: in flight until %d, and ranges %v", name, got.InFlightUntil, got.Ranges[:2])
		}
	}
}

func TestRangesMergeWhenFullAndLoseNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var s state
	var added []blockRange
	for now := range int64(1000) {
		first := random.Uint64N(1 << 30)
		r := blockRange{First: first, End: first + 1 + random.Uint64N(32), Deadline: now + 1 + random.Int64N(600)}
		s.add(r.First, r.End, r.Deadline, now)
		added = append(slices.DeleteFunc(added, func(r blockRange) bool { return !r.live(now) }), r)
		for _, want := range added {
			if !slices.ContainsFunc(s.Ranges[:], func(r blockRange) bool {
				return r.First <= want.First && r.End >= want.End && r.Deadline >= want.Deadline
			}) {
				t.Fatalf("at %d nothing covers %v", now, want)
			}
		}
	}
	if len(added) <= maxRanges {
		t.Error("the record was never full")
	}
	for _, r := range s.Ranges {
		if r.End-r.First > 1<<27 {
			t.Errorf("%v did not merge with its neighbours", r)
		}
	}
}

func TestPollersRaiseAtOnceAndLoseNothing(t *testing.T) {
	const pollers, each = 4, 500
	var s state
	var running sync.WaitGroup
	for p := range uint64(pollers) {
		running.Go(func() {
			for i := range uint64(each) {
				s.Ranges[s.begin(0, 1, 0)].finish(0)
				s.add(i*pollers+p, i*pollers+p+1, 1, 0)
			}
		})
	}
	running.Wait()
	for block := range uint64(pollers * each) {
		if !slices.ContainsFunc(s.Ranges[:], func(r blockRange) bool { return r.First <= block && block < r.End && r.Deadline == 1 }) {
			t.Fatalf("nothing covers block %d", block)
		}
	}
	if slices.ContainsFunc(s.Ranges[:], func(r blockRange) bool { return r.Pending != 0 }) {
		t.Error("a range is left without a deadline")
	}
}

func TestLayoutIsFixed(t *testing.T) {
	if stored, mapped := binary.Size(state{}), unsafe.Sizeof(state{}); stored != 3880 || mapped != 3880 {
		t.Errorf("a record has %d bytes in its file and %d in memory; a new layout needs a new format", stored, mapped)
	}
}
