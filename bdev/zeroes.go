package bdev

import (
	"cmp"

	"github.com/npid-project/npid/nvme"
)

// maxZeroWrites is how many writes of one emulated Write Zeroes are in flight together.
const maxZeroWrites = 8

// takesManyWrites reports whether io is a Write Zeroes that the device lacks, and that no single write can replace.
func (io *IO) takesManyWrites() bool {
	c := io.channel
	return io.Op == OperationWriteZeroes && io.ranges == 0 && io.left > c.maxBlocks() && !c.disk.info.Load().WriteZeroes
}

// advanceChildren gives the next chunks of io to child IOs, or finishes it. Each child's end resumes io.
func (io *IO) advanceChildren() {
	c := io.channel
	io.hasChildren = true
	if io.cancelled {
		io.failure = nvme.AbortRequested
	}
	if io.children.Len() == 0 && (io.left == 0 || io.failure != nvme.Success) {
		io.finish(io.failure)
		return
	}
	for room := maxZeroWrites - io.children.Len(); room > 0 && io.left > 0 && io.failure == nvme.Success; room-- {
		child := c.spareChildren.Pop()
		if child == nil {
			child = &IO{Op: OperationWriteZeroes}
			child.Done = child.childDone
		}
		child.whole, child.LBA, child.Blocks = io, io.lba, min(io.left, c.maxBlocks())
		child.FUA, child.Replayed, child.Fetched, child.control = io.FUA, io.Replayed, io.Fetched, io.control
		io.lba, io.left = io.lba+uint64(child.Blocks), io.left-child.Blocks
		io.children.Push(&child.sibling, child)
		c.Submit(child)
	}
}

func (io *IO) childDone(status nvme.Status) {
	whole := io.whole
	whole.failure = cmp.Or(whole.failure, status)
	whole.bytes += io.bytes
	whole.request.AtTarget += io.request.AtTarget
	whole.children.Remove(&io.sibling)
	io.whole = nil
	whole.channel.spareChildren.Push(&io.sibling, io)
	whole.channel.poller.Defer(&whole.resume)
}

func (io *IO) cancelChildren() {
	for child := io.children.Front(); child != nil; {
		if child.cancelled {
			child = child.sibling.Next()
		} else {
			child.Cancel() // This may end any of them.
			child = io.children.Front()
		}
	}
}
