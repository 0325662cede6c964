package nvme

// Values of FUSE, under FlagsFuseMask (NVMe 1.4, 4.2).
const (
	FlagsFuseFirst  uint8 = 0x01
	FlagsFuseSecond uint8 = 0x02
)

// FUSESCompareAndWrite is a bit of IdentifyController.FUSES (NVMe 1.4, 5.15.2.2).
const FUSESCompareAndWrite uint16 = 1 << 0

// Generic statuses of fused operations (NVMe 1.4, 4.6.1).
const (
	AbortedFailedFused      Status = 0x009
	AbortedMissingFused     Status = 0x00a
	AtomicWriteUnitExceeded Status = 0x014
)

// Fuse is the command's place in a fused operation, or zero.
func (c *Command) Fuse() uint8 { return c.Flags & FlagsFuseMask }
