package daemon_test

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/poller"
)

// cachingDevice claims a write cache, and counts its flushes.
type cachingDevice struct {
	bdev.Device
	flushes atomic.Int32
}

func (d *cachingDevice) Info() bdev.Info {
	info := d.Device.Info()
	info.WriteCache = true
	return info
}

func (d *cachingDevice) Open(p *poller.Poller) bdev.Channel {
	return &cachingChannel{d.Device.Open(p), d}
}

type cachingChannel struct {
	bdev.Channel
	device *cachingDevice
}

func (c *cachingChannel) Submit(r *bdev.Request) {
	if r.Op == bdev.OpFlush {
		c.device.flushes.Add(1)
	}
	c.Channel.Submit(r)
}

// writeToACache starts the daemon, and leaves one write unflushed in a subsystem of its own.
func writeToACache(t *testing.T, r *daemontest.Rig) (*host.Disk, *cachingDevice, *nvmf.Subsystem) {
	memory, err := bdev.NewMemory(4096, 1)
	must(t, err)
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: r.Target.NQN() + "-caching"})
	must(t, err)
	device := &cachingDevice{Device: memory}
	r.IDs = []uuid.UUID{uuid.New()}
	must(t, subsystem.AddNamespace(1, r.IDs[0], device))
	must(t, r.Target.Server.AddSubsystem(subsystem, tcptarget.Access{AnyHost: true}))
	disk, err := r.Host(r.Start().Create(daemontest.Function(0), r.Volume(0))).OpenDisk(t.Context(), 0)
	must(t, err)
	must(t, disk.WriteAt(t.Context(), make([]byte, 4096), 0))
	return disk, device, subsystem
}

func TestFlushIntervalReachesTheTarget(t *testing.T) {
	r := daemontest.New(t, 0)
	r.Config.Volumes.FlushInterval = time.Millisecond
	_, device, _ := writeToACache(t, r)
	daemontest.Eventually(t, "the target is flushed", func() bool { return device.flushes.Load() > 0 })
}

// loseCache ends the daemon's connections to the subsystem of writeToACache.
func loseCache(t *testing.T, r *daemontest.Rig, subsystem *nvmf.Subsystem) {
	must(t, r.Target.Server.RemoveSubsystem(subsystem.NQN()))
	daemontest.Eventually(t, "the loss is counted", func() bool {
		_, text := get(t, r, "/metrics")
		_, rest, _ := strings.Cut(text, "\nnpid_volume_unflushed_losses_total{")
		line, _, _ := strings.Cut(rest, "\n")
		return strings.HasSuffix(line, " 1")
	})
	must(t, r.Target.Server.AddSubsystem(subsystem, tcptarget.Access{AnyHost: true}))
}

func TestFlushFailsAfterALossOnlyIfConfigured(t *testing.T) {
	for _, fails := range []bool{false, true} {
		r := daemontest.New(t, 0)
		r.Config.Volumes.FlushInterval, r.Config.Volumes.FailFlushAfterLoss = 0, fails
		disk, _, subsystem := writeToACache(t, r)
		loseCache(t, r, subsystem)
		err := disk.Flush(t.Context())
		if refusal, _ := errors.AsType[nvme.StatusError](err); fails && refusal.Status.Code() != nvme.WriteFault || !fails && err != nil {
			t.Errorf("with fail_flush_after_loss %v, the flush gave %v", fails, err)
		}
		must(t, disk.Flush(t.Context()))
	}
}

func TestAFlushThatIsDueToFailDoesSoOnceAcrossRestarts(t *testing.T) {
	r := daemontest.New(t, 0)
	r.Config.Volumes.FlushInterval, r.Config.Volumes.FailFlushAfterLoss, r.Options.Store = 0, true, handover.NewMemory()
	disk, _, subsystem := writeToACache(t, r)
	loseCache(t, r, subsystem)
	r.Restart()
	r.Restart()
	if refusal, _ := errors.AsType[nvme.StatusError](disk.Flush(t.Context())); refusal.Status.Code() != nvme.WriteFault {
		t.Errorf("the flush gave %v", refusal)
	}
	must(t, disk.WriteAt(t.Context(), make([]byte, 4096), 0)) // The restart's own disconnect is no loss.
	r.Restart()
	must(t, disk.Flush(t.Context()))
}
