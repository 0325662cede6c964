package tcp

import (
	"errors"
	"fmt"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// maxR2Ts is how many unanswered R2Ts one command may have. Our MAXR2T allows one (NVMe/TCP 1.0, 3.6.2.2), but
// more are tolerated.
const maxR2Ts = 16

// handle acts on one whole PDU.
func (q *Queue) handle(frame pdu.Frame, wire []byte) error {
	switch frame.Type {
	case pdu.TypeC2HData:
		return q.handleData(frame, wire)
	case pdu.TypeResponse:
		return q.handleResponse(pdu.Response(wire))
	case pdu.TypeR2T:
		return q.handleR2T(pdu.TransferOf(wire))
	default:
		return unexpected(frame, wire)
	}
}

// unexpected returns the error for a PDU that has no place in the exchange of commands.
func unexpected(frame pdu.Frame, wire []byte) error {
	if frame.Type == pdu.TypeC2HTerm {
		return fmt.Errorf("the target ended the connection: %w", pdu.TermOf(wire))
	}
	return pdu.Errorf(pdu.SequenceError, 0, "unexpected %v", frame.Type)
}

func unknownCommand(field uint32, cid uint16) error {
	return pdu.InvalidField(field, "no command in flight has id %#04x", cid)
}

// checkRange fails unless the target moves a command's data once and in order (NVMe/TCP 1.0, 3.3.2.1 and 3.3.2.2).
func checkRange(t pdu.Transfer, next, size int) error {
	if t.Length == 0 || uint64(t.Offset) != uint64(next) || uint64(t.Length) > uint64(size-next) {
		return pdu.Errorf(pdu.DataOutOfRange, 0, "%d bytes at offset %d, when %d of %d are accounted for", t.Length, t.Offset, next, size)
	}
	return nil
}

func errEarlySuccess() error {
	return pdu.Errorf(pdu.SequenceError, 0, "a command succeeded before all its data was moved")
}

// checkStart validates a PDU whose data has not all arrived, so that we never wait for more than the buffer can
// take.
func (q *Queue) checkStart(frame pdu.Frame, wire []byte) (err error) {
	if frame.Type == pdu.TypeC2HData {
		_, err = q.findTransfer(pdu.TransferOf(wire), fromController)
	}
	return err
}

func (q *Queue) findTransfer(t pdu.Transfer, direction uint8) (*slot, error) {
	s := q.findSlot(t.CID)
	if s == nil {
		return nil, unknownCommand(pdu.FieldCID, t.CID)
	}
	if s.direction != direction || s.inCapsule {
		return nil, pdu.Errorf(pdu.SequenceError, 0, "command %#04x has no such data to move", t.CID)
	}
	return s, checkRange(t, s.targetOffset, s.size)
}

func (q *Queue) handleResponse(completion nvme.Completion) error {
	s := q.findSlot(completion.CID)
	if s == nil {
		return unknownCommand(pdu.FieldResponseCID, completion.CID)
	}
	if completion.Status().Code() == nvme.Success {
		moved := s.targetOffset
		if s.direction == toController {
			moved = s.built
		}
		if moved < s.size || s.unsent > 0 {
			return errEarlySuccess()
		}
	} else if len(s.r2ts) > 0 {
		q.dropR2Ts(s)
	}
	s.answered, s.status = true, completion.Status()
	q.completeIfIdle(s)
	return nil
}

func (q *Queue) handleR2T(t pdu.Transfer) error {
	s, err := q.findTransfer(t, toController)
	if err != nil {
		return err
	}
	if len(s.r2ts) == maxR2Ts {
		return pdu.Errorf(pdu.LimitExceeded, 0, "over %d R2Ts at once for one command", maxR2Ts)
	}
	if s.targetOffset += int(t.Length); s.withheld {
		return nil
	}
	if len(s.r2ts) == 0 {
		q.out.r2tQueue = append(q.out.r2tQueue, s)
	}
	s.r2ts = append(s.r2ts, t)
	q.poller.Defer(&q.job)
	return nil
}

// handleData stores the data of a read (NVMe/TCP 1.0, 3.3.2.1). A bad data digest fails the command, not the
// connection (NVMe/TCP 1.0, 3.5).
func (q *Queue) handleData(frame pdu.Frame, wire []byte) error {
	s, err := q.findTransfer(pdu.TransferOf(wire), fromController)
	if err != nil {
		return err
	}
	offset, data := s.targetOffset, frame.Data(wire)
	s.targetOffset += len(data)
	success := frame.Flags&pdu.FlagSuccess != 0
	if success && s.targetOffset < s.size {
		return errEarlySuccess()
	}
	switch {
	case !s.wantsData():
	case (offset|len(data))&s.blockMask == 0:
		p := q.takePDU(roleReceive, s, q.in.buffer)
		sequence := s.slice(p, offset, data)
		if q.rx.DataDigest {
			sequence.AppendCheckCRC32C(frame.DataDigest(wire))
		}
		sequence.Reverse()
		q.runSequence(p)
	case q.rx.DataDigest && pdu.Digest(data) != frame.DataDigest(wire):
		s.badDigest = true
	default:
		q.storeUnaligned(s, offset, data)
	}
	if success {
		s.answered = true
		q.completeIfIdle(s)
	}
	return nil
}

// storeUnaligned stores data that starts or ends inside a cipher block. Only those two blocks are copied.
func (q *Queue) storeUnaligned(s *slot, offset int, data []byte) {
	for len(data) > 0 {
		within := offset & s.blockMask
		n := len(data) &^ s.blockMask
		if within == 0 && n > 0 {
			q.store(q.takePDU(roleReceive, s, q.in.buffer), offset, data[:n])
		} else {
			if s.partialBlock.bytes == nil {
				if s.partialBlock = q.takeBlock(); s.partialBlock.bytes == nil {
					s.badDigest = true // The data is lost, and the caller reads it again.
					return
				}
			}
			whole := s.partialBlock.bytes[:s.blockMask+1]
			if n = copy(whole[within:], data); within+n == len(whole) {
				q.storeBlock(s, offset-within, whole)
			}
		}
		offset, data = offset+n, data[n:]
	}
}

// storeBlock stores the slot's partial block, which is now whole.
func (q *Queue) storeBlock(s *slot, offset int, whole []byte) {
	p := q.takePDU(roleReceive, s, q.in.buffer) // Using the buffer limits the blocks in flight.
	if q.pool.HasSpare(0) {
		p.block, s.partialBlock = s.partialBlock, block{}
		q.store(p, offset, whole)
		return
	}
	q.store(p, offset, whole)
	q.quiesce(s) // The next block may need this one's memory.
	q.freeBlock(&s.partialBlock)
}

func (q *Queue) store(p *pduBuffer, offset int, data []byte) {
	p.slot.slice(p, offset, data).Reverse()
	q.runSequence(p)
}

// stored accounts for part of a read, now that its sequence has run.
func (q *Queue) stored(p *pduBuffer, err error) {
	s := p.slot
	q.freePDU(p)
	switch {
	case err == nil:
	case errors.Is(err, accel.ErrDigest):
		s.badDigest = true
	default:
		s.dataErr = err
	}
	// Either is true only if the driver finished in the background.
	if s.answered || q.in.stalled {
		q.completeIfIdle(s)
		q.poller.Defer(&q.job)
	}
}
