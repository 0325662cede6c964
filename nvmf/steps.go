package nvmf

import (
	"encoding/binary"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// This file has the commands that take several requests of a device, one after another.

const dsmRangeBytes = 16

// zeroes is only ever read.
var zeroes [bdev.MaxTransferBytes]byte

// ended finishes r, and says so, if its last step failed or it was interrupted.
func (r *Request) ended(status nvme.Status) bool {
	if status == nvme.Success && r.interrupted() {
		status = nvme.AbortRequested
	}
	if status != nvme.Success {
		r.finish(status)
	}
	return status != nvme.Success
}

func (r *Request) writeZeroes() nvme.Status {
	ns, lba, blocks := r.channel.namespace, r.Command.LBA(), r.Command.Blocks()
	if status := ns.check(bdev.OpWriteZeroes, lba, blocks); status != nvme.Success {
		return status
	}
	r.bytes = uint64(blocks) << ns.blockShift
	if ns.info.Load().WriteZeroes {
		r.submit(bdev.OpWriteZeroes, lba, blocks)
	} else {
		r.position, r.scratch = 0, accel.Region{Bytes: zeroes[:]}
		r.writeNextZeroes(nvme.Success)
	}
	return nvme.Success
}

func (r *Request) writeNextZeroes(status nvme.Status) {
	if r.ended(status) {
		return
	}
	lba := r.Command.LBA() + uint64(r.position)
	left := r.Command.Blocks() - r.position
	blocks := min(left, uint32(bdev.MaxTransferBytes)>>r.channel.namespace.blockShift)
	r.position += blocks
	r.step = nil
	if blocks < left {
		r.step = (*Request).wroteZeroes
	}
	r.submitOwnData(bdev.OpWrite, lba, blocks)
}

func (r *Request) wroteZeroes(status nvme.Status) {
	if !r.ended(status) {
		r.yield((*Request).writeNextZeroes)
	}
}

func (r *Request) rangeCount() uint32 { return r.Command.CDW10&0xff + 1 }

// manageDataset checks every range before it deallocates any. Other attributes are only hints.
func (r *Request) manageDataset() nvme.Status {
	status := r.mapData(int(r.rangeCount())*dsmRangeBytes, false)
	if status != nvme.Success {
		return status
	}
	r.position = r.rangeCount()
	if r.Command.CDW11&nvme.DSMDeallocate != 0 {
		for i := range r.rangeCount() {
			if _, _, status := r.readRange(i); status != nvme.Success {
				return status
			}
		}
		if r.channel.namespace.info.Load().Deallocate {
			r.position = 0
		}
	}
	r.deallocateNext(nvme.Success)
	return nvme.Success
}

// readRange validates at each reading, since the host can change its memory.
func (r *Request) readRange(index uint32) (lba uint64, blocks uint32, status nvme.Status) {
	if err := r.Region.Read(r.dsmRange[:], int(index)*dsmRangeBytes); err != nil {
		return 0, 0, bdev.StatusOf(err)
	}
	blocks, lba = binary.LittleEndian.Uint32(r.dsmRange[4:]), binary.LittleEndian.Uint64(r.dsmRange[8:])
	if blocks == 0 {
		return 0, 0, nvme.Success
	}
	return lba, blocks, r.channel.namespace.check(bdev.OpDeallocate, lba, blocks)
}

func (r *Request) deallocateNext(status nvme.Status) {
	for !r.ended(status) {
		if r.position == r.rangeCount() {
			r.finish(nvme.Success)
			return
		}
		var lba uint64
		var blocks uint32
		lba, blocks, status = r.readRange(r.position)
		r.position++
		if status == nvme.Success && blocks > 0 {
			r.bytes += uint64(blocks) << r.channel.namespace.blockShift
			r.step = (*Request).deallocated
			r.submit(bdev.OpDeallocate, lba, blocks)
			return
		}
	}
}

func (r *Request) deallocated(status nvme.Status) {
	if !r.ended(status) {
		r.yield((*Request).deallocateNext)
	}
}

// flushAll flushes every namespace even if some fail, and reports the first failure.
func (r *Request) flushAll() {
	r.kind, r.position, r.outcome = OperationFlush, 0, nvme.Success
	r.flushNext()
}

func (r *Request) flushNext() {
	for r.position < MaxNamespaces {
		if r.cancelled {
			r.finish(nvme.AbortRequested)
			return
		}
		r.position++
		if ch := r.queue.group.channel(r.position); ch != nil {
			ch.attach(r)
			r.step, r.started = (*Request).flushed, r.queue.group.poller.Now()
			r.submit(bdev.OpFlush, 0, 0)
			return
		}
	}
	r.finish(r.outcome)
}

func (r *Request) flushed(status nvme.Status) {
	if r.outcome == nvme.Success && !r.orphaned {
		r.outcome = status
	}
	r.orphaned = false
	if !r.cancelled { // The flush of a shutdown can outlive its controller, and the memory of the counters.
		r.queue.count(r, status)
	}
	r.channel.detach(r)
	r.flushNext()
}
