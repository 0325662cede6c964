package bdev

import (
	"bytes"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

const (
	maxCompares       = 4 // at once, on one channel
	compareChunkBytes = 4096
)

// compareBuffers hold what a channel's Compares read. A Compare that gets a small one takes several reads.
type compareBuffers struct {
	buffers
	waiting Queue
	waiter  *accel.Waiter // apart, because it may outlive the channel's use
	chunk   []byte
}

// acquire reports whether io has a buffer. If not, io is resumed when it has.
func (b *compareBuffers) acquire(io *IO) bool {
	if io.buffer.Bytes != nil || b.waiting.Front() == nil && b.take(io) {
		return true
	}
	io.submitted, io.request.Blocks = true, 0
	b.waiting.Push(&io.request)
	b.awaitPool(io.channel.poller.Accel().Pool())
	return false
}

func (b *compareBuffers) take(io *IO) bool {
	switch c := io.channel; {
	case b.inUse == 0:
		io.buffer.Bytes = b.first(c, io.Blocks, c.isAtomic(io.Blocks))
	case b.inUse < maxCompares:
		io.buffer.Bytes = b.further(c, io.Blocks)
	}
	return io.buffer.Bytes != nil
}

// awaitPool is needed only while no Compare of the channel's own is about to give its buffer back.
func (b *compareBuffers) awaitPool(pool *accel.Pool) {
	if b.inUse > 0 {
		return
	}
	if b.waiter == nil {
		b.waiter = &accel.Waiter{Resume: b.resume}
	}
	pool.Wait(b.waiter)
}

func (b *compareBuffers) resume() {
	for r := b.waiting.Front(); r != nil; r = b.waiting.Front() {
		io := r.parent
		if !b.take(io) {
			b.awaitPool(io.channel.poller.Accel().Pool())
			return
		}
		b.waiting.Remove(r)
		io.submitted = false
		io.channel.poller.Defer(&io.resume)
	}
}

func (b *compareBuffers) release(io *IO, status nvme.Status) {
	if status == nvme.NamespaceNotReady {
		io.failOverdue(&b.waiting)
	}
	b.put(io.channel, io.buffer.Bytes)
	io.buffer.Bytes = nil
	b.resume()
}

// compare returns the outcome of a Compare's latest read, which ended with status.
func (io *IO) compare(status nvme.Status) nvme.Status {
	if io.cancelled {
		return nvme.AbortRequested
	}
	if status != nvme.Success {
		return status
	}
	buffers := &io.channel.compares
	if buffers.chunk == nil {
		buffers.chunk = make([]byte, compareChunkBytes)
	}
	stored, chunk := io.buffer.Bytes[:io.request.Blocks<<io.channel.disk.blockShift], buffers.chunk
	start := int(io.bytes) - len(stored)
	for offset := 0; offset < len(stored); offset += len(chunk) {
		chunk = chunk[:min(len(chunk), len(stored)-offset)]
		if err := io.region.Read(chunk, start+offset); err != nil {
			return StatusOf(err)
		}
		if !bytes.Equal(chunk, stored[offset:][:len(chunk)]) {
			return nvme.CompareFailure | nvme.DoNotRetry
		}
	}
	return nvme.Success
}
