package pdu

import "github.com/npid-project/npid/nvme"

// Layout returns the frame of a capsule, data PDU or R2T that carries dataBytes.
func (f Framing) Layout(t Type, dataBytes int) Frame {
	frame := Frame{Prefix: Prefix{Type: t}, DataOffset: kinds[t].headerBytes, DataBytes: dataBytes}
	if f.HeaderDigest {
		frame.Flags |= flagHeaderDigest
		frame.DataOffset += DigestBytes
	}
	if dataBytes > 0 && f.PDA != 0 { // Every header is a multiple of four already.
		alignment := f.alignment()
		frame.DataOffset = (frame.DataOffset + alignment - 1) / alignment * alignment
	}
	frame.Bytes = frame.DataOffset + dataBytes
	if dataBytes > 0 && f.DataDigest {
		frame.Flags |= flagDataDigest
		frame.Bytes += DigestBytes
	}
	return frame
}

// PutCommand starts, in wire, a command capsule with dataBytes of in-capsule data (NVMe/TCP 1.0, 3.6.2.6). Like
// the other Put methods it writes only wire[:DataOffset] of the frame that it returns.
func (f Framing) PutCommand(wire []byte, command *nvme.Command, dataBytes int) Frame {
	frame := f.Layout(TypeCommand, dataBytes)
	*(*[nvme.CommandBytes]byte)(wire[CommonBytes:]) = *command.Bytes()
	f.seal(wire, frame)
	return frame
}

// PutResponse writes a response capsule (NVMe/TCP 1.0, 3.6.2.7).
func (f Framing) PutResponse(wire []byte, completion *nvme.Completion) Frame {
	frame := f.Layout(TypeResponse, 0)
	*(*[nvme.CompletionBytes]byte)(wire[CommonBytes:]) = *completion.Bytes()
	f.seal(wire, frame)
	return frame
}

// PutData starts an H2CData or C2HData PDU, whichever goes in this direction, with t.Length bytes of data
// (NVMe/TCP 1.0, 3.6.2.8 and 3.6.2.9).
func (f Framing) PutData(wire []byte, t Transfer, flags Flags) Frame {
	direction := TypeC2HData
	if f.FromHost {
		direction = TypeH2CData
	}
	frame := f.Layout(direction, int(t.Length))
	frame.Flags |= flags
	t.put(wire)
	f.seal(wire, frame)
	return frame
}

// PutR2T writes a request for the range t (NVMe/TCP 1.0, 3.6.2.10).
func (f Framing) PutR2T(wire []byte, t Transfer) Frame {
	frame := f.Layout(TypeR2T, 0)
	t.put(wire)
	f.seal(wire, frame)
	return frame
}

func (t Transfer) put(wire []byte) {
	le.PutUint32(wire[FieldLength+4:], 0)
	le.PutUint32(wire[FieldLength:], t.Length)
	le.PutUint32(wire[FieldOffset:], t.Offset)
	le.PutUint16(wire[FieldTag:], t.Tag)
	le.PutUint16(wire[FieldCID:], t.CID)
}

// seal adds the common header, the header digest and the padding (NVMe/TCP 1.0, 3.6.2.1).
func (f Framing) seal(wire []byte, frame Frame) {
	putCommon(wire, frame.Type, frame.Bytes)
	wire[FieldFlags] = byte(frame.Flags)
	if frame.DataBytes > 0 {
		wire[FieldPDO] = byte(frame.DataOffset)
	}
	end := kinds[frame.Type].headerBytes
	if f.HeaderDigest {
		le.PutUint32(wire[end:], Digest(wire[:end]))
		end += DigestBytes
	}
	if end < frame.DataOffset {
		clear(wire[end:frame.DataOffset])
	}
}

func putCommon(wire []byte, t Type, size int) {
	le.PutUint64(wire, uint64(t)|uint64(kinds[t].headerBytes)<<(8*FieldHLEN)|uint64(size)<<(8*FieldPLEN))
}
