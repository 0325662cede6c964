package nbd

import "encoding/binary"

var be = binary.BigEndian

const (
	magicGreeting    uint64 = 0x4e42444d41474943 // "NBDMAGIC"
	magicOption      uint64 = 0x49484156454f5054 // "IHAVEOPT"
	magicOptionReply uint64 = 0x0003e889045565a9
	magicRequest     uint32 = 0x25609513
	magicSimpleReply uint32 = 0x67446698
)

// Handshake flags, of both sides.
const (
	flagFixedNewstyle = 1 << 0
	flagNoZeroes      = 1 << 1
)

// Options.
const (
	optExportName uint32 = 1
	optAbort      uint32 = 2
	optList       uint32 = 3
	optInfo       uint32 = 6
	optGo         uint32 = 7
)

// Replies to options.
const (
	replyAck         uint32 = 1
	replyServer      uint32 = 2
	replyInfo        uint32 = 3
	replyUnsupported uint32 = 1<<31 | 1
	replyInvalid     uint32 = 1<<31 | 3
)

// Kinds of replyInfo.
const (
	infoExport    uint16 = 0
	infoBlockSize uint16 = 3
)

// Transmission flags.
const (
	exportHasFlags    uint16 = 1 << 0
	exportReadOnly    uint16 = 1 << 1
	exportFlush       uint16 = 1 << 2
	exportFUA         uint16 = 1 << 3
	exportTrim        uint16 = 1 << 5
	exportWriteZeroes uint16 = 1 << 6
	exportMultiConn   uint16 = 1 << 8
)

// Commands.
const (
	cmdRead        uint16 = 0
	cmdWrite       uint16 = 1
	cmdDisconnect  uint16 = 2
	cmdFlush       uint16 = 3
	cmdTrim        uint16 = 4
	cmdWriteZeroes uint16 = 6
)

// Command flags.
const (
	cmdFlagFUA    uint16 = 1 << 0
	cmdFlagNoHole uint16 = 1 << 1
)

// Errors of a command. The protocol fixes their numbers.
const (
	errPermission uint32 = 1
	errIO         uint32 = 5
	errInvalid    uint32 = 22
	errNoSpace    uint32 = 28
)

type optionHeader struct {
	Magic  uint64
	Option uint32
	Length uint32
}

type request struct {
	Magic   uint32
	Flags   uint16
	Command uint16
	Cookie  uint64
	Offset  uint64
	Length  uint32
}
