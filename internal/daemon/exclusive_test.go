package daemon_test

import (
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/qmp/qmptest"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func awaitFirstVolume(t *testing.T, r *daemontest.Rig, state npidv1.VolumeState) (v *npidv1.Volume) {
	t.Helper()
	daemontest.Eventually(t, "the volume is "+state.String(), func() bool {
		reply, err := r.Control.GetVolume(t.Context(), &npidv1.GetVolumeRequest{VolumeId: r.IDs[0].String()})
		daemontest.Must(t, err)
		v = reply.GetVolume()
		return v.GetState() == state
	})
	return v
}

func wantAttachRefused(t *testing.T, r *daemontest.Rig, spec *npidv1.VolumeSpec, code codes.Code, text string) {
	t.Helper()
	_, err := r.Control.AttachVolume(t.Context(), &npidv1.AttachVolumeRequest{Device: "pf0vf0", Volume: spec})
	wantRefusal(t, err, code, text)
}

func TestAnExclusiveVolumeMigratesAndStaysLostAtItsSource(t *testing.T) {
	source, destination := daemontest.New(t, 1), daemontest.New(t, 0)
	destination.IDs, source.Config.Volumes.Exclusive = source.IDs, true
	source.Start().Create(daemontest.Function(0), source.Volume(0))
	device := destination.Start().Create(daemontest.Function(0), nil)
	spec := source.Volume(0)
	spec.Incoming = true
	wantAttachRefused(t, destination, spec, codes.InvalidArgument, "needs exclusive")
	spec.Exclusive, spec.Incoming = new(true), false
	wantAttachRefused(t, destination, spec, codes.FailedPrecondition, awaitFirstVolume(t, source, npidv1.VolumeState_VOLUME_STATE_ONLINE).GetCard())

	spec.Incoming = true
	reply, err := destination.Control.AttachVolume(t.Context(), &npidv1.AttachVolumeRequest{Device: device.GetName(), Volume: spec})
	daemontest.Must(t, err)
	if v := reply.GetVolume(); !v.GetIncoming() || v.GetSpec().GetIncoming() {
		t.Errorf("the incoming volume is %v", v)
	}
	source.Restart()
	awaitFirstVolume(t, source, npidv1.VolumeState_VOLUME_STATE_ONLINE)
	disk, err := destination.Host(device).OpenDisk(t.Context(), 0)
	daemontest.Must(t, err)
	daemontest.Must(t, disk.WriteAt(t.Context(), make([]byte, 4096), 0))

	source.Restart()
	awaitFirstVolume(t, source, npidv1.VolumeState_VOLUME_STATE_LOST)
	wantAttachRefused(t, source, source.Volume(0), codes.FailedPrecondition, reply.GetVolume().GetCard())
	daemontest.Eventually(t, "the loss is stored", func() bool {
		state, _ := os.ReadFile(source.Config.StateDir + "/state.db")
		return strings.Contains(string(state), `"lost"`)
	})
	daemontest.Must(t, source.Target.Close())
	source.Restart()
	awaitFirstVolume(t, source, npidv1.VolumeState_VOLUME_STATE_LOST)
}

func TestHeldVolumesWaitForTheOperator(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	device := r.Create(daemontest.Function(0), r.Volume(0))
	r.Create(daemontest.Function(1), r.Volume(1))
	for _, r.Config.Volumes.Hold = range []bool{true, false} {
		r.Restart()
		if v := awaitFirstVolume(t, r, npidv1.VolumeState_VOLUME_STATE_HELD); len(v.GetPaths()) != 0 {
			t.Errorf("a held volume has connected: %v", v)
		}
	}
	wantAttachRefused(t, r, r.Volume(0), codes.FailedPrecondition, "release it")
	_, err := r.Control.DetachVolume(t.Context(), &npidv1.DetachVolumeRequest{VolumeId: r.IDs[1].String()})
	daemontest.Must(t, err)
	for range 2 {
		_, err = r.Control.ReleaseVolume(t.Context(), &npidv1.ReleaseVolumeRequest{VolumeId: r.IDs[0].String()})
		daemontest.Must(t, err)
	}
	awaitFirstVolume(t, r, npidv1.VolumeState_VOLUME_STATE_ONLINE)

	r.Options.Store = handover.NewMemory()
	r.Restart()
	disk, err := r.Host(device).OpenDisk(t.Context(), 0)
	daemontest.Must(t, err)
	r.Config.Volumes.Hold = true // It must take no disk from a host that stays attached.
	r.Restart()
	daemontest.Must(t, disk.ReadAt(t.Context(), make([]byte, 4096), 0))
}

// startRival returns a card with an exclusive volume, a check that it still has it, and another card that is not started.
func startRival(t *testing.T) (holder *daemontest.Rig, stillWrites func(), rival *daemontest.Rig) {
	t.Helper()
	holder, rival = daemontest.New(t, 2), daemontest.New(t, 0)
	rival.IDs, holder.Config.Volumes.Exclusive, rival.Config.Volumes.Exclusive = holder.IDs, true, true
	disk, err := holder.Host(holder.Start().Create(daemontest.Function(0), holder.Volume(0))).OpenDisk(t.Context(), 0)
	daemontest.Must(t, err)
	return holder, func() {
		t.Helper()
		daemontest.Must(t, disk.WriteAt(t.Context(), make([]byte, 4096), 0))
	}, rival
}

func virtioBlk() *npidv1.DeviceSpec {
	return &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: new(npidv1.VirtioBlkSpec)}}
}

func TestAHostThatOnlyReadsAnIncomingVolumeLeavesItWithItsHolder(t *testing.T) {
	holder, stillWrites, rival := startRival(t)
	spec := holder.Volume(0)
	spec.Incoming = true
	controller := rival.Host(rival.Start().Create(virtioBlk(), spec))
	disk, err := controller.OpenDisk(t.Context(), 0)
	daemontest.Must(t, err)
	daemontest.Must(t, disk.ReadAt(t.Context(), make([]byte, 4096), 0))
	daemontest.Must(t, controller.Close(t.Context()))
	stillWrites()
}

func TestATakeoverWhoseDeviceFailsLeavesTheHolderAlone(t *testing.T) {
	for name, device := range map[string]*npidv1.DeviceSpec{"NVMe": daemontest.Function(0), "virtio-blk": virtioBlk()} {
		t.Run(name, func(t *testing.T) {
			holder, stillWrites, rival := startRival(t)
			qemu := qmptest.Start(t)
			rival.Config.QMP = config.QMP{Address: qemu.Address, Buses: []config.Bus{{Name: "a"}}, Timeout: daemontest.Patience}
			spec := holder.Volume(0)
			spec.TakeOver = true
			qemu.RefusePlugs("the slot is taken")
			_, err := rival.Start().Control.CreateDevice(t.Context(), &npidv1.CreateDeviceRequest{Spec: device, Volume: spec})
			wantRefusal(t, err, codes.Internal, "the slot is taken")
			stillWrites()

			qemu.RefusePlugs("")
			rival.Create(device, spec)
			rival.Restart()
			if v := awaitFirstVolume(t, rival, npidv1.VolumeState_VOLUME_STATE_ONLINE); v.GetIncoming() {
				t.Error("the takeover was not stored")
			}
			holder.Restart()
			awaitFirstVolume(t, holder, npidv1.VolumeState_VOLUME_STATE_LOST)
		})
	}
}
