package restart

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/internal/target"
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

// openVirtio gives a daemon a disk with the site's first volume, unencrypted and reached through address.
func (s *site) openVirtio(t *testing.T, daemon *rig.Daemon, address string) *host.Disk {
	t.Helper()
	return rig.OpenDisk(t, daemon.CreateVirtio(t, 0, &npidv1.VolumeSpec{
		Id: s.target.VolumeIDs[0], Connection: &npidv1.Connection{Subnqn: target.DefaultNQN, Paths: []string{address}},
	}).GetPath())
}

func TestAReplayedVirtioWriteWaitsWhileItsOldCopyMayLand(t *testing.T) {
	s := newSite(t, endlessFence, 1)
	relay := rig.StartRelay(t, s.target.Address)
	disk := s.openVirtio(t, s.daemon, relay.Address)
	witness := s.openVirtio(t, rig.StartDaemon(t, rig.Options{}), s.target.Address) // It knows of no fence.
	replayed := strandBlock(t, relay, disk, 'o')
	s.daemon.Crash(t)

	ctx := rig.Context(t)
	mustSucceed(t, disk.WriteAt(ctx, rig.BlockOf('n'), 4096)) // The path is back, and only one block is fenced.
	brief, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	if err := disk.WriteAt(brief, rig.BlockOf('n'), 0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while the old copy may still land, a newer write gave %v", err)
	}
	if len(replayed) > 0 {
		t.Errorf("while the old copy may still land, the replay gave %v", <-replayed)
	}
	if !startsWith(t, witness, 0) {
		t.Error("a write reached the target before the old copy")
	}
	relay.Deliver()
	rig.Eventually(t, "the old copy to land", func() bool { return startsWith(t, witness, 'o') })
}

func TestAReplayedVirtioWriteRunsAfterTheFenceTime(t *testing.T) {
	const fenceTime = time.Second
	s := newSite(t, fmt.Sprintf("fabric: {defaults: {fence_time: %v}}", fenceTime), 1)
	relay := rig.StartRelay(t, s.target.Address)
	disk := s.openVirtio(t, s.daemon, relay.Address)
	replayed := strandBlock(t, relay, disk, 'o') // The old copy never arrives.
	killed := time.Now()
	s.daemon.Kill(t)
	if mustSucceed(t, <-replayed); time.Since(killed) < fenceTime {
		t.Errorf("the replay completed after only %v", time.Since(killed))
	}
	if !startsWith(t, disk, 'o') {
		t.Error("the replay was lost")
	}
	if mustSucceed(t, disk.WriteAt(rig.Context(t), rig.BlockOf('n'), 0)); !startsWith(t, disk, 'n') {
		t.Error("a newer write was lost")
	}
}

// strandBlock clears the first block, and returns once the relay holds a write that fills it.
func strandBlock(t *testing.T, relay *rig.Relay, disk *host.Disk, fill byte) <-chan error {
	t.Helper()
	mustSucceed(t, disk.WriteAt(rig.Context(t), rig.BlockOf(0), 0)) // Only a connection that exists can be held.
	relay.Hold()
	ctx, cancel := context.WithCancel(rig.Context(t))
	written := make(chan error, 1)
	go func() { written <- disk.WriteAt(ctx, rig.BlockOf(fill), 0); close(written) }()
	t.Cleanup(func() { cancel(); <-written })
	rig.Eventually(t, "the write to be sent", func() bool { return relay.Holds(rig.BlockOf(fill)) })
	return written
}

func startsWith(t *testing.T, disk *host.Disk, fill byte) bool {
	t.Helper()
	found := make([]byte, 4096)
	mustSucceed(t, disk.ReadAt(rig.Context(t), found, 0))
	return bytes.Equal(found, rig.BlockOf(fill))
}

// BenchmarkVirtioStopAndStart is what a disk with four queues and an unflushed write adds to the pause of a migration.
// Each round stops it on one daemon, and starts it on the other.
func BenchmarkVirtioStopAndStart(b *testing.B) {
	s, ctx := newSite(b, "", 1), b.Context()
	volume, other := rig.Volume(s.target.VolumeIDs[0], s.target.Address), rig.StartDaemon(b, rig.Options{Pollers: 2, Supervised: true})
	source, destination := s.daemon.CreateVirtio(b, 0, volume), other.CreateVirtio(b, 0, volume)
	start := func(device *npidv1.Device) *host.Controller {
		controller, err := host.Open(ctx, device.GetPath(), host.Options{})
		mustSucceed(b, err)
		for range 4 {
			disk, err := controller.OpenDisk(ctx, 0)
			mustSucceed(b, err)
			mustSucceed(b, disk.WriteAt(ctx, make([]byte, 4096), 0))
		}
		return controller
	}
	controller := start(source)
	for b.Loop() {
		mustSucceed(b, controller.Close(ctx))
		controller = start(destination)
		source, destination = destination, source
	}
	mustSucceed(b, controller.Close(ctx))
}
