package remote

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// outOfDate is what a head says that has missed every change to a namespace.
func outOfDate(id *nvme.IdentifyNamespace) {
	id.NSZE, id.NSATTR, id.NSFEAT, id.NPWG = diskBlocks/2, nsattrWriteProtected, nvme.NSFEATPreferredSizes, 3
}

func (d *drive) wantBlocks(blocks uint64) {
	d.world.t.Helper()
	if d.world.run(slack); d.Info().Blocks != blocks || d.Identity().Blocks != blocks {
		d.world.t.Fatalf("the host sees %d blocks and the identity has %d, want %d", d.Info().Blocks, d.Identity().Blocks, blocks)
	}
}

func TestStandbyDoesNotSpeakForTheVolume(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ports := anaPorts(w, ANAInaccessible, ANAOptimized)
		standby, active := ports[0], ports[1]
		standby.describe, standby.smart.CriticalWarning = outOfDate, 8
		active.identify = func(id *nvme.IdentifyController) { id.VWC = 0 }
		active.dialTime = time.Second // The search finds the standby.
		spec := directSpec(ports...)
		d := w.attach(spec)
		want := d.Info()
		if want.Blocks != diskBlocks || want.ReadOnly || want.CriticalWarning != 0 || want.Geometry != (bdev.Geometry{}) || d.Identity().WriteCache {
			t.Fatalf("info is %+v, identity %+v", want, d.Identity())
		}
		for name, upset := range map[string]func(){
			"it reconnects": func() { w.cut(standby) },
			"it is alone":   func() { w.setDown(active, true) },
			"a restart":     func() { d = d.restartFromStore(spec) },
		} {
			upset()
			if w.run(2 * sizePollInterval); d.Info() != want {
				t.Fatalf("after %s, info is %+v", name, d.Info())
			}
		}

		w.setDown(active, true)
		standby.describe, standby.smart.CriticalWarning = nil, 0 // It catches up as it takes over.
		standby.setANA(ANAOptimized)
		w.runUntil(slack, func() bool { return d.Info().ReadOnly })
		if d.atOnce(write(diskBlocks-1, 1, 'a')); d.Info().ReadOnly || d.Info().Blocks != diskBlocks {
			t.Errorf("after the takeover, info is %+v", d.Info())
		}
	})
}

func TestHeadThatMissedAResizeCannotUndoIt(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		current, behind := w.newPort(), w.newPort()
		behind.describe = func(id *nvme.IdentifyNamespace) { id.NSZE = diskBlocks }
		d := w.attach(directSpec(current, behind))
		w.disk.data = make([]byte, 2*len(w.disk.data))
		current.announce(1)
		d.wantBlocks(2 * diskBlocks)
		w.cut(behind)
		d.wantBlocks(2 * diskBlocks)
		w.setDown(current, true)
		d.wantBlocks(2 * diskBlocks)
	})
}

func TestTrueShrinkIsFollowed(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		spec := directSpec(a, b)
		d := w.attach(spec)
		w.setDown(b, true)
		w.disk.data = w.disk.data[:len(w.disk.data)/2]
		a.announce(1)
		d.wantBlocks(diskBlocks / 2)
		b.down, w.disk.data = false, w.disk.data[:len(w.disk.data)/2]
		d.restartFromStore(spec).wantBlocks(diskBlocks / 4)
	})
}

func TestGrowthWithNoEventIsFound(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		rescan := func() (err error) {
			w.call(func() { err = d.Rescan(context.Background()) })
			return err
		}
		w.disk.data = make([]byte, 2*len(w.disk.data))
		if err := rescan(); err != nil || d.Info().Blocks != 2*diskBlocks {
			t.Fatalf("Rescan returned %v, and left %d blocks", err, d.Info().Blocks)
		}
		w.disk.data = make([]byte, 2*len(w.disk.data))
		w.await("the poll", sizePollInterval+slack, func() bool { return d.Info().Blocks == 4*diskBlocks })
		w.setDown(p, true)
		if err := rescan(); !errors.Is(err, ErrUnreachable) {
			t.Errorf("with no path, Rescan returned %v", err)
		}
	})
}

func TestStatedSizesReachTheHostAndOutliveARestart(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		a.describe = func(id *nvme.IdentifyNamespace) {
			id.NSFEAT = nvme.NSFEATPreferredSizes | nvme.NSFEATAtomicSizes
			id.NPWG, id.NPWA, id.NOWS, id.NPDG, id.NPDA, id.NOIOB, id.NAWUPF, id.NABSPF = 7, 15, 255, 31, 63, 128, 63, 127
		}
		a.limits = nvme.IdentifyNVMController{WZSL: 3, DMRL: 2, DMRSL: 100, DMSL: 150}
		b.describe, b.identify = a.describe, func(id *nvme.IdentifyController) { id.MDTS = 1 }
		spec := directSpec(a, b)
		d := w.attach(spec)
		d.awaitState(Online, slack)
		for _, r := range *d.routes.Load() {
			if want := (commandLimits{64, 2, 100, 150}); r.session.path.key.endpoint.Address == a.address && r.limits != want {
				t.Errorf("the route's limits are %+v", r.limits)
			}
		}
		w.setDown(a, true)
		w.setDown(b, true)
		want := bdev.Geometry{
			WriteGranularity: 8, WriteAlignment: 16, OptimalWrite: 256, DeallocateGranularity: 32, DeallocateAlignment: 64,
			IOBoundary: 128, AtomicWrite: 16, AtomicBoundary: 128, // A longer write would be split on b.
		}
		if got := d.restartFromStore(spec).Info().Geometry; got != want {
			t.Errorf("the geometry is %+v", got)
		}
	})
}

func TestSizesCountOnlyIfTheTargetSaysThatTheyAreValid(t *testing.T) {
	controller := &tcp.Info{MaxTransferBytes: 128 << 10, Identify: nvme.IdentifyController{AWUPF: 1}}
	for _, test := range []struct {
		id   nvme.IdentifyNamespace
		want bdev.Geometry
	}{
		{nvme.IdentifyNamespace{NPWG: 7, NAWUPF: 7}, bdev.Geometry{AtomicWrite: 2}},
		{nvme.IdentifyNamespace{NSFEAT: nvme.NSFEATAtomicSizes}, bdev.Geometry{AtomicWrite: 2}},
		{nvme.IdentifyNamespace{NSFEAT: nvme.NSFEATAtomicSizes, NAWUPF: 7, NABO: 1}, bdev.Geometry{}},
		{nvme.IdentifyNamespace{NSFEAT: 1 << 5, NPWG: 0xffff, NPDG: 7}, bdev.Geometry{WriteGranularity: 1 << 16, AtomicWrite: 2}},
	} {
		if got := geometryOf(&test.id, controller); got != test.want {
			t.Errorf("NSFEAT %#x gave %+v, want %+v", test.id.NSFEAT, got, test.want)
		}
	}
}
