package remote

import (
	"context"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

func TestDrainLetsNoVolumeLengthenAnothersPause(t *testing.T) {
	for name, c := range map[string]struct {
		trouble func(*world, *simPort)
		fences  int
	}{
		"dead target":   {func(w *world, p *simPort) { p.down = true; w.cut(p) }, 0},
		"silent target": {func(_ *world, p *simPort) { p.silent = true }, 1},
		"slow target":   {func(_ *world, p *simPort) { p.intercept = landsAfter(time.Second) }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				good, bad := w.newPort(), w.newPort()
				w.subsystem.namespaces[2] = newSimNamespace(2)
				spec := directSpec(bad)
				spec.ID = volumeID(2)
				healthy, troubled := w.attach(directSpec(good)), w.attach(spec)
				good.intercept = landsAfter(2 * time.Millisecond)
				c.trouble(w, bad)
				w.settle()
				stuck := []*hostIO{troubled.start(write(0, 1, 'a')), troubled.start(read(1, 1))}

				var stopped, drained time.Time
				go func() {
					ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
					defer cancel()
					_ = w.fabric.Drain(ctx, func(ctx context.Context) error {
						w.pollers[0].Call(func() { stopped = time.Now() })
						<-ctx.Done()
						w.pollers[0].Call(func() { drained = time.Now() })
						return nil
					})
				}()
				var longest time.Duration
				for stopped.IsZero() {
					io := healthy.submit(write(0, 1, 'b'))
					w.await("a write or the stop", time.Second, func() bool { return io.done || !stopped.IsZero() })
					longest = max(longest, io.took)
				}
				w.await("the drain", time.Second, func() bool { return !drained.IsZero() })
				// Each message to a poller may take a tick here.
				if paused := drained.Sub(stopped); max(longest, paused) > promptTime+6*tick {
					t.Errorf("a healthy write took %v, and the pause %v", longest, paused)
				}
				for _, io := range stuck {
					troubled.cancel(io)
				}
				if got := troubled.Status().Fences; got != c.fences || name == "slow target" && stuck[0].status != nvme.Success {
					t.Errorf("%d fences are left, and the troubled write ended with %v", got, stuck[0].status)
				}
			})
		})
	}
}
