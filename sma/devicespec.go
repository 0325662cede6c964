package sma

import (
	"cmp"
	"math"
	"net/netip"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	maxFunctionID = math.MaxUint16
	maxListeners  = 16
	maxHosts      = 256
)

var (
	transportNames = map[npidv1.Transport]string{
		npidv1.Transport_TRANSPORT_VFIO_USER: config.TransportVFIOUser,
		npidv1.Transport_TRANSPORT_WINDOW:    config.TransportWindow,
	}
	doorbellNames = map[npidv1.Doorbells]string{
		npidv1.Doorbells_DOORBELLS_AUTO:    "auto",
		npidv1.Doorbells_DOORBELLS_TRAPPED: "trapped",
		npidv1.Doorbells_DOORBELLS_MAPPED:  "mapped",
	}
)

// enumFor looks a table up backwards.
func enumFor[E, V comparable](table map[E]V, value V) (none E) {
	for enum, other := range table {
		if other == value {
			return enum
		}
	}
	return none
}

// known reports whether enum is unspecified or in table.
func known[E ~int32, V any](table map[E]V, enum E) bool {
	_, ok := table[enum]
	return ok || enum == 0
}

// pcieSpec checks a request's function. Errors name its fields under field.
func (m *Model) pcieSpec(field string, pcie *npidv1.PcieSpec) (*npidv1.DeviceSpec, error) {
	spec := &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: pcie}}
	viaQEMU := m.qemu != nil && m.withDefaults(spec).GetPcie().Transport == npidv1.Transport_TRANSPORT_VFIO_USER
	switch {
	case pcie.PhysicalId > maxFunctionID:
		return nil, invalid(field+".physical_id", "the highest is %d", maxFunctionID)
	case pcie.VirtualId > maxFunctionID:
		return nil, invalid(field+".virtual_id", "the highest is %d", maxFunctionID)
	case viaQEMU && pcie.VirtualId != 0:
		return nil, invalid(field+".virtual_id", "must be 0, since devices are plugged into QEMU's slots")
	case viaQEMU && int(pcie.PhysicalId) >= m.qemu.Slots():
		return nil, invalid(field+".physical_id", "%d is past the last bus; qmp.buses has %d slots", pcie.PhysicalId, m.qemu.Slots())
	case pcie.MaxQueues > npi.MaxQueues:
		return nil, invalid(field+".max_queues", "the most is %d", npi.MaxQueues)
	case !known(transportNames, pcie.Transport):
		return nil, invalid(field+".transport", "%d is unknown", pcie.Transport)
	case !known(doorbellNames, pcie.Doorbells):
		return nil, invalid(field+".doorbells", "%d is unknown", pcie.Doorbells)
	}
	return spec, nil
}

// tcpSpec checks a request's subsystem, and gives each of its addresses one spelling.
func tcpSpec(field string, tcp *npidv1.TcpSpec) (*npidv1.DeviceSpec, error) {
	switch err := nvmf.CheckNQN(tcp.Subnqn); {
	case err != nil:
		return nil, invalid(field+".subnqn", "%v", err)
	case tcp.Subnqn == nvme.DiscoveryNQN:
		return nil, invalid(field+".subnqn", "that is the discovery service's name")
	case len(tcp.Listeners) == 0 || len(tcp.Listeners) > maxListeners:
		return nil, invalid(field+".listeners", "want 1 to %d", maxListeners)
	case len(tcp.Hosts) > maxHosts:
		return nil, invalid(field+".hosts", "the most is %d", maxHosts)
	}
	for _, host := range tcp.Hosts {
		if err := nvmf.CheckNQN(host); err != nil {
			return nil, invalid(field+".hosts", "%v", err)
		}
	}
	checked := &npidv1.TcpSpec{Subnqn: tcp.Subnqn, AllowAnyHost: tcp.AllowAnyHost, Hosts: slices.Compact(slices.Sorted(slices.Values(tcp.Hosts)))}
	for _, text := range tcp.Listeners {
		address, err := netip.ParseAddrPort(text)
		if err != nil {
			return nil, invalid(field+".listeners", "%.64q is not ip:port", text)
		}
		checked.Listeners = addListeners(checked.Listeners, []string{netip.AddrPortFrom(address.Addr().Unmap(), address.Port()).String()})
	}
	return &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Tcp{Tcp: checked}}, nil
}

func (m *Model) withDefaults(spec *npidv1.DeviceSpec) *npidv1.DeviceSpec {
	spec = proto.CloneOf(spec)
	if pcie, defaults := spec.GetPcie(), m.config.Devices; pcie != nil {
		pcie.Transport = cmp.Or(pcie.Transport, enumFor(transportNames, defaults.Transport))
		pcie.Doorbells = cmp.Or(pcie.Doorbells, enumFor(doorbellNames, defaults.Doorbells))
		pcie.MaxQueues = cmp.Or(pcie.MaxQueues, uint32(defaults.MaxQueues))
	}
	return spec
}

// merge returns a device's spec after it is created again. A function cannot
// change under its host. A subsystem takes the new hosts, and gains listeners.
func merge(present, wanted *npidv1.DeviceSpec) (*npidv1.DeviceSpec, error) {
	if have, want := present.GetPcie(), wanted.GetPcie(); have != nil {
		if cmp.Or(want.Transport, have.Transport) != have.Transport ||
			cmp.Or(want.Doorbells, have.Doorbells) != have.Doorbells ||
			cmp.Or(want.MaxQueues, have.MaxQueues) != have.MaxQueues {
			return nil, status.Errorf(codes.AlreadyExists, "device %s has another transport, max_queues or doorbells; delete it to change them", nameOf(present))
		}
		return present, nil
	}
	merged := proto.CloneOf(wanted)
	tcp := merged.GetTcp()
	if tcp.Listeners = addListeners(slices.Clone(present.GetTcp().Listeners), tcp.Listeners); len(tcp.Listeners) > maxListeners {
		return nil, status.Errorf(codes.ResourceExhausted, "device %s has its limit of %d listeners", tcp.Subnqn, maxListeners)
	}
	return merged, nil
}
