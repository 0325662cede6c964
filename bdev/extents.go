package bdev

import (
	"math"

	"github.com/npid-project/npid/nvme"
)

// maxExtentLists bounds a channel's memory for them. Further deallocations go one range at a time.
const maxExtentLists = 32

// Extent is a range of blocks.
type Extent struct {
	LBA    uint64
	Blocks uint32
}

// End is the block after the last.
func (e Extent) End() uint64 { return e.LBA + uint64(e.Blocks) }

// Bounds returns the least range, from first up to end, that has all of the request's blocks.
func (r *Request) Bounds() (first, end uint64) {
	if len(r.Extents) == 0 {
		return r.LBA, r.LBA + uint64(r.Blocks)
	}
	first = math.MaxUint64
	for _, e := range r.Extents {
		first, end = min(first, e.LBA), max(end, e.End())
	}
	return first, end
}

// extentLists hold private copies of the ranges of deallocations.
type extentLists struct {
	free  [][]Extent
	inUse int
}

// takesOneRequest reports whether io is a deallocation whose ranges can all go down together.
func (io *IO) takesOneRequest() bool {
	c, info := io.channel, io.channel.disk.info.Load()
	return io.Op == OperationDeallocate && io.ranges > 1 && io.nextRange == 0 &&
		info.Deallocate && info.DeallocateExtents && c.extents.inUse < maxExtentLists
}

// issueExtents submits all of io's ranges as one request. It joins those that touch, and drops empty ones.
func (io *IO) issueExtents() {
	c, r := io.channel, &io.request
	c.extents.inUse++
	if last := len(c.extents.free) - 1; last >= 0 {
		r.Extents, c.extents.free = c.extents.free[last], c.extents.free[:last]
	} else {
		r.Extents = make([]Extent, 0, io.ranges)
	}
	for ; io.nextRange < io.ranges; io.nextRange++ {
		lba, blocks, status := io.rangeAt(io.nextRange)
		switch last := len(r.Extents) - 1; {
		case status != nvme.Success:
			io.fail(status)
			return
		case blocks == 0:
		case last >= 0 && r.Extents[last].End() == lba && blocks <= math.MaxUint32-r.Extents[last].Blocks:
			r.Extents[last].Blocks += blocks
		default:
			r.Extents = append(r.Extents, Extent{lba, blocks})
		}
		io.bytes += uint64(blocks) << c.disk.blockShift
	}
	if len(r.Extents) == 0 {
		io.finish(nvme.Success)
		return
	}
	r.Op, r.LBA, r.Blocks, r.Unbounded = OpDeallocate, 0, 0, false
	io.submit()
}

// dropExtents undoes issueExtents, if that was called.
func (io *IO) dropExtents() {
	if lists, r := &io.channel.extents, &io.request; r.Extents != nil {
		lists.inUse--
		lists.free, r.Extents = append(lists.free, r.Extents[:0]), nil
		io.nextRange, io.bytes = 0, 0
	}
}
