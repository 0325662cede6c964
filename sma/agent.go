package sma

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"

	"github.com/google/uuid"

	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	nvmfpb "github.com/npid-project/npid/proto/sma/nvmf"
	nvmftcppb "github.com/npid-project/npid/proto/sma/nvmf_tcp"
)

// agent is the SMA service. It checks SMA's own fields, so that errors name them, and translates.
type agent struct {
	smapb.UnimplementedStorageManagementAgentServer
	model *Model
}

const noVirtioBlk = "npid has no virtio-blk devices; use nvme or nvmf_tcp"

func (a *agent) CreateDevice(ctx context.Context, r *smapb.CreateDeviceRequest) (*smapb.CreateDeviceResponse, error) {
	spec, err := a.deviceSpec(r)
	var wanted *attachment
	if err == nil && r.Volume != nil {
		wanted, err = a.attachment(r.Volume)
	}
	if err != nil {
		return nil, err
	}
	d, err := a.model.createDevice(ctx, spec, wanted)
	if err != nil {
		return nil, err
	}
	return &smapb.CreateDeviceResponse{Handle: handleOf(d.name)}, nil
}

func (a *agent) DeleteDevice(ctx context.Context, r *smapb.DeleteDeviceRequest) (*smapb.DeleteDeviceResponse, error) {
	name, err := parseHandle("handle", r.Handle)
	if err != nil {
		return nil, err
	}
	return &smapb.DeleteDeviceResponse{}, a.model.deleteDevice(ctx, name)
}

func (a *agent) AttachVolume(ctx context.Context, r *smapb.AttachVolumeRequest) (*smapb.AttachVolumeResponse, error) {
	wanted, err := a.attachment(r.Volume)
	if err != nil {
		return nil, err
	}
	name, err := parseHandle("device_handle", r.DeviceHandle)
	if err != nil {
		return nil, err
	}
	_, err = a.model.attach(ctx, name, wanted)
	return &smapb.AttachVolumeResponse{}, err
}

func (a *agent) DetachVolume(ctx context.Context, r *smapb.DetachVolumeRequest) (*smapb.DetachVolumeResponse, error) {
	name, handleErr := parseHandle("device_handle", r.DeviceHandle)
	id, idErr := idFromBytes("volume_id", r.VolumeId)
	if err := cmp.Or(handleErr, idErr); err != nil {
		return nil, err
	}
	return &smapb.DetachVolumeResponse{}, a.model.detach(ctx, id, name)
}

func (a *agent) SetQos(ctx context.Context, r *smapb.SetQosRequest) (*smapb.SetQosResponse, error) {
	name, err := parseHandle("device_handle", r.DeviceHandle)
	var id uuid.UUID
	if err == nil && len(r.VolumeId) > 0 {
		id, err = idFromBytes("volume_id", r.VolumeId)
	}
	scale := func(field string, value, unit uint64) *uint64 {
		if value == math.MaxUint64 {
			return nil
		}
		if value > math.MaxUint64/unit {
			err = cmp.Or(err, invalid("maximum."+field, "%d is too large; 0 means no limit", value))
		}
		return new(value * unit)
	}
	const kilo, mebi = 1000, 1 << 20
	change := &npidv1.Limits{
		ReadIops:            scale("rd_iops", r.Maximum.GetRdIops(), kilo),
		WriteIops:           scale("wr_iops", r.Maximum.GetWrIops(), kilo),
		TotalIops:           scale("rw_iops", r.Maximum.GetRwIops(), kilo),
		ReadBytesPerSecond:  scale("rd_bandwidth", r.Maximum.GetRdBandwidth(), mebi),
		WriteBytesPerSecond: scale("wr_bandwidth", r.Maximum.GetWrBandwidth(), mebi),
		TotalBytesPerSecond: scale("rw_bandwidth", r.Maximum.GetRwBandwidth(), mebi),
	}
	if err == nil {
		_, err = a.model.setLimits(ctx, name, id, change)
	}
	return &smapb.SetQosResponse{}, err
}

func (*agent) GetQosCapabilities(_ context.Context, r *smapb.GetQosCapabilitiesRequest) (*smapb.GetQosCapabilitiesResponse, error) {
	switch r.DeviceType {
	case smapb.DeviceType_DEVICE_TYPE_NVME, smapb.DeviceType_DEVICE_TYPE_NVMF_TCP:
		all := &smapb.GetQosCapabilitiesResponse_QosCapabilities{
			RdIops: true, WrIops: true, RwIops: true, RdBandwidth: true, WrBandwidth: true, RwBandwidth: true,
		}
		return &smapb.GetQosCapabilitiesResponse{MaxDeviceCaps: all, MaxVolumeCaps: all}, nil
	case smapb.DeviceType_DEVICE_TYPE_VIRTIO_BLK:
		return nil, invalid("device_type", noVirtioBlk)
	}
	return nil, invalid("device_type", "want DEVICE_TYPE_NVME or DEVICE_TYPE_NVMF_TCP")
}

func (a *agent) deviceSpec(r *smapb.CreateDeviceRequest) (*npidv1.DeviceSpec, error) {
	switch params := r.Params.(type) {
	case *smapb.CreateDeviceRequest_Nvme:
		return a.model.pcieSpec("nvme", &npidv1.PcieSpec{PhysicalId: params.Nvme.GetPhysicalId(), VirtualId: params.Nvme.GetVirtualId()})
	case *smapb.CreateDeviceRequest_NvmfTcp:
		return exportSpec(params.NvmfTcp)
	case *smapb.CreateDeviceRequest_VirtioBlk:
		return nil, invalid("virtio_blk", noVirtioBlk)
	}
	return nil, invalid("params", "want nvme or nvmf_tcp")
}

func exportSpec(p *nvmftcppb.DeviceParameters) (*npidv1.DeviceSpec, error) {
	address, err := parseTransportAddress("nvmf_tcp", p.GetTraddr(), p.GetTrsvcid())
	if err != nil {
		return nil, err
	}
	family := "ipv6"
	if address.Addr().Is4() {
		family = "ipv4"
	}
	if p.Adrfam != "" && !strings.EqualFold(p.Adrfam, family) {
		return nil, invalid("nvmf_tcp.adrfam", "traddr is an %s address", family)
	}
	return tcpSpec("nvmf_tcp", &npidv1.TcpSpec{
		Subnqn: p.Subnqn, Listeners: []string{address.String()}, AllowAnyHost: p.AllowAnyHost, Hosts: p.Hosts,
	})
}

func parseTransportAddress(field, traddr, trsvcid string) (netip.AddrPort, error) {
	ip, err := netip.ParseAddr(strings.Trim(traddr, "[]"))
	if err != nil {
		return netip.AddrPort{}, invalid(field+".traddr", "%.64q is not an IP address", traddr)
	}
	port, err := strconv.ParseUint(trsvcid, 10, 16)
	if err != nil {
		return netip.AddrPort{}, invalid(field+".trsvcid", "%.64q is not a port number", trsvcid)
	}
	return netip.AddrPortFrom(ip, uint16(port)), nil
}

func idFromBytes(field string, bytes []byte) (uuid.UUID, error) {
	id, err := uuid.FromBytes(bytes)
	switch {
	case err != nil:
		return id, invalid(field, "want the 16 bytes of a UUID, not %d", len(bytes))
	case id == uuid.Nil:
		return id, invalid(field, "is all zeroes")
	}
	return id, nil
}

func (a *agent) attachment(p *smapb.VolumeParameters) (*attachment, error) {
	if p == nil {
		return nil, invalid("volume", "is missing")
	}
	id, idErr := idFromBytes("volume.volume_id", p.VolumeId)
	connection, connectionErr := connectionOf(p.GetNvmf())
	encryption, encryptionErr := encryptionOf(p.Crypto)
	if err := cmp.Or(idErr, connectionErr, encryptionErr); err != nil {
		return nil, err
	}
	wanted, err := a.model.newAttachment(&npidv1.VolumeSpec{Id: id.String(), Connection: connection, Encryption: encryption})
	if err != nil {
		return nil, err
	}
	wanted.viaSMA = true
	return wanted, nil
}

func connectionOf(p *nvmfpb.VolumeConnectionParameters) (*npidv1.Connection, error) {
	connection := &npidv1.Connection{Subnqn: p.GetSubnqn(), Hostnqn: p.GetHostnqn()}
	for i, endpoint := range p.GetDiscovery().GetDiscoveryEndpoints() {
		field := fmt.Sprintf("volume.nvmf.discovery.discovery_endpoints[%d]", i)
		address, err := parseTransportAddress(field, endpoint.Traddr, cmp.Or(endpoint.Trsvcid, discoveryPort))
		switch {
		case err != nil:
			return nil, err
		case address.Port() == 0:
			return nil, invalid(field+".trsvcid", "is 0")
		case !strings.EqualFold(endpoint.Trtype, "tcp"):
			return nil, invalid(field+".trtype", "want tcp, not %.16q", endpoint.Trtype)
		}
		connection.Discovery = append(connection.Discovery, address.String())
	}
	return connection, checkNQNs("volume.nvmf", connection.Hostnqn, connection.Subnqn)
}

func encryptionOf(p *smapb.VolumeCryptoParameters) (*npidv1.Encryption, error) {
	const field = "volume.crypto"
	switch {
	case p == nil:
		return nil, nil
	case p.Cipher == smapb.VolumeCryptoParameters_AES_CBC:
		return nil, invalid(field+".cipher", "npid has no AES_CBC, which is also what an omitted cipher means; use AES_XTS")
	case p.Cipher != smapb.VolumeCryptoParameters_AES_XTS:
		return nil, invalid(field+".cipher", "%d is unknown; use AES_XTS", p.Cipher)
	case smapb.VolumeCryptoParameters_TweakMode_name[int32(p.TweakMode)] == "":
		return nil, invalid(field+".tweak_mode", "%d is unknown", p.TweakMode)
	}
	encryption := &npidv1.Encryption{Key: &npidv1.Key{Key: string(p.Key), Key2: string(p.Key2)}}
	// Mode 0 is left to the configuration, since SPDK's engines disagree on what it means.
	if p.TweakMode != smapb.VolumeCryptoParameters_TWEAK_MODE_SIMPLE_LBA {
		encryption.Layout = enumFor(layouts, crypto.Layout(p.TweakMode))
	}
	_, err := parseKey(field, store.Secrets{Key: encryption.Key.Key, Key2: encryption.Key.Key2})
	return encryption, err
}
