package remote

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

func endpointsOf(ports ...*simPort) []Endpoint { return directSpec(ports...).Paths }

// tryUpdate also checks that an update is stored exactly when it succeeds.
func (d *drive) tryUpdate(spec Spec, required ...*simPort) (stored Identity, err error) {
	d.world.t.Helper()
	d.world.call(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		defer cancel()
		err = d.Update(ctx, spec, endpointsOf(required...), func(identity Identity) error {
			stored = identity
			return nil
		})
	})
	if (err == nil) != (stored.SubNQN != "") {
		d.world.t.Fatalf("the update gave %v, and stored %+v", err, stored)
	}
	return stored, err
}

func (d *drive) update(spec Spec, required ...*simPort) Identity {
	d.world.t.Helper()
	stored, err := d.tryUpdate(spec, required...)
	must(d.world.t, err)
	return stored
}

// withOtherSettings stands for a new secret: either needs new connections.
func withOtherSettings(spec Spec) Spec {
	spec.Settings = func(Target) Settings { return Settings{HostID: [16]byte{1}} }
	return spec
}

func TestUpdateDrainsAndFlushesTheOldPathAndSparesNeighbours(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		old, next := w.newPort(), w.newPort()
		w.subsystem.namespaces[2] = newSimNamespace(2)
		shared := directSpec(old)
		shared.ID = volumeID(2)
		d, neighbour := w.attach(directSpec(old)), w.attach(shared)
		old.once(nvme.OpWrite, landsAfter(3*time.Second))
		slow := d.start(write(0, 1, 'a').on(1))
		var meanwhile *hostIO
		w.after(time.Second, func() {
			meanwhile = d.submit(read(1, 1))
			if paths := d.Status().Paths; len(paths) != 2 || !paths[1].Draining {
				t.Errorf("the paths are %+v", paths)
			}
		})
		d.update(directSpec(next), next)
		if !slow.done || slow.status != nvme.Success || meanwhile.took > slack || old.live()[0].unflushed != 0 {
			t.Errorf("the update ended with the write %v, and %d writes unflushed", slow.done, old.live()[0].unflushed)
		}
		d.wantPaths(next)
		d.wantSpread([3]int{0, 4}, old, next)
		neighbour.atOnce(write(0, 1, 'b'))
		if d.Status().Counters != (Counters{}) || neighbour.Status().Counters != (Counters{}) || len(old.controllers) != 1 {
			t.Errorf("the volume is %+v, and its neighbour %+v", d.Status(), neighbour.Status())
		}
	})
}

func TestUpdateRescuesAVolumeWhosePathsAreDead(t *testing.T) {
	for name, kill := range map[string]func(*world, *simPort){
		"down":   func(w *world, p *simPort) { p.down = true; w.cut(p) },
		"silent": func(_ *world, p *simPort) { p.silent = true },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				old, next := w.newPort(), w.newPort()
				next.firstID = old.firstID // A target that has moved numbers its controllers afresh.
				old.list(logEntry(subNQN, old.address))
				next.list(logEntry(subNQN, next.address))
				d := w.attach(discoverySpec(old))
				d.atOnce(write(0, 1, 'a'))
				kill(w, old)
				waiting := d.start(read(0, 1))
				if stored := d.update(discoverySpec(next), next); !slices.Equal(stored.Discovered, endpointsOf(next)) ||
					!slices.Equal(stored.Admitted, endpointsOf(next)) {
					t.Errorf("it stored %+v", stored)
				}
				wantFilled(t, d.expect(waiting, nvme.Success, 0, 11*time.Second).memory.Bytes, 'a')
				d.wantPaths(next)
				d.awaitState(Online, 0)
			})
		})
	}
}

func TestUpdateThatFailsLeavesTheVolumeAlone(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		own, down, silent, foreign, good := w.newPort(), w.newPort(), w.newPort(), w.newPort(), w.newPort()
		standby, other := anaPorts(w, ANAInaccessible)[0], newSimNamespace(1)
		down.down, silent.silent, other.uuid[1] = true, true, 1
		foreign.subsystems = []*simSubsystem{{nqn: subNQN, namespaces: map[uint32]*simNamespace{1: other}}}
		twin := w.newPort() // a copy of the target
		twin.firstID = own.firstID
		d := w.attach(directSpec(own))
		for _, c := range []struct {
			port *simPort
			want error
		}{{down, ErrUnreachable}, {silent, ErrUnreachable}, {foreign, ErrChanged}, {twin, ErrChanged}, {standby, ErrLastPath}} {
			if _, err := d.tryUpdate(directSpec(c.port), c.port); !errors.Is(err, c.want) {
				t.Errorf("%s gave %v, want %v", c.port.address, err, c.want)
			}
		}
		full := errors.New("the disk is full")
		w.call(func() {
			if err := d.Update(t.Context(), directSpec(good), nil, func(Identity) error { return full }); !errors.Is(err, full) {
				t.Errorf("a failed commit gave %v", err)
			}
		})
		w.run(time.Second)
		d.wantPaths(own)
		d.wantSpread([3]int{4, 0}, own, good)
		if len(good.live())+len(standby.live())+len(foreign.live()) != 0 || len(own.controllers) != 1 {
			t.Error("a connection was left open, or made again")
		}
	})
}

func TestNewSettingsMustWorkOnEveryPathThatWorks(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b, dead := w.newPort(), w.newPort(), w.newPort()
		dead.down = true
		d := w.attach(directSpec(a, b, dead))
		w.run(time.Second)
		d.atOnce(write(0, 1, 'a'))
		rotated := withOtherSettings(directSpec(a, b, dead))
		b.refusesHost = true
		if _, err := d.tryUpdate(rotated); !errors.Is(err, ErrAuthentication) {
			t.Errorf("got %v", err)
		}
		b.refusesHost = false
		d.update(rotated)
		w.run(time.Second)
		d.wantPaths(a, b, dead)
		d.atOnce(read(0, 1))
		for _, p := range []*simPort{a, b} {
			if live := p.live(); len(live) != 1 || live[0] == p.controllers[0] || p.controllers[0].unflushed != 0 {
				t.Errorf("%s has %d controllers", p.address, len(live))
			}
		}
		if counters := d.Status().Counters; counters != (Counters{}) {
			t.Errorf("the counters are %+v", counters)
		}
	})
}

func TestDiscoveredPathStaysDisabledUntilEnabled(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		a.list(logEntry(subNQN, a.address), logEntry(subNQN, b.address))
		spec := discoverySpec(a)
		d := w.attach(spec)
		w.run(time.Second)
		spec.Disabled = endpointsOf(a)
		d.update(spec)
		a.list(logEntry(subNQN, b.address), logEntry(subNQN, a.address))
		w.run(time.Minute)
		d.wantPaths(b)
		spec.Disabled = endpointsOf(a, b)
		if _, err := d.tryUpdate(spec); !errors.Is(err, ErrLastPath) || len(a.live()) != 0 {
			t.Errorf("got %v, with %d controllers on the disabled path", err, len(a.live()))
		}
		spec.Disabled, spec.Policy = nil, RoundRobin
		d.update(spec, a)
		d.wantSpread([3]int{2, 2}, a, b)
	})
}

func TestUpdateTriesAfreshAPathThatANeighbourFoundDown(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		w.subsystem.namespaces[2], b.down = newSimNamespace(2), true
		shared := directSpec(a, b)
		shared.ID = volumeID(2)
		d := w.attach(directSpec(a))
		w.attach(shared)
		w.run(10 * time.Second)
		b.down = false
		d.update(directSpec(b), b)
		d.wantSpread([3]int{0, 2}, a, b)
	})
}

func TestDrainLeavesAFlushFailureForTheHost(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		old, next := w.newPort(), w.newPort()
		spec := directSpec(old)
		spec.FailFlushAfterLoss = true
		d := w.attach(spec)
		d.atOnce(write(0, 1, 'a'))
		w.cut(old)
		w.run(time.Second)
		d.atOnce(write(1, 1, 'b'))
		spec.Paths = endpointsOf(next)
		d.update(spec, next)
		d.expect(d.start(flush()), nvme.WriteFault|nvme.DoNotRetry, 0, slack)
		d.atOnce(flush())
	})
}
