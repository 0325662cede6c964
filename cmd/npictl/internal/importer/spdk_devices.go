package importer

import (
	"fmt"
	"strings"

	"github.com/npid-project/npid/cmd/npictl/internal/fleet"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (s *spdk) addSubsystem(subsystem params) {
	own := func(p params) bool { return p.NQN == subsystem.NQN }
	d := s.deviceFor(subsystem, s.where("nvmf_subsystem_add_listener", own), s.where("nvmf_subsystem_add_host", own))
	if d == nil {
		return
	}
	d.Serial = strings.TrimSpace(subsystem.SerialNumber)
	for _, other := range s.Devices {
		if other != d && other.Serial == d.Serial && d.Serial != "" {
			s.notef("%s gets a new serial number, since another device has %s", subsystem.NQN, d.Serial)
			d.Serial = ""
		}
	}
	for _, call := range s.where("nvmf_subsystem_add_ns", own) {
		ns := call.Namespace
		what := fmt.Sprintf("namespace %d of %s", ns.NSID, subsystem.NQN)
		if ns.NoAutoVisible {
			s.notef("%s is not carried: only some hosts may see it, and npid shows a device's volumes to all its hosts", what)
			continue
		}
		v := s.volume(what, ns.BdevName, ns.UUID)
		if v == nil {
			continue
		}
		if v.NSID = ns.NSID; v.NSID > nvmf.MaxNamespaces {
			s.notef("%s gets another NSID, since the highest is %d", what, nvmf.MaxNamespaces)
			v.NSID = 0
		}
		d.Volumes = append(d.Volumes, v)
	}
}

// deviceFor returns nil for a subsystem that no host could reach.
func (s *spdk) deviceFor(subsystem params, listeners, hosts []params) (d *fleet.Device) {
	tcp := &npidv1.TcpSpec{Subnqn: subsystem.NQN, AllowAnyHost: subsystem.AllowAnyHost}
	for _, listener := range listeners {
		switch at := listener.ListenAddress; {
		case strings.EqualFold(at.Trtype, "vfiouser") && d == nil:
			s.notef("give the VM that used %s the socket of pf%dvf0; `npictl device show` prints it", at.Traddr, s.functions)
			d = s.addFunction(subsystem.NQN)
			d.NQN = subsystem.NQN
		case strings.EqualFold(at.Trtype, "tcp") && !listener.SecureChannel:
			tcp.Listeners = append(tcp.Listeners, address(at.Traddr, at.Trsvcid))
		default:
			s.notef("the %s listener of %s at %s is not carried: a device has one vfio-user socket, or TCP listeners without TLS", at.Trtype, subsystem.NQN, at.Traddr)
		}
	}
	switch {
	case d != nil && len(tcp.Listeners) > 0:
		s.notef("the TCP listeners of %s are not carried, since it becomes a PCIe device", subsystem.NQN)
	case d == nil && len(tcp.Listeners) == 0:
		s.notef("%s is not carried, since it has no listener that npid offers", subsystem.NQN)
	case d == nil:
		for _, host := range hosts {
			if host.PSK != "" || host.DHCHAPKey != "" {
				s.notef("host %s of %s is not carried, and only the other listed hosts may connect: npid does not authenticate hosts", host.Host, subsystem.NQN)
				tcp.AllowAnyHost = false
			} else {
				tcp.Hosts = append(tcp.Hosts, host.Host)
			}
		}
		d = &fleet.Device{Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Tcp{Tcp: tcp}}}
		s.Devices = append(s.Devices, d)
	}
	return d
}

func (s *spdk) addVirtio(number uint32, controller params) {
	v := s.volume("vhost controller "+controller.Ctrlr, controller.DevName, "")
	if v == nil {
		return
	}
	v.Spec.ReadOnly = controller.Readonly
	s.notef("give the VM that used %s the socket of virtio%d; its disk gets a new serial number", controller.Ctrlr, number)
	s.Devices = append(s.Devices, &fleet.Device{
		Spec:    &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: &npidv1.VirtioBlkSpec{PhysicalId: number}}},
		Volumes: []*fleet.Volume{v}, Entry: fleet.Entry{Comment: fmt.Sprintf("virtio%d, from %q", number, controller.Ctrlr)},
	})
}
