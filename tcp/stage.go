package tcp

import (
	"fmt"
	"slices"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	// batchBytes is how much is staged for one system call. The kernel then copies it from the cache.
	// It takes three of the largest PDUs, since each call ends in a nearly empty packet that costs as much as a full one.
	batchBytes = 372 << 10
	// pipelineBytes replaces it while a driver works in the background, so that it does not run dry.
	pipelineBytes = 512 << 10
)

// stage turns waiting work into PDUs, and reports whether it stopped only because the batch is full.
func (q *Queue) stage() (more bool) {
	if q.out.full() {
		return true
	}
	for q.backlog.head != nil && len(q.freeSlots) > 0 && !more {
		if !q.stageCommand(q.backlog.head) {
			return false
		}
		more = q.out.full()
	}
	// Each batch has room for one data PDU, so that capsules cannot starve those.
	for len(q.out.asked) > 0 {
		s := q.out.asked[0]
		if !q.stageData(s) {
			return false
		}
		if q.out.full() {
			return true
		}
	}
	return more
}

// stageCommand reports false if there is no buffer.
func (q *Queue) stageCommand(c *Command) bool {
	inCapsule, takeFirst := 0, false
	if c.Data != nil && directionOf(&c.NVMe) == toController {
		switch {
		case c.Size <= q.inCapsuleBytes:
			inCapsule = c.Size
		case c.TakeFirst:
			takeFirst = true
		case !isMapped(c): // Found after the capsule has gone, this would cost the connection.
			q.backlog.remove(c)
			q.finish(c, Result{Outcome: NotSent, Status: nvme.HostPathError, DataErr: accel.ErrUnmapped})
			return true
		}
	}
	wire := q.room(inCapsule)
	if wire == nil {
		return false
	}
	q.backlog.remove(c)
	s := q.takeSlot(c)
	command := c.NVMe
	command.CID = s.cid
	setDataPointer(&command, s.size, inCapsule > 0)
	s.capsule = q.appendPDU(s, q.tx.PutCommand(wire, &command, inCapsule))
	if inCapsule > 0 {
		q.fill(s.capsule, wire)
	} else if takeFirst {
		q.spillBefore(s.capsule)
	}
	return true
}

// spillBefore runs all of a write into private memory as the sequence of its capsule, which so waits for it.
func (q *Queue) spillBefore(capsule *piece) {
	s := capsule.slot
	s.spilled, _ = spillBuffers.Get().(*[maxTransferBytes]byte)
	s.slice(capsule, 0, s.spilled[:s.size])
	q.out.filling++
	q.runSequence(capsule)
}

// stageData answers the oldest R2T of the first slot in line, or a part of it.
// It reports false if it has to wait, or the queue has failed.
func (q *Queue) stageData(s *slot) bool {
	r2t := &s.r2ts[0]
	transfer := *r2t
	transfer.Length = min(r2t.Length, uint32(q.maxH2CBytes))
	if int(transfer.Offset|transfer.Length)&s.blockMask != 0 {
		q.spill(s) // A block is encrypted once: the host may change it between its parts.
	}
	if s.spilling || q.err != nil {
		return false
	}
	wire := q.room(int(transfer.Length))
	if wire == nil {
		return false
	}
	r2t.Offset += transfer.Length
	r2t.Length -= transfer.Length
	var flags pdu.Flags
	if r2t.Length == 0 {
		flags = pdu.FlagLast
		if s.r2ts = slices.Delete(s.r2ts, 0, 1); len(s.r2ts) == 0 {
			q.out.asked = slices.Delete(q.out.asked, 0, 1)
		}
	}
	q.fill(q.appendPDU(s, q.tx.PutData(wire, transfer, flags)), wire)
	return q.err == nil
}

// fill produces the data and digest of the PDU p, which starts wire.
func (q *Queue) fill(p *piece, wire []byte) {
	s, data := p.slot, p.frame.Data(wire)
	offset := s.staged
	s.staged += len(data)
	if s.spilled != nil {
		copy(data, s.spilled[offset:])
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
func (q *Queue) filled(p *piece, err error) {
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

// spill runs what is left of a write into private memory.
func (q *Queue) spill(s *slot) {
	if s.spilled != nil || s.staged == s.size {
		return
	}
	s.spilled, _ = spillBuffers.Get().(*[maxTransferBytes]byte)
	s.spilling = true
	p := q.takePiece(roleSpill, s, nil)
	s.slice(p, s.staged, s.spilled[s.staged:s.size])
	q.runSequence(p)
}

func (q *Queue) spillDone(p *piece, err error) {
	s := p.slot
	s.spilling = false
	q.freePiece(p)
	if err != nil && !s.answered {
		q.lostData(s, err)
	}
	q.settle(s)
	q.poller.Defer(&q.job)
}

// lostData ends the connection: the target awaits data that cannot be had, and anything else would be written.
func (q *Queue) lostData(s *slot, err error) {
	s.dataErr = err
	q.fail(fmt.Errorf("the data of a write was lost after its command was sent: %w", err))
}

// forgetR2Ts stops the staging of a write that the target has given up.
func (q *Queue) forgetR2Ts(s *slot) {
	s.r2ts = s.r2ts[:0]
	q.out.asked = slices.DeleteFunc(q.out.asked, func(other *slot) bool { return other == s })
	q.poller.Defer(&q.job)
}
