package psktls

import (
	"crypto/hkdf"
	"encoding/binary"

	"github.com/npid-project/npid/nvme/auth"
)

// suite is a cipher suite, and the key schedule's functions over its hash.
type suite struct {
	id       uint16
	keyBytes int
	hash     auth.Hash
}

var suites = map[auth.Hash]suite{
	auth.SHA256: {0x1301, 16, auth.SHA256}, // TLS_AES_128_GCM_SHA256
	auth.SHA384: {0x1302, 32, auth.SHA384}, // TLS_AES_256_GCM_SHA384
}

// must is for calls that fail only on sizes, which are fixed here.
func must[T any](v T, err error) T {
	if err != nil {
		panic("psktls: " + err.Error())
	}
	return v
}

func (s suite) digest(messages []byte) []byte {
	h := s.hash.New()
	h.Write(messages)
	return h.Sum(nil)
}

func (s suite) expandLabel(secret []byte, label string, context []byte, size int) []byte {
	label = "tls13 " + label
	info := binary.BigEndian.AppendUint16(nil, uint16(size))
	info = append(append(info, byte(len(label))), label...)
	info = append(append(info, byte(len(context))), context...)
	return must(hkdf.Expand(s.hash.New, secret, string(info), size))
}

func (s suite) deriveSecret(secret []byte, label string, transcript []byte) []byte {
	return s.expandLabel(secret, label, s.digest(transcript), s.hash.Size())
}

func (s suite) earlySecret(psk []byte) []byte {
	return must(hkdf.Extract(s.hash.New, psk, nil))
}

// handshakeSecret mixes in the result of the key exchange.
func (s suite) handshakeSecret(early, shared []byte) []byte {
	return must(hkdf.Extract(s.hash.New, shared, s.deriveSecret(early, "derived", nil)))
}

func (s suite) masterSecret(handshake []byte) []byte {
	return must(hkdf.Extract(s.hash.New, make([]byte, s.hash.Size()), s.deriveSecret(handshake, "derived", nil)))
}

// finished is the content of a Finished message, and also of a binder.
func (s suite) finished(secret, transcript []byte) []byte {
	return s.hash.MAC(s.expandLabel(secret, "finished", nil, s.hash.Size()), s.digest(transcript))
}
