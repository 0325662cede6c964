package remote

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvme/auth"
)

func (d *drive) wantPaths(ports ...*simPort) {
	d.world.t.Helper()
	d.world.run(slack)
	if paths := d.Status().Paths; !slices.EqualFunc(paths, ports, func(got PathStatus, want *simPort) bool { return got.Address == want.address }) {
		d.world.t.Fatalf("paths are %+v", paths)
	}
}

func TestDiscoveryAddsBeforeItRemoves(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		discovery, old, replacement := w.newPort(), w.newPort(), w.newPort()
		discovery.list(logEntry(subNQN, old.address))
		d := w.attach(discoverySpec(discovery))
		discovery.list()
		d.wantPaths(old)
		replacement.down = true
		discovery.list(logEntry(subNQN, replacement.address))
		d.wantPaths(old, replacement)

		old.once(nvme.OpWrite, landsAfter(3*time.Second))
		inFlight := d.start(write(0, 1, 'a'))
		replacement.down = false
		w.run(longestBackOff)
		d.wantSpread([3]int{0, 2}, old, replacement)
		d.expect(inFlight, nvme.Success, 3*time.Second, 3*time.Second+slack)
		d.wantPaths(replacement)
		if w.run(slack); len(old.live()) != 0 || d.Status().FencedWrites != 0 {
			t.Errorf("%d old controllers, status %+v", len(old.live()), d.Status())
		}
	})
}

func TestDiscoveryOutageKeepsThePaths(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		discovery, a, b := w.newPort(), w.newPort(), w.newPort()
		discovery.list(logEntry(subNQN, a.address))
		d := w.attach(discoverySpec(discovery))
		discovery.down = true
		w.cut(discovery)
		d.wantPaths(a)
		if status := d.Status(); status.State != Online || status.Discovery[0].Connected || status.Discovery[0].Err == nil {
			t.Errorf("status is %+v", status)
		}
		discovery.down = false
		discovery.list(logEntry(subNQN, a.address), logEntry(subNQN, b.address))
		w.run(longestBackOff)
		d.wantPaths(a, b)
	})
}

func TestReferralsAreFollowedEvenInACircle(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		first, second, a, b := w.newPort(), w.newPort(), w.newPort(), w.newPort()
		first.list(logEntry(nvme.DiscoveryNQN, second.address))
		second.list(logEntry(nvme.DiscoveryNQN, first.address), logEntry(subNQN, a.address))
		d := w.attach(discoverySpec(first))
		d.wantPaths(a)
		first.list(logEntry(subNQN, b.address))
		d.wantPaths(b)
		if len(first.controllers) != 1 || len(second.controllers) != 1 || second.controllers[0].admin.open() {
			t.Error("want one connection to each service, and the second closed")
		}
		d.close()
		w.wantNoConnections()
	})
}

func TestAttachRereadsALogThatChangedWithNoEvent(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		p.list(logEntry(subNQN, p.address))
		w.attach(discoverySpec(p))
		p.subsystems = append(p.subsystems, &simSubsystem{subNQN + "2", map[uint32]*simNamespace{1: newSimNamespace(2)}})
		p.log = append(p.log, logEntry(subNQN+"2", p.address))
		spec := discoverySpec(p)
		spec.ID = volumeID(2)
		w.attach(spec).atOnce(read(0, 1))
	})
}

func TestNameIsResolvedOnceForEachController(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		w.names["storage.test:4420"] = a.address
		a.identify = func(*nvme.IdentifyController) { w.names["storage.test:4420"] = b.address }
		spec := directSpec()
		spec.Paths = []Endpoint{{Address: "Storage.Test:4420"}}
		d := w.attach(spec)
		d.wantSpread([3]int{1, 0}, a, b)
		if len(b.dials) != 0 {
			t.Error("an I/O queue went to another address than its admin queue")
		}
		w.cut(a)
		d.wantSpread([3]int{0, 1}, a, b)
	})
}

func TestListings(t *testing.T) {
	for _, test := range []struct{ asked, listed, want string }{
		{"192.0.2.1:8009", "192.0.2.7:4420", "192.0.2.7:4420"},
		{"192.0.2.1:8009", "0.0.0.0:4420", "192.0.2.1:4420"},
		{"storage.test:8009", "[::]:4420", "storage.test:4420"},
		{"192.0.2.1:8009", "[2001:DB8:0::1]:4420", "[2001:db8::1]:4420"},
		{"[fe80::1%data0]:8009", "[fe80::2%theirs]:4420", "[fe80::2%data0]:4420"},
		{"192.0.2.1:8009", "192.0.2.7:none", ""},
	} {
		rdma := logEntry(subNQN, test.listed)
		rdma.TRTYPE = 1
		got := usableEntries([]nvme.DiscoveryEntry{rdma, logEntry(subNQN, test.listed)}, Endpoint{Address: test.asked, Interface: "data0"})
		want := []discoveryEntry{{subNQN, Endpoint{Address: test.want, Interface: "data0"}}}
		if test.want == "" {
			want = nil
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s from %s gave %v", test.listed, test.asked, got)
		}
	}
}

func TestUnprovenDiscoveryCannotLeadAwayFromTheKeys(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		discovery, referred, impostor := w.newPort(), w.newPort(), w.newPort()
		discovery.list(logEntry(subNQN, impostor.address), logEntry(nvme.DiscoveryNQN, referred.address))
		referred.list(logEntry(subNQN, impostor.address))
		spec := discoverySpec(discovery)
		spec.Settings = func(target Target) (settings Settings) {
			if target.SubNQN == subNQN && target.Address == discovery.address {
				settings.TLS = new(auth.TLS)
			}
			return settings
		}
		if _, err := w.tryAttach(spec); !errors.Is(err, ErrNotFound) || len(impostor.dials) > 0 {
			t.Errorf("Attach returned %v, after %d dials to the impostor", err, len(impostor.dials))
		}
	})
}
