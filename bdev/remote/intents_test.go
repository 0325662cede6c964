package remote

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

// simIntents is package intent's record, in memory and on the simulated clock.
type simIntents struct {
	mu            sync.Mutex
	writing       bool
	flushOwed     atomic.Bool
	inFlightUntil time.Time
	ranges        []simIntent
}

type simIntent struct {
	span
	deadline time.Time // zero until it is settled
}

func (s *simIntents) Inherited(fence func(first, end uint64, left time.Duration)) time.Duration {
	for _, r := range s.ranges {
		if left := time.Until(r.deadline); left > 0 {
			fence(r.first, r.end, left)
		}
	}
	return time.Until(s.inFlightUntil)
}

func (s *simIntents) Writing() { s.writing = true }

func (s *simIntents) SetFlushOwed(owed bool) { s.flushOwed.Store(owed) }
func (s *simIntents) FlushOwed() bool        { return s.flushOwed.Load() }

func (s *simIntents) Raise(first, end uint64) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ranges = append(s.ranges, simIntent{span: span{first, end}})
	return len(s.ranges) - 1
}

func (s *simIntents) Settle(id int, left time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ranges[id].deadline = time.Now().Add(left)
}

// successor is what the next process finds if this one ends now.
func (s *simIntents) successor(crashed bool, fenceTime time.Duration) *simIntents {
	next, latest := &simIntents{ranges: slices.Clone(s.ranges)}, time.Now().Add(fenceTime)
	for i, r := range next.ranges {
		if r.deadline.IsZero() {
			next.ranges[i].deadline = latest
		}
	}
	if crashed {
		if next.inFlightUntil = s.inFlightUntil; s.writing {
			next.inFlightUntil = latest
		}
	}
	return next
}

func TestFenceKeepsItsDeadlineAndItsBlocksAcrossRestarts(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p, intents := w.newPort(), new(simIntents)
		spec := directSpec(p)
		spec.Intents = intents
		d := w.attach(spec)
		p.once(nvme.OpWrite, landsAfter(4*time.Second))
		io, lost := d.start(write(8, 8, 'a')), time.Now()
		w.cut(p)
		for range 3 {
			w.run(3 * time.Second)
			d.cancel(io)
			intents = intents.successor(false, fenceTime)
			spec.Intents = intents
			v := w.restart(spec, d.Identity(), false)
			d, io = w.open(v, v), write(8, 8, 'a')
			io.Replayed = true
			d.start(io)
			d.atOnce(read(0, 8))
			d.atOnce(write(16, 1, 'b'))
		}
		if w.await("the write", fenceTime, func() bool { return io.done }); time.Since(lost) < fenceTime || time.Since(lost) > fenceTime+slack {
			t.Errorf("the write waited for %v", time.Since(lost))
		}
	})
}

func TestFenceOnALiveConnectionLastsUntilTheAnswer(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		const stall = 5 * fenceTime
		p, intents := w.newPort(), new(simIntents)
		spec := directSpec(p)
		spec.Intents = intents
		d := w.attach(spec)
		p.once(nvme.OpWrite, landsAfter(stall))
		d.expect(d.start(write(8, 8, 'a')), nvme.NamespaceNotReady, DefaultIOTimeout, DefaultIOTimeout+tick)
		if want := []simIntent{{span: span{8, 16}}}; !slices.Equal(intents.ranges, want) {
			t.Errorf("the intents are %v", intents.ranges)
		}
		d.expect(d.start(write(8, 8, 'b')), nvme.Success, stall-DefaultIOTimeout-tick, stall-DefaultIOTimeout+slack)
		wantFilled(t, w.disk.data[8*blockBytes:16*blockBytes], 'b')
		if left := intents.successor(false, fenceTime); time.Until(left.ranges[0].deadline) > 0 {
			t.Error("the next process would inherit a fence")
		}
	})
}
