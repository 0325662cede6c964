package npi

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// A host may submit from its interrupt handler, before the poller takes another turn.
func TestCompletionWakesItsQueueBeforeTheHostCanRing(t *testing.T) {
	r := doorbellKinds["shadow"](t)
	sq := r.createPair(1, 4)
	cq, armed := r.f.cqs[1], func() bool { return wordAt(r.shadow[page+4*sqDoorbell(1):]).Load() == sq.tail }
	for range 6 { // round the ring, and more
		r.device.Stall()
		cid := sq.submit(flush)
		r.settle()
		equal(t, "whether a parked queue asks the host to ring", armed(), true)
		asks := true
		cq.raise = func(*poller.Poller, int) { asks = armed() }
		r.device.Release()
		sq.cq.expect(cid, nvme.Success)
		equal(t, "whether it asks at the interrupt", asks, false)
	}
}

// What waits for a queue may close its eventfd, so the last interrupt must not still be in the poller's batch.
func TestLastInterruptIsSentBeforeADrainEnds(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(1, 4)
	cq := r.f.cqs[1]
	_ = cq.poller.PrepareSignals() // Without it, no signal waits.
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	check(t, err)
	defer unix.Close(fd)
	cq.raise = func(on *poller.Poller, _ int) { on.Signal(fd) }

	r.device.Stall()
	sq.submit(flush)
	r.settle()
	drained := false
	cq.drain(func() {
		drained = true
		if _, err := unix.Read(fd, make([]byte, 8)); err != nil {
			t.Errorf("the drain ended before the interrupt: %v", err)
		}
	})
	r.device.Release()
	r.until("the drain", func() bool { return drained })
}

// A completion that waits only for the end of the turn does not wait for room, so the host need not ring for it.
func TestCompletionInTheTurnOfParkingCostsNoTrap(t *testing.T) {
	r := doorbellKinds["shadow"](t)
	sq := r.createPair(1, 16)
	eventIndex := wordAt(r.shadow[page+4*cqDoorbell(1):])
	sq.cq.expect(sq.submit(flush), nvme.Success) // The head has now passed the first event index.
	for turns := range 8 {
		r.settle()
		r.device.Stall()
		cid := sq.submit(flush)
		for range turns {
			r.turn()
		}
		r.device.Release()
		r.settle()
		equal(t, "whether the host must ring as it takes the completion", eventIndex.Load() == sq.cq.head, false)
		sq.cq.expect(cid, nvme.Success)
	}
}
