//go:build compat

package compat

import (
	"errors"
	"testing"

	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// The host identified the controller before the upgrade, and never resets it.
func TestRollbackFailsACopyInFlightAndKeepsTheDisk(t *testing.T) {
	first := rig.Releases[0]
	s := newSite(t, first, rig.Options{Release: first, Supervised: true, Config: shortFence}, 4096)
	id, device := s.target.VolumeIDs[0], s.daemon.CreateDevice(t, rig.Function(0))
	s.daemon.Attach(t, device, rig.Volume(id, s.target.Address))
	disk := rig.OpenDisk(t, device.GetPath())
	must(t, disk.WriteAt(rig.Context(t), []byte("kept"), 0))
	copyBlocks := func(blocks uint16) error {
		_, err := disk.Do(rig.Context(t), disk.Command(nvme.OpCopy, 1024, 1), nvme.Marshal(&nvme.CopyRange{NLB: blocks - 1}))
		return err
	}

	s.daemon.Upgrade(t)
	must(t, copyBlocks(1))
	_, err := s.daemon.Control.SetLimits(rig.Context(t), &npidv1.SetLimitsRequest{VolumeId: id, Limits: &npidv1.Limits{WriteIops: new(uint64(1))}})
	must(t, err)
	copied := make(chan error, 1)
	go func() { copied <- copyBlocks(1024) }()
	rig.Eventually(t, "the copy to be throttled", func() bool {
		stats, err := s.daemon.Control.GetStats(rig.Context(t), &npidv1.GetStatsRequest{})
		return err == nil && stats.GetVolumes()[0].GetThrottled() > 0
	})
	s.daemon.Install(t, first, s.daemon.Restart)
	if failed, _ := errors.AsType[nvme.StatusError](<-copied); failed.Status.Code() != nvme.InvalidOpcode {
		t.Errorf("the copy ended with %v", failed.Status)
	}
	for _, offset := range []int64{0, 1024 * 4096} {
		found := make([]byte, 4)
		if must(t, disk.ReadAt(rig.Context(t), found, offset)); string(found) != "kept" {
			t.Errorf("found %q at %d", found, offset)
		}
	}
}
