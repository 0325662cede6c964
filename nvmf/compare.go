package nvmf

import (
	"bytes"
	"slices"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

const (
	maxCompares       = 4 // at once, on one channel
	comparePieceBytes = 4096
)

// compareBuffers hold what a Compare reads. They are not from the poller's
// pool: the device may need that pool to finish the read.
type compareBuffers struct {
	free    [][]byte
	lent    int
	waiting []*Request
}

func (r *Request) compare() nvme.Status {
	if status := r.mapBlocks(bdev.OpRead, false); status != nvme.Success {
		return status
	}
	if b := &r.channel.compares; b.lent < maxCompares {
		r.scratch = accel.Region{Bytes: b.take()}
		r.readToCompare(nvme.Success)
	} else {
		r.phase = phaseBuffer
		b.waiting = append(b.waiting, r)
	}
	return nvme.Success
}

func (r *Request) readToCompare(nvme.Status) {
	if r.interrupted() {
		r.compared(nvme.AbortRequested)
		return
	}
	r.step = (*Request).compared
	r.submitOwnData(bdev.OpRead, r.Command.LBA(), r.Command.Blocks())
}

func (r *Request) compared(status nvme.Status) {
	buffer := r.scratch.Bytes
	switch {
	case r.interrupted():
		status = nvme.AbortRequested
	case status == nvme.Success:
		status = compareRegion(&r.Region, buffer[:r.bytes], buffer[bdev.MaxTransferBytes:])
	}
	r.scratch.Bytes = nil
	r.channel.compares.give(buffer)
	r.finish(status)
}

func compareRegion(region *accel.Region, stored, piece []byte) nvme.Status {
	for offset := 0; offset < len(stored); offset += len(piece) {
		piece = piece[:min(len(piece), len(stored)-offset)]
		if err := region.Read(piece, offset); err != nil {
			return bdev.StatusOf(err)
		}
		if !bytes.Equal(piece, stored[offset:][:len(piece)]) {
			return nvme.CompareFailure | nvme.DoNotRetry
		}
	}
	return nvme.Success
}

func (b *compareBuffers) take() []byte {
	b.lent++
	last := len(b.free) - 1
	if last < 0 {
		return make([]byte, bdev.MaxTransferBytes+comparePieceBytes)
	}
	buffer := b.free[last]
	b.free = b.free[:last]
	return buffer
}

func (b *compareBuffers) give(buffer []byte) {
	if len(b.waiting) == 0 {
		b.lent--
		b.free = append(b.free, buffer)
		return
	}
	next := b.waiting[0]
	b.leave(next)
	next.phase, next.scratch = phaseRunning, accel.Region{Bytes: buffer}
	next.yield((*Request).readToCompare)
}

func (b *compareBuffers) leave(r *Request) {
	at := slices.Index(b.waiting, r)
	b.waiting = slices.Delete(b.waiting, at, at+1)
}
