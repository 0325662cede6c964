package remote

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
)

const (
	// maxChildren is how many commands of one Write Zeroes or deallocation are in flight together.
	maxChildren = 8
	// dsmRangeBytes is the size of a range of Dataset Management (NVMe 1.4, 6.7).
	dsmRangeBytes = 16
)

// rangeLimits is the most that one Write Zeroes or deallocation may cover.
type rangeLimits struct {
	ranges      int
	rangeBlocks uint32
	blocks      uint64
}

func (r *route) limitsFor(op bdev.Op) rangeLimits {
	if op == bdev.OpDeallocate {
		return rangeLimits{r.limits.deallocateRanges, r.limits.deallocateRangeBlocks, r.limits.deallocateBlocks}
	}
	blocks := r.maxBlocks
	if r.session.writeZeroes {
		blocks = r.limits.zeroBlocks
	}
	return rangeLimits{1, blocks, uint64(blocks)}
}

func (l rangeLimits) allow(extents []bdev.Extent) bool {
	var total uint64
	for _, e := range extents {
		if total += uint64(e.Blocks); e.Blocks > l.rangeBlocks {
			return false
		}
	}
	return len(extents) <= l.ranges && total <= l.blocks
}

// splitter cuts a request's extents into as few commands as its limits allow.
type splitter struct {
	limits rangeLimits
	rest   []bdev.Extent
	taken  uint32 // blocks of the first of rest
}

// next returns one command's extents, in the memory of buffer.
func (s *splitter) next(buffer []bdev.Extent) []bdev.Extent {
	buffer = buffer[:0]
	for room := s.limits.blocks; room > 0 && len(buffer) < s.limits.ranges && len(s.rest) > 0; {
		from := s.rest[0]
		blocks := uint32(min(uint64(min(from.Blocks-s.taken, s.limits.rangeBlocks)), room))
		buffer = append(buffer, bdev.Extent{LBA: from.LBA + uint64(s.taken), Blocks: blocks})
		room -= uint64(blocks)
		if s.taken += blocks; s.taken == from.Blocks {
			s.rest, s.taken = s.rest[1:], 0
		}
	}
	return buffer
}

// childRequest is a part of a request that was too large for one command. It gets a task like any request, so it
// is fenced and retried by itself, and is split again if it comes to a path with lower limits.
type childRequest struct {
	bdev.Request
	parent  *task
	node    list.Node[childRequest]
	extents []bdev.Extent
}

func newChildRequest() *childRequest {
	child := new(childRequest)
	child.Done = child.done
	return child
}

// extents is the blocks of a Write Zeroes or deallocation.
func (t *task) extents() []bdev.Extent {
	if r := t.request; len(r.Extents) > 0 {
		return r.Extents
	}
	t.onlyExtent[0] = bdev.Extent{LBA: t.request.LBA, Blocks: t.request.Blocks}
	return t.onlyExtent[:]
}

// advanceChildren keeps maxChildren in flight, and completes the request after the last.
func (t *task) advanceChildren() {
	c, r := t.channel, t.request
	t.inChildLoop = true
	for t.children.Len() < maxChildren && len(t.splitter.rest) > 0 && t.failure == nvme.Success {
		child := c.pollGroup.freeChildren.take(newChildRequest)
		child.parent, child.extents = t, t.splitter.next(child.extents)
		child.Op, child.FUA, child.Deadline, child.AtTarget = r.Op, r.FUA, t.deadline, 0
		child.LBA, child.Blocks, child.Extents = 0, 0, child.extents
		if len(child.extents) == 1 {
			child.LBA, child.Blocks, child.Extents = child.extents[0].LBA, child.extents[0].Blocks, nil
		}
		t.children.Push(&child.node, child)
		c.Submit(&child.Request)
	}
	t.inChildLoop = false
	if t.children.Len() == 0 {
		t.finish(t.failure)
	}
}

func (child *childRequest) done(status nvme.Status) {
	t := child.parent
	t.children.Remove(&child.node)
	t.request.AtTarget += child.AtTarget
	t.failure = cmp.Or(t.failure, status)
	child.parent = nil
	t.channel.pollGroup.freeChildren.put(child)
	if !t.inChildLoop {
		t.advanceChildren()
	}
}

func (t *task) cancelChildren() {
	t.inChildLoop = true
	for child := t.children.Front(); child != nil; child = t.children.Front() {
		t.channel.Cancel(&child.Request)
	}
}

// encodeRanges makes the request's extents the data of a Dataset Management, and returns how many there are.
func (t *task) encodeRanges() int {
	extents := t.extents()
	wire := slices.Grow(t.dsm.Bytes[:0], len(extents)*dsmRangeBytes)
	for _, e := range extents {
		wire = binary.LittleEndian.AppendUint32(wire, 0) // no context attributes
		wire = binary.LittleEndian.AppendUint32(wire, e.Blocks)
		wire = binary.LittleEndian.AppendUint64(wire, e.LBA)
	}
	t.dsm.Bytes = wire
	return len(extents)
}
