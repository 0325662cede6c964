package nvme

// IdentifyBytes is the size of every Identify data structure (NVMe 1.4, 5.15).
const IdentifyBytes = 4096

// Identify's CNS values, in the low byte of CDW10 (NVMe 1.4, 5.15.1).
const (
	CNSNamespace            uint8 = 0x00
	CNSController           uint8 = 0x01
	CNSActiveNamespaces     uint8 = 0x02
	CNSNamespaceDescriptors uint8 = 0x03
	CNSNamespaceControllers uint8 = 0x12
	CNSControllers          uint8 = 0x13
)

// Types of namespace identification descriptor. Each is a type byte, a length byte, two reserved bytes and the
// identifier (NVMe 1.4, 5.15.2).
const (
	DescriptorEUI64 uint8 = 1
	DescriptorNGUID uint8 = 2
	DescriptorUUID  uint8 = 3
)

// Bits of IdentifyController.ONCS (NVMe 1.4, 5.15.2.2).
const (
	ONCSCompare           uint16 = 1 << 0
	ONCSDatasetManagement uint16 = 1 << 2
	ONCSWriteZeroes       uint16 = 1 << 3
)

// OACSDoorbellBuffer is the bit of IdentifyController.OACS for shadow doorbells (NVMe 1.4, 5.15.2.2).
const OACSDoorbellBuffer uint16 = 1 << 8

// IdentifyController is the data of CNS 01h. Fields bear the specification's names (NVMe 1.4, 5.15.2.2).
type IdentifyController struct {
	VID       uint16
	SSVID     uint16
	SN        [20]byte
	MN        [40]byte
	FR        [8]byte
	RAB       uint8
	IEEE      [3]byte
	CMIC      uint8
	MDTS      uint8 // log2 of the transfer limit in pages; 0 is no limit
	CNTLID    uint16
	VER       uint32
	RTD3R     uint32
	RTD3E     uint32
	OAES      uint32
	CTRATT    uint32
	_         [11]byte
	CNTRLTYPE uint8
	_         [16]byte
	CRDT      [3]uint16
	_         [122]byte
	OACS      uint16
	ACL       uint8
	AERL      uint8
	FRMW      uint8
	LPA       uint8
	ELPE      uint8
	NPSS      uint8
	_         [2]byte
	WCTEMP    uint16
	CCTEMP    uint16
	_         [10]byte
	TNVMCAP   Uint128
	_         [24]byte
	KAS       uint16 // keep-alive granularity in 100 ms
	_         [20]byte
	ANATT     uint8 // seconds
	ANACAP    uint8
	ANAGRPMAX uint32
	NANAGRPID uint32
	_         [34]byte
	CQT       uint16 // command quiesce time in ms, from NVMe 2.1
	_         [124]byte
	SQES      uint8
	CQES      uint8
	MAXCMD    uint16
	NN        uint32
	ONCS      uint16
	FUSES     uint16
	FNA       uint8
	VWC       uint8
	AWUN      uint16
	AWUPF     uint16
	_         [1]byte
	NWPC      uint8
	ACWU      uint16
	OCFS      uint16
	SGLS      uint32
	MNAN      uint32
	_         [224]byte
	SUBNQN    [256]byte
	_         [768]byte
	IOCCSZ    uint32 // I/O command capsule size in 16 bytes
	IORCSZ    uint32
	ICDOFF    uint16
	FCATT     uint8
	MSDBD     uint8
	_         [2292]byte
}

// IdentifyNamespace is the data of CNS 00h. Fields bear the specification's names (NVMe 1.4, 5.15.2.1).
type IdentifyNamespace struct {
	NSZE     uint64
	NCAP     uint64
	NUSE     uint64
	NSFEAT   uint8
	NLBAF    uint8
	FLBAS    uint8
	MC       uint8
	DPC      uint8
	DPS      uint8
	NMIC     uint8
	RESCAP   uint8
	_        [1]byte
	DLFEAT   uint8
	NAWUN    uint16
	NAWUPF   uint16
	NACWU    uint16
	NABSN    uint16
	NABO     uint16
	NABSPF   uint16
	NOIOB    uint16
	NVMCAP   Uint128
	NPWG     uint16
	NPWA     uint16
	NPDG     uint16
	NPDA     uint16
	NOWS     uint16
	MSSRL    uint16 // blocks in one source range of a Copy
	MCL      uint32 // blocks in a Copy
	MSRC     uint8  // its source ranges, counted from zero
	_        [11]byte
	ANAGRPID uint32
	_        [3]byte
	NSATTR   uint8
	_        [4]byte
	NGUID    [16]byte
	EUI64    [8]byte
	LBAF     [64]LBAFormat
	_        [3712]byte
}

// LBAFormat describes one block size (NVMe 1.4, 5.15.2.1).
type LBAFormat struct {
	MS    uint16 // metadata bytes per block
	LBADS uint8  // log2 of the block size
	RP    uint8
}

// Format returns the LBA format in use.
func (ns *IdentifyNamespace) Format() LBAFormat {
	index := ns.FLBAS & 0x0f
	if ns.NLBAF >= 16 { // NVMe 2.0 puts the index's two high bits in bits 5 and 6.
		index |= ns.FLBAS & 0x60 >> 1
	}
	return ns.LBAF[index]
}
