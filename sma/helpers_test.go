package sma_test

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	nvmepb "github.com/npid-project/npid/proto/sma/nvme"
	nvmfpb "github.com/npid-project/npid/proto/sma/nvmf"
	nvmftcppb "github.com/npid-project/npid/proto/sma/nvmf_tcp"
)

var (
	must       = daemontest.Must
	eventually = daemontest.Eventually
	function   = daemontest.Function
	otherKey   = strings.Repeat("5a", 32)
)

const exportNQN = "nqn.2026-01.example:export"

// rig adds short forms of the calls.
type rig struct {
	*daemontest.Rig
	t *testing.T
}

func newRig(t *testing.T, volumes int) rig { return rig{daemontest.New(t, volumes), t} }

func start(t *testing.T, volumes int) rig {
	r := newRig(t, volumes)
	r.Start()
	return r
}

func (r rig) id(index int) uuid.UUID { return r.IDs[index] }

func endpoint(address string) *nvmfpb.Address {
	host, port, _ := net.SplitHostPort(address)
	return &nvmfpb.Address{Trtype: "tcp", Traddr: host, Trsvcid: port}
}

type edit = func(*smapb.VolumeParameters)

// parameters describes one of the target's volumes to SMA, encrypted.
func (r rig) parameters(index int, edits ...edit) *smapb.VolumeParameters {
	id := r.id(index)
	discovery := &nvmfpb.VolumeDiscoveryParameters{DiscoveryEndpoints: []*nvmfpb.Address{endpoint(r.Target.Address())}}
	p := &smapb.VolumeParameters{
		VolumeId: id[:],
		ConnectionParams: &smapb.VolumeParameters_Nvmf{Nvmf: &nvmfpb.VolumeConnectionParameters{
			ConnectionParams: &nvmfpb.VolumeConnectionParameters_Discovery{Discovery: discovery},
		}},
		Crypto: &smapb.VolumeCryptoParameters{
			Key: []byte(daemontest.Key), Key2: []byte(daemontest.Key2), Cipher: smapb.VolumeCryptoParameters_AES_XTS,
		},
	}
	for _, edit := range edits {
		edit(p)
	}
	return p
}

func plaintext(p *smapb.VolumeParameters) { p.Crypto = nil }

func at(address string) edit {
	return func(p *smapb.VolumeParameters) { p.GetNvmf().GetDiscovery().DiscoveryEndpoints[0] = endpoint(address) }
}

func nvmeDevice(physical, virtual uint32, volume *smapb.VolumeParameters) *smapb.CreateDeviceRequest {
	return &smapb.CreateDeviceRequest{
		Volume: volume, Params: &smapb.CreateDeviceRequest_Nvme{Nvme: &nvmepb.DeviceParameters{PhysicalId: physical, VirtualId: virtual}},
	}
}

func tcpDevice(volume *smapb.VolumeParameters, edits ...func(*nvmftcppb.DeviceParameters)) *smapb.CreateDeviceRequest {
	p := &nvmftcppb.DeviceParameters{Subnqn: exportNQN, Adrfam: "ipv4", Traddr: "127.0.0.1", Trsvcid: "0", AllowAnyHost: true}
	for _, edit := range edits {
		edit(p)
	}
	return &smapb.CreateDeviceRequest{Volume: volume, Params: &smapb.CreateDeviceRequest_NvmfTcp{NvmfTcp: p}}
}

func (r rig) tryCreate(request *smapb.CreateDeviceRequest) error {
	return errorOf(r.SMA.CreateDevice(r.t.Context(), request))
}

func (r rig) create(request *smapb.CreateDeviceRequest) (handle string) {
	r.t.Helper()
	response, err := r.SMA.CreateDevice(r.t.Context(), request)
	must(r.t, err)
	return response.Handle
}

func (r rig) remove(handle string) error {
	return errorOf(r.SMA.DeleteDevice(r.t.Context(), &smapb.DeleteDeviceRequest{Handle: handle}))
}

func (r rig) attach(handle string, volume *smapb.VolumeParameters) error {
	return errorOf(r.SMA.AttachVolume(r.t.Context(), &smapb.AttachVolumeRequest{DeviceHandle: handle, Volume: volume}))
}

func (r rig) detach(handle string, id []byte) error {
	return errorOf(r.SMA.DetachVolume(r.t.Context(), &smapb.DetachVolumeRequest{DeviceHandle: handle, VolumeId: id}))
}

func (r rig) setQos(handle string, id []byte, maximum *smapb.QosLimit) error {
	return errorOf(r.SMA.SetQos(r.t.Context(), &smapb.SetQosRequest{DeviceHandle: handle, VolumeId: id, Maximum: maximum}))
}

func (r rig) attachSpec(device string, spec *npidv1.VolumeSpec) error {
	return errorOf(r.Control.AttachVolume(r.t.Context(), &npidv1.AttachVolumeRequest{Device: device, Volume: spec}))
}

func (r rig) device(name string) *npidv1.Device {
	r.t.Helper()
	response, err := r.Control.GetDevice(r.t.Context(), &npidv1.GetDeviceRequest{Device: name})
	must(r.t, err)
	return response.Device
}

func (r rig) volume(index int) *npidv1.Volume {
	r.t.Helper()
	response, err := r.Control.GetVolume(r.t.Context(), &npidv1.GetVolumeRequest{VolumeId: r.id(index).String()})
	must(r.t, err)
	return response.Volume
}

func (r rig) awaitState(index int, state npidv1.VolumeState) {
	r.t.Helper()
	eventually(r.t, "the volume is "+state.String(), func() bool { return r.volume(index).State == state })
}

// snapshot is all that a call could change, without what changes by itself.
func (r rig) snapshot() (all []proto.Message, folders []string) {
	r.t.Helper()
	devices, err := r.Control.ListDevices(r.t.Context(), &npidv1.ListDevicesRequest{})
	must(r.t, err)
	volumes, err := r.Control.ListVolumes(r.t.Context(), &npidv1.ListVolumesRequest{})
	must(r.t, err)
	for _, d := range devices.Devices {
		d.State, d.Queues = 0, 0
	}
	for _, v := range volumes.Volumes {
		v.State, v.LastError, v.Paths, v.Discovery = 0, "", nil, nil
	}
	folders, err = filepath.Glob(filepath.Join(r.Config.RunDir, "pf*"))
	must(r.t, err)
	return []proto.Message{devices, volumes}, folders
}

// unchanged returns a function that fails a test if the snapshot is no longer as it is now.
func (r rig) unchanged() func(*testing.T) {
	r.t.Helper()
	before, foldersBefore := r.snapshot()
	return func(t *testing.T) {
		t.Helper()
		after, foldersAfter := r.snapshot()
		if !proto.Equal(before[0], after[0]) || !proto.Equal(before[1], after[1]) || len(foldersBefore) != len(foldersAfter) {
			t.Errorf("the state changed from\n%v %v to\n%v %v", before, foldersBefore, after, foldersAfter)
		}
	}
}

func (r rig) awaitDisconnected() {
	r.t.Helper()
	eventually(r.t, "the target has no host", func() bool { return len(r.Target.Server.Hosts(r.Target.NQN())) == 0 })
}

func errorOf[T any](_ T, err error) error { return err }

func want(t *testing.T, err error, code codes.Code, words string) {
	t.Helper()
	if got := status.Convert(err); got.Code() != code || !strings.Contains(got.Message(), words) {
		t.Errorf("got %v %q, want %v with %q", got.Code(), got.Message(), code, words)
	}
}

// listen opens a port that accepts nothing, so that a client there waits.
func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

// hangingUp returns the address of a port that closes each connection at once.
func hangingUp(t *testing.T) string {
	listener := listen(t)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			conn.Close()
		}
	}()
	return listener.Addr().String()
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
