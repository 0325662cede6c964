package nvmf

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/internal/reservation"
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
	lpaNamespaceSMART       = 1 << 0
	lpaCommandEffects       = 1 << 1
	lpaOffsets              = 1 << 2
	oncsSaveAndSelect       = 1 << 4
	oncsTimestamp           = 1 << 6
	vwcPresent              = 1 << 0
	vwcFlushAll             = 3 << 1
)

// identify answers each CNS value (NVMe 1.4, 5.15.1).
func (c *Controller) identify(r *Request) nvme.Status {
	cns, nsid := uint8(r.Command.CDW10), r.Command.NSID
	ns := c.subsystem.namespace(nsid)
	var data []byte
	var told, active namespaceSet // the NSIDs that the reply covers, and those of them that are active
	switch {
	case cns == nvme.CNSController:
		data = nvme.Marshal(c.identifyController())
	case c.subsystem.isDiscovery():
		return invalidField
	case cns == nvme.CNSControllers, cns == nvme.CNSNamespaceControllers && ns != nil:
		data = c.subsystem.listControllers(uint16(r.Command.CDW10 >> 16))
	case cns == nvme.CNSNamespaceControllers && validNSID(nsid): // No controller has it.
	case cns > nvme.CNSNamespaceDescriptors:
		return invalidField
	case cns == nvme.CNSActiveNamespaces:
		if nsid >= nvme.AllNamespaces-1 {
			return invalidNamespace
		}
		data, active = c.subsystem.listAfter(nsid)
		told = everyNamespace << nsid
	case !validNSID(nsid):
		return invalidNamespace
	case cns == nvme.CNSNamespaceDescriptors:
		if ns == nil {
			return inactiveNamespace
		}
		data, active = ns.descriptors(), 1<<(nsid-1)
	case ns != nil:
		data, active = nvme.Marshal(ns.identify(c.config.Fabrics != nil)), 1<<(nsid-1)
	default: // An inactive namespace reads as zeroes.
		told = 1 << (nsid - 1)
	}
	commit.Store64(&c.state.absent, c.state.absent&^active)
	status := r.reply(data, nvme.IdentifyBytes)
	if status == nvme.Success {
		commit.Store64(&c.state.absent, c.state.absent|told&^active)
	}
	return status
}

// KnownNamespaces has bit n-1 set if some host may take NSID n for a namespace: Identify has
// shown it one there, and has not since shown it that there is none. No poller may call it.
func (s *Subsystem) KnownNamespaces() (known uint64) {
	for _, c := range s.allControllers() {
		c.home.Call(func() {
			if !c.closed {
				known |= ^c.state.absent
			}
		})
	}
	return known
}

// listControllers is the count and then the ids from first on, in increasing order (NVMe 1.4, Controller List).
func (s *Subsystem) listControllers(first uint16) []byte {
	var ids []uint16
	for _, c := range s.allControllers() {
		if c.config.ID >= first {
			ids = append(ids, c.config.ID)
		}
	}
	slices.Sort(ids)
	ids = ids[:min(len(ids), nvme.IdentifyBytes/2-1)]
	return nvme.Marshal(slices.Insert(ids, 0, uint16(len(ids))))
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
	id.LPA |= lpaNamespaceSMART | lpaCommandEffects
	id.ELPE = errorLogEntries - 1
	id.WCTEMP, id.CCTEMP = warningKelvin, criticalKelvin
	id.SQES, id.CQES = 0x66, 0x44 // log2 of the largest and smallest entry
	id.NN = MaxNamespaces
	id.ONCS = nvme.ONCSCompare | nvme.ONCSDatasetManagement | nvme.ONCSWriteZeroes | oncsSaveAndSelect | oncsTimestamp
	id.ONCS |= nvme.ONCSVerify | nvme.ONCSCopy | nvme.ONCSCopySingleAtomicity
	id.OCFS = copyFormats
	if c.offersReservations() {
		id.CTRATT |= ctrattLongHostID
		id.ONCS |= nvme.ONCSReservations
	}
	id.FUSES = c.subsystem.fusedOperations()
	id.VWC = vwcFlushAll | vwcPresent
	c.reportWriteCache()
	id.CRDT = c.retryDelays
	if c.config.ShadowDoorbells {
		id.OACS = nvme.OACSDoorbellBuffer
	}
}

// listAfter is the Active Namespace ID list, in increasing order (NVMe 1.4, 5.15.2).
func (s *Subsystem) listAfter(nsid uint32) (list []byte, listed namespaceSet) {
	for _, ns := range s.active() {
		if ns.nsid > nsid {
			list = binary.LittleEndian.AppendUint32(list, ns.nsid)
			listed |= 1 << (ns.nsid - 1)
		}
	}
	return list, listed
}

// identify is Identify Namespace (NVMe 1.4, 5.15.2.1).
func (ns *namespace) identify(shared bool) *nvme.IdentifyNamespace {
	info := ns.disk.Refresh()
	id := &nvme.IdentifyNamespace{
		NSZE: info.Blocks, NCAP: info.Blocks, NUSE: info.Blocks,
		NGUID: ns.shown.NGUID, EUI64: ns.shown.EUI64,
	}
	id.NVMCAP.High, id.NVMCAP.Low = bits.Mul64(info.Blocks, uint64(info.BlockBytes))
	id.LBAF[0].LBADS = ns.blockShift()
	describeGeometry(id, info.Geometry)
	describeFusing(id, info.CompareAndWrite)
	describeCopy(id, ns.blockShift())
	if shared {
		id.NMIC = 1
	}
	if shared && ns.reservations != nil {
		id.RESCAP = reservation.Capabilities
	}
	if ns.proxy != nil {
		id.RESCAP = ns.proxy.Capabilities()
	}
	if info.ReadOnly {
		id.NSATTR = 1
	}
	return id
}

// descriptors is the Namespace Identification Descriptor list (NVMe 1.4, 5.15.2).
func (ns *namespace) descriptors() []byte {
	ids := &ns.shown
	list := slices.Concat(
		[]byte{nvme.DescriptorNGUID, byte(len(ids.NGUID)), 0, 0}, ids.NGUID[:],
		[]byte{nvme.DescriptorUUID, byte(len(ids.UUID)), 0, 0}, ids.UUID[:])
	if ids.EUI64 != [8]byte{} {
		list = slices.Concat(list, []byte{nvme.DescriptorEUI64, byte(len(ids.EUI64)), 0, 0}, ids.EUI64[:])
	}
	return list
}
