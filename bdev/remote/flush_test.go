package remote

import (
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// withVolatileCache makes the namespace ignore FUA, and keep only what was flushed when power is lost.
func (ns *simNamespace) withVolatileCache() { ns.flushed = slices.Clone(ns.data) }

// losePower ends every controller behind the ports, and empties the volatile caches.
func (w *world) losePower(ports ...*simPort) {
	for _, p := range ports {
		for _, c := range p.controllers {
			c.expires = time.Time{}
		}
		w.cut(p)
	}
	for _, ns := range w.subsystem.namespaces {
		copy(ns.data, ns.flushed)
	}
}

func forced(io *hostIO) *hostIO {
	io.FUA = true
	return io
}

func TestDurableWritesAreFollowedByAFlush(t *testing.T) {
	for name, writeThrough := range map[string]bool{"write-through": true, "FUA": false} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				ports := []*simPort{w.newPort(), w.newPort()}
				ports[0].identify = func(id *nvme.IdentifyController) { id.MDTS = 1 }
				w.disk.withVolatileCache()
				spec := directSpec(ports...)
				spec.WriteThrough, spec.Policy = writeThrough, RoundRobin
				d := w.attach(spec)
				for _, io := range []*hostIO{write(0, 64, 'a'), newIO(bdev.OpWriteZeroes, 0, 8), newIO(bdev.OpDeallocate, 8, 8)} {
					io.FUA = !writeThrough
					d.atOnce(io)
					if !slices.Equal(w.disk.flushed, w.disk.data) || ports[0].live()[0].unflushed+ports[1].live()[0].unflushed != 0 {
						t.Errorf("operation %d completed before it was flushed", io.Op)
					}
				}
			})
		})
	}
}

func TestDurableWritesShareFlushes(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.once(nvme.OpFlush, landsAfter(time.Second))
		var writes []*hostIO
		for lba := range uint64(20) {
			writes = append(writes, d.start(forced(write(lba, 1, 'a'))))
		}
		d.cancel(writes[1])
		for _, io := range writes[2:] {
			d.expect(io, nvme.Success, time.Second, time.Second+slack)
		}
		if flushes := p.count(nvme.OpFlush); flushes != 2 || d.Status().FencedWrites != 0 {
			t.Errorf("%d flushes, and the status is %+v", flushes, d.Status())
		}
	})
}

func TestTargetWithNoCacheNeedsNoFlush(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.identify = func(id *nvme.IdentifyController) { id.VWC = 0 }
		if w.attach(directSpec(p)).atOnce(forced(write(0, 1, 'a'))); p.count(nvme.OpFlush) != 0 {
			t.Error("it was flushed")
		}
	})
}

func TestDurableWriteIsSentAgainIfItsCacheIsLost(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		w.disk.withVolatileCache()
		d := w.attach(directSpec(p))
		p.once(nvme.OpFlush, landsAfter(time.Second))
		io := d.start(forced(write(0, 1, 'a')))
		w.losePower(p)
		d.expect(io, nvme.Success, 0, slack)
		wantFilled(t, w.disk.flushed[:blockBytes], 'a')
	})
}

func TestUnansweredFlushDoesNotHoldUpLaterWritesForEver(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.once(nvme.OpFlush, landsAfter(time.Hour))
		d.expect(d.start(forced(write(0, 1, 'a'))), nvme.NamespaceNotReady, DefaultIOTimeout, DefaultIOTimeout+slack)
		d.atOnce(forced(write(0, 1, 'a')))
	})
}

func TestBackgroundFlush(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		spec := directSpec(p)
		spec.FlushInterval = time.Second
		d := w.attach(spec)
		wantFlushes := func(after time.Duration, want int) {
			t.Helper()
			if w.run(after); p.count(nvme.OpFlush) != want {
				t.Fatalf("%d flushes, want %d", p.count(nvme.OpFlush), want)
			}
		}
		wantFlushes(5*time.Second, 0)
		d.atOnce(write(0, 1, 'a'))
		d.atOnce(write(1, 1, 'a').on(1))
		wantFlushes(time.Second-slack, 0)
		wantFlushes(2*slack, 1)
		wantFlushes(time.Minute, 1)
		for _, c := range d.channels {
			if c.(*channel).flushTimer.IsSet() {
				t.Error("an idle volume keeps a timer")
			}
		}

		d.atOnce(write(0, 1, 'a'))
		d.atOnce(flush())
		wantFlushes(5*time.Second, 2)

		p.once(nvme.OpFlush, func(c *simCommand) { c.status = nvme.InternalError })
		d.atOnce(write(0, 1, 'a'))
		wantFlushes(5*time.Second, 4)
		d.atOnce(flush())

		p.once(nvme.OpFlush, func(c *simCommand) { c.status = nvme.WriteFault | nvme.DoNotRetry })
		d.atOnce(write(0, 1, 'a'))
		wantFlushes(5*time.Second, 6)
		d.expect(d.start(flush()), nvme.WriteFault|nvme.DoNotRetry, 0, slack)
		d.atOnce(flush())
	})
}

func TestFlushFailsAfterAPossibleLossIfAskedTo(t *testing.T) {
	for name, c := range map[string]struct {
		fault func(*world, *simPort)
		want  nvme.Status
	}{
		"controller lost":           {(*world).cut, nvme.WriteFault | nvme.DoNotRetry},
		"controller inaccessible":   {func(_ *world, p *simPort) { p.setANA(ANAInaccessible) }, nvme.WriteFault | nvme.DoNotRetry},
		"lost after it was flushed": {func(w *world, p *simPort) { w.run(2 * time.Second); w.cut(p) }, nvme.Success},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(_ *testing.T, w *world) {
				a, b := w.newPort(), w.newPort()
				a.ana, b.ana = ANAOptimized, ANANonOptimized
				spec := directSpec(a, b)
				spec.FlushInterval, spec.FailFlushAfterLoss = time.Second, true
				d := w.attach(spec)
				d.atOnce(write(0, 1, 'a'))
				c.fault(w, a)
				w.run(slack)
				b.intercept = landsAfter(tick)
				for _, concurrent := range []*hostIO{d.submit(flush()), d.submit(flush().on(1))} {
					d.expect(concurrent, c.want, 0, slack)
				}
				d.atOnce(flush())
			})
		})
	}
}

func TestBackgroundFlushGoesOnAfterAPathWasInaccessible(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.ana = ANAOptimized
		w.disk.withVolatileCache()
		spec := directSpec(p)
		spec.FlushInterval = time.Second
		d := w.attach(spec)
		d.atOnce(write(0, 1, 'a'))
		p.setANA(ANAInaccessible)
		w.run(5 * time.Second)
		p.setANA(ANAOptimized)
		d.atOnce(write(1, 1, 'a'))
		w.run(time.Second + slack)
		wantFilled(t, w.disk.flushed[:2*blockBytes], 'a')
	})
}

func TestPathThatDiscoveryDropsIsFlushedFirst(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		service, old, next := w.newPort(), w.newPort(), w.newPort()
		service.list(logEntry(subNQN, old.address))
		spec := discoverySpec(service)
		spec.FailFlushAfterLoss = true
		d := w.attach(spec)
		d.atOnce(write(0, 1, 'a'))
		service.list(logEntry(subNQN, next.address))
		w.run(5 * time.Second)
		if paths := d.Status().Paths; len(paths) != 1 || paths[0].Address != next.address || old.count(nvme.OpFlush) != 1 {
			t.Errorf("the old path got %d flushes, and the paths are %+v", old.count(nvme.OpFlush), paths)
		}
		d.atOnce(flush())
	})
}
