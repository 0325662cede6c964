package nvmf

import (
	"bytes"
	"crypto/sha256"
	"slices"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/crc32c"
	"github.com/npid-project/npid/nvme"
)

// computation is the state of a vendor command that computes over a range.
type computation struct {
	skip, trim int // the bytes that a checksum leaves out of the first block, and of the last
	sha256     resumableHash
	lastDword  [4]byte // of a block map so far
}

// prepareComputation is for Verify too, which only reads.
func (o *offload) prepareComputation() nvme.Status {
	r := o.request
	command, io, blockBytes := &r.Command, &r.io, 1<<r.channel.blockShift
	io.Blocks = command.Blocks()
	o.Sources = append(o.Sources, bdev.Source{Channel: r.channel.disk, Extent: bdev.Extent{LBA: io.LBA, Blocks: io.Blocks}})
	if command.Opcode == nvme.OpVerify {
		o.Kind, r.bytes = bdev.OffloadVerify, uint64(io.Blocks)<<r.channel.blockShift
		return nvme.Success
	}

	o.Consume, o.skip, o.trim = o.compute, int(command.CDW13&0xffff), int(command.CDW13>>16)
	unused, resultBytes := command.CDW12>>16, 0 // A count that overflows its field must not pass for a shorter range.
	switch command.Opcode {
	case nvme.OpCRC32C:
		o.Kind, unused, r.Result = bdev.OffloadCRC32C, unused|command.CDW15, uint64(command.CDW14)
	case nvme.OpSHA256:
		o.Kind, unused, resultBytes = bdev.OffloadSHA256, unused|command.CDW15&^nvme.SHA256More, sha256.Size
		if command.CDW15&nvme.SHA256More != 0 {
			resultBytes = nvme.SHA256StateBytes
		}
	default:
		o.Kind, unused, resultBytes = bdev.OffloadBlockMap, unused|command.CDW13|command.CDW14|command.CDW15, nvme.BlockMapBytes(io.Blocks)
	}
	if unused != 0 || max(o.skip, o.trim) >= blockBytes || o.skip+o.trim > int(io.Blocks)*blockBytes {
		return invalidField
	}
	if o.Kind == bdev.OffloadSHA256 {
		if status := o.beginSHA256(command.CDW14); status != nvme.Success {
			return status
		}
	}
	if resultBytes == 0 {
		return nvme.Success
	}
	return r.mapData(resultBytes, true)
}

// consume takes the next piece of the range.
func (o *offload) consume(before uint32, data []byte) nvme.Status {
	r := o.request
	if o.Kind == bdev.OffloadBlockMap {
		return o.mapBlocks(before, data)
	}
	last := before+uint32(len(data)>>r.channel.blockShift) == r.io.Blocks
	if last {
		data = data[:len(data)-o.trim]
	}
	if before == 0 {
		data = data[o.skip:]
	}
	if o.Kind == bdev.OffloadCRC32C {
		r.Result = uint64(crc32c.Update(uint32(r.Result), data))
		return nvme.Success
	}
	o.sha256.Write(data)
	switch {
	case !last:
		return nvme.Success
	case r.Command.CDW15&nvme.SHA256More != 0:
		return bdev.StatusOf(r.Region.Write(o.saveSHA256(), 0))
	}
	return bdev.StatusOf(r.Region.Write(o.sha256.Sum(o.scratch[:0]), 0))
}

// mapBlocks gives the host a piece's part of the map, in whole dwords. One that the last piece began is given again.
func (o *offload) mapBlocks(before uint32, data []byte) nvme.Status {
	const dwordBits = 32
	r := o.request
	blockBytes, bit := 1<<r.channel.blockShift, before%dwordBits
	part := o.scratch[:nvme.BlockMapBytes(bit+uint32(len(data)/blockBytes))]
	if clear(part); bit > 0 {
		copy(part, o.lastDword[:])
	}
	for block := range slices.Chunk(data, blockBytes) {
		if !bytes.Equal(block, zeroes[:blockBytes]) {
			part[bit/8] |= 1 << (bit % 8)
			r.Result++
		}
		bit++
	}
	copy(o.lastDword[:], part[len(part)-len(o.lastDword):])
	return bdev.StatusOf(r.Region.Write(part, int(before/dwordBits)*len(o.lastDword)))
}
