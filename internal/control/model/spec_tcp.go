package model

import (
	"net/netip"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	maxListeners = 16
	maxHosts     = 256
)

// TCPDevice checks a request's subsystem, and gives each of its addresses one spelling.
func TCPDevice(field string, tcp *npidv1.TcpSpec) (*DeviceRequest, error) {
	switch err := nvmf.CheckNQN(tcp.Subnqn); {
	case err != nil:
		return nil, Invalidf(field+".subnqn", "%v", err)
	case tcp.Subnqn == nvme.DiscoveryNQN:
		return nil, Invalidf(field+".subnqn", "that is the discovery service's name")
	case len(tcp.Listeners) == 0 || len(tcp.Listeners) > maxListeners:
		return nil, Invalidf(field+".listeners", "want 1 to %d", maxListeners)
	case len(tcp.Hosts) > maxHosts:
		return nil, Invalidf(field+".hosts", "the most is %d", maxHosts)
	}
	for _, host := range tcp.Hosts {
		if err := nvmf.CheckNQN(host); err != nil {
			return nil, Invalidf(field+".hosts", "%v", err)
		}
	}
	checked := &npidv1.TcpSpec{Subnqn: tcp.Subnqn, AllowAnyHost: tcp.AllowAnyHost, Hosts: slices.Compact(slices.Sorted(slices.Values(tcp.Hosts)))}
	for _, text := range tcp.Listeners {
		address, err := netip.ParseAddrPort(text)
		if err != nil {
			return nil, Invalidf(field+".listeners", "%.64q is not ip:port", text)
		}
		checked.Listeners = addListeners(checked.Listeners, []string{netip.AddrPortFrom(address.Addr().Unmap(), address.Port()).String()})
	}
	return &DeviceRequest{NQN: tcp.Subnqn, name: tcp.Subnqn, spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Tcp{Tcp: checked}}}, nil
}

// mergeTCP takes the new hosts, and adds the new listeners.
func mergeTCP(present, wanted *npidv1.DeviceSpec) (*npidv1.DeviceSpec, error) {
	merged := proto.CloneOf(wanted)
	tcp := merged.GetTcp()
	if tcp.Listeners = addListeners(slices.Clone(present.GetTcp().Listeners), tcp.Listeners); len(tcp.Listeners) > maxListeners {
		return nil, Errorf(Exhausted, "device %s has its limit of %d listeners", tcp.Subnqn, maxListeners)
	}
	return merged, nil
}

// addListeners appends those that are new. Port 0 is content with any port of its address.
func addListeners(present, wanted []string) []string {
	for _, text := range wanted {
		address := netip.MustParseAddrPort(text)
		if !slices.ContainsFunc(present, func(other string) bool {
			return other == text || address.Port() == 0 && netip.MustParseAddrPort(other).Addr() == address.Addr()
		}) {
			present = append(present, text)
		}
	}
	return present
}
