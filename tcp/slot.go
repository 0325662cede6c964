package tcp

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// slot is a command id, and the state of the command that has it. It is free
// again only when the target, the socket and the accel driver are all done with it.
type slot struct {
	cid  uint16         // the slot's index, under a generation
	r2ts []pdu.Transfer // what the target asked for and has not been given
	slotUse
}

// slotUse is the part of a slot that each command starts afresh.
type slotUse struct {
	command      *Command // nil once withdrawn
	capsule      *piece   // until its first byte is sent
	lent         *piece   // PDUs that the kernel may still read
	older, newer *slot

	size      int
	blockMask int // of the cipher; zero without one
	offered   int // how far the target's data PDUs or R2Ts have got
	staged    int // how much of a write has been put into PDUs
	unsent    int // PDUs that the socket has not wholly taken
	running   int // sequences that the driver holds

	spilled *[maxTransferBytes]byte // a write's data from staged on, if it left the host early
	carry   *block                  // the start of a read's block that a PDU cut

	dataErr error
	status  nvme.Status

	direction uint8
	sent      bool
	answered  bool // or withdrawn: nothing more will come from the target
	abandoned bool
	damaged   bool
	spilling  bool
}

func (q *Queue) takeSlot(c *Command) *slot {
	last := len(q.freeSlots) - 1
	s := q.freeSlots[last]
	q.freeSlots = q.freeSlots[:last]
	s.cid += q.indexMask + 1
	s.command, c.slot = c, s
	q.enlist(s)
	if c.Data != nil && c.Size > 0 {
		s.size, s.direction = c.Size, directionOf(&c.NVMe)
		s.blockMask = max(c.Data.Cipher().BlockBytes-1, 0)
	}
	return s
}

// findSlot returns the command in flight that the target calls cid, or nil.
func (q *Queue) findSlot(cid uint16) *slot {
	if index := int(cid & q.indexMask); index < len(q.slots) {
		if s := &q.slots[index]; s.cid == cid && s.sent && !s.answered {
			return s
		}
	}
	return nil
}

// settle finishes the command and frees its slot, if nothing is left to wait for.
func (q *Queue) settle(s *slot) {
	if !s.answered || s.unsent > 0 || s.running > 0 || q.err != nil {
		return
	}
	if s.command != nil {
		q.finish(s.command, s.result())
	}
	if s.lent != nil {
		q.recall(s, s.status.Code() == nvme.Success)
	}
	if s.spilled != nil {
		spillBuffers.Put(s.spilled)
	}
	if s.carry != nil {
		blocks.Put(s.carry)
	}
	q.delist(s)
	s.slotUse = slotUse{}
	q.freeSlots = append(q.freeSlots, s)
	if q.backlog.head != nil {
		q.poller.Defer(&q.job)
	}
}

// result describes the command as it stands.
func (s *slot) result() Result {
	r := Result{Status: s.status, DataErr: s.dataErr}
	reading := s.direction == fromController
	switch {
	case !s.sent:
		r.Outcome, r.Status = NotSent, nvme.HostPathError
	case !s.answered, reading && s.running > 0: // The digest's verdict is not in.
		r.Outcome, r.Status = Unknown, nvme.HostPathError
	case s.status.Code() != nvme.Success:
	case s.damaged:
		r.Outcome, r.Status = BadDigest, nvme.TransientTransportError
	case s.dataErr != nil:
		r.Status = nvme.DataTransferError
	case reading && s.abandoned:
		r.Status = nvme.AbortRequested
	}
	return r
}

// isMapped reports whether all of a write's memory can be read at present.
func isMapped(c *Command) bool {
	region, offset := c.Data.Region()
	if region == nil {
		return true
	}
	offset += c.Offset
	if region.Space == nil {
		return offset+c.Size <= len(region.Bytes)
	}
	left := c.Size
	for _, extent := range region.Extents {
		for offset < extent.Length && left > 0 {
			n := len(region.Space.Resolve(extent.Address+uint64(offset), min(left, extent.Length-offset), false))
			if n == 0 {
				return false
			}
			offset, left = offset+n, left-n
		}
		offset -= extent.Length
	}
	return left == 0
}

// slice starts, in p, the sequence for data: offset bytes into the slot's command.
func (s *slot) slice(p *piece, offset int, data []byte) *accel.Sequence {
	p.sequence.BeginSlice(s.command.Data, s.command.Offset+offset, len(data))
	p.sequence.Bind(data)
	return &p.sequence
}
