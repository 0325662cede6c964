package tcp

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/tcp/pdu"
)

// bufferBytes is the size of send and receive buffers. Any one PDU fits.
const bufferBytes = accel.MaxBufferBytes

// socketBuffer is a send or receive buffer. Many PDUs share one, and the last of its users frees it.
type socketBuffer struct {
	bytes    []byte
	users    int
	input    bool
	reserved bool // it is from the connection's reserve

	pinnable bool // it is a zero-copy buffer: the queue's own mapping, not the pool's
	poisoned bool // the kernel may still read it at any time, so it must not be reused
}

// takeBuffer returns a buffer with one user, or nil if the pool is empty.
func (q *Queue) takeBuffer(input bool) *socketBuffer {
	bytes := q.pool.Get(bufferBytes)
	if bytes == nil {
		return nil
	}
	b := reuse(&q.freeBuffers)
	*b = socketBuffer{bytes: bytes, users: 1, input: input}
	return b
}

func (q *Queue) release(b *socketBuffer) {
	b.checkInUse()
	if b.users--; b.users > 0 {
		return
	}
	if b.input {
		q.in.buffers--
	}
	switch {
	case b.pinnable:
		q.putZeroCopyBuffer(b)
	case b.reserved:
		q.reserve.allotment.Put(b.bytes)
		b.bytes = nil
	default:
		b.scribble()
		q.pool.Put(b.bytes)
		b.bytes = nil
		q.freeBuffers = append(q.freeBuffers, b)
	}
}

// pduBuffer is one PDU's part of a socketBuffer, with the accel sequence that fills or drains it. One that fills a
// bounce buffer has only the sequence.
type pduBuffer struct {
	sequence accel.Sequence
	done     func(error) // bound once

	role   role
	slot   *slot
	buffer *socketBuffer
	block  block

	node    list.Node[pduBuffer] // in the output, and then among its slot's pinned PDUs
	frame   pdu.Frame
	start   int // in buffer, of what the socket has not taken
	end     int
	running bool
	pinned  bool // some of it was sent without a copy
	inUse   bool // only with the build tag "invariants"
}

// role says what to do when a pduBuffer's sequence completes.
type role uint8

const (
	roleSend role = iota
	roleReceive
	roleBounce
)

// takePDU returns a pduBuffer for the slot's command. It counts as a user of b, which may be nil.
func (q *Queue) takePDU(r role, s *slot, b *socketBuffer) *pduBuffer {
	s.checkInUse()
	p := reuse(&q.freePDUs)
	p.markTaken()
	if p.done == nil {
		p.done = func(err error) { q.sequenceDone(p, err) }
	}
	p.role, p.slot, p.buffer, p.pinned = r, s, b, false
	if b != nil {
		b.checkInUse()
		b.users++
	}
	return p
}

func (q *Queue) freePDU(p *pduBuffer) {
	p.markReleased()
	if p.buffer != nil {
		q.release(p.buffer)
		p.buffer = nil
	}
	q.freeBlock(&p.block)
	q.freePDUs = append(q.freePDUs, p)
}

// runSequence hands p to the accel driver. By the time it returns, p may be complete and freed.
func (q *Queue) runSequence(p *pduBuffer) {
	p.checkInUse()
	p.running = true
	p.slot.running++
	p.sequence.Finish(p.done)
}

func (q *Queue) sequenceDone(p *pduBuffer, err error) {
	p.checkRunning()
	p.slot.checkInUse()
	p.running = false
	p.slot.running--
	switch {
	case q.err != nil:
		q.freePDU(p)
	case p.role == roleSend:
		q.filled(p, err)
	case p.role == roleReceive:
		q.stored(p, err)
	default:
		q.bounceDone(p, err)
	}
}

// reuse pops a free list, which grows to the most that was ever in use.
func reuse[T any](free *[]*T) *T {
	last := len(*free) - 1
	if last < 0 {
		return new(T)
	}
	item := (*free)[last]
	*free = (*free)[:last]
	return item
}
