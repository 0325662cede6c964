package vhost

import (
	"encoding/binary"
	"fmt"
)

// le is the byte order of virtio. Messages are in the machine's, which is the same wherever npid runs.
var le = binary.LittleEndian

// Requests (vhost-user, Front-end message types).
const (
	getFeatures         = 1
	setFeatures         = 2
	setOwner            = 3
	resetOwner          = 4
	setMemTable         = 5
	setLogBase          = 6
	setLogFD            = 7
	setVringNum         = 8
	setVringAddr        = 9
	setVringBase        = 10
	getVringBase        = 11
	setVringKick        = 12
	setVringCall        = 13
	setVringErr         = 14
	getProtocolFeatures = 15
	setProtocolFeatures = 16
	getQueueNum         = 17
	setVringEnable      = 18
	setBackendReqFD     = 21
	getConfig           = 24
	setConfig           = 25
	getInflightFD       = 31
	setInflightFD       = 32
	getMaxMemSlots      = 36
	addMemReg           = 37
	remMemReg           = 38

	backendConfigChange = 2
)

// Feature bits of the device.
const (
	featureSegMax      = 1 << 2
	featureReadOnly    = 1 << 5
	featureBlockSize   = 1 << 6
	featureFlush       = 1 << 9
	featureTopology    = 1 << 10
	featureMultiqueue  = 1 << 12
	featureDiscard     = 1 << 13
	featureWriteZeroes = 1 << 14
	featureLogAll      = 1 << 26
	featureIndirect    = 1 << 28
	featureEventIndex  = 1 << 29
	featureProtocol    = 1 << 30
	featureVersion1    = 1 << 32

	// commonFeatures do not depend on the target, so that a guest finds them again after a migration.
	commonFeatures = featureSegMax | featureBlockSize | featureFlush | featureTopology | featureMultiqueue | featureDiscard |
		featureWriteZeroes | featureLogAll | featureIndirect | featureEventIndex | featureProtocol | featureVersion1
)

// Feature bits of the protocol.
const (
	protocolMultiqueue = 1 << 0
	protocolLog        = 1 << 1
	protocolReplyAck   = 1 << 3
	protocolBackendReq = 1 << 5
	protocolConfig     = 1 << 9
	protocolInflight   = 1 << 12
	protocolMemSlots   = 1 << 15

	protocolFeatures = protocolMultiqueue | protocolLog | protocolReplyAck | protocolBackendReq | protocolConfig |
		protocolInflight | protocolMemSlots
)

const (
	headerBytes     = 12
	maxPayloadBytes = 512
	maxPassed       = 8 // descriptors in one message

	versionMask   = 3
	flagVersion1  = 1
	flagReply     = 1 << 2
	flagNeedReply = 1 << 3
)

// message is one request of the front end.
type message struct {
	request, flags uint32
	payload        []byte
	fds            []int // closed after the message, so a handler removes those that it keeps
}

// parseHeader returns a message whose payload is still to be read.
func parseHeader(header []byte) (*message, error) {
	m := &message{request: le.Uint32(header), flags: le.Uint32(header[4:])}
	size := le.Uint32(header[8:])
	if m.flags&versionMask != flagVersion1 || size > maxPayloadBytes {
		return nil, fmt.Errorf("a message with flags %#x and %d bytes is not vhost-user", m.flags, size)
	}
	m.payload = make([]byte, size)
	return m, nil
}

func (m *message) u32(offset int) uint32 { return le.Uint32(m.payload[offset:]) }
func (m *message) u64(offset int) uint64 { return le.Uint64(m.payload[offset:]) }

func (m *message) takeFD() int {
	fd := m.fds[0]
	m.fds = m.fds[1:]
	return fd
}

// reply is the answer to a message.
type reply struct {
	payload []byte
	fds     []int // closed once they are sent
}

func number(value uint64) *reply { return &reply{payload: le.AppendUint64(nil, value)} }

func encodeMessage(request, flags uint32, payload []byte) []byte {
	header := le.AppendUint32(le.AppendUint32(nil, request), flags|flagVersion1)
	return append(le.AppendUint32(header, uint32(len(payload))), payload...)
}
