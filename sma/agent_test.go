package sma_test

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/qmp/qmptest"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	nvmftcppb "github.com/npid-project/npid/proto/sma/nvmf_tcp"
	"github.com/npid-project/npid/tcp"
)

// The numbers and types that SPDK's clients were built with.
func TestWireFormat(t *testing.T) {
	wanted := map[protoreflect.FullName]string{
		"sma.CreateDeviceRequest":             "1 volume VolumeParameters, 2 nvme DeviceParameters, 3 virtio_blk DeviceParameters, 4 nvmf_tcp DeviceParameters",
		"sma.CreateDeviceResponse":            "1 handle string",
		"sma.DeleteDeviceRequest":             "1 handle string",
		"sma.AttachVolumeRequest":             "1 volume VolumeParameters, 2 device_handle string",
		"sma.DetachVolumeRequest":             "1 volume_id bytes, 2 device_handle string",
		"sma.SetQosRequest":                   "1 device_handle string, 2 volume_id bytes, 3 maximum QosLimit",
		"sma.GetQosCapabilitiesRequest":       "1 device_type enum",
		"sma.GetQosCapabilitiesResponse":      "1 max_device_caps QosCapabilities, 2 max_volume_caps QosCapabilities",
		"sma.QosLimit":                        "1 rd_iops uint64, 2 wr_iops uint64, 3 rw_iops uint64, 4 rd_bandwidth uint64, 5 wr_bandwidth uint64, 6 rw_bandwidth uint64",
		"sma.VolumeParameters":                "1 volume_id bytes, 2 nvmf VolumeConnectionParameters, 3 crypto VolumeCryptoParameters",
		"sma.VolumeCryptoParameters":          "1 key bytes, 2 key2 bytes, 3 cipher enum, 4 tweak_mode enum",
		"sma.nvme.DeviceParameters":           "1 physical_id uint32, 2 virtual_id uint32",
		"sma.virtio_blk.DeviceParameters":     "1 physical_id uint32, 2 virtual_id uint32",
		"sma.nvmf_tcp.DeviceParameters":       "1 subnqn string, 2 adrfam string, 3 traddr string, 4 trsvcid string, 5 allow_any_host bool, 6 hosts string",
		"sma.nvmf.Address":                    "1 trtype string, 2 traddr string, 3 trsvcid string",
		"sma.nvmf.VolumeDiscoveryParameters":  "1 discovery_endpoints Address",
		"sma.nvmf.VolumeConnectionParameters": "1 subnqn string, 2 hostnqn string, 3 discovery VolumeDiscoveryParameters",
	}
	for name, want := range wanted {
		message, err := protoregistry.GlobalTypes.FindMessageByName(name)
		must(t, err)
		var got []string
		for fields := message.Descriptor().Fields(); len(got) < fields.Len(); {
			field := fields.Get(len(got))
			kind := field.Kind().String()
			if field.Message() != nil {
				kind = string(field.Message().Name())
			}
			got = append(got, fmt.Sprint(field.Number(), " ", field.Name(), " ", kind))
		}
		if strings.Join(got, ", ") != want {
			t.Errorf("%s has %v", name, got)
		}
	}
}

func TestCallsOfSPDKCSI(t *testing.T) {
	r := start(t, 1)
	volume := r.parameters(0, plaintext, func(p *smapb.VolumeParameters) { p.GetNvmf().GetDiscovery().DiscoveryEndpoints[0].Trtype = "TCP" })
	handle := r.create(nvmeDevice(0, 1, nil))
	if again := r.create(nvmeDevice(0, 1, nil)); again != handle {
		t.Errorf("the handle changed from %s to %s", handle, again)
	}
	must(t, r.attach(handle, volume))
	device := r.device(handle)
	if want := filepath.Join(r.Config.RunDir, "pf0vf1", "cntrl"); device.Path != want {
		t.Errorf("the socket is %s, not %s", device.Path, want)
	}
	controller := r.Host(device)
	namespace, err := controller.Namespace(t.Context(), 0)
	must(t, err)
	if namespace.UUID != r.id(0) || namespace.Identity.NGUID != r.id(0) {
		t.Errorf("the host sees the UUID %x and the NGUID %x", namespace.UUID, namespace.Identity.NGUID)
	}

	must(t, r.detach(handle, volume.VolumeId))
	must(t, r.detach(handle, volume.VolumeId))
	if active, err := controller.ActiveNamespaces(t.Context()); err != nil || len(active) != 0 {
		t.Errorf("after the detach the host sees %v, %v", active, err)
	}
	r.awaitDisconnected()
	must(t, r.remove(handle))
	must(t, r.remove(handle))
	r.Restart()
	if all, folders := r.snapshot(); proto.Size(all[0])+proto.Size(all[1])+len(folders) != 0 {
		t.Errorf("left behind: %v %v", all, folders)
	}
}

func TestExportKeepsToItsHostList(t *testing.T) {
	r := start(t, 1)
	only := func(host, ip string) func(*nvmftcppb.DeviceParameters) {
		return func(p *nvmftcppb.DeviceParameters) { p.AllowAnyHost, p.Hosts, p.Traddr = false, []string{host}, ip }
	}
	connect := func(host, address string) error {
		controller, err := tcp.Connect(t.Context(), tcp.Options{Address: address, SubNQN: exportNQN, HostNQN: host, AdminTimeout: daemontest.Patience})
		if err != nil {
			return err
		}
		defer controller.Close()
		if active, err := controller.ActiveNamespaces(t.Context()); err != nil || len(active) != 1 {
			t.Errorf("%s sees %v, %v", host, active, err)
		}
		return nil
	}
	handle := r.create(tcpDevice(r.parameters(0), only("nqn.first", "127.0.0.1")))
	first := r.device(handle).Spec.GetTcp().Listeners[0]
	must(t, connect("nqn.first", first))
	if connect("nqn.second", first) == nil {
		t.Error("an unlisted host connected")
	}

	r.create(tcpDevice(r.parameters(0), only("nqn.second", "127.0.0.2")))
	for range 2 {
		listeners := r.device(handle).Spec.GetTcp().Listeners
		if len(listeners) != 2 || listeners[0] != first {
			t.Fatalf("it listens on %v", listeners)
		}
		for _, address := range listeners {
			must(t, connect("nqn.second", address))
			if connect("nqn.first", address) == nil {
				t.Error("a host that left the list connected")
			}
		}
		r.Restart()
	}

	// A port stays while any device uses it.
	sharer := r.create(tcpDevice(nil, func(p *nvmftcppb.DeviceParameters) { p.Subnqn, p.Trsvcid = "nqn.sharer", endpoint(first).Trsvcid }))
	must(t, r.remove(sharer))
	must(t, connect("nqn.second", first))
}

func TestTweakModesReachTheCipher(t *testing.T) {
	pattern := make([]byte, 4096)
	for i := range pattern {
		pattern[i] = byte(i)
	}
	store := func(r rig, mode smapb.VolumeCryptoParameters_TweakMode) string {
		volume := r.parameters(0, func(p *smapb.VolumeParameters) {
			p.Crypto.Key, p.Crypto.Key2 = hex.AppendEncode(nil, pattern[:32]), hex.AppendEncode(nil, pattern[32:64])
			p.Crypto.TweakMode = mode
		})
		handle := r.create(nvmeDevice(uint32(mode), 0, volume))
		disk, err := r.Host(r.device(handle)).OpenDisk(t.Context(), 0)
		must(t, err)
		must(t, disk.WriteAt(t.Context(), pattern, 4096))
		if layout := r.volume(0).Spec.Encryption.Layout; mode != 0 && int(layout) != int(mode)+1 {
			t.Errorf("mode %d has the layout %v", mode, layout)
		}
		must(t, r.detach(handle, volume.VolumeId))
		return fmt.Sprintf("%x", sha256.Sum256(r.Target.Stored(1, 4096, 4096)))
	}
	r := start(t, 1)
	stored := map[string]bool{}
	for mode := range smapb.VolumeCryptoParameters_TweakMode(4) {
		stored[store(r, mode)] = true
	}
	const bySPDK = "29ba4f56ab93990b0cd2ca039c523d16c3b9e7f7a9f842caf4d7b09b8444db30"
	if len(stored) != 4 || stored[bySPDK] {
		t.Errorf("four modes stored %v", stored)
	}
	r.Config.Volumes.Layout = crypto.SPDKSoftware
	r.Restart()
	if got := store(r, 0); got != bySPDK {
		t.Errorf("mode 0 under the layout spdk-software stored %s", got)
	}
}

func TestQosUnitsAndSpecialValues(t *testing.T) {
	r := start(t, 1)
	volume := r.parameters(0)
	handle := r.create(nvmeDevice(0, 0, volume))
	must(t, r.setQos(handle, volume.VolumeId, &smapb.QosLimit{RdIops: 1, WrIops: 2, RwIops: 3, RdBandwidth: 4, WrBandwidth: 5, RwBandwidth: 6}))
	must(t, r.setQos(handle, nil, &smapb.QosLimit{RwIops: 7, RwBandwidth: 8}))
	must(t, r.setQos(handle, nil, &smapb.QosLimit{RwIops: math.MaxUint64, WrIops: 9}))
	r.Restart()
	ofVolume := &npidv1.Limits{
		ReadIops: proto.Uint64(1000), WriteIops: proto.Uint64(2000), TotalIops: proto.Uint64(3000),
		ReadBytesPerSecond: proto.Uint64(4 << 20), WriteBytesPerSecond: proto.Uint64(5 << 20), TotalBytesPerSecond: proto.Uint64(6 << 20),
	}
	ofDevice := &npidv1.Limits{TotalIops: proto.Uint64(7000), WriteIops: proto.Uint64(9000)}
	if !proto.Equal(r.volume(0).Limits, ofVolume) || !proto.Equal(r.device(handle).Limits, ofDevice) {
		t.Errorf("the volume has %v, and the device %v", r.volume(0).Limits, r.device(handle).Limits)
	}
	for _, kind := range []smapb.DeviceType{smapb.DeviceType_DEVICE_TYPE_NVME, smapb.DeviceType_DEVICE_TYPE_NVMF_TCP} {
		caps, err := r.SMA.GetQosCapabilities(t.Context(), &smapb.GetQosCapabilitiesRequest{DeviceType: kind})
		must(t, err)
		if got := strings.Count(caps.String(), "true"); got != 12 {
			t.Errorf("%v has %v", kind, caps)
		}
	}
}

func TestHotPlug(t *testing.T) {
	qemu, r := qmptest.Start(t), newRig(t, 1)
	r.Config.QMP = config.QMP{Address: qemu.Address, Buses: []config.Bus{{Name: "a"}, {Name: "b"}}, Timeout: daemontest.Patience, MSIX: true}
	r.Start()

	empty := r.unchanged()
	want(t, r.tryCreate(nvmeDevice(64, 0, nil)), codes.InvalidArgument, "past the last bus")
	want(t, r.tryCreate(nvmeDevice(0, 1, nil)), codes.InvalidArgument, "virtual_id")
	qemu.RefusePlugs("no such bus")
	want(t, r.tryCreate(nvmeDevice(42, 0, r.parameters(0))), codes.Internal, "no such bus")
	empty(t)
	r.awaitDisconnected()
	r.Restart()
	empty(t)

	qemu.RefusePlugs("")
	handle := r.create(nvmeDevice(42, 0, nil))
	r.create(nvmeDevice(42, 0, nil))
	plugged := qemu.Device("npid-pf42vf0")
	if plugged["bus"] != "b" || plugged["addr"] != "0xa" || !strings.Contains(fmt.Sprint(plugged["socket"]), r.device(handle).Path) {
		t.Errorf("QEMU has %v", plugged)
	}

	want(t, r.remove(handle), codes.FailedPrecondition, "qmp.unplug")
	if qemu.Device("npid-pf42vf0") == nil {
		t.Error("the device was unplugged without leave")
	}
	r.Config.QMP.Unplug = true
	r.Restart()

	qemu.HoldUnplugs(true)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	want(t, errorOf(r.SMA.DeleteDevice(ctx, &smapb.DeleteDeviceRequest{Handle: handle})), codes.DeadlineExceeded, "")
	if !exists(r.device(handle).Path) {
		t.Error("the socket went before the guest let go")
	}
	qemu.HoldUnplugs(false)
	must(t, r.remove(handle))
	if qemu.Device("npid-pf42vf0") != nil {
		t.Error("QEMU still has the device")
	}
}

func TestSilentTargetDelaysOnlyItsOwnVolume(t *testing.T) {
	r := start(t, 2)
	handle, silent := r.create(nvmeDevice(0, 0, nil)), listen(t)
	ctx, cancel := context.WithCancel(t.Context())
	slow := make(chan error)
	go func() {
		slow <- errorOf(r.SMA.AttachVolume(ctx, &smapb.AttachVolumeRequest{DeviceHandle: handle, Volume: r.parameters(0, at(silent.Addr().String()))}))
	}()
	conn, err := silent.Accept()
	must(t, err)
	defer conn.Close()

	other := r.parameters(1)
	must(t, r.attach(handle, other))
	must(t, r.setQos(handle, nil, &smapb.QosLimit{RwIops: 1}))
	must(t, r.detach(handle, other.VolumeId))
	short, cancelShort := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancelShort()
	want(t, errorOf(r.SMA.AttachVolume(short, &smapb.AttachVolumeRequest{DeviceHandle: handle, Volume: r.parameters(0)})), codes.DeadlineExceeded, "")

	cancel()
	want(t, <-slow, codes.Canceled, "")
	must(t, r.attach(handle, r.parameters(0)))
}

func TestRacingCallsAgree(t *testing.T) {
	const volumes, devices = 4, 3
	r := start(t, volumes)
	var racing sync.WaitGroup
	for caller := range uint64(8) {
		racing.Go(func() {
			random := rand.New(rand.NewPCG(1, caller))
			for range 60 {
				id, volume := random.Uint32N(devices), r.parameters(random.IntN(volumes))
				handle := fmt.Sprintf("nvme:pf%dvf0", id)
				err := []func() error{
					func() error { return r.tryCreate(nvmeDevice(id, 0, volume)) },
					func() error { return r.attach(handle, volume) },
					func() error { return r.detach(handle, volume.VolumeId) },
					func() error { return r.detach(handle, volume.VolumeId) },
					func() error { return r.remove(handle) },
					func() error { return r.setQos(handle, nil, &smapb.QosLimit{RdIops: caller}) },
					func() error { return errorOf(r.Control.GetStats(t.Context(), &npidv1.GetStatsRequest{})) },
					func() error { return errorOf(r.Control.GetStatus(t.Context(), &npidv1.GetStatusRequest{})) },
				}[random.IntN(8)]()
				if !slices.Contains([]codes.Code{codes.OK, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition}, status.Code(err)) {
					t.Error(err)
				}
			}
		})
	}
	racing.Wait()
	asBefore := r.unchanged()
	r.Restart()
	asBefore(t)
}
