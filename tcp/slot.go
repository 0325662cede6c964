package tcp

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// slot is a command id, and the state of the command that has it. It is free
// again only when the target, the socket and the accel driver are all done with it.
type slot struct {
	cid    uint16               // the slot's index in the low bits, and a generation above them
	r2ts   []pdu.Transfer       // what the target asked for and has not been given
	node   list.Node[slot]      // in the queue's inUse
	pinned list.List[pduBuffer] // PDUs that the kernel may still read
	slotState
}

// slotState is the part of a slot that each command starts afresh.
type slotState struct {
	command *Command   // nil once withdrawn
	capsule *pduBuffer // until its first byte is sent

	size         int
	blockMask    int // of the cipher; zero without one
	targetOffset int // the end of the last C2HData or R2T
	built        int // how much of a write has been put into PDUs
	unsent       int // PDUs that the socket has not wholly taken
	running      int // sequences that the driver holds

	bounceBuffer []byte // the rest of a write's data, once it has been copied from the host
	partialBlock block  // the start of a read's cipher block that is split between PDUs

	dataErr error
	status  nvme.Status

	direction uint8
	sent      bool
	answered  bool // or withdrawn: nothing more will come from the target
	abandoned bool
	badDigest bool
	bouncing  bool
	inCapsule bool
	withheld  bool // an abandoned write whose remaining data will never be sent
}

func (q *Queue) takeSlot(c *Command) *slot {
	last := len(q.freeSlots) - 1
	s := q.freeSlots[last]
	q.freeSlots = q.freeSlots[:last]
	s.cid += q.indexMask + 1
	s.command, c.slot, c.Sent = c, s, q.poller.Now()
	q.inUse.Push(&s.node, s)
	q.watchLiveness()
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

// completeIfIdle finishes the command and frees its slot, if nothing is left to wait for.
func (q *Queue) completeIfIdle(s *slot) {
	s.checkInUse()
	if !s.answered || s.unsent > 0 || s.running > 0 || q.err != nil {
		return
	}
	q.checkUnreferenced(s)
	if s.status.Code() == nvme.AuthenticationRequired && q.replace != nil {
		q.awaitAuthentication(s)
	}
	if s.command != nil {
		q.finish(s.command, s.result())
	}
	if s.pinned.Len() > 0 {
		q.releasePinned(s, s.status.Code() == nvme.Success)
	}
	q.freeSlotMemory(s)
	q.inUse.Remove(&s.node)
	s.slotState = slotState{}
	q.freeSlots = append(q.freeSlots, s)
	if q.backlog.Len() > 0 {
		q.poller.Defer(&q.job)
	}
}

// awaitAuthentication stops a queue whose target wants a new association. The refused command did not run, so it
// goes back to wait, and ends as not sent.
func (q *Queue) awaitAuthentication(s *slot) {
	if c := s.command; c != nil && !s.abandoned {
		s.command, c.slot = nil, nil
		q.backlog.Push(&c.node, c)
	}
	q.unauthenticated = true
	q.replace(errAuthenticateAgain)
}

// wantsData reports whether a read's data is still of any use.
func (s *slot) wantsData() bool { return !s.abandoned && !s.badDigest && s.dataErr == nil }

// result describes the command as it stands.
func (s *slot) result() Result {
	r := Result{Status: s.status, DataErr: s.dataErr}
	reading := s.direction == fromController
	switch {
	case !s.sent:
		r.Outcome, r.Status = NotSent, nvme.HostPathError
	case !s.answered, reading && s.running > 0: // The data digest has not been checked yet.
		r.Outcome, r.Status = Unknown, nvme.HostPathError
	case s.status.Code() != nvme.Success:
	case s.badDigest:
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

// slice begins, in p, the accel sequence for data, which lies offset bytes into the slot's command.
func (s *slot) slice(p *pduBuffer, offset int, data []byte) *accel.Sequence {
	p.sequence.BeginSlice(s.command.Data, s.command.Offset+offset, len(data))
	p.sequence.Bind(data)
	return &p.sequence
}
