package bdev

import (
	"bytes"

	"github.com/npid-project/npid/nvme"
)

const (
	maxCompares       = 4 // at once, on one channel
	compareChunkBytes = 4096
)

// compareBuffers hold what a Compare reads. They are not from the poller's
// pool: the device may need that pool to finish the read.
type compareBuffers struct {
	free    [][]byte
	inUse   int
	waiting Queue
}

// acquire reports whether io has a buffer. If not, io is resumed when it has.
func (b *compareBuffers) acquire(io *IO) bool {
	switch last := len(b.free) - 1; {
	case io.buffer.Bytes != nil:
		return true
	case b.inUse == maxCompares:
		io.submitted, io.request.Blocks = true, 0
		b.waiting.Push(&io.request)
		return false
	case last < 0:
		io.buffer.Bytes = make([]byte, MaxTransferBytes+compareChunkBytes)
	default:
		io.buffer.Bytes, b.free = b.free[last], b.free[:last]
	}
	b.inUse++
	return true
}

func (b *compareBuffers) release(io *IO) {
	if r := b.waiting.requests.Pop(); r != nil {
		r.parent.submitted, r.parent.buffer = false, io.buffer
		io.channel.poller.Defer(&r.parent.resume)
	} else {
		b.inUse--
		b.free = append(b.free, io.buffer.Bytes)
	}
	io.buffer.Bytes = nil
}

// compare returns the outcome of a Compare whose read ended with status.
func (io *IO) compare(status nvme.Status) nvme.Status {
	if io.cancelled {
		return nvme.AbortRequested
	}
	if status != nvme.Success {
		return status
	}
	stored, chunk := io.buffer.Bytes[:io.bytes], io.buffer.Bytes[MaxTransferBytes:]
	for offset := 0; offset < len(stored); offset += len(chunk) {
		chunk = chunk[:min(len(chunk), len(stored)-offset)]
		if err := io.region.Read(chunk, offset); err != nil {
			return StatusOf(err)
		}
		if !bytes.Equal(chunk, stored[offset:][:len(chunk)]) {
			return nvme.CompareFailure | nvme.DoNotRetry
		}
	}
	return nvme.Success
}
