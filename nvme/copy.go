package nvme

// Opcodes of the NVM Command Set that move no blocks to or from the host (NVMe 1.4, Verify command; NVM Command Set,
// Copy command).
const (
	OpVerify uint8 = 0x0c
	OpCopy   uint8 = 0x19
)

// Bits of IdentifyController.ONCS.
const (
	ONCSVerify uint16 = 1 << 7
	ONCSCopy   uint16 = 1 << 8
	// ONCSCopySingleAtomicity says that a Copy is as atomic as one write of all its blocks.
	ONCSCopySingleAtomicity uint16 = 1 << 9
)

// Formats of CopyRange, in bits 8-11 of CDW12. Bit n of OCFS offers format n.
const (
	CopyWithinNamespace = 0
	// CopyBetweenNamespaces must be enabled by its bit in the CDFE field of Host Behavior Support.
	CopyBetweenNamespaces = 2
)

// Statuses specific to Copy.
const (
	CommandSizeLimitExceeded Status = 0x183
	IncompatibleNamespace    Status = 0x185
	OverlappingIORange       Status = 0x187
)

// CopyRange is one source range in the data of Copy. The command's LBA is the destination, and the low byte of CDW12
// counts the ranges from zero.
type CopyRange struct {
	NSID uint32 // only in CopyBetweenNamespaces
	_    uint32
	LBA  uint64
	NLB  uint16 // blocks, counted from zero
	_    [14]byte
}
