package tcp

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/tcp/pdu"
)

// output is the PDUs that the socket has yet to take, in order.
type output struct {
	pdus    list.List[pduBuffer]
	bytes   int
	filling int // PDUs whose data the driver is producing

	buffer *socketBuffer // the one being filled
	used   int

	r2tQueue []*slot // writes with an R2T to answer
	waiter   accel.Waiter
	vectors  [maxVectors][]byte

	sending bool
	blocked bool // until the socket is writable
	midPDU  bool // the socket has taken part of the first PDU
}

func (o *output) full() bool {
	return o.bytes >= pipelineBytes || o.bytes >= batchBytes && o.filling == 0
}

// send builds one batch and writes it.
func (q *Queue) send() {
	o := &q.out
	o.sending = true
	more := q.buildBatch()
	o.sending = false
	if q.err != nil {
		return
	}
	q.write()
	first := o.pdus.Front()
	if first == nil && !q.keepsSendBuffer() {
		q.releaseOutput()
	}
	// If we are waiting for the accel driver or the socket, its callback resumes sending.
	if !o.blocked && (first == nil && more || first != nil && !first.running) {
		q.poller.Defer(&q.job)
	}
	q.updateWatch()
}

// keepsSendBuffer reports whether the next batch should go in the same buffer, which pinned PDUs keep in use
// anyway.
func (q *Queue) keepsSendBuffer() bool {
	b := q.out.buffer
	return b != nil && b.pinnable && b.users > 1 && q.zeroCopy.pipe != nil
}

// sendSpace returns space for a PDU with dataBytes, or with at most reserveDataBytes if that space is the reserve's.
// If no buffer is free, it joins the pool's wait queue and returns nil.
func (q *Queue) sendSpace(dataBytes int) []byte {
	o := &q.out
	if o.buffer != nil && o.buffer.reserved {
		dataBytes = min(dataBytes, reserveDataBytes)
	}
	if o.buffer == nil || len(o.buffer.bytes)-o.used < pdu.MaxDataOffset+dataBytes+pdu.DigestBytes {
		q.releaseOutput()
		if o.buffer = q.takeSendBuffer(); o.buffer == nil {
			q.pool.Wait(&o.waiter)
			return nil
		}
	}
	return o.buffer.bytes[o.used:]
}

func (q *Queue) takeSendBuffer() *socketBuffer {
	if b := q.takeZeroCopyBuffer(); b != nil {
		return b
	}
	// The target may leave it unread for long. And the write that it is for may need a bounce buffer as well.
	if q.pool.HasSpare(bufferBytes) && q.pool.Has(2*bufferBytes) {
		return q.takeBuffer(false)
	}
	return q.takeReserved(&q.reserve.send, reserveSendBytes)
}

func (q *Queue) releaseOutput() {
	if o := &q.out; o.buffer != nil {
		q.release(o.buffer)
		o.buffer, o.used = nil, 0
	}
}

// appendPDU adds to the output the PDU whose header was just written to sendSpace.
func (q *Queue) appendPDU(s *slot, frame pdu.Frame) *pduBuffer {
	o := &q.out
	p := q.takePDU(roleSend, s, o.buffer)
	p.frame, p.start, p.end = frame, o.used, o.used+frame.Bytes
	o.used = p.end
	o.bytes += frame.Bytes
	s.unsent++
	o.pdus.Push(&p.node, p)
	return p
}

// dropCapsule withdraws a command of which nothing was sent. Its PDU stays in the output, with no bytes.
func (q *Queue) dropCapsule(s *slot) {
	if p := s.capsule; p != nil {
		q.out.bytes -= p.end - p.start
		p.end = p.start
		s.capsule, s.answered = nil, true
	}
}

// write offers the socket every PDU up to the first that is not ready.
func (q *Queue) write() {
	vectors, total, pinnable := q.out.gather()
	taken, pinned := 0, total >= zeroCopyMinBytes && q.useZeroCopy() && pinnable
	if total > 0 {
		var err error
		if pinned {
			taken, err = q.zeroCopy.pipe.writev(vectors)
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
	q.advance(taken, pinned)
}

// gather joins neighbouring PDUs, so that a batch is usually one vector.
func (o *output) gather() (vectors [][]byte, total int, pinnable bool) {
	vectors, pinnable = o.vectors[:0], true
	for p := o.pdus.Front(); p != nil && !p.running && len(vectors) < maxVectors; {
		b, start, end := p.buffer, p.start, p.end
		for p = p.node.Next(); p != nil && !p.running && p.buffer == b && p.start == end; p = p.node.Next() {
			end = p.end
		}
		if start < end {
			vectors = append(vectors, b.bytes[start:end])
			total += end - start
			pinnable = pinnable && b.pinnable
		}
	}
	return vectors, total, pinnable
}

// markSent marks as sent the commands in the bytes that the socket took before it failed.
func (o *output) markSent(bytes int) {
	for p := o.pdus.Front(); bytes > 0; p = p.node.Next() {
		if size := p.end - p.start; size > 0 {
			p.slot.sent = true
			bytes -= size
		}
	}
}

// advance removes from the output the bytes that the socket took, and any empty PDUs among them.
func (q *Queue) advance(taken int, pinned bool) {
	o := &q.out
	o.bytes -= taken
	for p := o.pdus.Front(); p != nil && !p.running; p = o.pdus.Front() {
		s := p.slot
		if n := min(taken, p.end-p.start); n > 0 {
			s.sent, s.capsule, p.pinned = true, nil, p.pinned || pinned
			p.start += n
			taken -= n
			o.midPDU = p.start < p.end
		}
		if p.start < p.end {
			return
		}
		o.pdus.Remove(&p.node)
		if p.pinned {
			s.pinned.Push(&p.node, p)
		} else {
			q.freePDU(p)
		}
		s.unsent--
		q.completeIfIdle(s)
	}
}

// terminate sends H2CTermReq, if the socket has room, and ends the connection (NVMe/TCP 1.0, 3.5).
func (q *Queue) terminate(violation *pdu.Error, offender []byte) {
	vectors := q.out.vectors[:0]
	if p := q.out.pdus.Front(); q.out.midPDU {
		vectors = append(vectors, p.buffer.bytes[p.start:p.end])
	}
	request := make([]byte, pdu.MaxTermBytes)
	_, _ = q.socket.Writev(append(vectors, request[:q.tx.PutTerm(request, violation, offender)]))
	q.fail(violation)
}

// discardOutput frees the PDUs that will never be sent. Those that the accel driver still has are freed when it
// completes them.
func (q *Queue) discardOutput() {
	for p := q.out.pdus.Pop(); p != nil; p = q.out.pdus.Pop() {
		if !p.running {
			q.freePDU(p)
		}
	}
	q.releaseOutput()
	q.out = output{}
}
