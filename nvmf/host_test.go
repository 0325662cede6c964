package nvmf_test

import (
	"encoding/binary"
	"testing"
	"testing/synctest"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

func (g *rig) writeUnflushed(nsid uint32) {
	g.identity()
	equal(g, "FUA", g.writeIsFUA(nsid, 0), false)
}

func (g *rig) shutDown() (finished *bool) {
	finished = new(bool)
	g.controller.Shutdown(func(status nvme.Status) { *finished = status == nvme.Success })
	g.settle()
	return finished
}

func TestShutdownWaitsOnlyForUnflushedWrites(t *testing.T) {
	flush := nvme.Command{Opcode: nvme.OpFlush, NSID: 1}
	for name, c := range map[string]struct {
		before func(*rig)
		waits  bool
	}{
		"untouched":      {func(*rig) {}, false},
		"read":           {func(g *rig) { g.io(blockCommand(nvme.OpRead, 0, 1), dirty(blockBytes)) }, false},
		"written, FUA":   {func(g *rig) { g.identity(); g.writeIsFUA(1, nvme.ForceUnitAccess) }, false},
		"written":        {func(g *rig) { g.writeUnflushed(1) }, true},
		"flushed":        {func(g *rig) { g.writeUnflushed(1); g.io(flush, nil) }, false},
		"all flushed":    {func(g *rig) { g.writeUnflushed(1); g.io(flushAll, nil) }, false},
		"written again":  {func(g *rig) { g.writeUnflushed(1); g.io(flush, nil); g.writeUnflushed(1) }, true},
		"a failed flush": {func(g *rig) { g.writeUnflushed(1); g.devices[0].Fail(nvme.WriteFault); g.io(flush, nil) }, true},
		"a write that ends during a flush": {func(g *rig) {
			g.writeUnflushed(1)
			g.devices[0].Stall()
			g.io(blockCommand(nvme.OpWrite, 0, 1), dirty(blockBytes))
			g.io(flush, nil)
			g.devices[0].Resume()
			g.settle()
		}, true},
	} {
		g := newRig(t, 1, nvmf.ControllerConfig{})
		c.before(g)
		g.devices[0].Stall()
		equal(t, name+": whether it waits", !*g.shutDown(), c.waits)
	}
}

func TestShutdownFlushesAPredecessorsWritesSideBySide(t *testing.T) {
	state := new(nvmf.ControllerState)
	newRig(t, 2, nvmf.ControllerConfig{State: state}).writeUnflushed(1)
	g := successor(t, state, 2)
	g.devices[0].Stall()
	g.devices[1].Stall()
	equal(t, "whether it finished", *g.shutDown(), false)
	equal(t, "the flushes", g.devices[0].Stalled()+g.devices[1].Stalled(), 2)
}

func TestRetryDelaysAddUpToTheRetryTime(t *testing.T) {
	const total = 465 * time.Second
	for _, eachTry := range []time.Duration{0, time.Second, 27 * time.Second, time.Hour} {
		g := newRig(t, 1, nvmf.ControllerConfig{RetryTime: total})
		delays := g.identity().CRDT
		try := func(status nvme.Status) time.Duration {
			g.now += eachTry + 1
			g.settle()
			g.devices[0].Fail(status)
			level := g.io(blockCommand(nvme.OpRead, 0, 1), dirty(blockBytes)).Status >> 11 & 3
			if level == 0 {
				return 0
			}
			return time.Duration(delays[level-1]) * 100 * time.Millisecond
		}
		equal(t, "the delay before the host enables it", try(nvme.NamespaceNotReady), 0)
		g.ok(g.admin(setFeature(nvme.FeatureHostBehavior, 0), append([]byte{1}, make([]byte, 511)...)))
		var waited time.Duration
		for range 5 {
			delay := try(nvme.NamespaceNotReady)
			g.now, waited = g.now+delay, waited+delay
		}
		if waited < total || waited > total+time.Second && eachTry < time.Minute {
			t.Errorf("with tries of %v the host waited %v, want %v", eachTry, waited, total)
		}
		equal(t, "the delay of a media error", try(nvme.UnrecoveredReadError), 0)
		try(nvme.Success)
		equal(t, "the first delay of the next outage", try(nvme.NamespaceNotReady), 4700*time.Millisecond)
		g.controller.Reset()
		equal(t, "the delay after a reset", try(nvme.NamespaceNotReady), 0)
	}
}

func TestHostKnowsANamespaceUntilIdentifyShowsItGone(t *testing.T) {
	known := func(g *rig) (set uint64) {
		g.whileTurning(func() { set = g.subsystem.KnownNamespaces() })
		return set
	}
	state := new(nvmf.ControllerState)
	g := newRig(t, 3, nvmf.ControllerConfig{State: state})
	equal(t, "before a scan", known(g), 0)
	g.identify(nvme.CNSActiveNamespaces, 0)
	g = successor(t, state, 0)
	g.controller.Reset()
	g.log(nvme.LogChangedNamespaces, 4096)
	equal(t, "after a restart, a reset and a notice", known(g), 0b111)
	g.identify(nvme.CNSActiveNamespaces, 2)
	equal(t, "after a list of the later NSIDs", known(g), 0b011)
	g.identify(nvme.CNSNamespace, 1)
	equal(t, "after Identify Namespace", known(g), 0b010)
	g.controller.HostLeft()
	equal(t, "with no host", known(g), 0)
}

func TestTimestamp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, 0, nvmf.ControllerConfig{})
		get := func() uint64 {
			return binary.LittleEndian.Uint64(g.ok(g.admin(getFeature(nvme.FeatureTimestamp, 0, 0), dirty(8))).data)
		}
		time.Sleep(time.Second)
		equal(t, "the time since the reset", get(), 1000)
		g.ok(g.admin(setFeature(nvme.FeatureTimestamp, 0), binary.LittleEndian.AppendUint64(nil, 5000)))
		time.Sleep(time.Second)
		equal(t, "the host's time", get(), 1<<49|6000)
		g.controller.Reset()
		equal(t, "the time after a reset", get(), 0)
	})
}

func TestControllerLists(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{ID: 7})
	g.subsystem.NewController(g.poller, nvmf.ControllerConfig{ID: 3})
	list := func(cns uint8, nsid, first uint32) [3]uint16 {
		command := identifyCommand(cns, nsid)
		command.CDW10 |= first << 16
		return decode[[3]uint16](g, g.ok(g.admin(command, dirty(nvme.IdentifyBytes))).data)
	}
	equal(t, "all", list(nvme.CNSControllers, 0, 0), [3]uint16{2, 3, 7})
	equal(t, "from 7", list(nvme.CNSControllers, 0, 7), [3]uint16{1, 7})
	equal(t, "of a namespace", list(nvme.CNSNamespaceControllers, 1, 0), [3]uint16{2, 3, 7})
	equal(t, "of an inactive one", list(nvme.CNSNamespaceControllers, 2, 0), [3]uint16{})
}

func TestSMARTForEachNamespace(t *testing.T) {
	g := newRig(t, 2, nvmf.ControllerConfig{})
	for _, nsid := range []uint32{1, 2, 2} {
		g.writeUnflushed(nsid)
	}
	for nsid, want := range map[uint32]uint64{1: 1, 2: 2, nvme.AllNamespaces: 3} {
		x := g.ok(g.admin(nvme.GetLogPage(nvme.LogSMART, nsid, 0, nvme.SMARTLogBytes), dirty(nvme.SMARTLogBytes)))
		equal(t, "the writes", decode[nvme.SMARTLog](g, x.data).HostWrites.Low, want)
	}
	g.expect(g.admin(nvme.GetLogPage(nvme.LogSMART, 3, 0, 4), dirty(4)), nvme.InvalidField)
}
