package ublk

// This file follows Linux's include/uapi/linux/ublk_cmd.h.

// Commands are encoded like ioctls: direction, size of the payload, type and number.
const (
	controlRead      = 2<<30 | 32<<16 | 'u'<<8
	controlReadWrite = 3<<30 | 32<<16 | 'u'<<8
	queueReadWrite   = 3<<30 | 16<<16 | 'u'<<8

	cmdGetInfo       = controlRead | 0x02
	cmdAdd           = controlReadWrite | 0x04
	cmdStart         = controlReadWrite | 0x06
	cmdStop          = controlReadWrite | 0x07
	cmdSetParams     = controlReadWrite | 0x08
	cmdGetParams     = controlRead | 0x09
	cmdStartRecovery = controlReadWrite | 0x10
	cmdEndRecovery   = controlReadWrite | 0x11
	cmdGetFeatures   = controlRead | 0x13
	cmdDeleteAsync   = controlRead | 0x14
	cmdUpdateSize    = controlReadWrite | 0x15

	cmdFetch          = queueReadWrite | 0x20
	cmdCommitAndFetch = queueReadWrite | 0x21
)

const (
	featureRecovery    = 1 << 3
	featureReissue     = 1 << 4
	featureIoctlEncode = 1 << 6
	featureUpdateSize  = 1 << 10

	stateDead     = 0
	stateQuiesced = 2

	anyDevice = 1<<32 - 1
	noQueue   = 1<<16 - 1

	sectorShift = 9
)

// controlCommand is struct ublksrv_ctrl_cmd.
type controlCommand struct {
	id      uint32
	queue   uint16
	length  uint16
	address uint64
	data    uint64
	_       [8]byte
}

// deviceInfo is struct ublksrv_ctrl_dev_info.
type deviceInfo struct {
	queues, depth, state uint16
	_                    uint16
	bufferBytes, id      uint32
	_                    [8]byte
	features             uint64
	mark                 uint64 // ublksrv_flags, which the kernel only stores
	_                    [24]byte
}

const (
	paramsBasic   = 1 << 0
	paramsDiscard = 1 << 1

	attrReadOnly      = 1 << 0
	attrVolatileCache = 1 << 2
	attrFUA           = 1 << 3
)

// params is struct ublk_params, as far as its part for discards.
type params struct {
	length, types uint32

	attributes                                              uint32
	logicalShift, physicalShift, optimalShift, minimumShift uint8
	maxSectors                                              uint32
	_                                                       uint32
	sectors                                                 uint64
	_                                                       uint64

	_                                   uint32
	discardGranularity                  uint32
	maxDiscardSectors, maxZeroesSectors uint32
	maxDiscardSegments                  uint16
	_                                   [6]byte
}

const (
	opRead        = 0
	opWrite       = 1
	opFlush       = 2
	opDiscard     = 3
	opWriteZeroes = 5

	opMask  = 0xff
	flagFUA = 1 << 13
)

// request is struct ublksrv_io_desc.
type request struct {
	opFlags, sectors uint32
	firstSector      uint64
	_                uint64
}

// queueCommand is struct ublksrv_io_cmd.
type queueCommand struct {
	_       uint16 // the queue, of which a disk has one
	tag     uint16
	result  int32
	address uint64
}
