package tcp

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/tcp/pdu"
)

// output is the PDUs that the socket has yet to take, in order.
type output struct {
	head, tail *piece
	bytes      int
	filling    int // PDUs whose data the driver is producing

	buffer *buffer // the one being filled
	used   int

	asked   []*slot // writes with an R2T to answer
	waiter  accel.Waiter
	vectors [maxVectors][]byte

	sending bool
	blocked bool // until the socket is writable
	midPDU  bool // the socket has taken part of head
}

func (o *output) full() bool {
	return o.bytes >= pipelineBytes || o.bytes >= batchBytes && o.filling == 0
}

// send stages one batch and writes it.
func (q *Queue) send() {
	o := &q.out
	o.sending = true
	more := q.stage()
	o.sending = false
	if q.err != nil {
		return
	}
	q.write()
	if o.head == nil && !q.fillsOn() {
		q.releaseOutput()
	}
	// When the driver or the socket is what holds things up, that one resumes us.
	if !o.blocked && (o.head == nil && more || o.head != nil && !o.head.running) {
		q.poller.Defer(&q.job)
	}
	q.updateWatch()
}

// fillsOn reports whether the next batch should go behind this one, in a buffer that lent PDUs hold anyway.
func (q *Queue) fillsOn() bool {
	b := q.out.buffer
	return b != nil && b.lendable && b.users > 1 && q.lending.pipe != nil
}

// room returns space for a PDU with dataBytes, or nil after joining the line for a buffer.
func (q *Queue) room(dataBytes int) []byte {
	o := &q.out
	if o.buffer == nil || len(o.buffer.bytes)-o.used < pdu.MaxDataOffset+dataBytes+pdu.DigestBytes {
		q.releaseOutput()
		if o.buffer = q.takeLendable(); o.buffer == nil {
			o.buffer = q.takeBuffer(false)
		}
		if o.buffer == nil {
			q.pool.Wait(&o.waiter)
			return nil
		}
	}
	return o.buffer.bytes[o.used:]
}

func (q *Queue) releaseOutput() {
	if o := &q.out; o.buffer != nil {
		q.release(o.buffer)
		o.buffer, o.used = nil, 0
	}
}

// appendPDU adds the PDU that was just begun in room to the output.
func (q *Queue) appendPDU(s *slot, frame pdu.Frame) *piece {
	o := &q.out
	p := q.takePiece(roleSend, s, o.buffer)
	p.frame, p.start, p.end, p.next = frame, o.used, o.used+frame.Bytes, nil
	o.used = p.end
	o.bytes += frame.Bytes
	s.unsent++
	if o.head == nil {
		o.head = p
	} else {
		o.tail.next = p
	}
	o.tail = p
	return p
}

// dropCapsule takes back a command of which nothing was sent. Its PDU stays in line, empty.
func (q *Queue) dropCapsule(s *slot) {
	if p := s.capsule; p != nil {
		q.out.bytes -= p.end - p.start
		p.end = p.start
		s.capsule, s.answered = nil, true
	}
}

// write offers the socket every PDU up to the first that is not ready.
func (q *Queue) write() {
	vectors, total, lendable := q.out.gather()
	taken, lent := 0, total >= lendBytes && q.lendsNext() && lendable
	if total > 0 {
		var err error
		if lent {
			taken, err = q.lending.pipe.lend(vectors)
		} else {
			taken, err = q.socket.Writev(vectors)
		}
		clear(vectors)
		if err != nil && !errors.Is(err, unix.EAGAIN) {
			q.out.markSent(taken)
			q.fail(fmt.Errorf("send: %w", err))
			return
		}
		q.out.blocked = taken < total
	}
	q.advance(taken, lent)
}

// gather joins neighbouring PDUs, so that a batch is usually one vector.
func (o *output) gather() (vectors [][]byte, total int, lendable bool) {
	vectors, lendable = o.vectors[:0], true
	for p := o.head; p != nil && !p.running && len(vectors) < maxVectors; {
		b, start, end := p.buffer, p.start, p.end
		for p = p.next; p != nil && !p.running && p.buffer == b && p.start == end; p = p.next {
			end = p.end
		}
		if start < end {
			vectors = append(vectors, b.bytes[start:end])
			total += end - start
			lendable = lendable && b.lendable
		}
	}
	return vectors, total, lendable
}

// markSent notes the commands among the last bytes that a failing socket took.
func (o *output) markSent(bytes int) {
	for p := o.head; bytes > 0; p = p.next {
		if size := p.end - p.start; size > 0 {
			p.slot.sent = true
			bytes -= size
		}
	}
}

// advance retires the bytes that the socket took, and any empty PDUs among them.
func (q *Queue) advance(taken int, lent bool) {
	o := &q.out
	o.bytes -= taken
	for p := o.head; p != nil && !p.running; p = o.head {
		s := p.slot
		if n := min(taken, p.end-p.start); n > 0 {
			s.sent, s.capsule, p.lent = true, nil, p.lent || lent
			p.start += n
			taken -= n
			o.midPDU = p.start < p.end
		}
		if p.start < p.end {
			return
		}
		o.head = p.next
		if p.lent {
			p.next, s.lent = s.lent, p
		} else {
			q.freePiece(p)
		}
		s.unsent--
		q.settle(s)
	}
}

// terminate tells the target what it did wrong, if the socket has room, and ends the connection.
func (q *Queue) terminate(breach *pdu.Error, offender []byte) {
	vectors := q.out.vectors[:0]
	if p := q.out.head; q.out.midPDU {
		vectors = append(vectors, p.buffer.bytes[p.start:p.end])
	}
	request := make([]byte, pdu.MaxTermBytes)
	_, _ = q.socket.Writev(append(vectors, request[:q.tx.PutTerm(request, breach, offender)]))
	q.fail(breach)
}

// discardOutput frees what will never be sent. The driver's pieces are freed as they come back.
func (q *Queue) discardOutput() {
	for p := q.out.head; p != nil; p = p.next {
		if !p.running {
			q.freePiece(p)
		}
	}
	q.releaseOutput()
	q.out = output{}
}
