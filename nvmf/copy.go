package nvmf

import (
	"cmp"
	"encoding/binary"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// The limits of Copy, and its fields (NVM Command Set, Copy command).
const (
	maxCopyBytes   = 16 << 20
	maxCopyRanges  = 128
	copyRangeBytes = 32

	copyFormats = 1<<nvme.CopyWithinNamespace | optionalCopyFormats
	// optionalCopyFormats are refused until the host enables them.
	optionalCopyFormats = 1 << nvme.CopyBetweenNamespaces

	sizeLimitExceeded = nvme.CommandSizeLimitExceeded | nvme.DoNotRetry
)

func describeCopy(id *nvme.IdentifyNamespace, blockShift uint8) {
	id.MCL, id.MSRC = maxCopyBytes>>blockShift, maxCopyRanges-1
	id.MSSRL = uint16(id.MCL)
}

// prepareCopy reads each source range once. Whatever it returns, the IO's blocks cover all that a predecessor may
// have written for this command, even if that one had a source, a feature or a mapping which is now gone.
func (o *offload) prepareCopy() nvme.Status {
	r := o.request
	c, io := r.queue.controller, &r.io
	ranges, format, mostBlocks := int(r.Command.CDW12&0xff)+1, r.Command.CDW12>>8&0xf, uint32(maxCopyBytes>>r.channel.blockShift)
	o.Kind, io.Op, io.Blocks = bdev.OffloadCopy, OperationWrite, mostBlocks
	io.FUA = r.Command.CDW12&nvme.ForceUnitAccess != 0 || c.writeThrough.Load()
	if (1<<nvme.CopyWithinNamespace|c.copyFormats.Load())>>format&1 == 0 {
		return invalidField
	}
	if ranges > maxCopyRanges {
		return sizeLimitExceeded
	}
	if status := r.mapData(ranges*copyRangeBytes, false); status != nvme.Success {
		return status
	}
	verdict, blocks, entry := nvme.Success, uint32(0), o.scratch[:copyRangeBytes]
	for index := range ranges {
		if err := r.Region.Read(entry, index*copyRangeBytes); err != nil {
			return bdev.StatusOf(err)
		}
		source := bdev.Source{Channel: r.channel.disk}
		source.LBA, source.Blocks = binary.LittleEndian.Uint64(entry[8:]), uint32(binary.LittleEndian.Uint16(entry[16:]))+1
		if format == nvme.CopyBetweenNamespaces {
			var status nvme.Status
			source.Channel, status = r.queue.copySource(binary.LittleEndian.Uint32(entry))
			verdict = cmp.Or(verdict, status)
		}
		o.Sources, blocks = append(o.Sources, source), blocks+source.Blocks
	}
	if blocks > mostBlocks {
		return sizeLimitExceeded
	}
	io.Blocks, r.bytes = blocks, uint64(blocks)<<r.channel.blockShift
	return verdict
}

// copySource returns the channel of a namespace that the queue's host may read.
func (q *Queue) copySource(nsid uint32) (*bdev.DiskChannel, nvme.Status) {
	if !validNSID(nsid) {
		return nil, invalidNamespace
	}
	c, ch := q.controller, q.group.channel(nsid)
	switch {
	case ch.disk == nil:
		return nil, inactiveNamespace
	case c.hasReservations() && !ch.namespace.reservations.current.Load().Allows(c.config.Fabrics.HostID, true):
		return nil, nvme.ReservationConflict | nvme.DoNotRetry
	}
	return ch.disk, nvme.Success
}
