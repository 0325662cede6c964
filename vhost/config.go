package vhost

import (
	"math"
	"math/bits"

	"github.com/npid-project/npid/bdev"
)

const (
	sectorBytes = 512 // whatever the block size
	// maxSegments lets a request fit QEMU's default queue of 128 without indirect descriptors.
	maxSegments       = 126
	maxDiscardSectors = 1 << 30 / sectorBytes
	// maxZeroSectors is small because an encrypted volume must write them all, and a migration waits for that.
	maxZeroSectors = 16 << 20 / sectorBytes
)

// configSpace is struct virtio_blk_config (virtio, Block Device, Device configuration layout).
type configSpace [64]byte

func (c *configSpace) sectors() uint64 { return le.Uint64(c[:]) }

func describe(info bdev.Info, queues int) (features uint64, c configSpace) {
	if features = commonFeatures; info.ReadOnly {
		features |= featureReadOnly
	}
	blockSectors, geometry := uint32(info.BlockBytes/sectorBytes), info.Geometry
	le.PutUint64(c[0:], info.Blocks*uint64(blockSectors))
	le.PutUint32(c[12:], maxSegments)
	le.PutUint32(c[20:], uint32(info.BlockBytes))
	if unit := geometry.WriteGranularity; unit <= math.MaxUint16 {
		le.PutUint16(c[26:], uint16(unit))
		// Guests make their file systems' blocks as large as a physical one, and few can mount more than a page.
		if bits.OnesCount32(unit) == 1 {
			c[24] = uint8(bits.TrailingZeros32(min(unit, uint32(4096/info.BlockBytes))))
		}
	}
	le.PutUint32(c[28:], geometry.OptimalWrite)
	c[32] = 1 // writeback
	le.PutUint16(c[34:], uint16(queues))
	le.PutUint32(c[36:], maxDiscardSectors)
	le.PutUint32(c[40:], 1) // ranges in a discard
	le.PutUint32(c[44:], min(max(geometry.DeallocateGranularity, 1), maxDiscardSectors/blockSectors)*blockSectors)
	le.PutUint32(c[48:], maxZeroSectors)
	le.PutUint32(c[52:], 1) // ranges in a write of zeroes
	return features, c
}
