package sma_test

import (
	"bytes"
	"math"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	smapb "github.com/npid-project/npid/proto/sma"
	nvmftcppb "github.com/npid-project/npid/proto/sma/nvmf_tcp"
	virtioblkpb "github.com/npid-project/npid/proto/sma/virtio_blk"
)

// Every call here is refused, or repeats what is done. So none may change anything, in memory or on disk.
func TestOutcomes(t *testing.T) {
	const encrypted, plain, free = 0, 1, 2
	r := start(t, 3)
	drive, empty, export := r.create(nvmeDevice(0, 0, r.parameters(encrypted))), r.create(nvmeDevice(1, 0, nil)), r.create(tcpDevice(nil))
	must(t, r.attach(drive, r.parameters(plain, plaintext)))
	attachedID, freeID := r.parameters(encrypted).VolumeId, r.parameters(free).VolumeId
	const absentDrive, absentExport, foreign = "nvme:pf9vf0", "nvmf-tcp:nqn.2026-01.example:absent", "scsi:sma-0"
	dead, taken := hangingUp(t), endpoint(listen(t).Addr().String())

	type (
		volume = smapb.VolumeParameters
		cipher = smapb.VolumeCryptoParameters
		subsys = nvmftcppb.DeviceParameters
	)
	create := func(request *smapb.CreateDeviceRequest) func() error {
		return func() error { return r.tryCreate(request) }
	}
	remove := func(handle string) func() error { return func() error { return r.remove(handle) } }
	attach := func(handle string, index int, edits ...edit) func() error {
		return func() error { return r.attach(handle, r.parameters(index, edits...)) }
	}
	keyed := func(index int, edit func(*cipher)) func() error {
		return attach(drive, index, func(v *volume) { edit(v.Crypto) })
	}
	detach := func(handle string, id []byte) func() error { return func() error { return r.detach(handle, id) } }
	qos := func(handle string, id []byte, iops uint64) func() error {
		return func() error { return r.setQos(handle, id, &smapb.QosLimit{RwIops: iops}) }
	}
	capabilities := func(kind smapb.DeviceType) func() error {
		return func() error {
			return errorOf(r.SMA.GetQosCapabilities(t.Context(), &smapb.GetQosCapabilitiesRequest{DeviceType: kind}))
		}
	}
	unknownID := func(v *volume) { v.VolumeId = bytes.Repeat([]byte{7}, 16) }
	virtio := &smapb.CreateDeviceRequest{Params: &smapb.CreateDeviceRequest_VirtioBlk{VirtioBlk: &virtioblkpb.DeviceParameters{VirtualId: 1}}}

	outcomes := []struct {
		name  string
		call  func() error
		code  codes.Code
		words string
	}{
		{"create again", create(nvmeDevice(0, 0, nil)), codes.OK, ""},
		{"create again with its volume", create(nvmeDevice(0, 0, r.parameters(encrypted))), codes.OK, ""},
		{"create export again", create(tcpDevice(nil)), codes.OK, ""},
		{"create without params", create(&smapb.CreateDeviceRequest{}), codes.InvalidArgument, "params"},
		{"create a virtual virtio-blk function", create(virtio), codes.InvalidArgument, "virtual_id"},
		{"create physical_id too high", create(nvmeDevice(1<<16, 0, nil)), codes.InvalidArgument, "nvme.physical_id"},
		{"create virtual_id too high", create(nvmeDevice(0, 1<<16, nil)), codes.InvalidArgument, "nvme.virtual_id"},
		{"create with another's volume", create(nvmeDevice(2, 0, r.parameters(encrypted))), codes.AlreadyExists, "pf0vf0"},
		{"create export with another's volume", create(tcpDevice(r.parameters(encrypted))), codes.AlreadyExists, "pf0vf0"},
		{"create with a missing volume", create(nvmeDevice(2, 0, r.parameters(free, unknownID))), codes.NotFound, "07070707"},
		{"create export with a bad name", create(tcpDevice(nil, func(p *subsys) { p.Subnqn = "disk" })), codes.InvalidArgument, "nvmf_tcp.subnqn"},
		{"create export with a bad host", create(tcpDevice(nil, func(p *subsys) { p.Hosts = []string{""} })), codes.InvalidArgument, "nvmf_tcp.hosts"},
		{"create export with a bad port", create(tcpDevice(nil, func(p *subsys) { p.Trsvcid = "65536" })), codes.InvalidArgument, "nvmf_tcp.trsvcid"},
		{"create export in the wrong family", create(tcpDevice(nil, func(p *subsys) { p.Adrfam = "IPv6" })), codes.InvalidArgument, "nvmf_tcp.adrfam"},
		{"create export on a taken port", create(tcpDevice(r.parameters(free), func(p *subsys) { p.Subnqn, p.Trsvcid = "nqn.other", taken.Trsvcid })), codes.Internal, "in use"},
		{"add a taken port to an export", create(tcpDevice(nil, func(p *subsys) { p.AllowAnyHost, p.Trsvcid = false, taken.Trsvcid })), codes.Internal, "in use"},

		{"delete absent", remove(absentDrive), codes.OK, ""},
		{"delete absent export", remove(absentExport), codes.OK, ""},
		{"delete a path", remove("nvme:../run/pf1vf0"), codes.OK, ""},
		{"delete under the wrong prefix", remove("nvmf-tcp:pf1vf0"), codes.OK, ""},
		{"delete with volumes", remove(drive), codes.FailedPrecondition, "detach"},
		{"delete unknown prefix", remove(foreign), codes.NotFound, "handle"},

		{"attach unknown prefix", attach(foreign, free), codes.NotFound, "device_handle"},
		{"attach to absent", attach(absentDrive, free), codes.NotFound, "pf9vf0"},
		{"attach to absent export", attach(absentExport, free), codes.NotFound, "absent"},
		{"attach nothing", func() error { return r.attach(drive, nil) }, codes.InvalidArgument, "volume"},
		{"attach id as text", attach(drive, free, func(v *volume) { v.VolumeId = []byte(r.id(free).String()) }), codes.InvalidArgument, "volume.volume_id"},
		{"attach zero id", attach(drive, free, func(v *volume) { clear(v.VolumeId) }), codes.InvalidArgument, "volume.volume_id"},
		{"attach by host name", attach(drive, free, at("localhost:1")), codes.InvalidArgument, "[0].traddr"},
		{"attach over RDMA", attach(drive, free, func(v *volume) { v.GetNvmf().GetDiscovery().DiscoveryEndpoints[0].Trtype = "rdma" }), codes.InvalidArgument, "[0].trtype"},
		{"attach with a bad hostnqn", attach(drive, free, func(v *volume) { v.GetNvmf().Hostnqn = "me" }), codes.InvalidArgument, "volume.nvmf.hostnqn"},
		{"attach with discovery down", attach(drive, free, at(dead)), codes.Internal, dead},
		{"attach a missing volume", attach(drive, free, unknownID), codes.NotFound, "07070707"},
		{"attach with no connection", attach(drive, free, func(v *volume) { v.ConnectionParams = nil }), codes.NotFound, "where"},
		{"attach in the wrong subsystem", attach(drive, free, func(v *volume) { v.GetNvmf().Subnqn = "nqn.other" }), codes.InvalidArgument, "nqn.other"},
		{"attach with CBC", keyed(free, func(c *cipher) { c.Cipher = 0 }), codes.InvalidArgument, "AES_CBC"},
		{"attach with an unknown cipher", keyed(free, func(c *cipher) { c.Cipher = 8 }), codes.InvalidArgument, "crypto.cipher"},
		{"attach with an unknown tweak mode", keyed(free, func(c *cipher) { c.TweakMode = 4 }), codes.InvalidArgument, "crypto.tweak_mode"},
		{"attach with a raw key", keyed(free, func(c *cipher) { c.Key = bytes.Repeat([]byte{0xfe}, 32) }), codes.InvalidArgument, "crypto.key:"},
		{"attach with bad hex", keyed(free, func(c *cipher) { c.Key[3] = 'g' }), codes.InvalidArgument, "crypto.key:"},
		{"attach with a short key", keyed(free, func(c *cipher) { c.Key = c.Key[:48] }), codes.InvalidArgument, "crypto.key:"},
		{"attach with unequal lengths", keyed(free, func(c *cipher) { c.Key = c.Key[:32] }), codes.InvalidArgument, "key2"},
		{"attach without key2", keyed(free, func(c *cipher) { c.Key2 = nil }), codes.InvalidArgument, "crypto.key2"},
		{"attach with equal keys", keyed(free, func(c *cipher) { c.Key2 = c.Key }), codes.InvalidArgument, "key2"},

		{"attach again", attach(drive, encrypted), codes.OK, ""},
		{"attach again in upper case with a newline", keyed(encrypted, func(c *cipher) { c.Key = []byte(strings.ToUpper(daemontest.Key) + "\r\n") }), codes.OK, ""},
		{"attach again with other NQNs", attach(drive, encrypted, func(v *volume) { v.GetNvmf().Hostnqn, v.GetNvmf().Subnqn = "nqn.a", "nqn.b" }), codes.OK, ""},
		{"attach again with no connection", attach(drive, encrypted, func(v *volume) { v.ConnectionParams = nil }), codes.OK, ""},
		{"attach again with another key", keyed(encrypted, func(c *cipher) { c.Key = []byte(otherKey) }), codes.InvalidArgument, "key"},
		{"attach again with another key2", keyed(encrypted, func(c *cipher) { c.Key2 = []byte(otherKey) }), codes.InvalidArgument, "key2"},
		{"attach again with the keys swapped", keyed(encrypted, func(c *cipher) { c.Key, c.Key2 = c.Key2, c.Key }), codes.InvalidArgument, "key2"},
		{"attach again without key2", keyed(encrypted, func(c *cipher) { c.Key2 = nil }), codes.InvalidArgument, "key2"},
		{"attach again with another cipher", keyed(encrypted, func(c *cipher) { c.Cipher = 0 }), codes.InvalidArgument, "cipher"},
		{"attach again with another tweak mode", keyed(encrypted, func(c *cipher) { c.TweakMode = 1 }), codes.InvalidArgument, "tweak"},
		{"attach again without crypto", attach(drive, encrypted, plaintext), codes.InvalidArgument, "no key"},
		{"attach again with crypto", attach(drive, plain), codes.InvalidArgument, "without encryption"},
		{"attach to a second device", attach(empty, encrypted), codes.AlreadyExists, "pf0vf0"},

		{"detach from the wrong device", detach(empty, attachedID), codes.OK, ""},
		{"detach from absent", detach(absentDrive, attachedID), codes.OK, ""},
		{"detach from a bare prefix", detach("nvme:", attachedID), codes.OK, ""},
		{"detach from a bare export prefix", detach("nvmf-tcp:", attachedID), codes.OK, ""},
		{"detach what is not attached", detach(drive, freeID), codes.OK, ""},
		{"detach what is not exported", detach(export, freeID), codes.OK, ""},
		{"detach a malformed id", detach(export, []byte{1}), codes.InvalidArgument, "volume_id"},
		{"detach unknown prefix", detach(foreign, attachedID), codes.NotFound, "device_handle"},

		{"limit unknown prefix", qos(foreign, attachedID, 1), codes.NotFound, "device_handle"},
		{"limit a malformed id", qos(drive, []byte{1}, 1), codes.InvalidArgument, "volume_id"},
		{"limit on the wrong device", qos(empty, attachedID, 1), codes.InvalidArgument, "pf0vf0"},
		{"limit an unknown volume", qos(drive, freeID, 1), codes.NotFound, "not attached"},
		{"limit on absent", qos(absentDrive, attachedID, 1), codes.NotFound, "pf9vf0"},
		{"limit absent export", qos(absentExport, nil, 1), codes.NotFound, "absent"},
		{"limit that overflows", qos(drive, attachedID, math.MaxUint64-1), codes.InvalidArgument, "maximum.rw_iops"},

		{"capabilities of no type", capabilities(0), codes.InvalidArgument, "device_type"},
		{"capabilities of an unknown type", capabilities(9), codes.InvalidArgument, "device_type"},
		{"capabilities of virtio-blk", capabilities(smapb.DeviceType_DEVICE_TYPE_VIRTIO_BLK), codes.OK, ""},
	}

	disk, err := r.Host(r.device(drive)).OpenDisk(t.Context(), 1)
	must(t, err)
	written, read := bytes.Repeat([]byte("kept"), 1024), make([]byte, 4096)
	must(t, disk.WriteAt(t.Context(), written, 4096))
	fromTheStart := r.unchanged()
	for _, outcome := range outcomes {
		t.Run(outcome.name, func(t *testing.T) {
			defer r.unchanged()(t)
			want(t, outcome.call(), outcome.code, outcome.words)
		})
	}
	must(t, disk.ReadAt(t.Context(), read, 4096))
	if !bytes.Equal(read, written) || !exists(r.device(drive).Path) || !exists(r.device(empty).Path) {
		t.Error("a device was disturbed")
	}
	r.Restart()
	fromTheStart(t)
	must(t, r.attach(empty, r.parameters(free)))
}
