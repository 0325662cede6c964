package psktls

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
)

type contentType uint8

const (
	changeCipherSpec contentType = 20
	alertContent     contentType = 21
	handshakeContent contentType = 22
	applicationData  contentType = 23
)

const (
	headerBytes   = 5
	tagBytes      = 16
	maxPlaintext  = 1 << 14
	maxCiphertext = maxPlaintext + 256
	legacyVersion = 0x0303

	// maxBytesPerKey keeps an attacker's advantage against AES-GCM near 2^-45.
	// Section 5.5 aims at 2^-57, which a fast link reaches every few minutes;
	// but Linux's NVMe target drops the connection at each KeyUpdate.
	maxBytesPerKey = 1 << 46
)

// keys protect the records of one direction. The zero value protects nothing,
// as at the start of a handshake.
type keys struct {
	suite     suite
	secret    []byte
	aead      cipher.AEAD
	iv, nonce [12]byte
	sequence  uint64
	usedBytes uint64
}

func newKeys(s suite, secret []byte) keys {
	block := must(aes.NewCipher(s.expandLabel(secret, "key", nil, s.keyBytes)))
	k := keys{suite: s, secret: secret, aead: must(cipher.NewGCM(block))}
	copy(k.iv[:], s.expandLabel(secret, "iv", nil, len(k.iv)))
	return k
}

func (k *keys) update() {
	*k = newKeys(k.suite, k.suite.expandLabel(k.secret, "traffic upd", nil, len(k.secret)))
}

func (k *keys) nextNonce() []byte {
	k.nonce = k.iv
	binary.BigEndian.PutUint64(k.nonce[4:], binary.BigEndian.Uint64(k.iv[4:])^k.sequence)
	k.sequence++
	return k.nonce[:]
}

// seal makes a record in place. record is room for a header and then the
// content, and has the capacity for a type and a tag. It returns the length.
func (k *keys) seal(record []byte, kind contentType) int {
	header, content := record[:headerBytes], record[headerBytes:]
	if k.aead == nil {
		putHeader(header, kind, len(content))
		return len(record)
	}
	content = append(content, byte(kind))
	size := len(content) + tagBytes
	putHeader(header, applicationData, size)
	k.aead.Seal(content[:0], k.nextNonce(), content, header)
	k.usedBytes += uint64(size)
	return headerBytes + size
}

func putHeader(header []byte, kind contentType, size int) {
	header[0] = byte(kind)
	binary.BigEndian.PutUint16(header[1:], legacyVersion)
	binary.BigEndian.PutUint16(header[3:], uint16(size))
}

// open returns a record's content: in room if it fits there, else in place.
func (k *keys) open(record, room []byte) (contentType, []byte, error) {
	header, body := record[:headerBytes], record[headerBytes:]
	if contentType(header[0]) != applicationData {
		return 0, nil, &violation{unexpectedMessage, "sent an unprotected record"}
	}
	if len(body)-tagBytes > maxPlaintext+1 {
		return 0, nil, errRecordTooLong
	}
	if len(room) < len(body)-tagBytes {
		room = body
	}
	inner, err := k.aead.Open(room[:0], k.nextNonce(), body, header)
	if err != nil {
		return 0, nil, &violation{badRecordMAC, "sent a record that fails authentication"}
	}
	for end := len(inner) - 1; end >= 0; end-- {
		if inner[end] != 0 { // zeroes are padding
			return contentType(inner[end]), inner[:end], nil
		}
	}
	return 0, nil, &violation{unexpectedMessage, "sent a record with no type"}
}

var errRecordTooLong = &violation{recordOverflow, "sent a record that is too long"}
