package tcp

import (
	"errors"
	"fmt"
	"slices"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	// batchBytes is how much is built for one system call: little enough that the kernel copies it from the CPU's
	// cache. It fits three of the largest PDUs, because each call ends in a nearly empty packet that costs as much
	// as a full one.
	batchBytes = 372 << 10
	// pipelineBytes replaces batchBytes while the accel driver works in the background, to keep the driver busy.
	pipelineBytes = 512 << 10
)

// buildBatch turns waiting commands and R2Ts into PDUs. It reports whether it stopped only because the batch is
// full.
func (q *Queue) buildBatch() (more bool) {
	if q.out.full() {
		return true
	}
	for q.backlog.Len() > 0 && len(q.freeSlots) > 0 && !more && !q.paused && !q.unauthenticated {
		if !q.buildCapsule(q.backlog.Front()) {
			break // The writes in flight may free what it waits for.
		}
		more = q.out.full()
	}
	// Each batch takes at least one H2CData PDU, so that new commands cannot starve the writes in flight.
	for skipped := 0; skipped < len(q.out.r2tQueue); {
		s := q.out.r2tQueue[skipped]
		if s.splitsBlock() && s.needsBounce() && !q.bounce(s) {
			q.pool.Wait(&q.out.waiter)
			skipped++
			continue
		}
		if !q.buildH2CData(s, skipped) {
			return false
		}
		if q.out.full() {
			return true
		}
	}
	return more
}

// splitsBlock reports whether the oldest R2T starts or ends inside a cipher block. That block must be encrypted
// only once, since the host may change it meanwhile.
func (s *slot) splitsBlock() bool { return int(s.r2ts[0].Offset|s.r2ts[0].Length)&s.blockMask != 0 }

func (s *slot) needsBounce() bool { return s.bounceBuffer == nil && s.built < s.size }

// buildCapsule adds the command's capsule to the output (NVMe/TCP 1.0, 3.3.1). It reports false if there is no
// buffer.
func (q *Queue) buildCapsule(c *Command) bool {
	writing, inCapsule := c.Data != nil && c.Size > 0 && directionOf(&c.NVMe) == toController, 0
	if writing && c.Size <= q.inCapsuleBytes {
		inCapsule = c.Size
	}
	if writing && c.TakeFirst && !q.pool.Has(c.Size) && (inCapsule == 0 || inCapsule > reserveDataBytes) {
		q.pool.Wait(&q.out.waiter) // Before taking a send buffer, whose return would end the wait at once.
		return false
	}
	wire := q.sendSpace(inCapsule)
	if wire == nil {
		return false
	}
	if q.out.buffer.reserved && inCapsule > reserveDataBytes {
		inCapsule = 0
	}
	var bounceBuffer []byte
	switch {
	case !writing || inCapsule > 0:
	case c.TakeFirst:
		if bounceBuffer = q.pool.Get(c.Size); bounceBuffer == nil {
			q.pool.Wait(&q.out.waiter)
			return false
		}
	case !isMapped(c): // If this were found after the capsule is sent, the connection would have to end.
		q.backlog.Remove(&c.node)
		q.finish(c, Result{Outcome: NotSent, Status: nvme.HostPathError, DataErr: accel.ErrUnmapped})
		return true
	}
	q.backlog.Remove(&c.node)
	s := q.takeSlot(c)
	s.inCapsule, s.bounceBuffer = inCapsule > 0, bounceBuffer
	command := c.NVMe
	command.CID = s.cid
	setDataPointer(&command, s.size, inCapsule > 0)
	s.capsule = q.appendPDU(s, q.tx.PutCommand(wire, &command, inCapsule))
	if inCapsule > 0 {
		q.fill(s.capsule, wire)
	} else if bounceBuffer != nil {
		q.bounceFirst(s.capsule)
	}
	return true
}

// bounceFirst copies all of a write's data to a bounce buffer. The copy is the capsule's own sequence, so the
// capsule is not sent until it is done.
func (q *Queue) bounceFirst(capsule *pduBuffer) {
	s := capsule.slot
	s.slice(capsule, 0, s.bounceBuffer[:s.size])
	q.out.filling++
	q.runSequence(capsule)
}

// buildH2CData answers the slot's oldest R2T with one PDU of at most MAXH2CDATA bytes (NVMe/TCP 1.0, 3.3.2.2). It
// reports false if it has to wait, or the queue has failed. index is the slot's place in r2tQueue.
func (q *Queue) buildH2CData(s *slot, index int) bool {
	r2t := &s.r2ts[0]
	transfer := *r2t
	transfer.Length = min(r2t.Length, uint32(q.maxH2CBytes))
	if s.bouncing || q.err != nil {
		return false
	}
	wire := q.sendSpace(int(transfer.Length))
	if wire == nil {
		return false
	}
	if q.out.buffer.reserved {
		transfer.Length = min(transfer.Length, reserveDataBytes)
	}
	r2t.Offset += transfer.Length
	r2t.Length -= transfer.Length
	var flags pdu.Flags
	if r2t.Length == 0 {
		flags = pdu.FlagLast
		if s.r2ts = slices.Delete(s.r2ts, 0, 1); len(s.r2ts) == 0 {
			q.out.r2tQueue = slices.Delete(q.out.r2tQueue, index, index+1)
		}
	}
	q.fill(q.appendPDU(s, q.tx.PutData(wire, transfer, flags)), wire)
	return q.err == nil
}

// fill produces the data and digest of the PDU p, which starts wire.
func (q *Queue) fill(p *pduBuffer, wire []byte) {
	s, data := p.slot, p.frame.Data(wire)
	offset := s.built
	s.built += len(data)
	if s.bounceBuffer != nil {
		copy(data, s.bounceBuffer[offset:])
		if q.tx.DataDigest {
			p.frame.PutDataDigest(wire, pdu.Digest(data))
		}
		return
	}
	sequence := s.slice(p, offset, data)
	if q.tx.DataDigest {
		sequence.AppendCRC32C()
	}
	q.out.filling++
	q.runSequence(p)
}

// filled makes a PDU ready to send, now that its sequence has run.
func (q *Queue) filled(p *pduBuffer, err error) {
	s := p.slot
	q.out.filling--
	switch {
	case p.start == p.end: // It was withdrawn meanwhile.
	case err == nil:
		p.frame.PutDataDigest(p.buffer.bytes[p.start:], p.sequence.CRC32C())
	case p == s.capsule:
		s.dataErr = err
		q.dropCapsule(s)
	default:
		q.lostData(s, err)
	}
	if !q.out.sending {
		q.poller.Defer(&q.job)
	}
}

// bounce copies the rest of a write's data, encrypted, to a bounce buffer. The host's memory is not read after
// that. It reports false if the pool has no room.
func (q *Queue) bounce(s *slot) bool {
	if s.bounceBuffer = q.pool.Get(s.size); s.bounceBuffer == nil {
		return false
	}
	s.bouncing = true
	p := q.takePDU(roleBounce, s, nil)
	s.slice(p, s.built, s.bounceBuffer[s.built:s.size])
	q.runSequence(p)
	return true
}

var errWithheld = errors.New("the pool had no room for the data of a cancelled write, which the target is waiting for")

// withhold gives up the data of an abandoned write. The target would write whatever it was sent, so it is sent
// nothing more, and the command stays open until the connection ends.
func (q *Queue) withhold(s *slot) {
	s.withheld = true
	q.dropR2Ts(s)
	if q.replace == nil {
		q.fail(errWithheld)
	} else {
		q.replace(errWithheld)
	}
}

func (q *Queue) bounceDone(p *pduBuffer, err error) {
	s := p.slot
	s.bouncing = false
	q.freePDU(p)
	if err != nil && !s.answered {
		q.lostData(s, err)
	}
	q.completeIfIdle(s)
	q.poller.Defer(&q.job)
}

// lostData ends the connection. The target is waiting for data that we no longer have, and would write whatever we
// sent instead.
func (q *Queue) lostData(s *slot, err error) {
	s.dataErr = err
	q.fail(fmt.Errorf("the data of a write was lost after its command was sent: %w", err))
}

// dropR2Ts stops sending data for a write that is withheld, or that the target has already failed.
func (q *Queue) dropR2Ts(s *slot) {
	s.r2ts = s.r2ts[:0]
	q.out.r2tQueue = slices.DeleteFunc(q.out.r2tQueue, func(other *slot) bool { return other == s })
	q.poller.Defer(&q.job)
}
