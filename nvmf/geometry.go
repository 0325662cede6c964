package nvmf

import (
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// describeGeometry fills in a namespace's preferred and atomic sizes (NVMe 1.4, 5.15.2.1 and 6.4). Linux takes the
// lesser of NPWG and NAWUPF as the physical block size.
func describeGeometry(id *nvme.IdentifyNamespace, g bdev.Geometry) {
	fromZero := func(blocks uint32) uint16 { return uint16(min(max(blocks, 1), 1<<16) - 1) }
	id.NPWG, id.NPWA, id.NOWS = fromZero(g.WriteGranularity), fromZero(g.WriteAlignment), fromZero(g.OptimalWrite)
	id.NPDG, id.NPDA = fromZero(g.DeallocateGranularity), fromZero(g.DeallocateAlignment)
	if id.NPWG|id.NPWA|id.NOWS|id.NPDG|id.NPDA != 0 {
		id.NSFEAT |= nvme.NSFEATPreferredSizes
	}
	id.NOIOB = uint16(g.IOBoundary)
	if g.AtomicWrite > 1 {
		id.NSFEAT |= nvme.NSFEATAtomicSizes
		id.NAWUPF, id.NABSPF = fromZero(g.AtomicWrite), fromZero(g.AtomicBoundary)
		id.NAWUN, id.NABSN = id.NAWUPF, id.NABSPF // These may not be the smaller pair.
	}
}

// describeFusing states a Compare and Write that is longer than ACWU, which is one block.
func describeFusing(id *nvme.IdentifyNamespace, blocks uint32) {
	if blocks > 1 {
		id.NSFEAT |= nvme.NSFEATAtomicSizes
		id.NACWU = uint16(blocks - 1)
	}
}
