package remote

import (
	"cmp"
	"math"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// The most that the commands' own fields can hold (NVMe 1.4, 6.7, and Write Zeroes command).
const (
	mostZeroBlocks       = 1 << 16
	mostDeallocateRanges = 256
)

// commandLimits is the most that one command on a route may cover. None is zero.
type commandLimits struct {
	zeroBlocks            uint32 // in a Write Zeroes
	deallocateRanges      int    // in a Dataset Management
	deallocateRangeBlocks uint32 // in each of its ranges; no more than deallocateBlocks
	deallocateBlocks      uint64 // in all of them
}

func newCommandLimits(stated tcp.CommandLimits, blockBytes int) commandLimits {
	total := cmp.Or(stated.DeallocateBlocks, math.MaxUint64)
	return commandLimits{
		zeroBlocks:            uint32(min(cmp.Or(stated.WriteZeroesBytes/uint64(blockBytes), mostZeroBlocks), mostZeroBlocks)),
		deallocateRanges:      cmp.Or(int(stated.DeallocateRanges), mostDeallocateRanges),
		deallocateRangeBlocks: uint32(min(uint64(cmp.Or(stated.DeallocateRangeBlocks, math.MaxUint32)), total)),
		deallocateBlocks:      total,
	}
}

// geometryOf reads a namespace's preferred and atomic sizes (NVMe 1.4, 5.15.2.1 and 6.4).
func geometryOf(id *nvme.IdentifyNamespace, controller *tcp.Info) bdev.Geometry {
	// The fields count from zero, so one block cannot be told from a field that was left empty.
	blocks := func(field uint16) uint32 {
		if field == 0 {
			return 0
		}
		return uint32(field) + 1
	}
	g := bdev.Geometry{IOBoundary: uint32(id.NOIOB)}
	const laterPreferredSizes = 1 << 5 // With this bit of NVMe 2.1 alone, NPDG and NPDA are not valid.
	if id.NSFEAT&(nvme.NSFEATPreferredSizes|laterPreferredSizes) != 0 {
		g.WriteGranularity, g.WriteAlignment, g.OptimalWrite = blocks(id.NPWG), blocks(id.NPWA), blocks(id.NOWS)
	}
	if id.NSFEAT&nvme.NSFEATPreferredSizes != 0 {
		g.DeallocateGranularity, g.DeallocateAlignment = blocks(id.NPDG), blocks(id.NPDA)
	}
	if id.NABO != 0 { // Linux makes no use of boundaries that start at an offset either.
		return g
	}
	g.AtomicWrite = blocks(controller.Identify.AWUPF)
	if id.NSFEAT&nvme.NSFEATAtomicSizes != 0 {
		g.AtomicWrite, g.AtomicBoundary = cmp.Or(blocks(id.NAWUPF), g.AtomicWrite), blocks(id.NABSPF)
	}
	// A write that is split to fit MDTS is not atomic.
	g.AtomicWrite = min(g.AtomicWrite, uint32(controller.MaxTransferBytes>>id.Format().LBADS))
	return g
}
