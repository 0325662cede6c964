package nvmf

import (
	"encoding/binary"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// dsmRangeBytes is the size of a range of Dataset Management (NVMe 1.4, 6.7).
const dsmRangeBytes = 16

// start translates an I/O command for its namespace's disk.
func (r *Request) start(op Operation, ch channel) {
	if ch.disk == nil {
		r.finish(inactiveNamespace)
		return
	}
	io, status := &r.io, nvme.Success
	r.channel, io.Op, io.Ranges = ch, op, nil
	io.FUA = op.Modifies() && r.queue.controller.writeThrough.Load()
	switch op {
	case OperationFlush:
		r.flush = ch.namespace.beginFlush()
	case OperationDeallocate:
		status = r.mapRanges()
	default:
		io.LBA, io.Blocks = r.Command.LBA(), r.Command.Blocks()
		io.FUA = io.FUA || r.Command.CDW12&nvme.ForceUnitAccess != 0
		if op != OperationWriteZeroes {
			status = r.mapBlocks(ch)
		}
	}
	if rs := ch.namespace.reservations; rs != nil && status == nvme.Success {
		status = rs.admit(r)
	}
	if status == nvme.Success {
		ch.disk.Submit(io)
	} else {
		ch.disk.Fail(io, status)
	}
}

// mapBlocks validates the range of a command that has data, and maps that data.
func (r *Request) mapBlocks(ch channel) nvme.Status {
	r.bytes = uint64(r.io.Blocks) << ch.blockShift
	if r.bytes > bdev.MaxTransferBytes { // MDTS (NVMe 1.4, 5.15.2.2)
		return invalidField
	}
	if status := ch.disk.Check(&r.io); status != nvme.Success {
		return status
	}
	return r.mapData(int(r.bytes), r.io.Op == OperationRead)
}

// mapRanges maps the list of a Dataset Management. Attributes other than Deallocate are only hints (NVMe 1.4, 6.7).
func (r *Request) mapRanges() nvme.Status {
	ranges := (*dsmRanges)(r)
	r.io.Blocks = 0
	if r.Command.CDW11&nvme.DSMDeallocate != 0 {
		r.io.Ranges = ranges
	}
	return r.mapData(ranges.Len()*dsmRangeBytes, false)
}

// dsmRanges is a command's data as bdev.Ranges.
type dsmRanges Request

func (r *dsmRanges) Len() int { return int(r.Command.CDW10&0xff) + 1 }

func (r *dsmRanges) At(index int) (lba uint64, blocks uint32, status nvme.Status) {
	err := r.Region.Read(r.dsmRange[:], index*dsmRangeBytes)
	return binary.LittleEndian.Uint64(r.dsmRange[8:]), binary.LittleEndian.Uint32(r.dsmRange[4:]), bdev.StatusOf(err)
}

// flushAll flushes every namespace even if some fail, and reports the first failure (NVMe 1.4, 6.8).
func (r *Request) flushAll() { r.flushRange(1, MaxNamespaces) }

func (r *Request) flushRange(first, last uint32) {
	r.io.Op, r.outcome, r.flushing, r.lastNSID = OperationFlush, nvme.Success, first-1, last
	r.flushNext()
}

func (r *Request) flushNext() {
	for r.flushing < r.lastNSID {
		if r.cancelled {
			r.finish(nvme.AbortRequested)
			return
		}
		r.flushing++
		if r.channel = r.queue.group.channel(r.flushing); r.channel.disk != nil {
			r.flush = r.channel.namespace.beginFlush()
			r.io.Fetched = r.queue.group.poller.Now() // One disk's latency leaves out another's.
			r.channel.disk.Submit(&r.io)
			return
		}
	}
	r.finish(r.outcome)
}

func (r *Request) flushed(status nvme.Status, removed bool) {
	if r.outcome == nvme.Success && !removed {
		r.outcome = status
	}
	if !r.cancelled { // The flush of a shutdown can outlive its controller, and the memory of the counters.
		r.queue.count(r, status)
	}
	r.flushNext()
}
