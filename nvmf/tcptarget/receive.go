package tcptarget

import (
	"errors"
	"fmt"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/tcp/pdu"
)

const (
	adminWindowBytes = 4 << 10
	ioWindowBytes    = 64 << 10
	// lookaheadBytes is read beyond a long PDU, to learn the length of the next.
	lookaheadBytes = 256
	// cheapMoveBytes of an unfinished PDU are worth moving to the front, to make room for a whole window.
	cheapMoveBytes = 8 << 10
	readsPerTurn   = 8
)

// receiver keeps each PDU contiguous, so that its data can be used where it lies.
type receiver struct {
	framing    pdu.Framing
	buffer     []byte
	window     int // how much to read at once, unless a PDU needs more
	start, end int // what has arrived and not been handled
	need       int // how long that must be before parsing can go on
}

// room returns where to read to. It stops just after a long PDU, so that the next starts near the front.
func (r *receiver) room() []byte {
	if unparsed := r.end - r.start; unparsed <= cheapMoveBytes || r.start > r.window {
		copy(r.buffer, r.buffer[r.start:r.end])
		r.start, r.end = 0, unparsed
	}
	limit := max(r.window, r.start+r.need+lookaheadBytes)
	if limit > len(r.buffer) {
		grown := make([]byte, max(limit, r.window+r.need+lookaheadBytes))
		copy(grown, r.buffer[:r.end])
		r.buffer = grown
	}
	return r.buffer[r.end:limit]
}

func (c *connection) receive() {
	r := &c.receiver
	for range readsPerTurn {
		room := r.room()
		n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(c.fd), uintptr(unsafe.Pointer(&room[0])), uintptr(len(room)), 0, 0, 0)
		switch {
		case errno == unix.EAGAIN || errno == unix.EINTR:
			return
		case errno != 0:
			c.close(errno)
			return
		case n == 0:
			c.close(io.EOF)
			return
		}
		r.end += int(n)
		c.parse()
		if c.phase == phaseClosed || int(n) < len(room) {
			return
		}
	}
}

func (c *connection) parse() {
	r := &c.receiver
	for c.phase <= phaseOpen {
		wire := r.buffer[r.start:r.end]
		frame, err := r.framing.Parse(wire)
		if err == nil {
			err = c.checkHeader(frame, wire)
		}
		switch {
		case err == pdu.ErrShort: //nolint:errorlint // It is never wrapped, and this runs for every read.
			r.need = frame.DataOffset
			return
		case err == nil && len(wire) < frame.Bytes:
			r.need = frame.Bytes
			return
		case err == nil:
			r.start += frame.Bytes
			err = c.handle(frame, wire)
		}
		if err != nil {
			c.fail(err, wire)
		}
	}
	r.start, r.end, r.need = 0, 0, 0 // All that follows a breach is dropped.
}

func (c *connection) fail(err error, offender []byte) {
	if breach, ok := errors.AsType[*pdu.Error](err); ok && pdu.Type(offender[pdu.FieldType]) != pdu.TypeH2CTerm {
		c.terminate(breach, offender)
	} else {
		c.close(err)
	}
}

// checkHeader refuses a PDU before its data is waited for (NVMe/TCP 1.0, 3.5).
func (c *connection) checkHeader(frame pdu.Frame, wire []byte) error {
	switch {
	case frame.Type == pdu.TypeH2CTerm:
	case (frame.Type == pdu.TypeICReq) != (c.phase == phaseNew):
		return pdu.Errorf(pdu.SequenceError, 0, "unexpected %v", frame.Type)
	case frame.Type == pdu.TypeCommand && frame.DataBytes > c.inCapsuleBytes():
		return pdu.Errorf(pdu.LimitExceeded, 0, "capsule has %d bytes of data, more than %d", frame.DataBytes, c.inCapsuleBytes())
	case frame.Type == pdu.TypeH2CData:
		return c.checkTransfer(pdu.TransferOf(wire))
	}
	return nil
}

// inCapsuleBytes is fixed for an admin queue, and IOCCSZ gives it for others (NVMe/TCP 1.0, 3.3.1).
func (c *connection) inCapsuleBytes() int {
	if c.queue == nil {
		return adminInCapsuleBytes
	}
	return c.server.config.InCapsuleBytes
}

// checkTransfer wants H2CData in order, within its R2T and within MAXH2CDATA (NVMe/TCP 1.0, 3.3.2.2 and 3.6.2.8).
func (c *connection) checkTransfer(t pdu.Transfer) error {
	if int(t.Tag) >= len(c.commands) || c.commands[t.Tag].stage != stageReceiving {
		return pdu.InvalidField(pdu.FieldTag, "no R2T has tag %d", t.Tag)
	}
	switch command := c.commands[t.Tag]; {
	case t.CID != command.Command.CID:
		return pdu.InvalidField(pdu.FieldCID, "tag %d does not belong to command %d", t.Tag, t.CID)
	case int(t.Length) > c.server.config.MaxH2CData:
		return pdu.Errorf(pdu.LimitExceeded, 0, "H2CData has %d bytes, more than %d", t.Length, c.server.config.MaxH2CData)
	case int(t.Offset) != command.received || int(t.Length) > len(command.data)-command.received:
		return pdu.Errorf(pdu.DataOutOfRange, 0, "H2CData has %d bytes at offset %d, after %d of %d",
			t.Length, t.Offset, command.received, len(command.data))
	}
	return nil
}

func (c *connection) handle(frame pdu.Frame, wire []byte) error {
	data := frame.Data(wire)
	intact := !frame.HasDataDigest() || frame.DataDigest(wire) == pdu.Digest(data)
	switch frame.Type {
	case pdu.TypeCommand:
		return c.takeCommand(wire, data, intact)
	case pdu.TypeH2CData:
		c.commands[pdu.TransferOf(wire).Tag].takeData(data, intact)
		return nil
	case pdu.TypeICReq:
		return c.initialize(wire)
	default:
		return fmt.Errorf("the host ended the connection: %w", pdu.TermOf(wire))
	}
}

// initialize answers ICReq, and grants the digests that it asks for (NVMe/TCP 1.0, 3.6.2.2 and 3.6.2.3).
func (c *connection) initialize(wire []byte) error {
	request, err := pdu.ParseICReq(wire)
	if err != nil {
		return err
	}
	response := pdu.ICResp{
		HeaderDigest: request.HeaderDigest, DataDigest: request.DataDigest,
		MaxH2CData: uint32(c.server.config.MaxH2CData),
	}
	c.receiver.framing, c.sender.framing = pdu.Framings(request, response)
	c.sender.control = make([]byte, pdu.ICBytes)
	response.Put(c.sender.control)
	c.phase = phaseOpen
	c.poller.Defer(&c.sender.job)
	return nil
}
