package restart

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func expectRefusal(t *testing.T, what string, err error, code codes.Code, reason string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(err.Error(), reason) {
		t.Errorf("%s gave %v", what, err)
	}
}

func TestStaleKeyStaysUnusedAfterARestart(t *testing.T) {
	s, id, _ := newLUKSSite(t, 1<<20, npidv1.KeyStorage_KEY_STORAGE_WRAPPED)
	other := rig.StartDaemon(t, rig.Options{})
	other.Attach(t, other.CreateDevice(t, rig.Function(0)), rig.LUKSVolume(id, s.target.Address, false))
	other.Rekey(t, id, nil)
	other.AwaitJob(t, id)
	for _, replace := range []func(testing.TB){s.daemon.UpgradeCold, s.daemon.Restart, s.daemon.Crash} {
		replace(t)
		rig.Eventually(t, "a warning", func() bool { return len(s.daemon.Describe(t, id).GetWarnings()) > 0 })
	}
	to := rig.Volume(s.target.VolumeIDs[1], s.target.Address)
	_, err := s.daemon.Control.MoveVolume(rig.Context(t), &npidv1.MoveVolumeRequest{VolumeId: id, Destination: to})
	expectRefusal(t, "a move", err, codes.FailedPrecondition, "header")
}

// No host replays the writes of a rekey, so no write fence covers them.
func TestDetachOutlastsTheWritesOfACrashedRekey(t *testing.T) {
	const fenceTime = 4 * time.Second // longer than a step gets to end by itself
	target := rig.StartTargetSized(t, luksHeaderBytes+1<<20)
	daemon := rig.StartDaemon(t, rig.Options{Supervised: true, Config: "fabric: {defaults: {fence_time: 4s}}"})
	id, device := target.VolumeIDs[0], daemon.CreateDevice(t, rig.Function(0))
	daemon.Attach(t, device, rig.LUKSVolume(id, target.Address, true))
	controller, err := host.Open(rig.Context(t), device.GetPath(), host.Options{})
	mustSucceed(t, err)
	defer controller.Abandon()
	daemon.Rekey(t, id, new(uint64(1)))
	crashed := time.Now()
	daemon.Crash(t)
	daemon.Detach(t, id)
	if took := time.Since(crashed); took < fenceTime {
		t.Errorf("the detach ended %v after the crash", took)
	}
}

func TestVirtioBlkVolumesHaveNoJobs(t *testing.T) {
	s, id, _ := newLUKSSite(t, 1<<20, npidv1.KeyStorage_KEY_STORAGE_WRAPPED)
	s.daemon.Rekey(t, id, new(uint64(1)))
	// This is how the destination of a migration would get the volume.
	other, spec := rig.StartDaemon(t, rig.Options{}), rig.LUKSVolume(id, s.target.Address, false)
	spec.Encryption.Luks2.ResumeRekey = true
	_, err := other.Control.CreateDevice(rig.Context(t), &npidv1.CreateDeviceRequest{
		Spec:   &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: &npidv1.VirtioBlkSpec{PhysicalId: 1}}},
		Volume: spec,
	})
	expectRefusal(t, "an attach in a rekey", err, codes.FailedPrecondition, "virtio-blk")

	s.daemon.Detach(t, id)
	second := s.target.VolumeIDs[1]
	s.daemon.CreateVirtio(t, 1, rig.LUKSVolume(second, s.target.Address, true))
	_, err = s.daemon.Control.MoveVolume(rig.Context(t), &npidv1.MoveVolumeRequest{VolumeId: second, Destination: rig.Volume(id, s.target.Address)})
	expectRefusal(t, "a move", err, codes.FailedPrecondition, "virtio-blk")
	_, err = s.daemon.Control.RekeyVolume(rig.Context(t), &npidv1.RekeyVolumeRequest{VolumeId: second, Passphrases: [][]byte{rig.Passphrase}})
	expectRefusal(t, "a rekey", err, codes.FailedPrecondition, "virtio-blk")
}

func TestAnotherDaemonsRekeyGoesOnOnlyIfAskedFor(t *testing.T) {
	s, id, device := newLUKSSite(t, 1<<20, npidv1.KeyStorage_KEY_STORAGE_NONE)
	data, spec := fill(t, device, 1<<20), rig.LUKSVolume(id, s.target.Address, false)
	s.daemon.UpgradeCold(t) // which locks the volume
	other := rig.StartDaemon(t, rig.Options{})
	other.Attach(t, other.CreateDevice(t, rig.Function(0)), spec)
	other.Rekey(t, id, new(uint64(1)))

	_, err := s.daemon.Control.UnlockVolume(rig.Context(t), &npidv1.UnlockVolumeRequest{VolumeId: id, Passphrase: rig.Passphrase})
	expectRefusal(t, "an unlock", err, codes.FailedPrecondition, "has changed")
	s.daemon.Detach(t, id)
	_, err = s.daemon.Control.AttachVolume(rig.Context(t), &npidv1.AttachVolumeRequest{Device: device.GetName(), Volume: spec})
	expectRefusal(t, "an attach", err, codes.FailedPrecondition, "--resume-rekey")

	other.Detach(t, id)
	spec.Encryption.Luks2.ResumeRekey = true
	s.daemon.Attach(t, device, spec)
	s.daemon.AwaitJob(t, id)
	expectData(t, device, data, 0)
}

func TestDestinationOfALockedVolumeCannotBeAttached(t *testing.T) {
	s, id, device := newLUKSSite(t, 1<<20, npidv1.KeyStorage_KEY_STORAGE_NONE)
	destination := rig.Volume(s.target.VolumeIDs[1], s.target.Address)
	s.daemon.Move(t, id, destination, new(uint64(1)))
	s.daemon.UpgradeCold(t)
	_, err := s.daemon.Control.AttachVolume(rig.Context(t), &npidv1.AttachVolumeRequest{Device: device.GetName(), Volume: destination})
	expectRefusal(t, "the attach", err, codes.AlreadyExists, "destination")
}

func TestMoveDoesNotSwitchToAnotherKeysHeader(t *testing.T) {
	s, id, _ := newLUKSSite(t, 1<<20, npidv1.KeyStorage_KEY_STORAGE_WRAPPED)
	to := s.target.VolumeIDs[1]
	s.daemon.Move(t, id, rig.LUKSVolume(to, s.target.Address, true), new(uint64(1)))
	other := rig.StartDaemon(t, rig.Options{})
	other.Attach(t, other.CreateDevice(t, rig.Function(0)), rig.LUKSVolume(to, s.target.Address, false))
	other.Rekey(t, to, nil)
	other.AwaitJob(t, to)
	_, err := s.daemon.Control.UpdateJob(rig.Context(t), &npidv1.UpdateJobRequest{VolumeId: id, BytesPerSecond: new(uint64(0))})
	mustSucceed(t, err)
	var job *npidv1.Job
	rig.Eventually(t, "the move to end or fail", func() bool {
		job = s.daemon.Describe(t, id).GetJob()
		return job == nil || job.GetLastError() != ""
	})
	if !strings.Contains(job.GetLastError(), "header") {
		t.Errorf("the move is at %v, though no passphrase would open the copy", job)
	}
}
