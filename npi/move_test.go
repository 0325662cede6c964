package npi

import (
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// refused completes without reaching the device.
var refused = nvme.Command{Opcode: nvme.OpFlush, NSID: 2}

func shuffled(r *rig) { r.shuffle = time.Millisecond }

// holdWithWrite returns once a move of queue 1 waits for a write that has stalled.
func (r *rig) holdWithWrite(sq *hostSQ) (cid uint16) {
	r.device.Stall()
	address, _ := r.alloc(page)
	cid = sq.submit(blockIO(nvme.OpWrite, 0, address))
	r.until("the write to stall", func() bool { return r.device.Stalled() == 1 })
	sq.run(refused) // Only a queue that completes commands is moved.
	r.until("a move to begin", func() bool { return r.f.cqs[1].adminBusy })
	return cid
}

func TestAMoveWaitsForCommandsAndMissesNoDoorbell(t *testing.T) {
	for name, newRig := range doorbellKinds {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, shuffled)
			sq := r.createPair(1, 8)
			var raisedOn *poller.Poller
			r.f.cqs[1].raise = func(on *poller.Poller, _ int) { raisedOn = on }
			for range 4 {
				first := r.holdWithWrite(sq)
				old, second := r.f.cqs[1].poller, sq.submit(flush)
				r.settle()
				equal(t, "the number of commands fetched", r.f.cqs[1].inFlight(), 1)
				r.device.Release()
				sq.cq.expect(first, nvme.Success)
				sq.cq.expect(second, nvme.Success)
				equal(t, "the second command's poller", raisedOn.Index(), 1-old.Index())
				r.settle()
			}
		})
	}
}

func TestAMoveIsGivenUpBehindAHungCommand(t *testing.T) {
	r := newRig(t, shuffled)
	sq := r.createPair(1, 8)
	r.holdWithWrite(sq)
	began := r.now
	equal(t, "the next command's status", sq.status(refused), nvme.InvalidField)
	equal(t, "whether it waited under 21 ms", r.now-began < 21*time.Millisecond, true)
	equal(t, "the number of abandoned moves", r.f.config.Balancer.Stats(r.pollers[0]).Abandoned, 1)
}

// Each step meets the move in each turn of its course.
func TestStepsDuringAMove(t *testing.T) {
	for name, step := range map[string]func(*rig, *hostSQ) *hostSQ{
		"reset":    func(r *rig, _ *hostSQ) *hostSQ { r.enable(); return r.createPair(1, 8) },
		"crash":    func(r *rig, sq *hostSQ) *hostSQ { r.restart(); return sq },
		"upgrade":  func(r *rig, sq *hostSQ) *hostSQ { check(r, r.suspend(r.Context())); r.start(); return sq },
		"creation": func(r *rig, sq *hostSQ) *hostSQ { return r.createSQ(2, 8, sq.cq) },
		"deletion": func(r *rig, _ *hostSQ) *hostSQ {
			r.mustAdmin(nvme.Command{Opcode: nvme.AdminDeleteSQ, CDW10: 1})
			r.mustAdmin(nvme.Command{Opcode: nvme.AdminDeleteCQ, CDW10: 1})
			return r.createPair(1, 8)
		},
	} {
		t.Run(name, func(t *testing.T) {
			for turns := range 4 {
				r := newRig(t, shuffled)
				sq := r.createPair(1, 8)
				write := r.holdWithWrite(sq)
				r.device.Release()
				for range turns {
					r.turn()
				}
				next := step(r, sq)
				if next.cq == sq.cq {
					sq.cq.expect(write, nvme.Success)
				}
				address, _ := r.alloc(page)
				for range 30 { // through further moves
					equal(t, "a read's status", next.status(blockIO(nvme.OpRead, 0, address)), nvme.Success)
				}
			}
		})
	}
}
