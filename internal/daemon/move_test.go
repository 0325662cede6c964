package daemon_test

import (
	"errors"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// moveFirstVolume returns after the switch.
func moveFirstVolume(t *testing.T, r *daemontest.Rig, to *npidv1.VolumeSpec) (v *npidv1.Volume) {
	t.Helper()
	_, err := r.Control.MoveVolume(t.Context(), &npidv1.MoveVolumeRequest{VolumeId: r.IDs[0].String(), Destination: to, BytesPerSecond: new(uint64(0))})
	must(t, err)
	daemontest.Eventually(t, "the move ends", func() bool {
		v = awaitFirstVolume(t, r, npidv1.VolumeState_VOLUME_STATE_ONLINE)
		return v.GetJob() == nil
	})
	return v
}

func TestTheHostHearsOnceOfALossBeforeAMove(t *testing.T) {
	for _, heardBefore := range []bool{false, true} {
		r := daemontest.New(t, 1)
		r.Config.Volumes.FlushInterval, r.Config.Volumes.FailFlushAfterLoss = 0, true
		to := r.Volume(0)
		disk, _, subsystem := writeToACache(t, r)
		loseCache(t, r, subsystem)
		if !heardBefore {
			moveFirstVolume(t, r, to)
		}
		err := disk.Flush(t.Context())
		if refusal, _ := errors.AsType[nvme.StatusError](err); refusal.Status.Code() != nvme.WriteFault {
			t.Errorf("the first flush after the loss gave %v", err)
		}
		if heardBefore {
			moveFirstVolume(t, r, to)
		}
		must(t, disk.Flush(t.Context()))
	}
}

func TestAMoveDoesNotMakeAReadOnlyVolumeExclusive(t *testing.T) {
	r := daemontest.New(t, 2)
	r.Config.Volumes.Exclusive = true
	spec, to := r.Volume(0), r.Volume(1)
	spec.ReadOnly = true
	r.Start().Create(daemontest.Function(0), spec)
	if moved := moveFirstVolume(t, r, to).GetSpec(); moved.GetExclusive() || !moved.GetReadOnly() {
		t.Errorf("the moved volume is %v", moved)
	}
	back := r.Volume(0)
	back.Exclusive = new(true)
	_, err := r.Control.MoveVolume(t.Context(), &npidv1.MoveVolumeRequest{VolumeId: spec.GetId(), Destination: back})
	wantRefusal(t, err, codes.InvalidArgument, "read-only")
}
