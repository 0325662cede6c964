package remote

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

// grantedDepth is the queue depth that the simulated target grants.
const grantedDepth = 31

func (d *drive) flood(count int) (reads []*hostIO) {
	for range count {
		reads = append(reads, d.submit(read(0, 1)))
	}
	return reads
}

// wantFullDepth shows that a whole queue of the drive's reads reaches the target with no time passing.
func (d *drive) wantFullDepth(p *simPort) {
	d.world.t.Helper()
	earlier, arrived := p.intercept, 0
	p.intercept = func(c *simCommand) {
		if c.NSID == d.Identity().NSID {
			c.delay = time.Millisecond
			arrived++
		} else {
			earlier(c)
		}
	}
	depth := grantedDepth
	if p.maxQueues > 0 {
		depth-- // for the spare command id
	}
	reads := d.flood(depth)
	if d.world.settle(); arrived != depth {
		d.world.t.Fatalf("%d of %d reads were sent at once", arrived, depth)
	}
	for _, io := range reads {
		d.expect(io, nvme.Success, 0, time.Millisecond)
	}
	p.intercept = earlier
}

func (w *world) ioConnections() (count int) {
	for _, c := range w.connections() {
		if c.qid != 0 && c.open() {
			count++
		}
	}
	return count
}

func TestThrottledVolumeDoesNotDelayItsNeighbour(t *testing.T) {
	for interval, queued := range map[time.Duration]int{time.Millisecond: 1024, 10 * time.Millisecond: 16 * 255} {
		simulate(t, func(t *testing.T, w *world) {
			p := w.newPort()
			drives, next := w.attachNeighbours(p, 2), time.Now()
			p.intercept = func(c *simCommand) {
				if c.NSID == 1 {
					next = next.Add(interval)
					c.delay = time.Until(next)
				}
			}
			reads := drives[0].flood(queued)
			w.run(200 * time.Millisecond)
			for range 10 {
				drives[1].expect(drives[1].start(read(0, 1)), nvme.Success, 0, 0)
				drives[1].wantFullDepth(p)
				w.run(50 * time.Millisecond)
			}
			done := slices.IndexFunc(reads, func(io *hostIO) bool { return !io.done })
			if want := int(700 * time.Millisecond / interval); done < want {
				t.Errorf("the throttled volume got %d reads, of the %d that its limit allows", done, want)
			}
		})
	}
}

func TestHungVolumesLeaveTheOtherItsDepth(t *testing.T) {
	for name, c := range map[string]struct {
		volumes, maxQueues int
		gap                time.Duration
	}{
		"one":                           {volumes: 2},
		"63 at once":                    {volumes: 64},
		"63 in turn":                    {volumes: 64, gap: 100 * time.Millisecond},
		"one queue for each controller": {volumes: 4, maxQueues: 1, gap: 100 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p := w.newPort()
				p.maxQueues = c.maxQueues
				drives := w.attachNeighbours(p, c.volumes)
				p.intercept = func(c *simCommand) {
					if c.NSID != 1 {
						c.delay = time.Hour
					}
				}
				for _, hung := range drives[1:] {
					hung.flood(2 * grantedDepth)
					w.run(c.gap)
				}
				for _, wait := range []time.Duration{time.Second, 30 * time.Second} {
					w.run(wait)
					drives[0].wantFullDepth(p)
				}
				drives[0].atOnce(write(0, 1, 'a'))
				drives[0].wantNoReconnect()
				if count := w.ioConnections(); count > c.volumes+1 {
					t.Errorf("%d I/O connections for %d volumes on one poller, and an idle poller", count, c.volumes)
				}
			})
		})
	}
}

func TestLoneVolumeKeepsOneFullQueue(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.intercept = landsAfter(time.Second)
		reads := d.flood(3 * grantedDepth)
		d.expect(reads[len(reads)-1], nvme.Success, 3*time.Second, 3*time.Second+tick)
		if count := w.ioConnections(); count != len(w.pollers) {
			t.Errorf("%d I/O connections", count)
		}
	})
}

func TestDemandForAuthenticationReconnectsWithoutAFence(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		drives := w.attachNeighbours(p, 2)
		p.once(nvme.OpWrite, landsAfter(time.Second))
		inFlight := drives[1].start(write(0, 1, 'b').on(1))
		old := p.live()[0]
		p.intercept = func(c *simCommand) {
			if c.conn.controller == old {
				c.status = nvme.AuthenticationRequired | nvme.DoNotRetry
			}
		}
		drives[0].expect(drives[0].start(write(0, 1, 'a')), nvme.Success, time.Second, time.Second+slack)
		drives[1].expect(inFlight, nvme.Success, time.Second, time.Second+tick)
		for _, d := range drives {
			if status := d.Status(); !errors.Is(status.Paths[0].Err, ErrAuthentication) || status.FencedWrites != 0 {
				t.Errorf("status is %+v", status)
			}
		}
	})
}

func TestCancelledWriteWithNoBounceBufferHurtsOnlyItsVolume(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		drives := w.attachNeighbours(p, 2)
		for w.pollers[0].Accel().Pool().HasSpare(0) {
			w.pollers[0].Accel().Pool().Get(accel.MaxBufferBytes)
		}
		p.once(nvme.OpWrite, landsAfter(3*time.Second))
		neighbours := drives[1].start(write(0, 1, 'b'))

		p.silent = true // The command arrives, and the target has not asked for its data yet.
		cancelled := drives[0].start(write(0, 128, 'a'))
		drives[0].cancel(cancelled)
		copy(cancelled.memory.Bytes, "reused by the host")
		p.silent = false
		again := drives[0].start(read(0, 128))
		for range 20 {
			drives[1].atOnce(write(1, 1, 'c'))
			w.run(250 * time.Millisecond)
		}
		drives[1].expect(neighbours, nvme.Success, 3*time.Second, 3*time.Second+tick)
		wantFilled(t, drives[0].expect(again, nvme.Success, fenceTime, fenceTime+5*time.Second).memory.Bytes, 0)
		if status := drives[1].Status(); status.FencedWrites != 0 || status.Paths[0].Reconnects != 1 {
			t.Errorf("the neighbour's status is %+v", status)
		}
	})
}

func TestFurtherControllerOfAnotherTargetGetsNoIO(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = len(w.pollers)
		drives := w.attachNeighbours(p, 2)
		first := p.live()[0]
		p.identify = func(id *nvme.IdentifyController) { copy(id.SN[:], "another target") }
		p.intercept = func(c *simCommand) {
			if c.delay = time.Second; c.conn.controller != first {
				t.Fatal("a command went to a target that has only the same address")
			}
		}
		drives[1].flood(2 * grantedDepth)
		drives[0].flood(2 * grantedDepth)
		w.run(10 * time.Second)
	})
}

func TestRefusedQueueIsTriedLessOftenAndKeepsItsID(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = len(w.pollers) + 1
		drives := w.attachNeighbours(p, 2)
		before := len(p.dials)
		p.down, p.intercept = true, landsAfter(time.Second) // The connections that it has go on.
		drives[1].flood(2 * grantedDepth)
		drives[0].flood(2 * grantedDepth)
		w.run(3 * time.Minute)
		if tries := len(p.dials) - before; tries < 2 || tries > 6 {
			t.Errorf("%d tries in three minutes", tries)
		}
		p.down = false
		w.run(3 * time.Minute)
		if queues, controllers := w.ioConnections(), len(p.live()); queues != p.maxQueues || controllers != 1 {
			t.Errorf("%d I/O connections on %d controllers", queues, controllers)
		}
		drives[0].wantNoReconnect()
	})
}

func TestFurtherControllerThatEndsWithNoQueueIsReplaced(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.maxQueues = len(w.pollers)
		drives := w.attachNeighbours(p, 2)
		p.identify, p.intercept = func(*nvme.IdentifyController) { p.down = true }, landsAfter(time.Second)
		drives[1].flood(2 * grantedDepth)
		drives[0].flood(2 * grantedDepth)
		w.run(3 * time.Second)
		p.identify, p.down = nil, false
		p.live()[1].admin.cut()
		if w.run(time.Minute); w.ioConnections() != p.maxQueues+1 {
			t.Errorf("%d I/O connections", w.ioConnections())
		}
		drives[0].wantNoReconnect()
	})
}
