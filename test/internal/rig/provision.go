package rig

import (
	"net"
	"testing"

	"github.com/google/uuid"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	nvmfpb "github.com/npid-project/npid/proto/sma/nvmf"
)

// The AES-256-XTS key of every volume that a rig attaches.
const (
	Key  = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
	Key2 = "202122232425262728292a2b2c2d2e2f303132333435363738393a3b3c3d3e3f"
)

// Function describes a physical function with the daemon's defaults.
func Function(id int) *npidv1.PcieSpec { return &npidv1.PcieSpec{PhysicalId: uint32(id)} }

// Volume describes an encrypted volume that is found by discovery.
func Volume(id string, discovery ...string) *npidv1.VolumeSpec {
	return &npidv1.VolumeSpec{
		Id:         id,
		Connection: &npidv1.Connection{Discovery: discovery},
		Encryption: &npidv1.Encryption{Key: &npidv1.Key{Key: Key, Key2: Key2}},
	}
}

// CreateDevice makes a PCIe function.
func (d *Daemon) CreateDevice(t testing.TB, function *npidv1.PcieSpec) *npidv1.Device {
	t.Helper()
	reply, err := d.Control.CreateDevice(Context(t), &npidv1.CreateDeviceRequest{
		Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: function}},
	})
	must(t, err)
	return reply.GetDevice()
}

// Attach adds a volume to a device.
func (d *Daemon) Attach(t testing.TB, device *npidv1.Device, volume *npidv1.VolumeSpec) {
	t.Helper()
	_, err := d.Control.AttachVolume(Context(t), &npidv1.AttachVolumeRequest{Device: device.GetName(), Volume: volume})
	must(t, err)
}

// AttachOverSMA adds an encrypted volume to a device, as an orchestrator written for SPDK would.
func (d *Daemon) AttachOverSMA(t testing.TB, device *npidv1.Device, volumeID, discovery string) {
	t.Helper()
	id := uuid.MustParse(volumeID)
	ip, port, err := net.SplitHostPort(discovery)
	must(t, err)
	_, err = d.SMA.AttachVolume(Context(t), &smapb.AttachVolumeRequest{
		DeviceHandle: device.GetHandle(),
		Volume: &smapb.VolumeParameters{
			VolumeId: id[:],
			ConnectionParams: &smapb.VolumeParameters_Nvmf{Nvmf: &nvmfpb.VolumeConnectionParameters{
				ConnectionParams: &nvmfpb.VolumeConnectionParameters_Discovery{Discovery: &nvmfpb.VolumeDiscoveryParameters{
					DiscoveryEndpoints: []*nvmfpb.Address{{Trtype: "TCP", Traddr: ip, Trsvcid: port}},
				}},
			}},
			Crypto: &smapb.VolumeCryptoParameters{Key: []byte(Key), Key2: []byte(Key2), Cipher: smapb.VolumeCryptoParameters_AES_XTS},
		},
	})
	must(t, err)
}

// Detach removes a volume from its device.
func (d *Daemon) Detach(t testing.TB, volumeID string) {
	t.Helper()
	_, err := d.Control.DetachVolume(Context(t), &npidv1.DetachVolumeRequest{VolumeId: volumeID})
	must(t, err)
}

// Describe returns a volume's present state.
func (d *Daemon) Describe(t testing.TB, volumeID string) *npidv1.Volume {
	t.Helper()
	reply, err := d.Control.GetVolume(Context(t), &npidv1.GetVolumeRequest{VolumeId: volumeID})
	must(t, err)
	return reply.GetVolume()
}
