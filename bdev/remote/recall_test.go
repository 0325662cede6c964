package remote

import (
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

// writeBehindAFullQueue returns a write that waits in npid for a second, behind reads that the port holds.
func (d *drive) writeBehindAFullQueue(p *simPort) *hostIO {
	p.intercept = landsAfter(time.Second)
	d.flood(grantedDepth)
	waiting := d.start(write(0, 1, 'a'))
	p.intercept = nil
	return waiting
}

func TestWaitingWriteDoesNotReachTheNamespaceThatTookItsNSID(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		waiting := d.writeBehindAFullQueue(p)
		other := newSimNamespace(2)
		w.subsystem.namespaces[1], w.subsystem.namespaces[2] = other, w.disk
		p.announce(1)
		d.expect(waiting, nvme.Success, 0, time.Second+slack)
		wantFilled(t, other.data[:blockBytes], 0)
		wantFilled(t, w.disk.data[:blockBytes], 'a')
	})
}

func TestWaitingWriteLeavesADrainingPath(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		old, next := w.newPort(), w.newPort()
		d := w.attach(directSpec(old))
		waiting := d.writeBehindAFullQueue(old)
		d.update(directSpec(next), next)
		if d.expect(waiting, nvme.Success, 0, time.Second/2); old.count(nvme.OpWrite) != 0 {
			t.Error("the write went to the old path")
		}
	})
}
