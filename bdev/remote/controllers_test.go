package remote

import (
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

func (p *simPort) wantAllFlushed(t *testing.T, after string) {
	t.Helper()
	for _, c := range p.live() {
		if c.unflushed != 0 {
			t.Errorf("after %s, controller %d has %d unflushed writes", after, c.id, c.unflushed)
		}
	}
}

func TestAFlushReachesEveryControllerThatHasWrites(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = 1
		w.disk.withVolatileCache()
		spec := directSpec(p)
		spec.FlushInterval = time.Second
		d := w.attach(spec)
		writeOnBoth := func() {
			d.atOnce(write(0, 1, 'a'))
			d.atOnce(write(1, 1, 'b').on(1))
		}
		for poller := range 2 {
			writeOnBoth()
			d.atOnce(flush().on(poller))
			p.wantAllFlushed(t, "a flush")
			d.atOnce(forced(write(0, 1, 'c')).on(poller))
			p.wantAllFlushed(t, "a durable write")
		}
		writeOnBoth()
		w.run(2 * spec.FlushInterval)
		p.wantAllFlushed(t, "the flush interval")

		before := p.count(nvme.OpFlush)
		d.atOnce(write(0, 1, 'd').on(1))
		if d.atOnce(flush()); p.count(nvme.OpFlush) != before+1 {
			t.Errorf("%d flushes for the write of one controller", p.count(nvme.OpFlush)-before)
		}
		p.wantAllFlushed(t, "another poller's flush")
	})
}

func TestAFlushFailsIfAFurtherControllersDoes(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = 1
		d := w.attach(directSpec(p))
		d.atOnce(flush())
		d.atOnce(write(0, 1, 'a').on(1))
		p.once(nvme.OpFlush, func(c *simCommand) { c.status = nvme.WriteFault | nvme.DoNotRetry })
		d.expect(d.start(flush()), nvme.WriteFault|nvme.DoNotRetry, 0, slack)

		p.once(nvme.OpFlush, landsAfter(time.Second))
		given := d.start(flush())
		w.settle()
		d.cancel(given)
		d.atOnce(flush()) // It must not count on the one that is still under way.
		p.wantAllFlushed(t, "the next flush")

		d.atOnce(write(0, 1, 'a').on(1))
		p.once(nvme.OpFlush, landsAfter(time.Second))
		cutOff := d.start(flush())
		w.settle()
		w.cut(p)
		d.expect(cutOff, nvme.Success, 0, time.Second)
		if losses := d.Status().UnflushedLosses; losses != 1 {
			t.Errorf("%d losses were counted", losses)
		}
	})
}

func TestAFlushPassesAHungNeighbourThatFillsItsController(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = 1
		drives := w.attachNeighbours(p, 2)
		drives[0].atOnce(write(0, 1, 'a'))
		p.intercept = func(c *simCommand) {
			if c.NSID != 1 {
				c.delay = time.Hour
			}
		}
		drives[1].flood(2 * grantedDepth)
		w.run(time.Second)
		drives[1].start(flush())
		drives[0].atOnce(write(1, 1, 'b'))
		drives[0].atOnce(flush())
		if p.wantAllFlushed(t, "a flush"); len(p.live()) < 3 {
			t.Errorf("there are only %d controllers", len(p.live()))
		}
	})
}

func TestOneLateAnswerDoesNotKeepAFlushBehindAHungNeighbour(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = 1
		drives := w.attachNeighbours(p, 2)
		drives[0].atOnce(write(0, 1, 'a'))
		p.intercept = func(c *simCommand) {
			if c.NSID != 1 {
				c.delay = time.Hour
			} else if c.Opcode == nvme.OpRead {
				c.delay = 100 * time.Millisecond
			}
		}
		drives[1].flood(2 * grantedDepth)
		w.run(time.Second)
		drives[0].atOnce(read(0, 1))
		drives[0].atOnce(flush())
	})
}
