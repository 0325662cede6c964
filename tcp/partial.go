package tcp

import (
	"encoding/binary"

	"github.com/npid-project/npid/internal/crc32c"
	"github.com/npid-project/npid/tcp/pdu"
)

// partialData is a C2HData PDU that is stored as it arrives, because the pool cannot spare a buffer in which to
// wait for all of it. Its digest is checked last, so a damaged read may leave wrong data in the host's buffer. That
// read does not succeed.
type partialData struct {
	slot      *slot // nil if there is no such PDU
	leftBytes int
	digest    uint32
	hasDigest bool
	success   bool
}

// vacateInput gives up the receive buffer. What it holds of an unfinished PDU is kept if that is little, and is
// otherwise stored.
func (q *Queue) vacateInput() {
	in := &q.in
	if wire := in.buffer.bytes[in.start:in.end]; len(wire) > moveBytes {
		frame, _ := q.rx.Parse(wire) // parse has accepted it, and only a PDU with data is this long.
		s, err := q.findTransfer(pdu.TransferOf(wire), fromController)
		if err != nil {
			q.reject(err, wire)
			return
		}
		in.partial = partialData{
			slot: s, leftBytes: int(pdu.TransferOf(wire).Length),
			hasDigest: frame.HasDataDigest(), success: frame.Flags&pdu.FlagSuccess != 0,
		}
		in.start += frame.DataOffset
		if q.parse(); q.err != nil {
			return
		}
	}
	in.headerBytes = copy(in.header[:], in.buffer.bytes[in.start:in.end])
	q.releaseInput()
}

// continuePartial takes the next bytes of the partial PDU from wire. It reports false if it needs more.
func (q *Queue) continuePartial(wire []byte) bool {
	part, s := &q.in.partial, q.in.partial.slot
	data := wire[:min(len(wire), part.leftBytes)]
	if part.hasDigest {
		part.digest = crc32c.Update(part.digest, data)
	}
	if s.wantsData() {
		q.storeUnaligned(s, s.targetOffset, data)
	}
	s.targetOffset += len(data)
	part.leftBytes -= len(data)
	q.in.start += len(data)
	if wire = wire[len(data):]; part.leftBytes > 0 || part.hasDigest && len(wire) < pdu.DigestBytes {
		return false
	}
	if part.hasDigest {
		s.badDigest = s.badDigest || binary.LittleEndian.Uint32(wire) != part.digest
		q.in.start += pdu.DigestBytes
	}
	part.slot = nil
	if part.success && s.targetOffset < s.size {
		q.reject(errEarlySuccess(), nil)
	} else if part.success {
		s.answered = true
		q.completeIfIdle(s)
	}
	return true
}
