package vfiouser

import "encoding/binary"

var le = binary.LittleEndian

// Limits on a client. The last two are announced as capabilities (vfio-user 0.9, VFIO_USER_VERSION).
const (
	maxMessageBytes  = 8 << 10
	maxTransferBytes = 4 << 10
	maxMessageFDs    = 16
)

// Commands (vfio-user 0.9, Commands).
const (
	commandVersion     = 1
	commandDMAMap      = 2
	commandDMAUnmap    = 3
	commandDeviceInfo  = 4
	commandRegionInfo  = 5
	commandIRQInfo     = 7
	commandSetIRQs     = 8
	commandRegionRead  = 9
	commandRegionWrite = 10
	commandReset       = 13
)

// The header of every message (vfio-user 0.9, Header).
const (
	headerBytes = 16

	flagTypeMask = 0x0f
	flagReply    = 0x01
	flagNoReply  = 0x10
	flagError    = 0x20
)

type header struct {
	id      uint16
	command uint16
	size    uint32 // with the header
	flags   uint32
	errno   uint32
}

func parseHeader(b []byte) header {
	return header{le.Uint16(b), le.Uint16(b[2:]), le.Uint32(b[4:]), le.Uint32(b[8:]), le.Uint32(b[12:])}
}

func (h header) put(b []byte) {
	le.PutUint16(b, h.id)
	le.PutUint16(b[2:], h.command)
	le.PutUint32(b[4:], h.size)
	le.PutUint32(b[8:], h.flags)
	le.PutUint32(b[12:], h.errno)
}

// Sizes of message bodies, without their variable parts (vfio-user 0.9, the section of each command).
const (
	versionBytes    = 4
	dmaMapBytes     = 32
	dmaUnmapBytes   = 24
	deviceInfoBytes = 16
	regionInfoBytes = 32
	irqInfoBytes    = 16
	setIRQsBytes    = 20
	accessBytes     = 16
)

const highestMinorVersion = 1

// Flags (vfio-user 0.9, VFIO_USER_DMA_MAP). dmaUnmapAll is numbered as in Linux's VFIO.
const (
	dmaReadable = 1 << 0
	dmaWritable = 1 << 1
	dmaUnmapAll = 1 << 1
)

// Flags (vfio-user 0.9, VFIO_USER_DEVICE_GET_INFO).
const (
	deviceCanReset = 1 << 0
	deviceIsPCI    = 1 << 1
)

// Regions, numbered as in Linux's VFIO (vfio-user 0.9, VFIO_USER_DEVICE_GET_REGION_INFO).
const (
	regionBAR0   = 0
	regionConfig = 7
	regionCount  = 9

	regionReadable = 1 << 0
	regionWritable = 1 << 1
	regionMappable = 1 << 2
	regionHasCaps  = 1 << 3

	sparseCapID      = 1
	sparseCapVersion = 1
	sparseCapBytes   = 32 // with one area
)

// Interrupts, numbered as in Linux's VFIO (vfio-user 0.9, VFIO_USER_DEVICE_GET_IRQ_INFO and VFIO_USER_DEVICE_SET_IRQS).
const (
	irqINTx  = 0
	irqMSI   = 1
	irqMSIX  = 2
	irqError = 3
	irqCount = 5

	irqTakesEventFD = 1 << 0
	irqMaskable     = 1 << 1
	irqAutomasked   = 1 << 2

	irqDataNone    = 1 << 0
	irqDataBool    = 1 << 1
	irqDataEventFD = 1 << 2
	irqDataMask    = irqDataNone | irqDataBool | irqDataEventFD

	irqActionMask    = 1 << 3
	irqActionUnmask  = 1 << 4
	irqActionTrigger = 1 << 5
)

func appendUint32s(b []byte, values ...uint32) []byte {
	for _, v := range values {
		b = le.AppendUint32(b, v)
	}
	return b
}
