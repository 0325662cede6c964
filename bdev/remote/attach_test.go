package remote

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

func (w *world) wantNoConnections() {
	w.t.Helper()
	w.run(time.Second)
	if slices.ContainsFunc(w.connections(), (*simConn).open) {
		w.t.Error("a connection is still open")
	}
}

func TestAttachByNGUIDOrUUID(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		spec := directSpec(w.newPort())
		w.subsystem.namespaces = map[uint32]*simNamespace{1: newSimNamespace(2), 70: w.disk}
		for fill, id := range [][16]byte{w.disk.nguid, w.disk.uuid} {
			spec.ID = id
			d := w.attach(spec)
			d.atOnce(write(0, 1, byte('a'+fill)))
			wantFilled(t, w.disk.data[:blockBytes], byte('a'+fill))
			if info := d.Info(); info.BlockBytes != blockBytes || info.Blocks != diskBlocks || !info.WriteCache {
				t.Errorf("info is %+v", info)
			}
			d.close()
			w.wantNoConnections()
		}
	})
}

func TestAttachFailures(t *testing.T) {
	const otherNQN = "nqn.2026-01.test:other"
	for name, test := range map[string]struct {
		prepare func(*world, *simPort, *Spec)
		want    error
	}{
		"no such id":         {func(_ *world, _ *simPort, s *Spec) { s.ID = volumeID(9) }, ErrNotFound},
		"empty log":          {func(_ *world, p *simPort, _ *Spec) { p.list() }, ErrNotFound},
		"no such subsystem":  {func(_ *world, p *simPort, s *Spec) { *s = directSpec(p); s.SubNQN = otherNQN }, ErrNotFound},
		"unlisted subsystem": {func(_ *world, _ *simPort, s *Spec) { s.SubNQN = otherNQN }, ErrNotFound},
		"discovery is down":  {func(_ *world, p *simPort, _ *Spec) { p.down = true }, ErrUnreachable},
		"silence":            {func(_ *world, p *simPort, _ *Spec) { p.silent = true }, ErrUnreachable},
		"path is down":       {func(_ *world, p *simPort, _ *Spec) { p.list(logEntry(subNQN, "192.0.2.99:4420")) }, ErrUnreachable},
		"host not allowed":   {func(_ *world, p *simPort, _ *Spec) { p.refusesHost = true }, ErrAuthentication},
		"metadata":           {func(w *world, _ *simPort, _ *Spec) { w.disk.format.MS = 8 }, ErrUnsupported},
		"odd block size":     {func(w *world, _ *simPort, _ *Spec) { w.disk.format.LBADS = 11 }, ErrUnsupported},
		"id used twice":      {func(w *world, _ *simPort, _ *Spec) { w.subsystem.namespaces[2] = newSimNamespace(1) }, ErrUnsupported},
		"zero id":            {func(_ *world, _ *simPort, s *Spec) { s.ID = [16]byte{} }, ErrInvalid},
		"no port":            {func(_ *world, _ *simPort, s *Spec) { s.Discovery[0].Address = "192.0.2.1" }, ErrInvalid},
		"bad source":         {func(_ *world, _ *simPort, s *Spec) { s.Discovery[0].Source = "eth0" }, ErrInvalid},
		"path with no NQN":   {func(_ *world, _ *simPort, s *Spec) { s.Paths = s.Discovery }, ErrInvalid},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p := w.newPort()
				p.list(logEntry(subNQN, p.address))
				spec := discoverySpec(p)
				test.prepare(w, p, &spec)
				_, err := w.tryAttach(spec)
				if t.Log(err); !errors.Is(err, test.want) {
					t.Errorf("want %v", test.want)
				}
				w.wantNoConnections()
				if f := w.fabric; len(f.volumes)+len(f.paths)+len(f.discoveryClients) != 0 {
					t.Error("the failure was not rolled back")
				}
			})
		})
	}
}

func TestSlowTargetHoldsUpNobodyElse(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		slow, fast := w.newPort(), w.newPort()
		slow.silent = true
		failure := make(chan error, 1)
		go func() {
			ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
			defer cancel()
			spec := directSpec(slow)
			spec.ID = volumeID(2)
			_, err := w.fabric.Attach(ctx, spec)
			failure <- err
		}()
		w.settle()
		start := time.Now()
		d := w.attach(directSpec(slow, fast))
		d.atOnce(read(0, 1))
		if d.close(); time.Since(start) > slack {
			t.Errorf("another volume's life took %v", time.Since(start))
		}
		w.await("the deadline", 2*time.Second+slack, func() bool { return len(failure) > 0 })
		if err := <-failure; !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Attach returned %v", err)
		}
	})
}

func TestVolumesShareConnections(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		var drives []*drive
		for number, adjust := range []func(*Spec){
			func(*Spec) {},
			func(s *Spec) { s.Policy = RoundRobin },
			func(s *Spec) { s.HostNQN += "2" },
			func(s *Spec) { s.Settings = func(Target) Settings { return Settings{DataDigest: tcp.DigestOff} } },
		} {
			spec := directSpec(p)
			spec.ID, w.subsystem.namespaces[uint32(number+1)] = volumeID(number+1), newSimNamespace(number+1)
			adjust(&spec)
			drives = append(drives, w.attach(spec))
		}
		if len(p.live()) != 3 || len(p.dials) != 3*(1+len(w.pollers)) {
			t.Errorf("%d controllers over %d connections", len(p.live()), len(p.dials))
		}
		drives[0].close()
		drives[1].atOnce(read(0, 1))
	})
}

func TestAttachingTakesLinearTime(t *testing.T) {
	for name, oneByOne := range map[string]bool{"made first": false, "made one by one": true} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				const volumes = 100
				p := anaPorts(w, ANAOptimized)[0]
				p.list(logEntry(subNQN, p.address))
				for number := volumes; number > 0 && !oneByOne; number-- {
					w.subsystem.namespaces[uint32(number)] = newSimNamespace(number)
				}
				for number := 1; number <= volumes; number++ {
					if oneByOne {
						w.subsystem.namespaces[uint32(number)] = newSimNamespace(number)
						p.announce(uint32(number))
					}
					spec := discoverySpec(p)
					spec.ID = volumeID(number)
					w.attach(spec)
				}
				if len(p.admin) > 10*volumes || len(p.controllers) != 2 {
					t.Errorf("%d admin commands on %d controllers", len(p.admin), len(p.controllers))
				}
			})
		})
	}
}

func TestSubsystemsAreNotSearchedAgainForEachVolume(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		const volumes = 20
		p := w.newPort()
		for number := 1; number <= volumes; number++ {
			name := fmt.Sprint(subNQN, number)
			p.subsystems = append(p.subsystems, &simSubsystem{name, map[uint32]*simNamespace{1: newSimNamespace(number)}})
			p.list(append(p.log, logEntry(name, p.address))...)
		}
		for number := volumes; number > 0; number-- {
			spec := discoverySpec(p)
			spec.ID = volumeID(number)
			w.attach(spec)
		}
		if w.run(time.Second); len(p.controllers) > 5*volumes || len(p.live()) != volumes {
			t.Errorf("%d controllers were made, and %d are left", len(p.controllers), len(p.live()))
		}
	})
}

func TestAnotherNamespaceInThePlaceOfOursGetsNoIO(t *testing.T) {
	impostors := map[string]func(*simNamespace){
		"other ids":        func(ns *simNamespace) { *ns = *newSimNamespace(2) },
		"other UUID":       func(ns *simNamespace) { ns.uuid[1]++ },
		"other block size": func(ns *simNamespace) { ns.format.LBADS = 12 },
	}
	occasions := map[string]func(*world, *simPort){
		"reconnect": (*world).cut,
		"event":     func(_ *world, p *simPort) { p.announce(1) },
	}
	for impostor, alter := range impostors {
		for occasion, notice := range occasions {
			t.Run(impostor+" at "+occasion, func(t *testing.T) {
				simulate(t, func(t *testing.T, w *world) {
					p := w.newPort()
					d := w.attach(directSpec(p))
					other := newSimNamespace(1)
					alter(other)
					w.subsystem.namespaces[1] = other
					notice(w, p)
					waiting := d.start(write(0, 8, 'a'))
					w.run(time.Second)
					status := d.Status()
					if len(p.io) != 0 || status.Paths[0].State != PathRefused || d.Info().BlockBytes != blockBytes ||
						!errors.Is(status.Err, ErrChanged) && !errors.Is(status.Err, ErrNotFound) {
						t.Fatalf("%d commands were sent, status %+v", len(p.io), status)
					}

					w.subsystem.namespaces = map[uint32]*simNamespace{1: newSimNamespace(2), 5: w.disk}
					p.announce(5)
					d.expect(waiting, nvme.Success, time.Second, time.Second+slack)
					wantFilled(t, w.disk.data[:8*blockBytes], 'a')
				})
			})
		}
	}
}

func TestSecondPathToAnotherVolumeIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		good, bad := w.newPort(), w.newPort()
		clone := newSimNamespace(1)
		clone.uuid[1]++
		bad.subsystems, bad.down = []*simSubsystem{{subNQN, map[uint32]*simNamespace{1: clone}}}, true
		spec := directSpec(good, bad)
		spec.Policy = RoundRobin
		d := w.attach(spec)
		bad.down = false
		w.run(3 * time.Second)
		d.wantSpread([3]int{4, 0}, good, bad)
		if status := d.Status(); status.State != Degraded || !errors.Is(status.Err, ErrChanged) {
			t.Errorf("status is %+v", status)
		}
	})
}

func TestResizeAndHealthAreReported(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		a.smart.TemperatureKelvin, b.smart.TemperatureKelvin = 300, 310
		var blocks atomic.Uint64
		var warning atomic.Uint32
		spec := directSpec(a, b)
		spec.Changed = func(v *Volume) {
			blocks.Store(v.Info().Blocks)
			warning.Store(uint32(v.Info().CriticalWarning))
		}
		d := w.attach(spec)
		w.disk.data = make([]byte, 2*len(w.disk.data))
		a.announce(1)
		w.await("the new size", slack, func() bool { return blocks.Load() == 2*diskBlocks })
		a.smart.CriticalWarning, b.smart.CriticalWarning = 1, 4
		w.await("the warnings", rescanInterval+slack, func() bool { return warning.Load() == 5 })
		if d.Info().TemperatureKelvin != 310 || d.Identity().Blocks != 2*diskBlocks {
			t.Errorf("info is %+v, identity %+v", d.Info(), d.Identity())
		}
	})
}

func TestTargetWithoutEventsIsPolledForResizes(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		p.identify = func(id *nvme.IdentifyController) { id.OAES = 0 }
		d := w.attach(directSpec(p))
		w.disk.data = make([]byte, 2*len(w.disk.data))
		w.await("the new size", rescanInterval+slack, func() bool { return d.Info().Blocks == 2*diskBlocks })
	})
}

func TestRestoreWaitsForNothing(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		discovery, p := w.newPort(), w.newPort()
		discovery.list(logEntry(subNQN, p.address))
		first := w.attach(discoverySpec(discovery))
		var stored Identity
		text, err := json.Marshal(first.Identity())
		if err = errors.Join(err, json.Unmarshal(text, &stored)); err != nil {
			t.Fatal(err)
		}
		discovery.silent, p.down = true, true
		start := time.Now()
		v := w.restart(discoverySpec(discovery), stored, false)
		if v.Info() != first.Info() || !reflect.DeepEqual(v.Identity(), stored) || time.Since(start) > slack {
			t.Errorf("after %v: info %+v, identity %+v", time.Since(start), v.Info(), v.Identity())
		}
		d := w.open(v, v)
		waiting := d.start(read(0, 1))
		p.down = false // Discovery stays away.
		d.expect(waiting, nvme.Success, 0, slack)

		other := discoverySpec(discovery)
		other.ID = volumeID(2)
		if _, err := w.fabric.Restore(other, stored, false); !errors.Is(err, ErrInvalid) {
			t.Errorf("Restore with another volume's identity returned %v", err)
		}
	})
}

func TestPolicyText(t *testing.T) {
	for want := range Policy(len(policyNames)) {
		var got Policy
		text, _ := want.MarshalText()
		if err := got.UnmarshalText(text); err != nil || got != want {
			t.Errorf("%s came back as %v, %v", text, got, err)
		}
	}
	if new(Policy).UnmarshalText([]byte("random")) == nil {
		t.Error("an unknown policy was taken")
	}
}

func TestControllerWithoutIOQueuesIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		p.identify = func(id *nvme.IdentifyController) {
			if id.CNTRLTYPE = 2; len(p.controllers) > 100 {
				t.Fatal("controllers are opened without end")
			}
		}
		if _, err := w.tryAttach(directSpec(p)); !errors.Is(err, ErrNotFound) {
			t.Errorf("Attach returned %v", err)
		}
	})
}

func TestNamespaceThatReturnsWithNoEventIsSoonFound(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		delete(w.subsystem.namespaces, 1)
		waiting := d.start(read(0, 1))
		w.run(2 * time.Second)
		w.subsystem.namespaces[1] = w.disk
		d.expect(waiting, nvme.Success, 2*time.Second, 4*time.Second)
	})
}
