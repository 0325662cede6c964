package opi

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"net"
	"strings"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"

	"github.com/npid-project/npid/internal/control/model"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// The sizes of queue entries, as powers of two.
const submissionEntrySize, completionEntrySize = 6, 4

const maxControllerID = 0xffef // Higher values are reserved (NVMe 2.1, 6.3).

var (
	subsystemKind  = kind{new(pb.NvmeSubsystem), []string{"spec.max_namespaces"}, admitSubsystem}
	controllerKind = kind{new(pb.NvmeController), []string{"spec.max_limit", "spec.max_namespaces"}, admitController}
	namespaceKind  = kind{new(pb.NvmeNamespace), nil, admitNamespace}
)

func admitSubsystem(_ *Service, o, _ *object) error {
	spec := o.message.(*pb.NvmeSubsystem).Spec
	if len(spec.GetPsk()) > 0 {
		return unimplemented("spec.psk", "npid serves no subsystem over TLS")
	}
	if _, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: spec.GetNqn(), Serial: spec.GetSerialNumber(), Model: spec.GetModelNumber()}); err != nil {
		return model.Invalidf("spec", "%.400s", err)
	}
	return cmp.Or(model.CheckNQNs("spec", spec.Hostnqn, ""), checkRange("spec.max_namespaces", spec.MaxNamespaces, nvmf.MaxNamespaces))
}

func checkRange(field string, value, most int64) error {
	switch {
	case value < 0:
		return model.Invalidf(field, "is negative")
	case value > most:
		return unimplemented(field, "the most is %d", most)
	}
	return nil
}

func admitController(_ *Service, o, _ *object) error {
	spec := o.message.(*pb.NvmeController).Spec
	var err error
	switch spec.GetTrtype() {
	case pb.NvmeTransportType_NVME_TRANSPORT_TYPE_UNSPECIFIED:
		return model.Invalidf("spec.trtype", "is required")
	case pb.NvmeTransportType_NVME_TRANSPORT_TYPE_PCIE:
		err = checkFunction("spec.pcie_id", spec.GetPcieId())
	case pb.NvmeTransportType_NVME_TRANSPORT_TYPE_TCP:
		err = checkAddress("spec.fabrics_id", spec.GetFabricsId().GetTraddr(), spec.GetFabricsId().GetAdrfam())
		if spec.MaxNsq != 0 || spec.MaxNcq != 0 || spec.NvmeControllerId != nil {
			err = unimplemented("spec", "a TCP controller takes no max_nsq, max_ncq or nvme_controller_id")
		}
	default:
		return unimplemented("spec.trtype", "npid has PCIe and TCP controllers")
	}
	switch {
	case err != nil:
		return err
	case spec.NvmeControllerId != nil && (*spec.NvmeControllerId < 1 || *spec.NvmeControllerId > maxControllerID):
		return unimplemented("spec.nvme_controller_id", "npid takes 1 to %d", maxControllerID)
	case spec.MaxNsq < 0 || spec.MaxNcq < 0:
		return model.Invalidf("spec", "max_nsq or max_ncq is negative")
	case cmp.Or(spec.Sqes, submissionEntrySize) != submissionEntrySize || cmp.Or(spec.Cqes, completionEntrySize) != completionEntrySize:
		return unimplemented("spec", "sqes can only be %d, and cqes %d", submissionEntrySize, completionEntrySize)
	}
	return cmp.Or(checkRange("spec.max_namespaces", int64(spec.MaxNamespaces), nvmf.MaxNamespaces),
		checkLimits("spec.min_limit", spec.MinLimit, "spec.max_limit", spec.MaxLimit))
}

func checkFunction(field string, id *pb.PciEndpoint) error {
	switch {
	case id.GetPhysicalFunction() == nil:
		return model.Invalidf(field+".physical_function", "is required")
	case id.PhysicalFunction.Value < 0 || id.VirtualFunction.GetValue() < 0:
		return model.Invalidf(field, "a function's number is negative")
	case id.PortId.GetValue() != 0:
		return unimplemented(field+".port_id", "npid has only port 0")
	}
	return nil
}

func admitNamespace(_ *Service, o, _ *object) error {
	spec := o.message.(*pb.NvmeNamespace).Spec
	for field, text := range map[string]string{"spec.uuid": spec.GetUuid(), "spec.nguid": spec.GetNguid()} {
		if _, err := model.ParseID(field, text); err != nil && text != "" {
			return err
		}
	}
	return cmp.Or(requireRef(o), checkRange("spec.host_nsid", int64(spec.GetHostNsid()), nvmf.MaxNamespaces))
}

// identifiersOf returns those that the caller chose for the host to see.
func identifiersOf(export *object) (ids store.Identifiers) {
	namespace, _ := export.message.(*pb.NvmeNamespace)
	spec := namespace.GetSpec()
	ids.UUID, _ = model.ParseID("", spec.GetUuid()) // Each is valid or empty.
	ids.NGUID, _ = model.ParseID("", spec.GetNguid())
	binary.BigEndian.PutUint64(ids.EUI64[:], uint64(spec.GetEui64()))
	return ids
}

// identifierKeys are in the form of a base's keys, since a host sees a volume's own id where none was chosen.
func identifierKeys(export *object) (keys []string) {
	ids := identifiersOf(export)
	if ids.EUI64 != [8]byte{} {
		keys = append(keys, hex.EncodeToString(ids.EUI64[:]))
	}
	return append(keys, base{pin: &pin{UUID: ids.UUID, NGUID: ids.NGUID}}.keys()...)
}

// nsidOf is zero if the model is to choose.
func nsidOf(export *object) uint32 {
	namespace, _ := export.message.(*pb.NvmeNamespace)
	return uint32(namespace.GetSpec().GetHostNsid())
}

// checkSubsystem checks a subsystem's controllers and namespaces against it and each other.
func (p *plan) checkSubsystem(subsystem *pb.NvmeSubsystem) error {
	most := cmp.Or(subsystem.Spec.MaxNamespaces, nvmf.MaxNamespaces)
	for i, controller := range p.childrenOf(subsystem.Name, controllers) {
		spec := controller.message.(*pb.NvmeController).Spec
		switch {
		case i > 0:
			return unimplemented("parent", "a subsystem can have only one controller")
		case subsystem.Spec.Hostnqn != "" && spec.GetPcieId() != nil:
			return unimplemented("spec.hostnqn", "%s admits one host by its NQN, and a host on PCIe has none", subsystem.Name)
		}
		most = min(most, cmp.Or(int64(spec.MaxNamespaces), most))
	}
	members, taken := p.childrenOf(subsystem.Name, namespaces), map[uint32]bool{}
	if int64(len(members)) > most {
		return model.Errorf(model.Exhausted, "%s would have more namespaces than max_namespaces, which is %d", subsystem.Name, most)
	}
	for _, namespace := range members {
		nsid := nsidOf(namespace)
		if nsid != 0 && taken[nsid] {
			return model.Errorf(model.AlreadyExists, "%s has a namespace with NSID %d", subsystem.Name, nsid)
		}
		taken[nsid] = true
	}
	return nil
}

func (s *Service) controllerDevice(spec *pb.NvmeControllerSpec, subsystem *pb.NvmeSubsystemSpec) (request *model.DeviceRequest, err error) {
	if id := spec.GetPcieId(); id != nil {
		request, err = s.model.PCIeDevice("spec.pcie_id", &npidv1.PcieSpec{
			PhysicalId: uint32(id.PhysicalFunction.Value), VirtualId: uint32(id.VirtualFunction.GetValue()),
			MaxQueues: uint32(min(cmp.Or(spec.MaxNsq, spec.MaxNcq), cmp.Or(spec.MaxNcq, spec.MaxNsq))),
		})
	} else {
		request, err = model.TCPDevice("spec.fabrics_id", &npidv1.TcpSpec{
			Subnqn: subsystem.Nqn, Listeners: []string{net.JoinHostPort(spec.GetFabricsId().Traddr, spec.GetFabricsId().Trsvcid)},
			AllowAnyHost: subsystem.Hostnqn == "", Hosts: strings.Fields(subsystem.Hostnqn),
		})
	}
	if err == nil {
		request.NQN, request.Serial, request.Model = subsystem.Nqn, subsystem.SerialNumber, subsystem.ModelNumber
		request.ControllerID = uint16(spec.GetNvmeControllerId())
	}
	return request, err
}
