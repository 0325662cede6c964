// Package pdu encodes, parses and validates the protocol data units of the
// NVMe/TCP transport (revision 1.0), for hosts and controllers alike.
//
// A PDU is laid out like this, and each part after the header may be absent:
//
//	header | header digest | padding | data | data digest
//
// A [Framing] describes one direction of a connection. Its Put methods write
// everything before the data into the caller's buffer, and Parse checks the
// same part. So data and its digest never pass through this package, and can
// be produced or consumed in place. Only errors allocate.
package pdu

import (
	"encoding/binary"
	"fmt"

	"github.com/npid-project/npid/internal/crc32c"
)

// Type is the first byte of a PDU. Hosts send the even types, controllers the odd.
type Type uint8

// The types (NVMe/TCP 1.0, 3.3).
const (
	TypeICReq    Type = 0x00
	TypeICResp   Type = 0x01
	TypeH2CTerm  Type = 0x02
	TypeC2HTerm  Type = 0x03
	TypeCommand  Type = 0x04
	TypeResponse Type = 0x05
	TypeH2CData  Type = 0x06
	TypeC2HData  Type = 0x07
	TypeR2T      Type = 0x09
)

// Flags is the second byte of a PDU.
type Flags uint8

// The flags (NVMe/TCP 1.0, 3.6.2.6 to 3.6.2.10). A Framing sets and checks those for digests itself.
const (
	flagHeaderDigest Flags = 1 << 0
	flagDataDigest   Flags = 1 << 1
	// FlagLast marks the last data PDU of a read, or of the answer to one R2T.
	FlagLast Flags = 1 << 2
	// FlagSuccess, with FlagLast, takes the place of a read's response.
	FlagSuccess Flags = 1 << 3
)

// Sizes (NVMe/TCP 1.0, 3.6.2).
const (
	CommonBytes = 8   // the start of every header
	ICBytes     = 128 // a whole ICReq or ICResp
	DigestBytes = 4
	// MaxDataOffset bounds all that precedes the data of any PDU.
	MaxDataOffset = 255
	// MaxTermBytes bounds a whole termination request (NVMe/TCP 1.0, 3.5).
	MaxTermBytes = shortHeaderBytes + 128

	shortHeaderBytes   = 24
	commandHeaderBytes = CommonBytes + 64
)

// Offsets of fields in a header (NVMe/TCP 1.0, 3.6.2). An Error names a field by its offset.
const (
	FieldType   = 0
	FieldFlags  = 1
	FieldHLEN   = 2
	FieldPDO    = 3
	FieldPLEN   = 4
	FieldCID    = 8 // this and the next three: in data PDUs and R2T
	FieldTag    = 10
	FieldOffset = 12
	FieldLength = 16
	// FieldResponseCID is the command id in a response.
	FieldResponseCID = CommonBytes + 12
)

// kind is what the specification fixes for a type (NVMe/TCP 1.0, 3.6.2).
type kind struct {
	name        string
	headerBytes int
	digested    bool
	carriesData bool
}

var kinds = [...]kind{
	TypeICReq:    {name: "ICReq", headerBytes: ICBytes},
	TypeICResp:   {name: "ICResp", headerBytes: ICBytes},
	TypeH2CTerm:  {name: "H2CTermReq", headerBytes: shortHeaderBytes, carriesData: true},
	TypeC2HTerm:  {name: "C2HTermReq", headerBytes: shortHeaderBytes, carriesData: true},
	TypeCommand:  {name: "CapsuleCmd", headerBytes: commandHeaderBytes, digested: true, carriesData: true},
	TypeResponse: {name: "CapsuleResp", headerBytes: shortHeaderBytes, digested: true},
	TypeH2CData:  {name: "H2CData", headerBytes: shortHeaderBytes, digested: true, carriesData: true},
	TypeC2HData:  {name: "C2HData", headerBytes: shortHeaderBytes, digested: true, carriesData: true},
	TypeR2T:      {name: "R2T", headerBytes: shortHeaderBytes, digested: true},
}

func (t Type) known() bool { return int(t) < len(kinds) && kinds[t].headerBytes != 0 }

func (t Type) String() string {
	if !t.known() {
		return fmt.Sprintf("PDU type %#02x", uint8(t))
	}
	return kinds[t].name
}

// Framing is what the two ends agreed for one direction of a connection.
// Before they have, only FromHost is set.
type Framing struct {
	FromHost     bool
	HeaderDigest bool
	DataDigest   bool
	// PDA is the receiver's HPDA or CPDA: data starts at a multiple of (PDA+1)*4 bytes (NVMe/TCP 1.0, 3.3).
	PDA uint8
}

func (f Framing) alignment() int { return (int(f.PDA) + 1) * 4 }

// Prefix is the first two bytes of a PDU (NVMe/TCP 1.0, 3.6.2.1).
type Prefix struct {
	Type  Type
	Flags Flags
}

// Frame locates the parts of one PDU. With more than four fields the compiler would not keep it in registers.
type Frame struct {
	Prefix
	DataOffset int // where the data starts; Bytes if there is none
	DataBytes  int
	Bytes      int // the whole PDU
}

// Data returns the data of the PDU that starts wire.
func (f Frame) Data(wire []byte) []byte { return wire[f.DataOffset : f.DataOffset+f.DataBytes] }

// HasDataDigest reports whether a digest follows the data.
func (f Frame) HasDataDigest() bool { return f.Bytes > f.DataOffset+f.DataBytes }

// DataDigest returns the digest that follows the data. The PDU must have one.
func (f Frame) DataDigest(wire []byte) uint32 { return le.Uint32(wire[f.DataOffset+f.DataBytes:]) }

// PutDataDigest stores crc after the data, if the PDU has a digest.
func (f Frame) PutDataDigest(wire []byte, crc uint32) {
	if f.HasDataDigest() {
		le.PutUint32(wire[f.DataOffset+f.DataBytes:], crc)
	}
}

// Transfer is the header of a data PDU or an R2T: a range of one command's data
// (NVMe/TCP 1.0, 3.6.2.8 to 3.6.2.10).
type Transfer struct {
	CID    uint16
	Tag    uint16 // chosen by an R2T and echoed by H2CData
	Offset uint32
	Length uint32
}

// Digest is the CRC-32C of data, as both digests use it (NVMe/TCP 1.0, 3.3.1.1).
func Digest(data []byte) uint32 { return crc32c.Update(0, data) }

var le = binary.LittleEndian
