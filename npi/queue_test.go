package npi

import (
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
)

func forEachDoorbellKind(t *testing.T, test func(*testing.T, *rig)) {
	for name, newRig := range doorbellKinds {
		t.Run(name, func(t *testing.T) { test(t, newRig(t)) })
	}
}

func TestParkedQueueWakes(t *testing.T) {
	forEachDoorbellKind(t, func(t *testing.T, r *rig) {
		for _, sq := range []*hostSQ{r.createPair(1, 4), r.createPair(2, 4)} {
			for range 10 { // round the ring, and more
				r.settle()
				equal(t, "whether the queue is parked", r.f.cqs[sq.id].parked.Load(), true)
				equal(t, "the status", sq.status(flush), nvme.Success)
			}
		}
	})
}

func TestFullCompletionQueuePausesAndRestartsItsSubmissionQueues(t *testing.T) {
	forEachDoorbellKind(t, func(t *testing.T, r *rig) {
		cq := r.createCQ(2, 4)
		for id := range uint16(3) {
			sq := r.createSQ(id+1, 8, cq)
			for range 7 {
				sq.submit(flush)
			}
		}
		for range 7 {
			r.until("a full queue", func() bool { return r.f.Pending(2) })
			r.settle()
			equal(t, "the number of completions", cq.collect(), 3)
		}
		equal(t, "the number outstanding", len(cq.outstanding), 0)
	})
}

// The host rings after the last poll, and reads the event index before it is armed.
func TestDoorbellThatRacesWithParkingIsSeen(t *testing.T) {
	r := doorbellKinds["shadow"](t)
	sq := r.createPair(1, 8)
	sq.run(flush)
	sq.run(flush)
	cid := sq.push(flush)
	wordAt(r.shadow[4*sqDoorbell(1):]).Store(sq.tail)
	equal(t, "whether the queue agreed to park", r.f.cqs[1].park(), false)
	sq.cq.expect(cid, nvme.Success)
}

func TestShadowDoorbellsTakeOverFromRunningQueuesAndEndAtReset(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(2, 8)
	sq.run(flush)
	r.useShadow()
	r.settle()
	equal(t, "the status", sq.status(flush), nvme.Success)
	equal(t, "the kind of doorbell", r.f.status().Doorbells, "shadow")

	old := r.shadow
	r.enable()
	r.alloc(ramBytes / 2)
	copy(old, slices.Repeat([]byte{0xee}, len(old)))
	r.createPair(2, 8).run(flush)
	r.settle()
	equal(t, "whether the old pages were written", slices.ContainsFunc(old, func(b byte) bool { return b != 0xee }), false)
}

func TestSubmissionQueuesShareACompletionQueueFairly(t *testing.T) {
	var order []uint64
	r := newRig(t, func(r *rig) { r.device.OnSubmit = func(io *bdev.Request) { order = append(order, io.LBA) } })
	cq := r.createCQ(1, 5)
	greedy, modest := r.createSQ(1, 256, cq), r.createSQ(2, 4, cq)
	address, _ := r.alloc(page)
	for range 200 {
		greedy.submit(blockIO(nvme.OpRead, 1, address))
	}
	cq.wait(modest.submit(blockIO(nvme.OpRead, 2, address)))
	if at := slices.Index(order, 2); at > fetchBurst {
		t.Fatalf("%d commands of the other queue went first", at)
	}
}

func TestOneInterruptForATurnsCompletions(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(2, 64)
	for range 40 {
		sq.submit(flush)
	}
	r.settle()
	equal(t, "the number of completions", sq.cq.collect(), 40)
	equal(t, "the number of interrupts", r.interrupts[2], 1)
}

func TestAStalledVolumeKeepsNoCommandFromBeingFetched(t *testing.T) {
	r := newRig(t)
	r.await(func() {
		check(t, r.f.config.Subsystem.AddNamespace(2, [16]byte{0xb}, npitest.NewDevice(t)))
	})
	sq := r.createPair(1, MaxQueueEntries)
	r.device.Stall()
	var last uint16
	for range MaxQueueEntries - 2 {
		last = sq.submit(flush)
	}
	other := sq.submit(nvme.Command{Opcode: nvme.OpFlush, NSID: 2})
	r.settle()
	equal(t, "the number of completions", sq.cq.collect(), 1)
	sq.cq.expect(other, nvme.Success)
	r.restart()
	equal(t, "the number replayed", r.f.status().Replayed, MaxQueueEntries-2)
	r.device.Release()
	sq.cq.expect(last, nvme.Success)
}

func TestAllQueuePairsAreSpreadOverThePollers(t *testing.T) {
	r := newRig(t)
	onHome := 0
	for id := uint16(1); id <= MaxQueues; id++ {
		equal(t, "the status", r.createPair(id, 2).status(flush), nvme.Success)
		equal(t, "the number of interrupts", r.interrupts[id], 1)
		if r.f.cqs[id].poller == r.pollers[0] {
			onHome++
		}
	}
	equal(t, "the number on the home poller", onHome, MaxQueues/2)
}

func TestIdlePolledPageBacksOff(t *testing.T) {
	r := doorbellKinds["polled page"](t)
	r.createPair(1, 4).run(flush)
	r.createPair(3, 4)
	r.settle()
	wakeUps := 0
	for end := r.now + time.Second; r.now < end; wakeUps++ {
		r.now, _ = r.pollers[0].NextTimer()
		r.turn()
	}
	if limit := int(time.Second/idlePollDelay) + 50; wakeUps > limit {
		t.Fatalf("three idle queues woke their poller %d times in a second, want at most %d", wakeUps, limit)
	}
}

func TestIdleQueuesWithWakeUpsSetNoTimer(t *testing.T) {
	r := doorbellKinds["shadow"](t)
	r.createPair(1, 4).run(flush)
	r.settle()
	r.now += time.Minute // The disk shares its counters once after its last command.
	r.settle()
	_, set := r.pollers[0].NextTimer()
	equal(t, "whether a timer is set", set, false)
}

func TestAbortAndDeletionEndHeldCommands(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(2, 8)
	r.device.Stall()
	first, second := sq.submit(flush), sq.submit(flush)
	r.settle()

	abort := nvme.Command{Opcode: nvme.AdminAbort, CDW10: uint32(first)<<16 | 2}
	equal(t, "the result of Abort", r.mustAdmin(abort).Result, 0)
	sq.cq.expect(first, nvme.AbortRequested)
	equal(t, "the result of a second Abort", r.mustAdmin(abort).Result, abortDeclined)

	r.mustAdmin(nvme.Command{Opcode: nvme.AdminDeleteSQ, CDW10: 2})
	equal(t, "the number of completions that came before the deletion's", sq.cq.collect(), 1)
	sq.cq.expect(second, nvme.AbortedSQDeletion)
}

func TestBadDoorbellValueStopsTheControllerUntilReset(t *testing.T) {
	for name, ring := range map[string]func(*rig){
		"tail beyond the queue": func(r *rig) { r.write(nvme.RegDoorbells+4*4, 8) },
		"head beyond the queue": func(r *rig) { r.write(nvme.RegDoorbells+4*5, 1<<31) },
		"head past the tail":    func(r *rig) { r.write(nvme.RegDoorbells+4*5, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.createPair(2, 8)
			ring(r)
			r.settle()
			equal(t, "CSTS", r.read(nvme.RegCSTS), nvme.CSTSReady|nvme.CSTSFatal)
			equal(t, "the number of log lines", r.logged("has stopped"), 1)
			r.enable()
			equal(t, "the status", r.createPair(2, 8).status(flush), nvme.Success)
		})
	}
}

// steadyIO returns a function that writes a batch of 8 KiB blocks on the other poller, and reaps it.
func steadyIO(r *rig, depth int) func() {
	sq := r.createPair(2, 256)
	address, _ := r.alloc(2 * page)
	command := nvme.Command{Opcode: nvme.OpWrite, NSID: 1, PRP1: address, PRP2: address + page}
	command.SetRange(0, 16)
	return func() {
		for range depth {
			copy(sq.bytes[sq.tail*nvme.CommandBytes:], command.Bytes()[:])
			sq.tail = sq.after(sq.tail)
		}
		sq.ringBell()
		for reaped := 0; reaped < depth; {
			if _, ok := sq.cq.pop(); ok {
				reaped++
			} else {
				r.turn()
			}
		}
	}
}

func TestSteadyIOAllocatesNothing(t *testing.T) {
	forEachDoorbellKind(t, func(t *testing.T, r *rig) {
		batch := steadyIO(r, 32)
		equal(t, "the number of allocations", testing.AllocsPerRun(50, func() {
			batch()
			r.settle()
		}), 0)
	})
}

// BenchmarkCommand is the cost of one 8 KiB write to memory, from doorbell to interrupt, with the host's share.
func BenchmarkCommand(b *testing.B) {
	const depth = 64
	batch := steadyIO(doorbellKinds["shadow"](b), depth)
	b.ResetTimer()
	for i := 0; i < b.N; i += depth {
		batch()
	}
}
