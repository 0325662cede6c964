package model

import (
	"cmp"
	"fmt"
	"math"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/npi"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	maxFunctionID  = math.MaxUint16
	pcieNameFormat = "pf%dvf%d"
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

// PCIeDevice checks a request's PCIe function. Errors name its fields under field.
func (m *Model) PCIeDevice(field string, pcie *npidv1.PcieSpec) (*DeviceRequest, error) {
	spec := &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: pcie}}
	transport := m.withPCIeDefaults(spec).GetPcie().Transport
	if d, absent := m.findDevice(pcieName(pcie)); absent == nil { // The default may have changed since it was made.
		m.read(func() { transport = d.record.Spec.GetPcie().Transport })
	}
	viaQEMU := m.qemu != nil && transport == npidv1.Transport_TRANSPORT_VFIO_USER
	switch {
	case pcie.PhysicalId > maxFunctionID:
		return nil, Invalidf(field+".physical_id", "the highest is %d", maxFunctionID)
	case pcie.VirtualId > maxFunctionID:
		return nil, Invalidf(field+".virtual_id", "the highest is %d", maxFunctionID)
	case viaQEMU && pcie.VirtualId != 0:
		return nil, Invalidf(field+".virtual_id", "must be 0, since devices are plugged into QEMU's slots")
	case viaQEMU && int(pcie.PhysicalId) >= m.qemu.Slots():
		return nil, Invalidf(field+".physical_id", "%d is past the last bus; qmp.buses has %d slots", pcie.PhysicalId, m.qemu.Slots())
	case pcie.MaxQueues > npi.MaxQueues:
		return nil, Invalidf(field+".max_queues", "the most is %d", npi.MaxQueues)
	case float64(pcie.GetMaxOutageSeconds()) > longestMaxOutage.Seconds():
		return nil, Invalidf(field+".max_outage_seconds", "the most is %.0f", longestMaxOutage.Seconds())
	case !known(transportNames, pcie.Transport):
		return nil, Invalidf(field+".transport", "%d is unknown", pcie.Transport)
	case !known(doorbellNames, pcie.Doorbells):
		return nil, Invalidf(field+".doorbells", "%d is unknown", pcie.Doorbells)
	case npidv1.Interrupts_name[int32(pcie.Interrupts)] == "":
		return nil, Invalidf(field+".interrupts", "%d is unknown", pcie.Interrupts)
	}
	if err := resolveOwner(field, pcie); err != nil {
		return nil, err
	}
	return &DeviceRequest{name: pcieName(pcie), spec: spec}, nil
}

func (m *Model) withPCIeDefaults(spec *npidv1.DeviceSpec) *npidv1.DeviceSpec {
	spec = proto.CloneOf(spec)
	if pcie, defaults := spec.GetPcie(), m.config.Devices; pcie != nil {
		pcie.Transport = cmp.Or(pcie.Transport, enumFor(transportNames, defaults.Transport))
		pcie.Doorbells = cmp.Or(pcie.Doorbells, enumFor(doorbellNames, defaults.Doorbells))
		pcie.MaxQueues = cmp.Or(pcie.MaxQueues, uint32(defaults.MaxQueues))
		if m.hotPlugs(pcie) && !m.config.QMP.MSIX {
			pcie.Interrupts = cmp.Or(pcie.Interrupts, npidv1.Interrupts_INTERRUPTS_MSI)
		}
	}
	return spec
}

// mergePCIe changes nothing, since a PCIe function cannot change under its host.
func mergePCIe(present, wanted *npidv1.DeviceSpec) (*npidv1.DeviceSpec, error) {
	have, want := present.GetPcie(), wanted.GetPcie()
	if cmp.Or(want.Transport, have.Transport) != have.Transport ||
		cmp.Or(want.Doorbells, have.Doorbells) != have.Doorbells ||
		cmp.Or(want.MaxQueues, have.MaxQueues) != have.MaxQueues {
		return nil, Errorf(AlreadyExists, "device %s has another transport, max_queues or doorbells; delete it to change them", pcieName(have))
	}
	if want.NoShadowDoorbells && !have.NoShadowDoorbells ||
		want.MaxOutageSeconds != nil && maxOutage(want) != maxOutage(have) {
		return nil, Errorf(AlreadyExists, "device %s has another no_shadow_doorbells or max_outage_seconds; delete it to change them", pcieName(have))
	}
	if want.Interrupts != 0 && usesMSI(want) != usesMSI(have) ||
		cmp.Or(want.Owner, have.Owner) != have.Owner || cmp.Or(want.Group, have.Group) != have.Group {
		return nil, Errorf(AlreadyExists, "device %s has another owner, group or kind of interrupts; delete it to change them", pcieName(have))
	}
	return present, nil
}

func pcieName(pcie *npidv1.PcieSpec) string {
	return fmt.Sprintf(pcieNameFormat, pcie.PhysicalId, pcie.VirtualId)
}

func pcieNumber(name string) int {
	var physical, virtual uint16
	if _, err := fmt.Sscanf(name, pcieNameFormat, &physical, &virtual); err != nil || name != fmt.Sprintf(pcieNameFormat, physical, virtual) {
		return -1
	}
	return int(physical)<<16 | int(virtual)
}
