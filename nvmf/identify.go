package nvmf

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

const (
	maxAborts      = 4                      // ACL (NVMe 1.4, 5.1)
	keepAliveUnit  = 100 * time.Millisecond // of KAS (NVMe 1.4, 5.15.2.2)
	warningKelvin  = 343                    // WCTEMP
	criticalKelvin = 358                    // CCTEMP
)

// Values in Identify Controller (NVMe 1.4, 5.15.2.2).
const (
	controllerTypeIO        = 1
	controllerTypeDiscovery = 2
	cmicManyPorts           = 1 << 0
	cmicManyControllers     = 1 << 1
	ctrattLongHostID        = 1 << 0
	firmwareOneReadOnlySlot = 1<<1 | 1
	lpaCommandEffects       = 1 << 1
	lpaOffsets              = 1 << 2
	oncsSaveAndSelect       = 1 << 4
	vwcPresent              = 1 << 0
	vwcFlushAll             = 3 << 1
)

// identify answers each CNS value (NVMe 1.4, 5.15.1).
func (c *Controller) identify(r *Request) nvme.Status {
	cns, nsid := uint8(r.Command.CDW10), r.Command.NSID
	ns := c.subsystem.namespace(nsid)
	var data []byte
	switch {
	case cns == nvme.CNSController:
		data = nvme.Marshal(c.identifyController())
	case cns > nvme.CNSNamespaceDescriptors || c.subsystem.isDiscovery():
		return invalidField
	case cns == nvme.CNSActiveNamespaces:
		if nsid >= nvme.AllNamespaces-1 {
			return invalidNamespace
		}
		data = c.subsystem.listAfter(nsid)
	case !validNSID(nsid):
		return invalidNamespace
	case cns == nvme.CNSNamespaceDescriptors:
		if ns == nil {
			return inactiveNamespace
		}
		data = ns.descriptors()
	case ns != nil: // An inactive namespace reads as zeroes.
		data = nvme.Marshal(ns.identify(c.config.Fabrics != nil))
	}
	return r.reply(data, nvme.IdentifyBytes)
}

func (c *Controller) identifyController() *nvme.IdentifyController {
	id := &nvme.IdentifyController{
		VID:    c.config.VendorID,
		SSVID:  c.config.SubsystemVendorID,
		MDTS:   uint8(bits.TrailingZeros(bdev.MaxTransferBytes / nvme.PageBytes)),
		CNTLID: c.config.ID,
		VER:    nvme.Version14,
		OAES:   c.notices(),
		AERL:   maxParked - 1,
		LPA:    lpaOffsets,
		SGLS:   c.config.SGLS,
	}
	names := &c.subsystem.config
	nvme.PutASCII(id.SN[:], names.Serial)
	nvme.PutASCII(id.MN[:], names.Model)
	nvme.PutASCII(id.FR[:], names.Firmware)
	copy(id.SUBNQN[:], names.NQN)
	if fabrics := c.config.Fabrics; fabrics != nil {
		id.CMIC = cmicManyPorts | cmicManyControllers
		id.CTRATT = ctrattLongHostID
		id.KAS = 1
		id.MAXCMD = uint16(fabrics.QueueEntries)
		id.IOCCSZ = uint32(nvme.CommandBytes+fabrics.InCapsuleBytes) / 16 // (NVMe/TCP 1.0, 3.3.1)
		id.IORCSZ = nvme.CompletionBytes / 16
		id.MSDBD = 1
	}
	if c.subsystem.isDiscovery() {
		id.CNTRLTYPE = controllerTypeDiscovery
	} else {
		c.describeStorage(id)
	}
	return id
}

func (c *Controller) describeStorage(id *nvme.IdentifyController) {
	id.CNTRLTYPE = controllerTypeIO
	id.ACL = maxAborts - 1
	id.FRMW = firmwareOneReadOnlySlot
	id.LPA |= lpaCommandEffects
	id.ELPE = errorLogEntries - 1
	id.WCTEMP, id.CCTEMP = warningKelvin, criticalKelvin
	id.SQES, id.CQES = 0x66, 0x44 // log2 of the largest and smallest entry
	id.NN = MaxNamespaces
	id.ONCS = nvme.ONCSCompare | nvme.ONCSDatasetManagement | nvme.ONCSWriteZeroes | oncsSaveAndSelect
	id.VWC = vwcFlushAll
	if c.hasWriteCache() {
		id.VWC |= vwcPresent
	}
	if c.config.ShadowDoorbells {
		id.OACS = nvme.OACSDoorbellBuffer
	}
}

// listAfter is the Active Namespace ID list, in increasing order (NVMe 1.4, 5.15.2).
func (s *Subsystem) listAfter(nsid uint32) (list []byte) {
	for _, ns := range s.active() {
		if ns.nsid > nsid {
			list = binary.LittleEndian.AppendUint32(list, ns.nsid)
		}
	}
	return list
}

// identify is Identify Namespace (NVMe 1.4, 5.15.2.1).
func (ns *namespace) identify(shared bool) *nvme.IdentifyNamespace {
	info := ns.disk.Refresh()
	id := &nvme.IdentifyNamespace{
		NSZE: info.Blocks, NCAP: info.Blocks, NUSE: info.Blocks,
		NGUID: ns.id,
	}
	id.NVMCAP.High, id.NVMCAP.Low = bits.Mul64(info.Blocks, uint64(info.BlockBytes))
	id.LBAF[0].LBADS = ns.blockShift()
	describeGeometry(id, info.Geometry)
	if shared {
		id.NMIC = 1
	}
	if info.ReadOnly {
		id.NSATTR = 1
	}
	return id
}

// descriptors is the Namespace Identification Descriptor list (NVMe 1.4, 5.15.2).
func (ns *namespace) descriptors() []byte {
	return slices.Concat(
		[]byte{nvme.DescriptorNGUID, byte(len(ns.id)), 0, 0}, ns.id[:],
		[]byte{nvme.DescriptorUUID, byte(len(ns.id)), 0, 0}, ns.id[:])
}
