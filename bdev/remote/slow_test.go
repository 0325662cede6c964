package remote

import (
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// attachNeighbours attaches count volumes of one subsystem. Volume i has NSID i+1.
func (w *world) attachNeighbours(p *simPort, count int) (drives []*drive) {
	for number := 2; number <= count; number++ {
		w.subsystem.namespaces[uint32(number)] = newSimNamespace(number)
	}
	for number := 1; number <= count; number++ {
		spec := directSpec(p)
		spec.ID = volumeID(number)
		drives = append(drives, w.attach(spec))
	}
	return drives
}

func (d *drive) wantNoReconnect() {
	d.world.t.Helper()
	if path := d.Status().Paths[0]; path.Reconnects != 0 || path.Err != nil {
		d.world.t.Errorf("%d reconnects, after %v", path.Reconnects, path.Err)
	}
}

func TestSlowFlushAndDiscardSucceed(t *testing.T) {
	for opcode, op := range map[uint8]*hostIO{nvme.OpFlush: flush(), nvme.OpDatasetManagement: newIO(bdev.OpDeallocate, 8, 8)} {
		simulate(t, func(_ *testing.T, w *world) {
			p := w.newPort()
			drives := w.attachNeighbours(p, 2)
			p.once(opcode, landsAfter(12*time.Second))
			slow := drives[0].start(op)
			for range 11 {
				w.run(time.Second)
				drives[1].atOnce(write(0, 1, 'b'))
			}
			drives[0].expect(slow, nvme.Success, 12*time.Second, 12*time.Second+slack)
			drives[1].wantNoReconnect()
		})
	}
}

func TestWriteHeldByTheBackEndIsFencedUntilItsAnswer(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		spec := directSpec(p)
		spec.IOTimeout = 27 * time.Second
		d := w.attach(spec)
		p.once(nvme.OpWrite, landsAfter(28*time.Second))
		held := d.start(write(0, 1, 'a'))
		w.await("the write to time out", time.Minute, func() bool { return held.done })
		d.expect(d.start(write(0, 1, 'b')), nvme.Success, time.Second-tick, time.Second+slack)
		w.run(time.Minute)
		wantFilled(t, d.atOnce(read(0, 1)).memory.Bytes, 'b')
		d.wantNoReconnect()
	})
}
