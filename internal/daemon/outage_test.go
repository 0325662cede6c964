package daemon_test

import (
	"encoding/binary"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf/tcptarget"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestAnOutageIsLoggedWithDeviceAndVolume(t *testing.T) {
	t.Parallel()
	r := daemontest.New(t, 1)
	core, lines := observer.New(zap.InfoLevel)
	r.Options.Log, r.Config.Volumes.IOTimeout = zap.New(core), 100*time.Millisecond
	device := r.Start().Create(daemontest.Function(0), r.Volume(0))
	disk, err := r.Host(device).OpenDisk(t.Context(), 0)
	must(t, err)
	await := func(text string, level zapcore.Level) {
		daemontest.Eventually(t, "a line says "+text, func() bool { return lines.FilterMessageSnippet(text).Len() > 0 })
		line := lines.FilterMessageSnippet(text).All()[0]
		if fields := line.ContextMap(); line.Level != level || fields["device"] != device.Name || fields["volume"] != r.IDs[0].String() {
			t.Errorf("%v: %s %v", line.Level, line.Message, fields)
		}
	}
	must(t, r.Target.Server.RemoveSubsystem(r.Target.NQN()))
	if disk.ReadAt(t.Context(), make([]byte, 4096), 0) == nil {
		t.Fatal("a read succeeded without a target")
	}
	await("volume is offline", zap.ErrorLevel)
	await("I/O failed", zap.ErrorLevel)
	must(t, r.Target.Server.AddSubsystem(r.Target.Subsystem, tcptarget.Access{AnyHost: true}))
	await("volume is online again", zap.WarnLevel)
}

func TestATenantReadsOnlyItsOwnLatencyLog(t *testing.T) {
	t.Parallel()
	r := daemontest.New(t, 2).Start()
	busy, idle := r.Create(daemontest.Function(0), r.Volume(0)), r.Create(daemontest.Function(1), r.Volume(1))
	_, err := r.Control.SetLimits(t.Context(), &npidv1.SetLimitsRequest{Device: busy.Name, Limits: &npidv1.Limits{ReadIops: new(uint64(2))}})
	must(t, err)
	busyHost, idleHost := r.Host(busy), r.Host(idle)
	disk, err := busyHost.OpenDisk(t.Context(), 0)
	must(t, err)
	const page, idAt, throttledAt, throttledTimeAt, readsAt, bucketsAt, writesAt = 0xd0, 16, 32, 40, 64, 96, 280
	log, reads := make([]byte, 512), uint64(0)
	field := func(offset int) uint64 { return binary.LittleEndian.Uint64(log[offset:]) }
	fetch := func() {
		_, err := busyHost.Admin(t.Context(), nvme.GetLogPage(page, 1, 0, len(log)), log)
		must(t, err)
	}
	daemontest.Eventually(t, "the device's limit shows", func() bool {
		must(t, disk.ReadAt(t.Context(), make([]byte, 4096), 0))
		reads++
		fetch()
		return field(throttledAt) > 0 && field(throttledTimeAt) > 0
	})
	daemontest.Eventually(t, "every read shows", func() bool {
		fetch()
		var counted uint64
		for at := bucketsAt; at < writesAt; at += 8 {
			counted += field(at)
		}
		return field(readsAt) == reads && counted == reads
	})
	if string(log[:4]) != "NPID" || [16]byte(log[idAt:]) != r.IDs[0] || field(writesAt) != 0 {
		t.Errorf("the log is %x", log)
	}
	_, err = idleHost.Admin(t.Context(), nvme.GetLogPage(page, 1, 0, len(log)), log)
	if err != nil || [16]byte(log[idAt:]) != r.IDs[1] || field(readsAt)+field(throttledAt) != 0 {
		t.Errorf("the neighbour's log is %x, %v", log, err)
	}
	for _, nsid := range []uint32{0, 2, 0xffffffff} {
		if _, err := idleHost.Admin(t.Context(), nvme.GetLogPage(page, nsid, 0, len(log)), log); err == nil {
			t.Errorf("NSID %#x has a log", nsid)
		}
	}
}
