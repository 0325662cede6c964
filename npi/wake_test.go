package npi

import (
	"testing"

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
