package sma_test

import (
	"bytes"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/qmp/qmptest"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	virtioblkpb "github.com/npid-project/npid/proto/sma/virtio_blk"
)

func virtioDevice(physical uint32, volume *smapb.VolumeParameters) *smapb.CreateDeviceRequest {
	return &smapb.CreateDeviceRequest{
		Volume: volume, Params: &smapb.CreateDeviceRequest_VirtioBlk{VirtioBlk: &virtioblkpb.DeviceParameters{PhysicalId: physical}},
	}
}

func TestAVolumeWrittenThroughNVMeReadsBackThroughVirtio(t *testing.T) {
	r, ctx, data := newRig(t, 2), t.Context(), bytes.Repeat([]byte("virtio, "), 40000)
	r.Options.Store = handover.NewMemory()
	r.Start()
	drive, id := r.create(nvmeDevice(0, 0, r.parameters(0))), r.id(0)
	disk, err := r.Host(r.device(drive)).OpenDisk(ctx, 0)
	must(t, err)
	must(t, disk.WriteAt(ctx, data, 1000))
	must(t, r.detach(drive, id[:]))

	handle := r.create(virtioDevice(0, r.parameters(0)))
	controller := r.Host(r.device(handle))
	disk, err = controller.OpenDisk(ctx, 0)
	must(t, err)
	r.Restart()
	must(t, disk.WriteZeroes(ctx, 8192, 8192))
	must(t, disk.WriteThrough(ctx, data[:100], 1000))
	must(t, disk.Deallocate(ctx, 1<<19, 8192))
	clear(data[8192-1000:][:8192])
	back := make([]byte, len(data))
	if must(t, disk.ReadAt(ctx, back, 1000)); !bytes.Equal(back, data) {
		t.Error("it reads other data")
	}
	if d := r.device("virtio0"); d.State != npidv1.DeviceState_DEVICE_STATE_ACTIVE || d.Queues != 1 || d.Handle != "virtio_blk:sma-0" {
		t.Errorf("the device is %v", d)
	}

	want(t, r.attach(handle, r.parameters(1)), codes.ResourceExhausted, "limit of 1")
	must(t, r.detach(handle, id[:]))
	if disk.ReadAt(ctx, back, 0) == nil {
		t.Error("a detached volume can be read")
	}
	want(t, r.attach(handle, r.parameters(1)), codes.FailedPrecondition, "unplug it")
	controller.Abandon()
	daemontest.Eventually(t, "the host to go", func() bool { return r.device(handle).State == npidv1.DeviceState_DEVICE_STATE_WAITING })
	must(t, r.attach(handle, r.parameters(1)))
}

func TestVirtioIsPluggedWithItsVolumeAndReleasedWithIt(t *testing.T) {
	qemu, r := qmptest.Start(t), newRig(t, 1)
	r.Config.QMP = config.QMP{Address: qemu.Address, Buses: []config.Bus{{Name: "a"}}, Timeout: daemontest.Patience}
	r.Start()
	unchanged := r.unchanged()
	qemu.RefusePlugs("the slot is taken")
	want(t, r.tryCreate(virtioDevice(3, r.parameters(0))), codes.Internal, "the slot is taken")
	unchanged(t)

	qemu.RefusePlugs("")
	handle := r.create(virtioDevice(3, nil))
	if qemu.Device("npid-virtio3") != nil {
		t.Error("QEMU has a device with no disk")
	}
	must(t, r.attach(handle, r.parameters(0)))
	if plugged := qemu.Device("npid-virtio3"); plugged["driver"] != "vhost-user-blk-pci" || plugged["addr"] != "0x3" {
		t.Errorf("QEMU has %v", plugged)
	}
	must(t, r.setQos(handle, nil, &smapb.QosLimit{RwIops: 10}))
	r.Restart()
	must(t, r.remove(handle))
	if unchanged(t); qemu.Device("npid-virtio3") != nil {
		t.Error("QEMU still has the device")
	}
}
