package restart

import (
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// TestVirtioKillsAndUpgrades has a host that never reconnects, and never sends a request again.
func TestVirtioKillsAndUpgrades(t *testing.T) {
	s := newSite(t, shortFence, 1)
	device := s.daemon.CreateVirtio(t, 0, rig.Volume(s.target.VolumeIDs[0], s.target.Address))
	load := rig.StartLoad(t, device.GetPath(), host.Options{}, workload.VerifyOptions{Seed: *seed, Queues: 3, Depth: 64, MaxIOBytes: 32 << 10})
	for range 5 {
		for _, replace := range []func(testing.TB){s.daemon.Crash, s.daemon.Upgrade, s.daemon.Crash, s.daemon.Restart} {
			replace(t)
			load.AwaitProgress(t)
		}
	}
	load.Finish(t)
}

// TestAVirtioStopWaitsForWriteFences shows that the destination of a migration cannot start while an old write may land.
func TestAVirtioStopWaitsForWriteFences(t *testing.T) {
	s := newSite(t, "fabric: {defaults: {fence_time: 1s}}", 1)
	id, ctx := s.target.VolumeIDs[0], rig.Context(t)
	device := s.daemon.CreateVirtio(t, 0, rig.Volume(id, s.target.Address))
	rig.StartLoad(t, device.GetPath(), host.Options{}, workload.VerifyOptions{Seed: *seed, Queues: 1, Depth: 4, MaxIOBytes: 4096}).Finish(t)
	rig.Eventually(t, "the host to leave", func() bool {
		reply, _ := s.daemon.Control.GetDevice(ctx, &npidv1.GetDeviceRequest{Device: device.GetName()})
		return reply.GetDevice().GetState() == npidv1.DeviceState_DEVICE_STATE_WAITING
	})
	crashed := time.Now()
	s.daemon.Crash(t) // With no host to replay them, any write may be in flight.
	controller, err := host.Open(ctx, device.GetPath(), host.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer controller.Abandon()
	queue, err := controller.NewQueue(ctx, 1)
	if err == nil {
		err = queue.Close(ctx)
	}
	if fences := s.daemon.Describe(t, id).GetFences(); err != nil || fences != 0 || time.Since(crashed) < time.Second {
		t.Errorf("the device stopped after %v, with %d write fences: %v", time.Since(crashed), fences, err)
	}
}

// BenchmarkVirtioStopAndStart is what a disk with four queues and an unflushed write adds to the pause of a migration.
func BenchmarkVirtioStopAndStart(b *testing.B) {
	s, ctx := newSite(b, "", 1), b.Context()
	check := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	device := s.daemon.CreateVirtio(b, 0, rig.Volume(s.target.VolumeIDs[0], s.target.Address))
	for b.Loop() {
		controller, err := host.Open(ctx, device.GetPath(), host.Options{})
		check(err)
		for range 4 {
			disk, err := controller.OpenDisk(ctx, 0)
			check(err)
			check(disk.WriteAt(ctx, make([]byte, 4096), 0))
		}
		check(controller.Close(ctx))
	}
}
