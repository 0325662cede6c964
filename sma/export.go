package sma

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// tcpTarget serves the devices that hosts reach over NVMe/TCP. Those with one address share its port.
type tcpTarget struct {
	server *tcptarget.Server

	mu    sync.Mutex
	ports map[string]*tcptarget.Port // by address
	users map[*tcptarget.Port]int
}

func (t *tcpTarget) close() { t.server.Close() }

// acquire opens or shares a port for each address, or for none.
func (t *tcpTarget) acquire(addresses []string) (ports []*tcptarget.Port, err error) {
	t.mu.Lock()
	for _, address := range addresses {
		port := t.ports[address]
		if port == nil {
			if port, err = t.server.Listen(address); err != nil {
				break
			}
			t.ports[port.Addr().String()] = port
		}
		t.users[port]++
		ports = append(ports, port)
	}
	t.mu.Unlock()
	if err != nil {
		t.release(ports)
		return nil, err
	}
	return ports, nil
}

func (t *tcpTarget) release(ports []*tcptarget.Port) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, port := range ports {
		if t.users[port]--; t.users[port] == 0 {
			delete(t.users, port)
			delete(t.ports, port.Addr().String())
			port.Close()
		}
	}
}

// tcpExport is the frontend of one such device.
type tcpExport struct {
	target *tcpTarget
	nqn    string
	ports  []*tcptarget.Port
}

func (t *tcpTarget) export(subsystem *nvmf.Subsystem, spec *npidv1.DeviceSpec) (frontend, *npidv1.DeviceSpec, error) {
	ports, err := t.acquire(spec.GetTcp().Listeners)
	if err != nil {
		return nil, nil, err
	}
	if err := t.server.AddSubsystem(subsystem, accessOf(spec, ports)); err != nil {
		t.release(ports)
		return nil, nil, err
	}
	return &tcpExport{t, subsystem.NQN(), ports}, withPorts(spec, ports), nil
}

// prepare opens spec's ports. Hosts see no change until finish keeps it.
func (e *tcpExport) prepare(spec *npidv1.DeviceSpec) (_ *npidv1.DeviceSpec, finish func(keep bool), err error) {
	ports, err := e.target.acquire(spec.GetTcp().Listeners)
	if err != nil {
		return nil, nil, status.Error(codes.Internal, err.Error())
	}
	return withPorts(spec, ports), func(keep bool) {
		if keep {
			_ = e.target.server.SetAccess(e.nqn, accessOf(spec, ports)) // It fails only for a subsystem that is not served.
			e.ports, ports = ports, e.ports
		}
		e.target.release(ports)
	}, nil
}

func accessOf(spec *npidv1.DeviceSpec, ports []*tcptarget.Port) tcptarget.Access {
	return tcptarget.Access{AnyHost: spec.GetTcp().AllowAnyHost, Hosts: spec.GetTcp().Hosts, Ports: ports}
}

// withPorts replaces port 0 by the one that it got, which is then the device's for good.
func withPorts(spec *npidv1.DeviceSpec, ports []*tcptarget.Port) *npidv1.DeviceSpec {
	spec = proto.CloneOf(spec)
	for i, port := range ports {
		spec.GetTcp().Listeners[i] = port.Addr().String()
	}
	return spec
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

func (e *tcpExport) Status() npi.Status {
	connected := len(e.target.server.Hosts(e.nqn)) > 0
	return npi.Status{Attached: connected, Ready: connected}
}

func (e *tcpExport) Close() error {
	defer e.target.release(e.ports)
	return e.target.server.RemoveSubsystem(e.nqn)
}

// Suspend hands nothing over, since a fabrics host reconnects by itself.
func (e *tcpExport) Suspend(context.Context) error { return e.Close() }
