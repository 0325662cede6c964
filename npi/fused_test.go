package npi

import (
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

// increment is a fused pair that takes the first byte of the disk from a value to the next.
func (r *rig) increment(from byte) (compare, write nvme.Command) {
	address, data := r.alloc(2 * page)
	data[0], data[page] = from, from+1
	compare, write = blockIO(nvme.OpCompare, 0, address), blockIO(nvme.OpWrite, 0, address+page)
	compare.Flags, write.Flags = nvme.FlagsFuseFirst, nvme.FlagsFuseSecond
	return compare, write
}

// Small queues make pairs wrap, and meet the end of the room for completions. The large one meets the fetch budget.
func TestFusedPairAtEveryPlaceInItsQueue(t *testing.T) {
	for name, newRig := range doorbellKinds {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			for i, sq := range []*hostSQ{r.createSQ(1, 71, r.createCQ(1, 3)), r.createSQ(2, 71, r.createCQ(2, 4)), r.createPair(3, 71)} {
				r.device.Bytes()[0] = 0
				for ahead := range byte(68) {
					for range ahead {
						sq.push(flush)
					}
					compare, write := r.increment(ahead)
					first, second := sq.push(compare), sq.submit(write)
					sq.cq.expect(first, nvme.Success)
					sq.cq.expect(second, nvme.Success)
					r.until("the flushes", func() bool { sq.cq.collect(); return len(sq.cq.outstanding) == 0 })
				}
				if got := r.device.Bytes()[0]; got != 68 {
					t.Errorf("queue %d counted to %d", i+1, got)
				}
			}
		})
	}
}

func TestFusedPairInTwoDoorbellWritesOrNotAtAll(t *testing.T) {
	for name, newRig := range doorbellKinds {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			sq := r.createPair(1, 8)
			compare, write := r.increment(0)
			first := sq.submit(compare)
			r.settle()
			equal(t, "the Write's status", sq.status(write), nvme.Success)
			sq.cq.expect(first, nvme.Success)

			compare, write = r.increment(1)
			first = sq.push(compare)
			equal(t, "the status of a command in between", sq.status(flush), nvme.Success)
			sq.cq.expect(first, nvme.AbortedMissingFused)
			equal(t, "a lone Write's status", sq.status(write), nvme.AbortedMissingFused)
			equal(t, "a lone Compare's status", sq.status(compare), nvme.AbortedMissingFused)

			tiny := r.createSQ(2, 8, r.createCQ(2, 2))
			tiny.push(compare)
			equal(t, "the status with no room for two completions", tiny.status(write), nvme.AbortedMissingFused)
			equal(t, "the counter", r.device.Bytes()[0], 1)
		})
	}
}

func TestAbortingEitherFusedCommandEndsBoth(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(1, 8)
	for victim := range 2 {
		r.device.Stall()
		compare, write := r.increment(0)
		cids := []uint16{sq.push(compare), sq.submit(write)}
		r.until("the device to stall it", func() bool { return r.device.Stalled() == 1 })
		r.mustAdmin(nvme.Command{Opcode: nvme.AdminAbort, CDW10: uint32(cids[victim])<<16 | 1})
		sq.cq.expect(cids[0], nvme.AbortRequested)
		sq.cq.expect(cids[1], nvme.AbortRequested)
		r.device.Release()
	}
	equal(t, "the counter", r.device.Bytes()[0], 0)
}

func TestCrashNeitherPartsNorRepeatsAFusedPair(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(1, 8)
	kills, doubted := r.crashAtEveryPoint(1, 2, 5, 8), 0
	defer crash.SetHook(nil)
	for range 16 {
		before := r.device.Bytes()[0]
		compare, write := r.increment(before)
		first, second := sq.push(compare), sq.submit(write)
		sq.cq.wait(first)
		completion := sq.cq.wait(second)
		if status := completion.Status() &^ nvme.More; status == bdev.UnknownFate {
			doubted++
		} else if status != nvme.Success || r.device.Bytes()[0] != before+1 {
			t.Fatalf("the pair gave %v, and took the counter from %d to %d", status, before, r.device.Bytes()[0])
		}
	}
	if *kills < 8 || doubted == 0 || doubted == 16 {
		t.Errorf("%d kills left %d pairs in doubt", *kills, doubted)
	}
}

func TestFusedPairIsNotStarvedByAQueueBesideIt(t *testing.T) {
	r := newRig(t)
	cq := r.createCQ(1, 4)
	busy, sq := r.createSQ(1, 64, cq), r.createSQ(2, 8, cq)
	for range 60 {
		busy.submit(flush)
	}
	r.settle()
	compare, write := r.increment(0)
	sq.push(compare)
	sq.submit(write)
	for range 12 { // Room comes free for one completion at a time.
		r.until("a completion", func() bool { _, ok := cq.pop(); return ok })
		r.settle()
	}
	equal(t, "the counter", r.device.Bytes()[0], 1)
}

func TestWaitingForAPartnerLeavesNoTimerBehind(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(1, 8)
	compare, _ := r.increment(0)
	allocations := func(firstRing func()) float64 {
		return testing.AllocsPerRun(50, func() {
			sq.push(compare)
			firstRing()
			r.settle()
			sq.run(flush)
			clear(sq.cq.completed)
		})
	}
	equal(t, "the allocations with two doorbell writes", allocations(sq.ringBell), allocations(func() {}))
}

func TestLoneCompareEndsAfterItsQueueHasMoved(t *testing.T) {
	r := newRig(t, shuffled)
	sq := r.createPair(1, 8)
	compare, _ := r.increment(0)
	for range 2 {
		sq.run(refused)
		old, lone := r.f.cqs[1].poller, sq.submit(compare)
		sq.cq.expect(lone, nvme.AbortedMissingFused)
		if r.f.cqs[1].poller == old {
			t.Error("the queue did not move")
		}
	}
}
