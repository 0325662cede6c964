package nvme

// Offsets of the controller's registers, which Fabrics calls properties (NVMe 1.4, 3.1).
const (
	RegCAP       = 0x00
	RegVS        = 0x08
	RegINTMS     = 0x0c
	RegINTMC     = 0x10
	RegCC        = 0x14
	RegCSTS      = 0x1c
	RegAQA       = 0x24
	RegASQ       = 0x28
	RegACQ       = 0x30
	RegDoorbells = 0x1000
)

// Version14 is NVMe 1.4 as the VS register gives it (NVMe 1.4, 3.1.2).
const Version14 uint32 = 0x00010400

// PageBytes is the smallest memory page size, and the unit of MDTS (NVMe 1.4, 3.1.1).
const PageBytes = 4096

// Fields of CAP (NVMe 1.4, 3.1.1).
const (
	CAPMaxEntriesMask uint64 = 0xffff // counts from zero
	CAPContiguous     uint64 = 1 << 16
	CAPTimeoutShift          = 24 // eight bits, in units of 500 ms
	CAPStrideShift           = 32 // four bits
	CAPCommandSetNVM  uint64 = 1 << 37
	CAPMinPageShift          = 48 // four bits
)

// Fields of CC (NVMe 1.4, 3.1.5).
const (
	CCEnable          uint32 = 1 << 0
	CCCommandSetMask  uint32 = 7 << 4
	CCPageSizeMask    uint32 = 0xf << 7
	CCArbitrationMask uint32 = 7 << 11
	CCShutdownMask    uint32 = 3 << 14
	CCShutdownNormal  uint32 = 1 << 14
	CCEntrySizesMask  uint32 = 0xff << 16
	CCEntrySizes      uint32 = 6<<16 | 4<<20 // 64-byte commands, 16-byte completions
)

// Fields of CSTS (NVMe 1.4, 3.1.6).
const (
	CSTSReady            uint32 = 1 << 0
	CSTSFatal            uint32 = 1 << 1
	CSTSShutdownMask     uint32 = 3 << 2
	CSTSShutdownBusy     uint32 = 1 << 2
	CSTSShutdownComplete uint32 = 2 << 2
)
