package nvme

import "unsafe"

// Sizes of queue entries (NVMe 1.4, 4.2 and 4.6).
const (
	CommandBytes    = 64
	CompletionBytes = 16
)

// Admin opcodes (NVMe 1.4, 5).
const (
	AdminDeleteSQ             uint8 = 0x00
	AdminCreateSQ             uint8 = 0x01
	AdminGetLogPage           uint8 = 0x02
	AdminDeleteCQ             uint8 = 0x04
	AdminCreateCQ             uint8 = 0x05
	AdminIdentify             uint8 = 0x06
	AdminAbort                uint8 = 0x08
	AdminSetFeatures          uint8 = 0x09
	AdminGetFeatures          uint8 = 0x0a
	AdminAsyncEvent           uint8 = 0x0c
	AdminKeepAlive            uint8 = 0x18
	AdminDoorbellBufferConfig uint8 = 0x7c
)

// NVM command set opcodes (NVMe 1.4, 6).
const (
	OpFlush             uint8 = 0x00
	OpWrite             uint8 = 0x01
	OpRead              uint8 = 0x02
	OpCompare           uint8 = 0x05
	OpWriteZeroes       uint8 = 0x08
	OpDatasetManagement uint8 = 0x09
)

// Fields of Command.Flags (NVMe 1.4, 4.2).
const (
	FlagsFuseMask uint8 = 0x03
	FlagsPSDTMask uint8 = 0xc0 // zero selects PRPs
	FlagsSGL      uint8 = 0x40
)

// ForceUnitAccess is the FUA bit in CDW12 of a read or write (NVMe 1.4, 6.9).
const ForceUnitAccess uint32 = 1 << 30

// AllNamespaces is the broadcast NSID (NVMe 1.4, 6.1).
const AllNamespaces uint32 = 0xffffffff

// Command is a submission queue entry (NVMe 1.4, 4.2).
type Command struct {
	Opcode uint8
	Flags  uint8
	CID    uint16
	NSID   uint32
	CDW2   uint32
	CDW3   uint32
	MPTR   uint64
	PRP1   uint64
	PRP2   uint64
	CDW10  uint32
	CDW11  uint32
	CDW12  uint32
	CDW13  uint32
	CDW14  uint32
	CDW15  uint32
}

// Bytes is the command's own memory, which on a little-endian CPU is its wire form.
func (c *Command) Bytes() *[CommandBytes]byte {
	return (*[CommandBytes]byte)(unsafe.Pointer(c))
}

// LBA is the first block of a read, write, compare or write zeroes.
func (c *Command) LBA() uint64 { return uint64(c.CDW11)<<32 | uint64(c.CDW10) }

// Blocks is the length that goes with LBA. The wire counts it from zero (NVMe 1.4, 6.9).
func (c *Command) Blocks() uint32 { return c.CDW12&0xffff + 1 }

// SetRange stores a range of 1 to 65536 blocks and keeps the other bits of CDW12.
func (c *Command) SetRange(lba uint64, blocks uint32) {
	c.CDW10, c.CDW11 = uint32(lba), uint32(lba>>32)
	c.CDW12 = c.CDW12&^0xffff | (blocks-1)&0xffff
}

// SGL reads the data pointer as an SGL descriptor.
func (c *Command) SGL() SGLDescriptor {
	return SGLDescriptor{Address: c.PRP1, Length: uint32(c.PRP2), Type: uint8(c.PRP2 >> 56)}
}

// SetSGL makes d the command's data pointer.
func (c *Command) SetSGL(d SGLDescriptor) {
	c.Flags = c.Flags&^FlagsPSDTMask | FlagsSGL
	c.PRP1, c.PRP2 = d.Address, uint64(d.Type)<<56|uint64(d.Length)
}

// SGLDescriptorBytes is the size of an SGLDescriptor.
const SGLDescriptorBytes = 16

// SGL identifiers: the descriptor type in the high four bits, the subtype in the low four
// (NVMe 1.4, 4.4; NVMe/TCP 1.0, 3.3.2).
const (
	SGLDataBlock     uint8 = 0x00
	SGLInCapsule     uint8 = 0x01 // a data block whose address is an offset
	SGLSegment       uint8 = 0x20
	SGLLastSegment   uint8 = 0x30
	SGLTransportData uint8 = 0x5a // moved in NVMe/TCP data PDUs
)

// SGLDescriptor is one element of a scatter gather list (NVMe 1.4, 4.4).
type SGLDescriptor struct {
	Address uint64
	Length  uint32
	_       [3]byte
	Type    uint8
}

// DSMDeallocate is the AD bit in CDW11 of Dataset Management (NVMe 1.4, 6.7).
const DSMDeallocate uint32 = 1 << 2

// DSMRange is one range in the data of Dataset Management. Blocks counts from one (NVMe 1.4, 6.7).
type DSMRange struct {
	Attributes uint32
	Blocks     uint32
	LBA        uint64
}

// Completion is a completion queue entry (NVMe 1.4, 4.6).
type Completion struct {
	Result      uint64 // dwords 0 and 1
	SQHead      uint16
	SQID        uint16
	CID         uint16
	StatusPhase uint16 // the Status shifted left by one, over the phase tag
}

// Bytes is the completion's own memory, which on a little-endian CPU is its wire form.
func (c *Completion) Bytes() *[CompletionBytes]byte {
	return (*[CompletionBytes]byte)(unsafe.Pointer(c))
}

// Status returns the status without the phase tag.
func (c *Completion) Status() Status { return Status(c.StatusPhase >> 1) }

// SetStatus stores the status and clears the phase tag.
func (c *Completion) SetStatus(s Status) { c.StatusPhase = uint16(s) << 1 }
