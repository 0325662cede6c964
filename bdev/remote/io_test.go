package remote

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

func (p *simPort) count(opcode uint8) (count int) {
	for _, command := range p.io {
		if command.Opcode == opcode {
			count++
		}
	}
	return count
}

func TestRequestsAreSplitForThePathInUse(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		large, small := w.newPort(), w.newPort()
		small.identify = func(id *nvme.IdentifyController) { id.MDTS = 1 }
		d := w.attach(directSpec(large, small))
		const blocks = bdev.MaxTransferBytes / blockBytes
		if d.atOnce(write(3, blocks, 'a')); len(large.io) != 1 {
			t.Fatalf("a path with no limit got %d commands", len(large.io))
		}
		large.down = true
		w.cut(large)
		w.settle()

		forced := write(3, blocks, 0)
		forced.FUA = true
		for i := range forced.memory.Bytes {
			forced.memory.Bytes[i] = byte(i / blockBytes)
		}
		d.atOnce(forced)
		if len(small.io) != 17 || slices.ContainsFunc(small.io[:16], func(c nvme.Command) bool { return c.CDW12&nvme.ForceUnitAccess == 0 }) {
			t.Errorf("want 16 writes with FUA and a flush, got %+v", small.io)
		}
		if back := d.atOnce(read(3, blocks)); !slices.Equal(back.memory.Bytes, forced.memory.Bytes) ||
			!slices.Equal(w.disk.data[3*blockBytes:][:bdev.MaxTransferBytes], forced.memory.Bytes) {
			t.Error("the child I/Os do not make up the whole")
		}
	})
}

func TestZeroingAndDeallocation(t *testing.T) {
	for name, oncs := range map[string]uint16{"supported": nvme.ONCSWriteZeroes | nvme.ONCSDatasetManagement, "unsupported": 0} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p := w.newPort()
				p.identify = func(id *nvme.IdentifyController) { id.ONCS = oncs }
				d := w.attach(directSpec(p))
				supported := oncs != 0
				if info := d.Info(); info.WriteZeroes != supported || info.Deallocate != supported {
					t.Errorf("info is %+v", info)
				}
				d.atOnce(write(0, 256, 'a'))
				d.atOnce(write(256, 256, 'a'))
				d.atOnce(newIO(bdev.OpWriteZeroes, 1, 400))
				d.atOnce(newIO(bdev.OpDeallocate, 402, 10))
				wantFilled(t, w.disk.data[:blockBytes], 'a')
				wantFilled(t, w.disk.data[blockBytes:401*blockBytes], 0)
				wantFilled(t, w.disk.data[401*blockBytes:402*blockBytes], 'a')
				wantFilled(t, w.disk.data[412*blockBytes:], 'a')
				if supported {
					wantFilled(t, w.disk.data[402*blockBytes:412*blockBytes], 0)
				}
				if sent := p.count(nvme.OpWriteZeroes) + p.count(nvme.OpDatasetManagement); sent > 0 != supported {
					t.Errorf("%d optional commands were sent", sent)
				}
			})
		})
	}
}

func TestBadDigestsAreRetriedABoundedNumberOfTimes(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.once(nvme.OpWrite, func(c *simCommand) { c.corrupt = true })
		d.atOnce(write(0, 8, 'a'))
		p.once(nvme.OpRead, func(c *simCommand) { c.corrupt = true })
		wantFilled(t, d.atOnce(read(0, 8)).memory.Bytes, 'a')

		p.io, p.intercept = nil, func(c *simCommand) { c.corrupt = true }
		d.expect(d.start(read(0, 8)), nvme.TransientTransportError, 0, slack)
		if len(p.io) != 1+maxDigestRetries || d.Status().DigestErrors != 3+maxDigestRetries {
			t.Errorf("%d commands, status %+v", len(p.io), d.Status())
		}
	})
}

func TestStatusesThatReachTheHost(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		for from, want := range map[nvme.Status]nvme.Status{
			nvme.UnrecoveredReadError | nvme.DoNotRetry | nvme.More: nvme.UnrecoveredReadError | nvme.DoNotRetry,
			nvme.InvalidField:                       nvme.InvalidField,
			nvme.ControllerPathError:                nvme.NamespaceNotReady,
			nvme.InvalidNamespace | nvme.DoNotRetry: nvme.NamespaceNotReady,
		} {
			p.intercept = func(c *simCommand) { c.status = from }
			d.expect(d.start(read(0, 1)), want, 0, DefaultIOTimeout+tick)
		}
	})
}

func TestBadHostMemoryIsNotRetried(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		for _, io := range []*hostIO{read(0, 64), write(0, 64, 'a')} {
			d.submit(io).memory = accel.Region{}
			d.expect(io, nvme.DataTransferError, 0, slack)
		}
		if status := d.Status(); status.Retries != 0 || len(p.controllers) != 1 {
			t.Errorf("%d controllers, status %+v", len(p.controllers), status)
		}
	})
}

func TestOutageFailsRequestsRetryablyAndThenRecovers(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		w.run(steadyTime)
		p.down, p.dials = true, nil
		lost := time.Now()
		w.cut(p)
		d.expect(d.start(read(0, 1)), nvme.NamespaceNotReady, DefaultIOTimeout, 29*time.Second)
		if status := d.Status(); status.State != Offline || !errors.Is(status.Err, ErrUnreachable) || status.Timeouts != 1 {
			t.Errorf("status is %+v", status)
		}

		var pauses []time.Duration
		for i, at := range p.dials[1:] {
			pauses = append(pauses, at.Sub(p.dials[i]))
		}
		if last := pauses[len(pauses)-5:]; !p.dials[0].Equal(lost) || pauses[0] > firstBackOff ||
			slices.Min(last) < longestBackOff/2 || slices.Max(last) > longestBackOff || slices.Min(last) == slices.Max(last) {
			t.Errorf("first dial after %v, then after %v", p.dials[0].Sub(lost), pauses)
		}

		waiting := d.start(read(0, 1))
		p.down = false
		d.expect(waiting, nvme.Success, 0, longestBackOff+slack)
		if status := d.Status(); status.State != Online || status.Paths[0].Reconnects != 1 {
			t.Errorf("status is %+v", status)
		}
	})
}

func TestRequestInFlightAlsoEndsAtItsTimeout(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		spec := directSpec(p)
		spec.IOTimeout = time.Second
		d := w.attach(spec)
		p.once(nvme.OpWrite, landsAfter(3*time.Second))
		d.expect(d.start(write(0, 1, 'a')), nvme.NamespaceNotReady, time.Second, time.Second+tick)
		if d.Status().Fences != 1 {
			t.Error("the write is not fenced")
		}
	})
}

func TestSilentPathIsLeftAfterTheKeepAliveTimeout(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		first := w.newPort()
		d := w.attach(directSpec(first, w.newPort()))
		first.silent = true
		d.expect(d.start(read(0, 1)), nvme.Success, 5*time.Second, 6250*time.Millisecond+tick)
		d.awaitState(Degraded, 0)
	})
}

func TestFlushReachesEveryControllerThatTookWrites(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ports := []*simPort{w.newPort(), w.newPort(), w.newPort()}
		spec := directSpec(ports...)
		spec.Policy = RoundRobin
		d := w.attach(spec)
		d.atOnce(flush())
		d.atOnce(write(0, 1, 'a'))
		d.atOnce(write(1, 1, 'a'))
		// The second flush may not rely on the first, which is still under way.
		ports[0].once(nvme.OpFlush, landsAfter(time.Second))
		slow := d.start(flush())
		d.atOnce(flush().on(1))
		for _, p := range ports {
			if left := p.live()[0].unflushed; left != 0 {
				t.Errorf("%s has %d writes unflushed", p.address, left)
			}
		}
		d.expect(slow, nvme.Success, time.Second, time.Second+slack)
		if ports[2].count(nvme.OpFlush) != 1 {
			t.Error("a controller with nothing to flush was flushed again")
		}
	})
}

func TestFlushReachesTheSuccessorOfALostController(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		d := w.attach(directSpec(a, b))
		d.atOnce(flush())
		d.atOnce(write(0, 1, 'a'))
		w.cut(a)
		w.run(time.Second)
		d.atOnce(write(1, 1, 'b'))
		if d.atOnce(flush()); a.count(nvme.OpFlush) != 2 || b.count(nvme.OpFlush) != 2 {
			t.Errorf("the ports got %d and %d flushes", a.count(nvme.OpFlush), b.count(nvme.OpFlush))
		}
	})
}

func TestFlushAfterAControllerHasGone(t *testing.T) {
	for name, writeThrough := range map[string]bool{"cached": false, "write-through": true} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p := w.newPort()
				spec := directSpec(p)
				spec.WriteThrough = writeThrough
				d := w.attach(spec)
				d.atOnce(write(0, 1, 'a'))
				atRisk := p.live()[0].unflushed
				p.io = nil
				w.cut(p)
				d.atOnce(flush())
				losses := d.Status().UnflushedLosses
				if p.count(nvme.OpFlush) != 1 || (atRisk == 0) != writeThrough || int(losses) != atRisk || d.Info().WriteCache == writeThrough {
					t.Errorf("%d flushes, %d writes at risk, %d losses, %+v", p.count(nvme.OpFlush), atRisk, losses, d.Info())
				}
			})
		})
	}
}

func TestTargetWithFewerQueuesThanPollers(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = 1
		d := w.attach(directSpec(p))
		d.atOnce(write(0, 1, 'a').on(1))
		wantFilled(t, d.atOnce(read(0, 1)).memory.Bytes, 'a')
		if len(p.live()) != 2 {
			t.Fatalf("%d controllers", len(p.live()))
		}
		p.live()[1].admin.cut()
		w.run(time.Second)
		if live := p.live(); len(live) != 2 || live[0].id != 2 {
			t.Errorf("the controllers did not end together")
		}
		d.atOnce(read(0, 1).on(1))
	})
}

func TestHostThatLosesItsMemoryEndsOneConnectionAtMost(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		loseMemoryAfterCommand := func(lba uint64) *hostIO {
			io := d.submit(write(lba, 16, 'a'))
			w.onPoller(w.pollers[0].Turn)
			io.memory.Bytes = nil
			return io
		}
		d.expect(loseMemoryAfterCommand(0), nvme.DataTransferError, 0, slack)
		w.run(slack)
		d.expect(loseMemoryAfterCommand(16), nvme.Success, 0, slack)
		wantFilled(t, w.disk.data[16*blockBytes:32*blockBytes], 'a')
		if len(p.controllers) != 2 {
			t.Errorf("there were %d controllers", len(p.controllers))
		}
	})
}

func TestTimeoutIsLateByLessThanTheExpiryInterval(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.intercept = landsAfter(time.Hour)
		var reads []*hostIO
		for lba := range uint64(30) {
			reads = append(reads, d.start(read(lba, 1)))
			w.run(time.Millisecond)
		}
		w.run(DefaultIOTimeout - 40*time.Millisecond)
		for range 60 { // in steps that are shorter than a tick
			w.run(time.Millisecond)
		}
		for _, io := range reads {
			d.expect(io, nvme.NamespaceNotReady, DefaultIOTimeout, DefaultIOTimeout+expiryInterval-1)
		}
	})
}
