package remote

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

func withSerial(serial string) func(*nvme.IdentifyController) {
	return func(id *nvme.IdentifyController) { nvme.PutASCII(id.SN[:], serial) }
}

func unshared(id *nvme.IdentifyNamespace) { id.NMIC = 0 }

// newCopy adds a target with the world's NQN and identifiers, and blocks of its own.
func (w *world) newCopy() *simPort {
	p, copied := w.newPort(), &simSubsystem{subNQN, map[uint32]*simNamespace{}}
	for nsid, ns := range w.subsystem.namespaces {
		copied.namespaces[nsid] = &simNamespace{nguid: ns.nguid, uuid: ns.uuid, format: ns.format, data: make([]byte, len(ns.data))}
	}
	p.subsystems = []*simSubsystem{copied}
	return p
}

// telltales are the ways in which a copy can give itself away.
var telltales = map[string]func(original, copied *simPort){
	"serial number":      func(_, copied *simPort) { copied.identify = withSerial("COPY") },
	"controller id":      func(original, copied *simPort) { copied.firstID = original.firstID },
	"unshared namespace": func(original, copied *simPort) { original.describe, copied.describe = unshared, unshared },
	"single controller": func(original, copied *simPort) {
		original.identify = func(id *nvme.IdentifyController) { id.CMIC = 0 }
		copied.identify = original.identify
	},
}

func (w *world) setDown(p *simPort, down bool) {
	if p.down = down; down {
		w.cut(p)
	}
}

// restartFromStore restarts with what the state file would hold.
func (d *drive) restartFromStore(spec Spec) *drive {
	var stored Identity
	text, err := json.Marshal(d.Identity())
	if err = errors.Join(err, json.Unmarshal(text, &stored)); err != nil {
		d.world.t.Fatal(err)
	}
	v := d.world.restart(spec, stored, false)
	d.world.settle()
	return d.world.open(v, v)
}

func (d *drive) wantRefused(p *simPort, state State) {
	d.world.t.Helper()
	d.world.run(2 * longestBackOff)
	status := d.Status()
	at := slices.IndexFunc(status.Paths, func(path PathStatus) bool { return path.Address == p.address })
	if len(p.io) > 0 || status.State != state || status.Paths[at].State != PathRefused ||
		!errors.Is(status.Err, ErrChanged) || !strings.Contains(status.Err.Error(), "trust_paths") {
		d.world.t.Fatalf("the copy got %d commands, and the status is %+v", len(p.io), status)
	}
}

func TestCopyOfATargetNeverBecomesAPath(t *testing.T) {
	for name, tell := range telltales {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				copied, original := w.newCopy(), w.newPort() // The world serves the copy first.
				tell(original, copied)
				spec := directSpec(original, copied)
				spec.Policy = RoundRobin
				d := w.attach(spec)
				d.atOnce(write(0, 1, 'a'))
				d.wantRefused(copied, Degraded)

				w.cut(copied) // Its next controller has another id.
				d.wantRefused(copied, Degraded)
				w.setDown(original, true)
				w.cut(copied)
				d.wantRefused(copied, Offline)

				d = d.restartFromStore(spec)
				waiting := d.start(read(0, 1))
				d.wantRefused(copied, Offline)
				w.setDown(original, false)
				wantFilled(t, d.expect(waiting, nvme.Success, 0, 4*longestBackOff).memory.Bytes, 'a')
				d.wantRefused(copied, Degraded)
			})
		})
	}
}

func TestCopyThatFirstAnswersWhileTheTruePathIsAway(t *testing.T) {
	for name, tell := range telltales {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(_ *testing.T, w *world) {
				original, copied := w.newPort(), w.newCopy()
				tell(original, copied)
				copied.down = true
				spec := directSpec(original, copied)
				d := w.attach(spec)
				if name == "controller id" { // This shows only beside the true path, so the copy must wait for that.
					copied.firstID++
					original.dialTime = time.Second
					d = d.restartFromStore(spec)
					copied.down = false
					d.start(read(0, 1))
					d.wantRefused(copied, Degraded)
					return
				}
				w.setDown(original, true)
				copied.down = false
				d.start(read(0, 1))
				d.wantRefused(copied, Offline)
			})
		})
	}
}

func TestFirstListedTargetIsTheVolumesOwnEvenIfItIsSlower(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		original, copied := w.newPort(), w.newCopy()
		copied.identify = withSerial("COPY")
		original.identify = func(*nvme.IdentifyController) { original.silent = true }
		w.after(time.Second, func() { original.silent = false })
		w.attach(directSpec(original, copied)).wantRefused(copied, Degraded)
	})
}

func TestOlderPathWinsWhenACopyShowsItselfLate(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		original, copied := w.newPort(), w.newCopy()
		copied.firstID = original.firstID + 1
		d := w.attach(directSpec(original, copied))
		d.awaitState(Online, slack)
		w.cut(original)
		d.wantRefused(copied, Degraded)
		d.wantSpread([3]int{2, 0}, original, copied)
	})
}

func TestIdentityOfTheFirstReleaseGoesByTheOrderOfPaths(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		original, copied := w.newPort(), w.newCopy()
		copied.identify = withSerial("COPY")
		spec := directSpec(original, copied)
		stored := w.attach(spec).Identity()
		stored.Serial, stored.Admitted, stored.Excluded = "", nil, nil
		original.dialTime = time.Second
		v := w.restart(spec, stored, false)
		d := w.open(v, v)
		d.start(read(0, 1))
		d.wantRefused(copied, Degraded)
	})
}

func TestIdentityOfTheFirstReleaseKeepsToTheTargetThatItGot(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		copied, original := w.newCopy(), w.newPort()
		copied.identify, copied.down = withSerial("COPY"), true
		spec := directSpec(copied, original)
		stored := w.attach(spec).Identity()
		stored.Serial, stored.Admitted = "", nil
		v := w.restart(spec, stored, false)
		d := w.open(v, v)
		d.atOnce(read(0, 1))
		w.setDown(original, true)
		copied.down = false
		d.wantRefused(copied, Offline)
	})
}

func TestUpdateToACopyChangesNothing(t *testing.T) {
	for name, tell := range telltales {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				original, copied := w.newPort(), w.newCopy()
				tell(original, copied)
				d, spec := w.attach(directSpec(original)), directSpec(copied)
				var err error
				w.call(func() { err = d.Update(context.Background(), spec, spec.Paths, func(Identity) error { return nil }) })
				if !errors.Is(err, ErrChanged) {
					t.Errorf("Update returned %v", err)
				}
				d.wantPaths(original)
			})
		})
	}
}

func TestTrustedHeadsAreAdmitted(t *testing.T) {
	for name, tell := range telltales {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(_ *testing.T, w *world) {
				a, b := w.newPort(), w.newPort()
				tell(a, b)
				spec := directSpec(a, b)
				spec.Policy = RoundRobin
				d := w.attach(spec)
				d.wantRefused(b, Degraded)
				w.settings.TrustPaths = true
				d = d.restartFromStore(spec)
				d.awaitState(Online, slack)
				d.wantSpread([3]int{2, 2}, a, b)
			})
		})
	}
}

func TestTargetThatRestartsUnnoticedIsNoCopyOfItself(t *testing.T) {
	for name, restart := range map[string]func(a, b *simPort){
		"new serial number": func(a, b *simPort) { a.identify, b.identify = withSerial("NEW"), withSerial("NEW") },
		"reused id":         func(a, b *simPort) { b.firstID = a.firstID - 1 },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(_ *testing.T, w *world) {
				b, a := w.newPort(), w.newPort()
				spec := directSpec(a, b)
				spec.Policy = RoundRobin
				d := w.attach(spec)
				d.awaitState(Online, slack)
				a.silent = true // Its controller is gone, and the host has yet to hear.
				restart(a, b)
				w.cut(b)
				w.run(15 * time.Second)
				d.wantSpread([3]int{0, 2}, a, b)
				a.silent = false
				d.awaitState(Online, 15*time.Second)
			})
		})
	}
}

func TestUnsharedNamespaceMayMoveWithItsPortal(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		discovery, old, moved := w.newPort(), w.newPort(), w.newPort()
		old.describe, moved.describe, moved.firstID = unshared, unshared, old.firstID
		discovery.list(logEntry(subNQN, old.address))
		d := w.attach(discoverySpec(discovery))
		w.setDown(old, true)
		discovery.list(logEntry(subNQN, moved.address))
		d.wantPaths(moved)
		d.atOnce(read(0, 1))
	})
}

func TestNamespaceIsOneVolumeByEitherID(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		type attempt struct {
			v   *Volume
			err error
		}
		attempts, specs := make(chan attempt, 2), map[[16]byte]Spec{}
		for _, id := range [][16]byte{w.disk.nguid, w.disk.uuid} {
			spec := directSpec(p)
			spec.ID = id
			specs[id] = spec
			go func() {
				v, err := w.fabric.Attach(context.Background(), spec)
				attempts <- attempt{v, err}
			}()
		}
		w.await("both attaches", slack, func() bool { return len(attempts) == 2 })
		won, lost := <-attempts, <-attempts
		if won.err != nil {
			won, lost = lost, won
		}
		if won.err != nil || !errors.Is(lost.err, ErrInUse) || !strings.Contains(lost.err.Error(), won.v.String()) {
			t.Fatalf("the attaches returned %v and %v", won.err, lost.err)
		}
		w.open(won.v, won.v).close()
		delete(specs, won.v.spec.ID)
		for _, other := range specs {
			w.attach(other)
		}
	})
}

func TestNamespaceStoredByBothIDsSharesItsFences(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		spec := directSpec(p)
		first := w.attach(spec)
		spec.ID = w.disk.uuid
		v, err := w.fabric.Restore(spec, first.Identity(), false)
		if err != nil {
			t.Fatal(err)
		}
		second := w.open(v, v)
		second.atOnce(read(0, 1))
		for _, pair := range [][2]*drive{{first, second}, {second, first}} {
			p.once(nvme.OpWrite, landsAfter(2*time.Second))
			pair[0].cancel(pair[0].start(write(0, 1, 'a')))
			pair[1].expect(pair[1].start(write(0, 1, 'b')), nvme.Success, 2*time.Second-slack, 2*time.Second+slack)
			wantFilled(t, w.disk.data[:blockBytes], 'b')
			if status := pair[0].Status(); status.State != Degraded || !strings.Contains(status.Err.Error(), pair[1].String()) {
				t.Errorf("status is %+v", status)
			}
		}
		first.close()
		second.awaitState(Online, 0)
	})
}
