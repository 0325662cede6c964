package tcp

import (
	"sync"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/tcp/pdu"
)

// bufferBytes is the size of send and receive buffers. Any one PDU fits.
const bufferBytes = accel.MaxBufferBytes

// block holds one cipher block.
type block [accel.MaxBlockBytes]byte

// These serve rare cases that must not wait for the poller's pool. A command
// needs at most one spill buffer, or a block for each PDU that the driver holds.
var (
	spillBuffers = sync.Pool{New: func() any { return new([maxTransferBytes]byte) }}
	blocks       = sync.Pool{New: func() any { return new(block) }}
)

// buffer is memory that many PDUs share.
type buffer struct {
	bytes []byte
	users int
	input bool

	lendable bool // it is the queue's own mapping, not the pool's
	spoiled  bool // the kernel may never stop reading it
}

// takeBuffer returns a buffer with one user, or nil if the pool is empty.
func (q *Queue) takeBuffer(input bool) *buffer {
	bytes := q.pool.Get(bufferBytes)
	if bytes == nil {
		return nil
	}
	b := reuse(&q.freeBuffers)
	*b = buffer{bytes: bytes, users: 1, input: input}
	return b
}

func (q *Queue) release(b *buffer) {
	if b.users--; b.users > 0 {
		return
	}
	if b.input {
		q.in.buffers--
	}
	if b.lendable {
		q.putLendable(b)
	} else if b != &q.in.reserve {
		q.pool.Put(b.bytes)
		b.bytes = nil
		q.freeBuffers = append(q.freeBuffers, b)
	}
}

// piece is part of a command on its way: a PDU to send, a run of its sequence, or both.
type piece struct {
	sequence accel.Sequence
	done     func(error) // bound once

	role   role
	slot   *slot
	buffer *buffer
	block  *block

	next    *piece // in the output, and then among its slot's lent PDUs
	frame   pdu.Frame
	start   int // in buffer, of what the socket has not taken
	end     int
	running bool
	lent    bool // the socket took some of it by reference
}

// role says what to do when a piece's sequence completes.
type role uint8

const (
	roleSend role = iota
	roleReceive
	roleSpill
)

// takePiece returns a piece of the slot's command, which keeps b if there is one.
func (q *Queue) takePiece(r role, s *slot, b *buffer) *piece {
	p := reuse(&q.freePieces)
	if p.done == nil {
		p.done = func(err error) { q.sequenceDone(p, err) }
	}
	p.role, p.slot, p.buffer, p.lent = r, s, b, false
	if b != nil {
		b.users++
	}
	return p
}

func (q *Queue) freePiece(p *piece) {
	if p.buffer != nil {
		q.release(p.buffer)
		p.buffer = nil
	}
	if p.block != nil {
		blocks.Put(p.block)
		p.block = nil
	}
	q.freePieces = append(q.freePieces, p)
}

// runSequence hands p to the driver. It may be complete, and freed, on return.
func (q *Queue) runSequence(p *piece) {
	p.running = true
	p.slot.running++
	p.sequence.Finish(p.done)
}

func (q *Queue) sequenceDone(p *piece, err error) {
	p.running = false
	p.slot.running--
	switch {
	case q.err != nil:
		q.freePiece(p)
	case p.role == roleSend:
		q.filled(p, err)
	case p.role == roleReceive:
		q.stored(p, err)
	default:
		q.spillDone(p, err)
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
