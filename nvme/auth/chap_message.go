package auth

import (
	"encoding/binary"
	"fmt"
)

// kind is a message's first two bytes, AUTH_TYPE and AUTH_ID, read big-endian (NVMe 2.1, 8.3.4.4 and 8.3.4.5).
type kind uint16

const (
	negotiateKind kind = 0x0000
	failure2Kind  kind = 0x00f0
	failure1Kind  kind = 0x00f1
	challengeKind kind = 0x0101
	replyKind     kind = 0x0102
	success1Kind  kind = 0x0103
	success2Kind  kind = 0x0104
)

const (
	// receiveBytes is what Linux and SPDK ask for. It holds any message whole.
	receiveBytes = 4096
	// headerBytes is the fixed part of each DH-HMAC-CHAP message.
	headerBytes  = 16
	failureBytes = 8
	protocolID   = 1 // DH-HMAC-CHAP, in a protocol descriptor
)

var le = binary.LittleEndian

// reason is the explanation in a failure message (NVMe 2.1, 8.3.4.4.2).
type reason uint8

const (
	authenticationFailed reason = iota + 1
	protocolUnusable
	concatenationMismatch
	hashUnusable
	groupUnusable
	incorrectPayload
	incorrectMessage
)

func (r reason) String() string {
	switch r {
	case authenticationFailed:
		return "authentication failed"
	case protocolUnusable:
		return "it cannot use DH-HMAC-CHAP"
	case concatenationMismatch:
		return "it wants secure channel concatenation, which is not supported"
	case hashUnusable:
		return "it accepts none of the hashes offered"
	case groupUnusable:
		return "it accepts none of the DH groups offered"
	case incorrectPayload:
		return "it found a message malformed"
	case incorrectMessage:
		return "it found a message out of order"
	}
	return fmt.Sprintf("reason %#x", uint8(r))
}

func newMessage(k kind, transaction uint16, size int) []byte {
	m := make([]byte, size)
	binary.BigEndian.PutUint16(m, uint16(k))
	le.PutUint16(m[4:], transaction)
	return m
}

func kindOf(m []byte) kind          { return kind(binary.BigEndian.Uint16(m)) }
func transactionOf(m []byte) uint16 { return le.Uint16(m[4:]) }

// negotiateMessage builds AUTH_Negotiate with one protocol descriptor (NVMe 2.1, 8.3.4.4.1 and 8.3.4.5.2).
func negotiateMessage(transaction uint16, hashes []Hash, groups []Group) []byte {
	const descriptorBytes, hashesAt, groupsAt = 64, 4, 34
	m := newMessage(negotiateKind, transaction, 8+descriptorBytes)
	m[7] = 1 // descriptors
	d := m[8:]
	d[0], d[2], d[3] = protocolID, byte(len(hashes)), byte(len(groups))
	for i, h := range hashes {
		d[hashesAt+i] = byte(h)
	}
	for i, g := range groups {
		d[groupsAt+i] = byte(g)
	}
	return m
}

func failure2Message(transaction uint16, why reason) []byte {
	m := newMessage(failure2Kind, transaction, failureBytes)
	m[6], m[7] = 1, byte(why) // 1 is the only reason code
	return m
}

// nonce is what one side challenges the other with.
type nonce struct {
	value    []byte
	sequence uint32
}

type challenge struct {
	nonce
	hash   Hash
	group  Group
	public []byte
}

// parseChallenge takes a whole receive buffer (NVMe 2.1, 8.3.4.5.3).
func parseChallenge(m []byte) (c challenge, ok bool) {
	valueEnd := headerBytes + int(m[6])
	end := valueEnd + int(le.Uint16(m[10:]))
	if end > len(m) {
		return c, false
	}
	return challenge{
		nonce:  nonce{m[headerBytes:valueEnd], le.Uint32(m[12:])},
		hash:   Hash(m[8]),
		group:  Group(m[9]),
		public: m[valueEnd:end],
	}, true
}

// replyMessage always has room for a challenge; twoWay marks it as valid (NVMe 2.1, 8.3.4.5.4).
func replyMessage(transaction uint16, response []byte, own nonce, twoWay bool, public []byte) []byte {
	m := newMessage(replyKind, transaction, headerBytes)
	m[6] = byte(len(response))
	if twoWay {
		m[8] = 1
	}
	le.PutUint16(m[10:], uint16(len(public)))
	le.PutUint32(m[12:], own.sequence)
	return append(append(append(m, response...), own.value...), public...)
}

// parseSuccess1 returns the controller's response, or nil if there is none (NVMe 2.1, 8.3.4.5.5).
func parseSuccess1(m []byte) []byte {
	if m[8]&1 == 0 {
		return nil
	}
	return m[headerBytes : headerBytes+int(m[6])]
}
