package sma

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/google/uuid"

	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	nvmfpb "github.com/npid-project/npid/proto/sma/nvmf"
	nvmftcppb "github.com/npid-project/npid/proto/sma/nvmf_tcp"
)

func (a *agent) deviceSpec(r *smapb.CreateDeviceRequest) (*model.DeviceRequest, error) {
	switch params := r.Params.(type) {
	case *smapb.CreateDeviceRequest_Nvme:
		return a.model.PCIeDevice("nvme", &npidv1.PcieSpec{PhysicalId: params.Nvme.GetPhysicalId(), VirtualId: params.Nvme.GetVirtualId()})
	case *smapb.CreateDeviceRequest_NvmfTcp:
		return exportSpec(params.NvmfTcp)
	case *smapb.CreateDeviceRequest_VirtioBlk:
		if params.VirtioBlk.GetVirtualId() != 0 {
			return nil, model.Invalidf("virtio_blk.virtual_id", "must be 0")
		}
		return a.model.VirtioDevice("virtio_blk", &npidv1.VirtioBlkSpec{PhysicalId: params.VirtioBlk.GetPhysicalId()})
	}
	return nil, model.Invalidf("params", "want nvme, virtio_blk or nvmf_tcp")
}

func exportSpec(p *nvmftcppb.DeviceParameters) (*model.DeviceRequest, error) {
	address, err := parseTransportAddress("nvmf_tcp", p.GetTraddr(), p.GetTrsvcid())
	if err != nil {
		return nil, err
	}
	family := "ipv6"
	if address.Addr().Is4() {
		family = "ipv4"
	}
	if p.Adrfam != "" && !strings.EqualFold(p.Adrfam, family) {
		return nil, model.Invalidf("nvmf_tcp.adrfam", "traddr is an %s address", family)
	}
	return model.TCPDevice("nvmf_tcp", &npidv1.TcpSpec{
		Subnqn: p.Subnqn, Listeners: []string{address.String()}, AllowAnyHost: p.AllowAnyHost, Hosts: p.Hosts,
	})
}

func parseTransportAddress(field, traddr, trsvcid string) (netip.AddrPort, error) {
	ip, err := netip.ParseAddr(strings.Trim(traddr, "[]"))
	if err != nil {
		return netip.AddrPort{}, model.Invalidf(field+".traddr", "%.64q is not an IP address", traddr)
	}
	port, err := strconv.ParseUint(trsvcid, 10, 16)
	if err != nil {
		return netip.AddrPort{}, model.Invalidf(field+".trsvcid", "%.64q is not a port number", trsvcid)
	}
	return netip.AddrPortFrom(ip, uint16(port)), nil
}

func idFromBytes(field string, bytes []byte) (uuid.UUID, error) {
	id, err := uuid.FromBytes(bytes)
	switch {
	case err != nil:
		return id, model.Invalidf(field, "want the 16 bytes of a UUID, not %d", len(bytes))
	case id == uuid.Nil:
		return id, model.Invalidf(field, "is all zeroes")
	}
	return id, nil
}

func (a *agent) attachment(p *smapb.VolumeParameters) (*model.Attachment, error) {
	if p == nil {
		return nil, model.Invalidf("volume", "is missing")
	}
	id, idErr := idFromBytes("volume.volume_id", p.VolumeId)
	connection, connectionErr := connectionOf(p.GetNvmf())
	encryption, encryptionErr := encryptionOf(p.Crypto)
	if err := cmp.Or(idErr, connectionErr, encryptionErr); err != nil {
		return nil, err
	}
	wanted, err := a.model.NewAttachment(&npidv1.VolumeSpec{Id: id.String(), Connection: connection, Encryption: encryption})
	if err != nil {
		return nil, err
	}
	wanted.KeepSettings = true // SMA's clients expect a repeat to succeed.
	return wanted, nil
}

func connectionOf(p *nvmfpb.VolumeConnectionParameters) (*npidv1.Connection, error) {
	connection := &npidv1.Connection{Subnqn: p.GetSubnqn(), Hostnqn: p.GetHostnqn()}
	for i, endpoint := range p.GetDiscovery().GetDiscoveryEndpoints() {
		field := fmt.Sprintf("volume.nvmf.discovery.discovery_endpoints[%d]", i)
		address, err := parseTransportAddress(field, endpoint.Traddr, cmp.Or(endpoint.Trsvcid, model.DiscoveryPort))
		switch {
		case err != nil:
			return nil, err
		case address.Port() == 0:
			return nil, model.Invalidf(field+".trsvcid", "is 0")
		case !strings.EqualFold(endpoint.Trtype, "tcp"):
			return nil, model.Invalidf(field+".trtype", "want tcp, not %.16q", endpoint.Trtype)
		}
		connection.Discovery = append(connection.Discovery, address.String())
	}
	return connection, model.CheckNQNs("volume.nvmf", connection.Hostnqn, connection.Subnqn)
}

func encryptionOf(p *smapb.VolumeCryptoParameters) (*npidv1.Encryption, error) {
	const field = "volume.crypto"
	switch {
	case p == nil:
		return nil, nil
	case p.Cipher == smapb.VolumeCryptoParameters_AES_CBC:
		return nil, model.Invalidf(field+".cipher", "npid has no AES_CBC, which is also what an omitted cipher means; use AES_XTS")
	case p.Cipher != smapb.VolumeCryptoParameters_AES_XTS:
		return nil, model.Invalidf(field+".cipher", "%d is unknown; use AES_XTS", p.Cipher)
	case smapb.VolumeCryptoParameters_TweakMode_name[int32(p.TweakMode)] == "":
		return nil, model.Invalidf(field+".tweak_mode", "%d is unknown", p.TweakMode)
	}
	encryption := &npidv1.Encryption{Key: &npidv1.Key{Key: string(p.Key), Key2: string(p.Key2)}}
	// Mode 0 is left to the configuration, since SPDK's engines disagree on what it means.
	if p.TweakMode != smapb.VolumeCryptoParameters_TWEAK_MODE_SIMPLE_LBA {
		encryption.Layout = model.TweakLayout(crypto.Layout(p.TweakMode))
	}
	return encryption, model.CheckKey(field, encryption.Key)
}
