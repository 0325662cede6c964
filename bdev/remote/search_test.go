package remote

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvme/auth"
)

// addSubsystem has p serve a subsystem with one namespace, and has discovery list it.
func (p *simPort) addSubsystem(discovery *simPort, name string, volume int) {
	p.subsystems = append(p.subsystems, &simSubsystem{name, map[uint32]*simNamespace{1: newSimNamespace(volume)}})
	discovery.list(append(discovery.log, logEntry(name, p.address))...)
}

func TestIDInTwoSubsystemsIsAmbiguous(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		const copyNQN = "nqn.2026-01.test:copy"
		p, slow := w.newPort(), w.newPort()
		p.list(logEntry(subNQN, p.address))
		p.addSubsystem(p, subNQN+"2", 2)
		neighbour := discoverySpec(p)
		neighbour.ID = volumeID(2)
		w.attach(neighbour) // It leaves a hint of where volume 1 is.
		slow.addSubsystem(p, copyNQN, 1)
		slow.dialTime = time.Second
		w.settle()
		spec := discoverySpec(p)
		for range 2 {
			if _, err := w.tryAttach(spec); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), copyNQN+" and in "+subNQN) {
				t.Fatalf("Attach returned %v", err)
			}
		}
		spec.SubNQN = subNQN
		w.attach(spec).close()

		slow.silent = true
		start := time.Now()
		if w.attach(discoverySpec(p)); time.Since(start) > subsystemPatience+slack {
			t.Errorf("a silent subsystem held the attach up for %v", time.Since(start))
		}
	})
}

func TestAttachConnectsOnlyToTheSubsystemThatItNames(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p, rest := w.newPort(), w.newPort()
		p.list(logEntry(subNQN, p.address))
		p.addSubsystem(p, subNQN+"2", 2)
		for number := 3; number <= 400; number++ {
			rest.addSubsystem(p, fmt.Sprint(subNQN, number), number)
		}
		w.subsystem.namespaces[2] = newSimNamespace(1000)
		spec := discoverySpec(p)
		spec.SubNQN = subNQN
		w.attach(spec)
		spec.SubNQN = subNQN + "2"
		for volume, want := range map[int]error{1000: ErrWrongSubsystem, 3: ErrNotFound} {
			spec.ID = volumeID(volume)
			if _, err := w.tryAttach(spec); !errors.Is(err, want) {
				t.Errorf("attaching volume %d returned %v, want %v", volume, err, want)
			}
		}
		if len(rest.dials) > 0 {
			t.Errorf("%d connections went to other subsystems", len(rest.dials))
		}
	})
}

func TestOtherCommandSetsAreRefusedWithTheReason(t *testing.T) {
	for commandSet, reason := range map[uint8]string{commandSetZoned: "is zoned", commandSetKeyValue: "keys and values", 9: "command set 9"} {
		simulate(t, func(t *testing.T, w *world) {
			if w.disk.commandSet = commandSet; commandSet != commandSetZoned {
				w.disk.data = nil
			}
			if _, err := w.tryAttach(directSpec(w.newPort())); !errors.Is(err, ErrUnsupported) || !strings.Contains(err.Error(), reason) {
				t.Errorf("Attach returned %v, want it to say %q", err, reason)
			}
		})
	}
}

func TestLosingAPathRereadsDiscovery(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		discovery, old, moved := w.newPort(), w.newPort(), w.newPort()
		discovery.list(logEntry(subNQN, old.address))
		d := w.attach(discoverySpec(discovery))
		w.setDown(old, true)
		discovery.admin = nil
		const later = 5 * time.Second
		w.after(later, func() { discovery.log = []nvme.DiscoveryEntry{logEntry(subNQN, moved.address)} }) // with no event
		d.expect(d.start(read(0, 1)), nvme.Success, later, later+longestBackOff+slack)
		if len(discovery.admin) > 30 {
			t.Errorf("the discovery service got %d commands", len(discovery.admin))
		}
	})
}

func TestEachVolumesOwnKeysDecideItsPaths(t *testing.T) {
	for _, keyedFirst := range []bool{false, true} {
		simulate(t, func(t *testing.T, w *world) {
			discovery, keyless := w.newPort(), w.newPort()
			discovery.list(logEntry(subNQN, keyless.address))
			w.subsystem.namespaces[2] = newSimNamespace(2)
			keyed := discoverySpec(discovery)
			keyed.ID = volumeID(2)
			keyed.Settings = func(target Target) (settings Settings) {
				if target.SubNQN == subNQN && target.Address == discovery.address {
					settings.TLS = new(auth.TLS)
				}
				return settings
			}
			if !keyedFirst {
				w.attach(discoverySpec(discovery))
			}
			v, err := w.fabric.Restore(keyed, Identity{
				SubNQN: subNQN, NGUID: keyed.ID, BlockBytes: blockBytes, Blocks: diskBlocks, Discovered: []Endpoint{{Address: keyless.address}},
			}, false)
			if err != nil {
				t.Fatal(err)
			}
			if keyedFirst {
				w.attach(discoverySpec(discovery))
			}
			w.open(v, v).wantPaths()
		})
	}
}

func TestDiscoveryServiceNeedOfferOnlyItsLog(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		discovery, p := w.newPort(), w.newPort()
		discovery.bare = true
		discovery.list(logEntry(subNQN, p.address))
		d := w.attach(discoverySpec(discovery))
		w.run(time.Minute)
		if status := d.Status(); !status.Discovery[0].Connected || status.Discovery[0].Err != nil || len(discovery.controllers) != 1 {
			t.Errorf("%d discovery controllers, status %+v", len(discovery.controllers), status)
		}
		if !slices.ContainsFunc(w.connections(), func(c *simConn) bool { return c.port == p && c.tx.DataDigest }) {
			t.Error("the path has no digests either")
		}
		d.close()
		if w.wantNoConnections(); discovery.controllers[0].config&nvme.CCShutdownNormal == 0 {
			t.Error("the discovery controller was not shut down")
		}
	})
}
