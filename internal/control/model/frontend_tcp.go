package model

import (
	"context"
	"errors"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var tcpKind = deviceKind{
	handlePrefix: "nvmf-tcp:", maxVolumes: nvmf.MaxNamespaces,
	number:       func(string) int { return 0 },
	withDefaults: func(_ *Model, spec *npidv1.DeviceSpec) *npidv1.DeviceSpec { return spec },
	merge:        mergeTCP, newFrontEnd: newTCPFrontEnd,
}

// tcpFrontEnd is a subsystem that hosts reach over NVMe/TCP.
type tcpFrontEnd struct {
	namespaces
	target *tcpTarget
	nqn    string
	ports  []*tcptarget.Port // nil unless it runs
}

func newTCPFrontEnd(m *Model, record store.Device) (frontEnd, error) {
	if record.NQN != record.Name {
		return nil, errors.New("a device on NVMe/TCP has its subnqn as its NQN")
	}
	n, err := newNamespaces(record)
	return &tcpFrontEnd{namespaces: n, target: m.target, nqn: record.NQN}, err
}

// start replays nothing: a fabrics host sends its unfinished writes again as new ones.
func (f *tcpFrontEnd) start(spec *npidv1.DeviceSpec) (started, error) {
	ports, err := f.target.acquire(spec.GetTcp().Listeners)
	if err != nil {
		return started{}, err
	}
	if err := f.target.server.AddSubsystem(f.subsystem, accessOf(spec, ports)); err != nil {
		f.target.release(ports)
		return started{}, err
	}
	f.ports = ports
	return started{spec: withPorts(spec, ports)}, nil
}

func (f *tcpFrontEnd) prepare(spec *npidv1.DeviceSpec) (_ *npidv1.DeviceSpec, finish func(keep bool), err error) {
	ports, err := f.target.acquire(spec.GetTcp().Listeners)
	if err != nil {
		return nil, nil, Errorf(Internal, "%v", err)
	}
	return withPorts(spec, ports), func(keep bool) {
		if keep {
			_ = f.target.server.SetAccess(f.nqn, accessOf(spec, ports)) // It fails only for a subsystem that is not served.
			f.ports, ports = ports, f.ports
		}
		f.target.release(ports)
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

func (f *tcpFrontEnd) status() hostStatus {
	connected := len(f.target.server.Hosts(f.nqn)) > 0
	return hostStatus{attached: connected, ready: connected}
}

func (f *tcpFrontEnd) close() error {
	defer f.subsystem.Close()
	if f.ports == nil {
		return nil
	}
	defer f.target.release(f.ports)
	f.ports = nil
	return f.target.server.RemoveSubsystem(f.nqn)
}

// suspend hands nothing over, since a fabrics host reconnects by itself.
func (f *tcpFrontEnd) suspend(context.Context) error { return f.close() }
