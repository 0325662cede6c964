package pdu

import (
	"bytes"
	"encoding/hex"
	"errors"
	"testing"

	"github.com/npid-project/npid/nvme"
)

func TestDigestIsCRC32C(t *testing.T) {
	if got := Digest([]byte("123456789")); got != 0xe3069283 {
		t.Errorf("got %#x", got)
	}
}

func TestWireForm(t *testing.T) {
	wire := bytes.Repeat([]byte{0xff}, 64)
	frame := Framing{FromHost: true, DataDigest: true, PDA: 7}.PutData(wire, Transfer{CID: 0x0102, Tag: 0x0304, Offset: 0x1000, Length: 8}, FlagLast)
	want := "06061820" + "2c000000" + "0201" + "0403" + "00100000" + "08000000" + "00000000" + "0000000000000000"
	if got := hex.EncodeToString(wire[:frame.DataOffset]); got != want || wire[frame.DataOffset] != 0xff {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestEveryAlignmentAndDigest(t *testing.T) {
	command := nvme.Command{Opcode: nvme.OpWrite, CID: 9, CDW15: 15}
	for pda := range uint8(maxPDA + 1) {
		for digests := range 4 {
			f := Framing{FromHost: true, HeaderDigest: digests&1 != 0, DataDigest: digests&2 != 0, PDA: pda}
			wire := make([]byte, 512)
			frame := f.PutCommand(wire, &command, 5)
			header, alignment := 72+4*(digests&1), 4*(int(pda)+1)
			if frame.DataOffset%alignment != 0 || frame.DataOffset < header || frame.DataOffset >= header+alignment {
				t.Fatalf("%+v puts data at %d", f, frame.DataOffset)
			}
			for have := range frame.DataOffset {
				if short, err := f.Parse(wire[:have]); !errors.Is(err, ErrShort) || short.DataOffset <= have || short.DataOffset > frame.DataOffset {
					t.Fatalf("%+v, with %d bytes: %+v, %v", f, have, short, err)
				}
			}
			var back nvme.Command
			Command(wire, &back)
			if parsed, err := f.Parse(wire[:frame.DataOffset]); err != nil || parsed != frame || back != command {
				t.Fatalf("%+v: put %+v, parsed %+v, %v", f, frame, parsed, err)
			}
			if bare := f.PutCommand(wire, &command, 0); bare.Bytes != header || wire[FieldPDO] != 0 || bare.Flags&flagDataDigest != 0 {
				t.Fatalf("%+v: a capsule without data is %+v", f, bare)
			}
		}
	}
}

func wantBreach(t *testing.T, name string, err error, status FatalStatus, info uint32) {
	t.Helper()
	if e, ok := errors.AsType[*Error](err); !ok || e.Status != status || e.Info != info {
		t.Errorf("%s: got %#v, want %v at %d", name, err, status, info)
	}
}

func TestParseNamesTheFieldAtFault(t *testing.T) {
	f := Framing{DataDigest: true, PDA: 3}
	for name, c := range map[string]struct {
		at    int
		value byte
		field uint32
	}{
		"a host's type":        {FieldType, byte(TypeH2CData), FieldType},
		"no such type":         {FieldType, 0xff, FieldType},
		"header length":        {FieldHLEN, 28, FieldHLEN},
		"header digest flag":   {FieldFlags, 3, FieldFlags},
		"no data digest flag":  {FieldFlags, 0, FieldFlags},
		"success but not last": {FieldFlags, 2 | byte(FlagSuccess), FieldFlags},
		"data in the header":   {FieldPDO, 16, FieldPDO},
		"unaligned data":       {FieldPDO, 24, FieldPDO},
		"data past the end":    {FieldPDO, 240, FieldPLEN},
		"shorter than header":  {FieldPLEN, 23, FieldPLEN},
		"no data":              {FieldPLEN, 24, FieldPLEN},
		"huge":                 {FieldPLEN + 3, 0xff, FieldPLEN},
		"lengths disagree":     {FieldLength, 9, FieldLength},
		"R2T with data":        {FieldType, byte(TypeR2T), FieldPLEN},
	} {
		wire := make([]byte, 256)
		f.PutData(wire, Transfer{Length: 8}, 0)
		wire[c.at] = c.value
		_, err := f.Parse(wire)
		wantBreach(t, name, err, InvalidHeaderField, c.field)
	}
}

func TestEveryDamagedHeaderBitIsCaught(t *testing.T) {
	f := Framing{HeaderDigest: true}
	wire := make([]byte, 256)
	for bit := range 8 * f.PutR2T(wire, Transfer{CID: 1, Length: 512}).Bytes {
		wire[bit/8] ^= 1 << (bit % 8)
		if frame, err := f.Parse(wire); err == nil && frame.Type != TypeC2HTerm { // That one has no digest, and is fatal too.
			t.Errorf("bit %d passed as %+v", bit, frame)
		}
		wire[bit/8] ^= 1 << (bit % 8)
	}
}

func TestTermination(t *testing.T) {
	f := Framing{FromHost: true, HeaderDigest: true, DataDigest: true, PDA: 31}
	offender := bytes.Repeat([]byte{byte(TypeC2HData)}, 4096)
	wire := make([]byte, MaxTermBytes+1)
	size := f.PutTerm(wire, InvalidField(FieldTag, "why"), offender)
	wire[FieldPDO] = 0xff // It is reserved.
	frame, err := f.Parse(wire)
	if err != nil || frame.Bytes != size || frame.HasDataDigest() || !bytes.Equal(frame.Data(wire), offender[:24]) {
		t.Errorf("parsed %+v, %v", frame, err)
	}
	wantBreach(t, "the complaint", TermOf(wire), InvalidHeaderField, FieldTag)
	wire[FieldPLEN] = MaxTermBytes + 1
	_, err = f.Parse(wire)
	wantBreach(t, "too long", err, InvalidHeaderField, FieldPLEN)
}

func TestInitialization(t *testing.T) {
	wire := make([]byte, ICBytes)
	request := ICReq{HPDA: 3, HeaderDigest: true, MaxR2T: 7}
	request.Put(wire)
	if got, err := ParseICReq(wire); got != request || err != nil {
		t.Errorf("got %+v, %v", got, err)
	}
	for field, response := range map[uint32]ICResp{
		fieldPDA:     {CPDA: 32, MaxH2CData: 4096},
		fieldDigests: {DataDigest: true, MaxH2CData: 4096},
		fieldLimit:   {MaxH2CData: 4092},
	} {
		response.Put(wire)
		_, err := ParseICResp(wire, request)
		wantBreach(t, "ICResp", err, InvalidHeaderField, field)
	}
	wire[fieldVersion] = 1
	_, err := ParseICResp(wire, request)
	wantBreach(t, "version", err, UnsupportedParameter, fieldVersion)
}

func FuzzParse(f *testing.F) {
	for mode := range uint8(8) {
		wire := make([]byte, 160)
		fuzzFraming(mode).PutData(wire, Transfer{Length: 4}, FlagLast)
		f.Add(mode, wire)
	}
	f.Fuzz(func(t *testing.T, mode uint8, wire []byte) {
		framing := fuzzFraming(mode)
		wire = wire[:len(wire):len(wire)]
		frame, err := framing.Parse(wire)
		if violation, ok := errors.AsType[*Error](err); ok {
			term := make([]byte, MaxTermBytes)
			if _, err := framing.Parse(term[:framing.PutTerm(term, violation, wire)]); err != nil {
				t.Fatalf("our own termination request: %v", err)
			}
			return
		}
		if (err == nil) != (frame.DataOffset <= len(wire)) || frame.DataOffset > MaxDataOffset {
			t.Fatalf("%+v, %v from %d bytes", frame, err, len(wire))
		}
		if err != nil {
			return
		}
		if trailer := frame.Bytes - frame.DataOffset - frame.DataBytes; frame.DataBytes < 0 || trailer != 0 && trailer != DigestBytes {
			t.Fatalf("%+v does not add up", frame)
		}
		decode(frame, wire)
	})
}

// decode reads a PDU that Parse accepted, which must never go out of bounds.
func decode(frame Frame, wire []byte) {
	switch frame.Type {
	case TypeICReq:
		_, _ = ParseICReq(wire)
	case TypeICResp:
		_, _ = ParseICResp(wire, ICReq{})
	case TypeH2CTerm, TypeC2HTerm:
		_ = TermOf(wire).Error()
	case TypeCommand:
		Command(wire, new(nvme.Command))
	case TypeResponse:
		Response(wire)
	default:
		TransferOf(wire)
	}
}

func fuzzFraming(mode uint8) Framing {
	return Framing{FromHost: mode&1 != 0, HeaderDigest: mode&2 != 0, DataDigest: mode&4 != 0, PDA: mode >> 3}
}
