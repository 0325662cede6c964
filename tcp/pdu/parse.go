package pdu

import (
	"errors"

	"github.com/npid-project/npid/nvme"
)

// ErrShort means that more bytes must arrive before a PDU can be parsed.
var ErrShort = errors.New("incomplete PDU header")

// maxBytes keeps sums of lengths far from overflow. No transfer comes near it.
const maxBytes = 1 << 30

// Parse validates the PDU that starts wire, up to its data, which need not have
// arrived. It fails with ErrShort, unwrapped, or with an *Error. With ErrShort,
// DataOffset is the length that wire must reach before Parse can get further.
//
// The rules are those of each PDU's layout (NVMe/TCP 1.0, 3.6.2). The caller must still bound DataBytes, and check
// the header against its own state.
func (f Framing) Parse(wire []byte) (Frame, error) {
	if len(wire) < CommonBytes {
		return Frame{DataOffset: CommonBytes}, ErrShort
	}
	t, flags := Type(wire[FieldType]), Flags(wire[FieldFlags])
	if !t.known() || (t&1 == 0) != f.FromHost {
		return Frame{}, InvalidField(FieldType, "unexpected %v", t)
	}
	kind := &kinds[t]
	end := kind.headerBytes
	if int(wire[FieldHLEN]) != end {
		return Frame{}, InvalidField(FieldHLEN, "%v has a header of %d bytes", t, wire[FieldHLEN])
	}
	if kind.digested && f.HeaderDigest != (flags&flagHeaderDigest != 0) {
		return Frame{}, InvalidField(FieldFlags, "%v has a header digest flag other than agreed", t)
	}
	if kind.digested && f.HeaderDigest {
		end += DigestBytes
	}
	if len(wire) < end {
		return Frame{DataOffset: end}, ErrShort
	}
	if end > kind.headerBytes {
		if got := le.Uint32(wire[kind.headerBytes:]); got != Digest(wire[:kind.headerBytes]) {
			return Frame{}, &Error{Status: HeaderDigestError, Info: got, Reason: t.String() + " is damaged"}
		}
	}
	size := le.Uint32(wire[FieldPLEN:])
	if size < uint32(end) || size > maxBytes || size > uint32(end) && !kind.carriesData {
		return Frame{}, InvalidField(FieldPLEN, "%v is %d bytes long", t, size)
	}
	frame := Frame{Prefix: Prefix{t, flags}, DataOffset: end, Bytes: int(size)}
	if frame.Bytes == end && t != TypeH2CData && t != TypeC2HData {
		return frame, nil // PDO is reserved here, so it is not looked at.
	}
	return f.locateData(frame, wire)
}

func (f Framing) locateData(frame Frame, wire []byte) (Frame, error) {
	t := frame.Type
	if !kinds[t].digested { // a termination request, whose PDO is reserved too
		if frame.Bytes > MaxTermBytes {
			return frame, InvalidField(FieldPLEN, "%v is %d bytes long", t, frame.Bytes)
		}
		frame.DataBytes = frame.Bytes - frame.DataOffset
		return frame, nil
	}
	if f.DataDigest != (frame.Flags&flagDataDigest != 0) {
		return frame, InvalidField(FieldFlags, "%v has a data digest flag other than agreed", t)
	}
	offset := int(wire[FieldPDO])
	if offset < frame.DataOffset || offset&3 != 0 || f.PDA != 0 && offset%f.alignment() != 0 {
		return frame, InvalidField(FieldPDO, "%v has its data at offset %d", t, offset)
	}
	frame.DataOffset, frame.DataBytes = offset, frame.Bytes-offset
	if f.DataDigest {
		frame.DataBytes -= DigestBytes
	}
	switch {
	case frame.DataBytes <= 0:
		return frame, InvalidField(FieldPLEN, "%v of %d bytes has no room for data", t, frame.Bytes)
	case t != TypeCommand && le.Uint32(wire[FieldLength:]) != uint32(frame.DataBytes):
		return frame, InvalidField(FieldLength, "%v declares %d bytes of data and carries %d", t, le.Uint32(wire[FieldLength:]), frame.DataBytes)
	case t == TypeC2HData && frame.Flags&(FlagLast|FlagSuccess) == FlagSuccess:
		return frame, InvalidField(FieldFlags, "C2HData claims success before the last PDU")
	case len(wire) < offset:
		return frame, ErrShort
	}
	return frame, nil
}

// Command copies the command out of a parsed command capsule.
func Command(wire []byte, command *nvme.Command) {
	*command.Bytes() = [nvme.CommandBytes]byte(wire[CommonBytes:])
}

// Response returns the completion in a parsed response capsule.
func Response(wire []byte) (completion nvme.Completion) {
	*completion.Bytes() = [nvme.CompletionBytes]byte(wire[CommonBytes:])
	return completion
}

// TransferOf returns the header of a parsed data PDU or R2T.
func TransferOf(wire []byte) Transfer {
	return Transfer{
		Length: le.Uint32(wire[FieldLength:]),
		Offset: le.Uint32(wire[FieldOffset:]),
		Tag:    le.Uint16(wire[FieldTag:]),
		CID:    le.Uint16(wire[FieldCID:]),
	}
}
