package ublk

import (
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

const (
	// A successor takes over only a disk of this depth and buffer size.
	depth       = 64
	bufferBytes = 128 << 10

	// MemoryBytes is enough DMA memory for 64 disks.
	MemoryBytes = 64 * (depth*bufferBytes + 1<<20)

	maxDiscardBytes = 1 << 30
	maxZeroesBytes  = 4 << 20 // A controller that encrypts must write them all.
)

// describe returns the disk that shows a namespace.
func describe(c *host.Controller, ns *host.Namespace) params {
	shift := uint8(bits.TrailingZeros(uint(ns.BlockBytes)))
	p := params{
		types: paramsBasic | paramsDiscard, attributes: attrVolatileCache | attrFUA,
		logicalShift: shift, physicalShift: shift, optimalShift: shift, minimumShift: shift,
		maxSectors: uint32(min(bufferBytes, c.MaxTransferBytes()) >> sectorShift), sectors: uint64(ns.Bytes() >> sectorShift),
		discardGranularity: uint32(ns.BlockBytes), maxDiscardSegments: 1,
	}
	if ns.ReadOnly {
		p.attributes |= attrReadOnly
	}
	if c.Identity().ONCS&nvme.ONCSDatasetManagement != 0 {
		p.maxDiscardSectors = maxDiscardBytes >> sectorShift
	}
	if c.Identity().ONCS&nvme.ONCSWriteZeroes != 0 {
		p.maxZeroesSectors = maxZeroesBytes >> sectorShift
	}
	return p
}

// translate returns a request's command, and the part of its buffer that goes with that.
func translate(ns *host.Namespace, r request, buffer host.Buffer) (command nvme.Command, data host.Buffer, errno unix.Errno) {
	op := r.opFlags & opMask
	if op == opFlush {
		return nvme.Command{Opcode: nvme.OpFlush, NSID: ns.ID}, data, 0
	}
	perBlock, length := uint64(ns.BlockBytes>>sectorShift), int(r.sectors)<<sectorShift
	if length == 0 || (r.firstSector|uint64(r.sectors))%perBlock != 0 {
		return command, data, unix.EINVAL
	}
	lba, blocks := r.firstSector/perBlock, length/ns.BlockBytes
	switch {
	case op == opRead && length <= bufferBytes:
		command, data = ns.Command(nvme.OpRead, lba, blocks), buffer.Slice(0, length)
	case op == opWrite && length <= bufferBytes:
		command, data = ns.Command(nvme.OpWrite, lba, blocks), buffer.Slice(0, length)
	case op == opWriteZeroes && length <= maxZeroesBytes:
		command = ns.Command(nvme.OpWriteZeroes, lba, blocks)
	case op == opDiscard:
		data = buffer.Slice(0, int(unsafe.Sizeof(nvme.DSMRange{})))
		*(*nvme.DSMRange)(unsafe.Pointer(&data.Bytes[0])) = nvme.DSMRange{Blocks: uint32(blocks), LBA: lba}
		return nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: ns.ID, CDW11: nvme.DSMDeallocate}, data, 0
	default:
		return command, data, unix.EOPNOTSUPP
	}
	if r.opFlags&flagFUA != 0 {
		command.CDW12 |= nvme.ForceUnitAccess
	}
	return command, data, 0
}

// transferred is the result of a request that succeeded.
func (r request) transferred() int32 {
	if op := r.opFlags & opMask; op == opRead || op == opWrite {
		return int32(r.sectors << sectorShift)
	}
	return 0
}

// isOutage reports whether a status says only that the target is out of reach for now.
func isOutage(status nvme.Status) bool {
	return status.Code() == nvme.NamespaceNotReady || status.IsPathError()
}

// errnoOf returns an errno that the block layer tells apart.
func errnoOf(status nvme.Status) unix.Errno {
	switch status.Code() {
	case nvme.CapacityExceeded:
		return unix.ENOSPC
	case nvme.ReservationConflict:
		return unix.EBADE
	case nvme.WriteFault, nvme.UnrecoveredReadError:
		return unix.ENODATA
	default:
		return unix.EIO
	}
}
