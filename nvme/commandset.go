package nvme

// CNSCommandSetController is the CNS value for a command set's own Identify Controller. The top byte of CDW11 names
// the command set, and the NVM Command Set is zero (NVMe 2.1, Identify command).
const CNSCommandSetController uint8 = 0x06

// DescriptorCommandSet is the namespace descriptor that holds its Command Set Identifier.
const DescriptorCommandSet uint8 = 4

// Bits of IdentifyNamespace.NSFEAT (NVMe 1.4, 5.15.2.1).
const (
	NSFEATAtomicSizes    uint8 = 1 << 1
	NSFEATPreferredSizes uint8 = 1 << 4
)

// IdentifyNVMController is the start of the data of CNS 06h for the NVM Command Set. A zero states no limit.
type IdentifyNVMController struct {
	_     uint8
	WZSL  uint8 // log2 of the pages in one Write Zeroes
	_     uint8
	DMRL  uint8  // ranges in one Dataset Management
	DMRSL uint32 // blocks in one range
	DMSL  uint64 // blocks in all its ranges
}
