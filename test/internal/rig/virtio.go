package rig

import (
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// CreateVirtio makes a virtio-blk device with its volume.
func (d *Daemon) CreateVirtio(t testing.TB, id int, volume *npidv1.VolumeSpec) *npidv1.Device {
	t.Helper()
	virtio := &npidv1.VirtioBlkSpec{PhysicalId: uint32(id), MaxQueues: 4}
	reply, err := d.Control.CreateDevice(Context(t), &npidv1.CreateDeviceRequest{
		Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: virtio}}, Volume: volume,
	})
	must(t, err)
	return reply.GetDevice()
}
