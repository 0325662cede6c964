package tcp

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/tcp/pdu"
)

// A read from the socket stops at windowBytes into the buffer, or
// lookaheadBytes past the PDU in progress. So a PDU of which more than
// moveBytes have arrived always fits where it is, and payloads are not moved.
const (
	lookaheadBytes = 1 << 10
	windowBytes    = maxTransferBytes + lookaheadBytes
	moveBytes      = 2 * lookaheadBytes

	cacheLineBytes  = 64
	readsPerTurn    = 4
	maxInputBuffers = 4 // counting those that the driver still works on
)

// input is what has been read from the socket and not yet handled.
type input struct {
	buffer     *socketBuffer
	start, end int
	need       int // the length of the PDU at start, as far as it is known

	// origin is the offset of a buffer's first PDU. It puts that PDU's data on a cache line, which speeds up the
	// copy, the cipher and the digest.
	origin int

	// header keeps the start of a PDU while there is no buffer.
	header      [moveBytes]byte
	headerBytes int

	buffers int
	partial partialData
	waiter  accel.Waiter
	stalled bool // until a buffer comes back
}

func (q *Queue) receive() {
	for range readsPerTurn {
		filled := q.readOnce()
		if in := &q.in; q.err == nil && in.buffer != nil && (in.start == in.end || in.buffer.reserved || !q.pool.HasSpare(0)) {
			q.vacateInput()
		}
		q.deliver()
		if !filled || q.err != nil {
			return
		}
	}
}

// readOnce reads and handles what it can, and reports whether the socket may have more.
func (q *Queue) readOnce() (filled bool) {
	in := &q.in
	if !q.prepareInput() {
		in.stalled = true
		q.updateWatch()
		return false
	}
	space := in.buffer.bytes[in.end:min(len(in.buffer.bytes), max(windowBytes, in.start+in.need+lookaheadBytes))]
	n, err := q.socket.Read(space)
	if err != nil {
		if !errors.Is(err, unix.EAGAIN) {
			q.fail(fmt.Errorf("receive: %w", err))
		}
		return false
	}
	in.end += n
	q.parse()
	return n == len(space)
}

// prepareInput makes sure of a buffer in which the next PDU fits.
func (q *Queue) prepareInput() bool {
	in := &q.in
	if b := in.buffer; b != nil {
		if in.start < cacheLineBytes || in.end-in.start > moveBytes || b.users > 1 && in.end < windowBytes/2 {
			return true
		}
		in.headerBytes = copy(in.header[:], b.bytes[in.start:in.end])
		q.releaseInput()
	}
	if in.buffer = q.takeInputBuffer(); in.buffer == nil {
		return false
	}
	in.buffers++
	in.start = in.origin
	in.end = in.start + copy(in.buffer.bytes[in.start:], in.header[:in.headerBytes])
	in.headerBytes = 0
	return true
}

func (q *Queue) takeInputBuffer() *socketBuffer {
	in := &q.in
	if in.buffers >= maxInputBuffers {
		return nil
	}
	if b := q.takeBuffer(true); b != nil {
		return b
	}
	if b := q.takeReserved(&q.reserve.receive, reserveReceiveBytes); b != nil {
		return b
	}
	q.pool.Wait(&in.waiter)
	return nil
}

func (q *Queue) releaseInput() {
	if in := &q.in; in.buffer != nil {
		q.release(in.buffer)
		in.buffer, in.start, in.end = nil, 0, 0
	}
}

// resumeInput reads at once, before a busier connection can take the buffer.
func (q *Queue) resumeInput() {
	if q.err == nil && q.in.stalled {
		q.in.stalled = false
		q.receive()
		q.updateWatch()
	}
}

// parse handles every whole PDU in the buffer.
func (q *Queue) parse() {
	in := &q.in
	for in.need = 0; q.err == nil && in.start < in.end; {
		wire := in.buffer.bytes[in.start:in.end]
		if in.partial.slot != nil {
			if !q.continuePartial(wire) {
				return
			}
			continue
		}
		frame, err := q.rx.Parse(wire)
		switch {
		case err == pdu.ErrShort: //nolint:errorlint // It is never wrapped, and this is the hot path.
			in.need = frame.DataOffset
			return
		case err != nil:
		case frame.Bytes > len(wire):
			if err = q.checkStart(frame, wire); err == nil {
				in.need = frame.Bytes
				return
			}
		default:
			in.start += frame.Bytes
			err = q.handle(frame, wire)
		}
		if err != nil {
			q.reject(err, wire)
		}
	}
}

func (q *Queue) reject(err error, offender []byte) {
	if violation, ok := err.(*pdu.Error); ok { //nolint:errorlint // A wrapped one is the target's C2HTermReq, which gets no answer.
		q.terminate(violation, offender)
	} else {
		q.fail(err)
	}
}
