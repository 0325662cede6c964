package remote

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/npid-project/npid/nvme"
)

const slack = 300 * time.Millisecond

func landsAfter(delay time.Duration) func(*simCommand) {
	return func(c *simCommand) { c.delay = delay }
}

func TestGhostWriteCannotOvertakeItsSuccessor(t *testing.T) {
	for name, paths := range map[string]int{"reconnect": 1, "failover": 2} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				ports := []*simPort{w.newPort(), w.newPort()}[:paths]
				d := w.attach(directSpec(ports...))
				ports[0].once(nvme.OpWrite, landsAfter(4*time.Second))
				lost := d.start(write(8, 8, 'a'))
				w.cut(ports[0])
				w.settle()

				overlapping, overlappingRead := d.start(write(15, 2, 'b').on(1)), d.start(read(0, 9).on(1))
				d.atOnce(write(16, 8, 'c').on(1))
				d.atOnce(read(0, 8))
				d.atOnce(flush())
				for _, fenced := range []*hostIO{lost, overlapping, overlappingRead} {
					d.expect(fenced, nvme.Success, fenceTime, fenceTime+slack)
				}
				d.atOnce(write(8, 8, 'd'))
				w.run(fenceTime)
				wantFilled(t, w.disk.data[8*blockBytes:16*blockBytes], 'd')
				if status := d.Status(); status.FencedWrites != 1 || status.Fences != 0 {
					t.Errorf("status is %+v", status)
				}
			})
		})
	}
}

func TestFenceTime(t *testing.T) {
	for name, test := range map[string]struct {
		settings Settings
		identify func(*nvme.IdentifyController)
		want     time.Duration
	}{
		"short keep-alive": {settings: Settings{KeepAlive: time.Second}, want: 2 * time.Second},
		"rounded up":       {identify: func(id *nvme.IdentifyController) { id.KAS = 100 }, want: 20 * time.Second},
		"traffic-based":    {identify: func(id *nvme.IdentifyController) { id.CTRATT, id.CQT = 1<<6, 1500 }, want: 16500 * time.Millisecond},
		"shortened":        {settings: Settings{FenceTime: time.Second}, want: time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p := w.newPort()
				p.identify, w.settings = test.identify, test.settings
				d := w.attach(directSpec(p))
				p.once(nvme.OpWrite, landsAfter(time.Second/2))
				lost := d.start(write(0, 1, 'a'))
				w.cut(p)
				d.expect(lost, nvme.Success, test.want, test.want+slack)
				if got := d.Identity().FenceTime; got != test.want {
					t.Errorf("the identity has a fence time of %v", got)
				}
			})
		})
	}
}

func TestCancelledWriteIsFencedUntilTheTargetAnswers(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		var reports []bool
		spec := directSpec(p)
		spec.Fenced = func(fenced bool) { reports = append(reports, fenced) }
		d := w.attach(spec)
		p.once(nvme.OpWrite, landsAfter(2*time.Second))
		cancelled := d.start(write(0, 16, 'a'))
		cancelled.then = func() {
			if !slices.Equal(reports, []bool{true}) {
				t.Errorf("at completion the reports were %v", reports)
			}
		}
		d.cancel(cancelled)
		d.expect(cancelled, nvme.AbortRequested, 0, 0)
		d.expect(d.start(write(0, 16, 'b').on(1)), nvme.Success, 2*time.Second, 2*time.Second+slack)
		wantFilled(t, w.disk.data[:16*blockBytes], 'b')
		if !slices.Equal(reports, []bool{true, false}) || len(p.controllers) != 1 {
			t.Errorf("reports are %v, with %d controllers", reports, len(p.controllers))
		}
	})
}

func TestCancelNeedsNoFenceForWhatWasNotSent(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.down = true
		w.cut(p)
		w.settle()
		d.cancel(d.start(write(0, 1, 'a')))
		p.down = false
		w.run(5 * time.Second)
		if w.landed != 0 || d.Status().FencedWrites != 0 {
			t.Errorf("%d writes landed, and the status is %+v", w.landed, d.Status())
		}
	})
}

func TestCloseWaitsForFences(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.once(nvme.OpWrite, landsAfter(4*time.Second))
		d.cancel(d.start(write(0, 1, 'a')))
		w.cut(p)
		w.call(func() {
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			defer cancel()
			if err := d.Close(ctx); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("Close returned %v", err)
			}
		})
		if _, err := w.tryAttach(directSpec(p)); !errors.Is(err, ErrInUse) {
			t.Errorf("Attach during the fence returned %v", err)
		}
		if took := d.close(); took < fenceTime-time.Second-slack {
			t.Errorf("Close took %v", took)
		}
		w.attach(directSpec(p))
	})
}

func TestCloseLetsACancelledWriteFinish(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.once(nvme.OpWrite, landsAfter(time.Second))
		d.cancel(d.start(write(0, 1, 'a')))
		if took := d.close(); took < time.Second || took > time.Second+slack {
			t.Errorf("Close took %v", took)
		}
	})
}

func TestReplayedWriteWaitsOutThePredecessor(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		spec := directSpec(w.newPort())
		v := w.restart(spec, w.attach(spec).Identity(), false)
		d := w.open(v, v)
		w.run(3 * time.Second)
		replayed, replayedRead := write(0, 4, 'a'), read(8, 1)
		replayed.Replayed, replayedRead.Replayed = true, true
		d.start(replayed)
		overlapping := d.start(read(3, 1).on(1))
		d.atOnce(replayedRead)
		d.atOnce(write(4, 1, 'b'))
		d.expect(replayed, nvme.Success, fenceTime-3*time.Second, fenceTime-3*time.Second+slack)
		d.expect(overlapping, nvme.Success, fenceTime-3*time.Second, fenceTime-3*time.Second+slack)

		late := write(0, 4, 'c')
		late.Replayed = true
		d.atOnce(late)
	})
}

func TestUnboundedReplayHoldsEveryBlock(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		spec := directSpec(w.newPort())
		v := w.restart(spec, w.attach(spec).Identity(), false)
		d := w.open(v, v)
		w.run(3 * time.Second)
		replayed := flush()
		replayed.Replayed, replayed.Unbounded = true, true
		d.atOnce(replayed)
		d.expect(d.start(write(diskBlocks-1, 1, 'a')), nvme.Success, fenceTime-3*time.Second, fenceTime-3*time.Second+slack)
	})
}

func TestReplayWithAReachHoldsOnlyThoseBlocks(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		spec := directSpec(w.newPort())
		v := w.restart(spec, w.attach(spec).Identity(), false)
		d := w.open(v, v)
		w.run(3 * time.Second)
		replayed := flush()
		replayed.Replayed, replayed.Unbounded, replayed.Reach.LBA, replayed.Reach.Blocks = true, true, 8, 8
		d.atOnce(replayed)
		d.atOnce(write(7, 1, 'a'))
		d.atOnce(write(16, 1, 'a'))
		for _, fenced := range []*hostIO{d.start(write(8, 1, 'a')), d.start(read(15, 1).on(1))} {
			d.expect(fenced, nvme.Success, fenceTime-3*time.Second-slack, fenceTime-3*time.Second+slack)
		}
	})
}

func TestRestoreWithFencesHoldsEveryBlock(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		spec := directSpec(w.newPort())
		v := w.restart(spec, w.attach(spec).Identity(), true)
		d := w.open(v, v)
		for _, fenced := range []*hostIO{d.start(read(diskBlocks-1, 1)), d.start(write(0, 1, 'a').on(1))} {
			d.expect(fenced, nvme.Success, fenceTime, fenceTime+slack)
		}
	})
}

func TestFencesAgreeWithAList(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var table spanTable
		var list []span
		var entries []spanEntry
		draw := func() span {
			first := rapid.Uint64Range(0, 2000).Draw(t, "first")
			return span{first, first + rapid.Uint64Range(1, 20).Draw(t, "blocks")}
		}
		for range 200 {
			if at := rapid.IntRange(-200, len(list)-1).Draw(t, "lift"); at >= 0 {
				entries[at].remove()
				list, entries = slices.Delete(list, at, at+1), slices.Delete(entries, at, at+1)
			} else {
				list = append(list, draw())
				entries = append(entries, table.add(list[len(list)-1]))
			}
			probe := draw()
			if want := slices.ContainsFunc(list, func(s span) bool { return s.first < probe.end && probe.first < s.end }); table.overlaps(probe) != want {
				t.Fatalf("%v against %v is not %v", probe, list, want)
			}
		}
	})
}
