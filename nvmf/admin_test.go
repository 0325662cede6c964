package nvmf_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

func TestIdentifyController(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{ID: 7, VendorID: 0x1234, SGLS: 2, ShadowDoorbells: true})
	id := g.identity()
	equal(t, "VID", id.VID, 0x1234)
	equal(t, "CNTLID", id.CNTLID, 7)
	equal(t, "SUBNQN", nvme.Text(id.SUBNQN[:]), testNQN)
	equal(t, "SN", nvme.Text(id.SN[:]), g.subsystem.Serial())
	equal(t, "transfer limit", nvme.PageBytes<<id.MDTS, bdev.MaxTransferBytes)
	equal(t, "NN", id.NN, nvmf.MaxNamespaces)
	equal(t, "OACS", id.OACS, nvme.OACSDoorbellBuffer)
	equal(t, "SGLS", id.SGLS, 2)
	equal(t, "KAS of a PCIe controller", id.KAS, 0)
}

func TestIdentifyNamespaces(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.devices[2].Change(func(info *bdev.Info) { info.ReadOnly = true })
	g.add(3)
	ns, id := decode[nvme.IdentifyNamespace](g, g.identify(nvme.CNSNamespace, 3)), idOf(3)
	equal(t, "NSZE", ns.NSZE, diskBlocks)
	equal(t, "block size", 1<<ns.Format().LBADS, blockBytes)
	equal(t, "NSATTR", ns.NSATTR, 1)
	equal(t, "DLFEAT", ns.DLFEAT, 0)
	equal(t, "NGUID", ns.NGUID, id)
	want := slices.Concat([]byte{2, 16, 0, 0}, id[:], []byte{3, 16, 0, 0}, id[:], make([]byte, 4056))
	if !bytes.Equal(g.identify(nvme.CNSNamespaceDescriptors, 3), want) {
		t.Error("the descriptors are not just the NGUID and the UUID")
	}
	equal(t, "active list", nsids(g.identify(nvme.CNSActiveNamespaces, 0)), [4]uint32{1, 3})
	equal(t, "active list after 1", nsids(g.identify(nvme.CNSActiveNamespaces, 1)), [4]uint32{3})
}

// SeaBIOS identifies every NSID up to NN, and sets no feature before it does I/O.
func TestFirmwareDriver(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	for nsid := uint32(2); nsid <= g.identity().NN; nsid++ {
		if !bytes.Equal(g.identify(nvme.CNSNamespace, nsid), make([]byte, nvme.IdentifyBytes)) {
			t.Fatalf("inactive namespace %d is not all zeroes", nsid)
		}
	}
	g.ok(g.io(blockCommand(nvme.OpRead, 0, 1), dirty(blockBytes)))
}

func TestBadAdminCommands(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{MaxQueues: 4})
	with := func(command nvme.Command, nsid, cdw10 uint32) nvme.Command {
		command.NSID, command.CDW10 = nsid, command.CDW10|cdw10
		return command
	}
	const probe, logged = nvme.DoNotRetry, nvme.DoNotRetry | nvme.More
	for name, test := range map[string]struct {
		command nvme.Command
		want    nvme.Status
	}{
		"unknown opcode":          {nvme.Command{Opcode: 0xc1}, nvme.InvalidOpcode | logged},
		"keep alive on PCIe":      {nvme.Command{Opcode: nvme.AdminKeepAlive}, nvme.InvalidOpcode | logged},
		"fused":                   {nvme.Command{Opcode: nvme.AdminAbort, Flags: 2}, nvme.InvalidField | logged},
		"CNS 06h":                 {identifyCommand(6, 0), nvme.InvalidField | probe},
		"namespace 0":             {identifyCommand(nvme.CNSNamespace, 0), nvme.InvalidNamespace | logged},
		"broadcast namespace":     {identifyCommand(nvme.CNSNamespace, nvme.AllNamespaces), nvme.InvalidNamespace | logged},
		"inactive descriptors":    {identifyCommand(nvme.CNSNamespaceDescriptors, 2), nvme.InvalidField | probe},
		"list after the last":     {identifyCommand(nvme.CNSActiveNamespaces, 0xfffffffe), nvme.InvalidNamespace | logged},
		"vendor log":              {nvme.GetLogPage(0xc0, 0, 0, 512), nvme.InvalidLogPage | probe},
		"discovery log":           {nvme.GetLogPage(nvme.LogDiscovery, 0, 0, 512), nvme.InvalidLogPage | probe},
		"log of 16 GiB":           {nvme.GetLogPage(nvme.LogSMART, 0, 0, 1<<34), nvme.InvalidField | probe},
		"log offset past the end": {nvme.GetLogPage(nvme.LogSMART, 0, 516, 4), nvme.InvalidField | probe},
		"log offset unaligned":    {nvme.GetLogPage(nvme.LogSMART, 0, 2, 4), nvme.InvalidField | probe},
		"unknown feature":         {getFeature(0x7f, 0, 0), nvme.InvalidField | probe},
		"reserved selection":      {getFeature(nvme.FeatureArbitration, 4, 0), nvme.InvalidField | probe},
		"absent sensor":           {getFeature(nvme.FeatureTemperatureThreshold, 0, 1<<16), nvme.InvalidField | probe},
		"absent vector":           {setFeature(nvme.FeatureInterruptVector, 5), nvme.InvalidField | logged},
		"absent power state":      {setFeature(nvme.FeaturePowerManagement, 1), nvme.InvalidField | logged},
		"DULBE":                   {setFeature(nvme.FeatureErrorRecovery, 1<<16), nvme.InvalidField | logged},
		"65536 queues":            {setFeature(nvme.FeatureNumberOfQueues, 0xffff), nvme.InvalidField | logged},
		"saved feature":           {with(setFeature(nvme.FeatureArbitration, 0), 0, 1<<31), nvme.FeatureNotSaveable | logged},
		"feature of a namespace":  {with(setFeature(nvme.FeatureArbitration, 0), 1, 0), nvme.FeatureNotNamespaceSpecific | logged},
		"recovery past NN":        {with(setFeature(nvme.FeatureErrorRecovery, 0), 65, 0), nvme.InvalidNamespace | logged},
	} {
		equal(t, name, g.admin(test.command, dirty(4096)).Status, test.want)
	}
	equal(t, "Abort's result", g.ok(g.admin(nvme.Command{Opcode: nvme.AdminAbort}, nil)).Result, 1)
}

func TestFeaturesAreKeptUntilReset(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{MaxQueues: 4})
	for _, test := range []struct {
		id                       uint8
		selector, value, initial uint32
	}{
		{nvme.FeatureArbitration, 0, 0x01020303, 7},
		{nvme.FeaturePowerManagement, 0, 1 << 5, 0},
		{nvme.FeatureTemperatureThreshold, 0, 330, 343},
		{nvme.FeatureTemperatureThreshold, 1 << 20, 270, 0},
		{nvme.FeatureErrorRecovery, 0, 50, 0},
		{nvme.FeatureVolatileWriteCache, 0, 0, 1},
		{nvme.FeatureInterruptCoalescing, 0, 0x0a05, 0},
		{nvme.FeatureInterruptVector, 4, 1 << 16, 0},
		{nvme.FeatureWriteAtomicity, 0, 1, 0},
		{nvme.FeatureAsyncEventConfig, 0, 0x11f, 0},
	} {
		get := func(selection uint32) uint32 {
			return uint32(g.ok(g.admin(getFeature(test.id, selection, test.selector), nil)).Result)
		}
		g.ok(g.admin(setFeature(test.id, test.selector|test.value), nil))
		got := [4]uint32{get(0), get(1), get(3) & 0b101}
		g.controller.Reset()
		got[3] = get(0)
		want := [4]uint32{test.selector | test.value, test.selector | test.initial, 0b100, test.selector | test.initial}
		if got != want {
			t.Errorf("feature %#x: current, default, capabilities and value after reset are %#x, want %#x", test.id, got, want)
		}
	}
}

func TestNumberOfQueues(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{MaxQueues: 4})
	equal(t, "queues by default", g.ok(g.admin(getFeature(nvme.FeatureNumberOfQueues, 0, 0), nil)).Result, 0x00030003)
	equal(t, "queues granted", g.ok(g.admin(setFeature(nvme.FeatureNumberOfQueues, 0x00ff00ff), nil)).Result, 0x00030003)
	queue := g.ioQueue()
	g.expect(g.admin(setFeature(nvme.FeatureNumberOfQueues, 0), nil), nvme.CommandSequenceError)
	queue.Close()
	g.ok(g.admin(setFeature(nvme.FeatureNumberOfQueues, 0), nil))
}

func TestSMARTCountsWhatWasDone(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	for range 5 {
		g.ok(g.io(blockCommand(nvme.OpWrite, 0, 200), dirty(200*blockBytes)))
	}
	g.queue = g.controller.NewQueue(g.poller, nvmf.MaxQueues)
	g.ok(g.io(blockCommand(nvme.OpWrite, 0, 1), dirty(blockBytes)))
	g.ok(g.io(blockCommand(nvme.OpRead, 0, 1), dirty(blockBytes)))
	g.ok(g.io(blockCommand(nvme.OpCompare, 0, 1), dirty(blockBytes)))
	g.ok(g.io(blockCommand(nvme.OpWriteZeroes, 0, 2000), nil))
	g.devices[0].Fail(nvme.UnrecoveredReadError)
	g.expect(g.io(blockCommand(nvme.OpRead, 0, 1), dirty(blockBytes)), nvme.UnrecoveredReadError)
	g.devices[0].Fail(nvme.Success)

	g.identity()
	g.controller.HostLeft()
	g.controller.Reset()
	g.controller.Reset() // Of a controller that nobody has used since, so it does not count.
	g.identity()
	g.controller.Shutdown(func(nvme.Status) {})
	g.controller.Reset()

	count := func(n uint64) nvme.Uint128 { return nvme.Uint128{Low: n} }
	equal(t, "SMART log", g.smart(), nvme.SMARTLog{
		AvailableSpare: 100, SpareThreshold: 10,
		DataUnitsRead: count(1), DataUnitsWritten: count(2), HostReads: count(2), HostWrites: count(6),
		PowerCycles: count(3), UnsafeShutdowns: count(1), MediaErrors: count(1), ErrorLogEntries: count(1),
	})
}

func TestBusyTimeCountsOverlappingCommandsOnce(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.now += time.Hour
	g.settle()
	g.devices[0].Stall()
	for qid := range uint16(3) {
		g.queue = g.controller.NewQueue(g.poller, qid+1)
		g.io(blockCommand(nvme.OpRead, 0, 1), dirty(blockBytes))
	}
	g.now += 5 * time.Minute
	g.devices[0].Resume()
	g.settle()
	equal(t, "busy minutes", g.smart().BusyMinutes.Low, 5)
}

func TestErrorLogHasTheNewestFirst(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	entries := int(g.identity().ELPE) + 1
	const failures = 100
	for i := range uint16(failures) {
		command := blockCommand(nvme.OpRead, diskBlocks+uint64(i), 1)
		command.CID = i
		g.io(command, nil)
	}
	log := g.log(nvme.LogError, entries*nvme.ErrorEntryBytes)
	for age := range entries {
		i := uint64(failures - 1 - age)
		equal(t, "entry", decode[nvme.ErrorEntry](g, log[age*nvme.ErrorEntryBytes:]), nvme.ErrorEntry{
			Count: i + 1, SQID: 1, CID: uint16(i), NSID: 1, LBA: diskBlocks + i, ParameterLocation: 0xffff,
			StatusPhase: uint16(nvme.LBAOutOfRange|nvme.DoNotRetry|nvme.More) << 1,
		})
	}
}

func TestLogIsReadFromAnOffsetAndPadded(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	x := g.ok(g.admin(nvme.GetLogPage(nvme.LogFirmwareSlot, 0, 8, 8192), dirty(8192)))
	if want := append([]byte("1.0     "), make([]byte, 8184)...); !bytes.Equal(x.data, want) {
		t.Errorf("the firmware log from byte 8 starts %q", x.data[:16])
	}
}

func TestEffectsLogListsJustWhatIsAnswered(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{Fabrics: &nvmf.FabricsConfig{}})
	log := g.log(nvme.LogCommandEffects, 4096)
	for i := range 512 {
		run := g.admin
		if i >= 256 {
			run = g.io
		}
		x := run(nvme.Command{Opcode: uint8(i), NSID: 1}, dirty(4096))
		listed := binary.LittleEndian.Uint32(log[4*i:])&1 != 0
		if answered := x.Status.Code() != nvme.InvalidOpcode; listed != answered {
			t.Errorf("entry %#x: listed %v, answered %v", i, listed, answered)
		}
	}
}

func TestKeepAlive(t *testing.T) {
	expired := 0
	g := newRig(t, 0, nvmf.ControllerConfig{Fabrics: &nvmf.FabricsConfig{KeepAlive: 950 * time.Millisecond, Expired: func() { expired++ }}})
	equal(t, "timeout", g.ok(g.admin(getFeature(nvme.FeatureKeepAliveTimer, 0, 0), nil)).Result, 1000)
	for range 3 {
		g.now += 999 * time.Millisecond
		g.settle()
		g.ok(g.admin(nvme.Command{Opcode: nvme.AdminKeepAlive}, nil))
	}
	g.ok(g.admin(setFeature(nvme.FeatureKeepAliveTimer, 2000), nil))
	g.now += 1999 * time.Millisecond
	g.settle()
	equal(t, "expiries in time", expired, 0)
	g.now += time.Millisecond
	g.settle()
	equal(t, "expiries", expired, 1)
}
