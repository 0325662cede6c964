package main

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/crypto/cryptobyte"

	"github.com/npid-project/npid/nvme/auth"
)

// tlsKey selects TLS_AES_128_GCM_SHA256.
const tlsKey = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:"

// From RFC 8446.
const (
	recordHandshake, recordData = 22, 23
	recordHeaderBytes           = 5
	recordPlaintextBytes        = 16 << 10

	messageServerHello, messageExtensions, messageFinished = 2, 8, 20
	extensionPSK, extensionVersions, extensionKeyShare     = 41, 43, 51
	groupX25519                                            = 0x1d
)

// tlsServer is as much of TLS 1.3 as npid needs, since crypto/tls has no external pre-shared keys.
// It does not check the client's binder or Finished: one with a wrong key fails at its first record.
type tlsServer struct {
	records    input
	in, out    recordKeys
	inLater    recordKeys // for what follows the client's Finished
	plain, buf []byte     // reused for each batch
}

type recordKeys struct {
	aead      cipher.AEAD
	iv, nonce [12]byte
	sequence  uint64
}

// sure is for calls that fail only on sizes, which are fixed here.
func sure[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expandLabel(secret []byte, label string, context []byte, size int) []byte {
	info := slices.Concat([]byte{0, byte(size), byte(6 + len(label))}, []byte("tls13 "+label), []byte{byte(len(context))}, context)
	return sure(hkdf.Expand(sha256.New, secret, string(info), size))
}

func deriveSecret(secret []byte, label string, transcript []byte) []byte {
	digest := sha256.Sum256(transcript)
	return expandLabel(secret, label, digest[:], sha256.Size)
}

func newRecordKeys(secret []byte) recordKeys {
	block := sure(aes.NewCipher(expandLabel(secret, "key", nil, 16)))
	return recordKeys{aead: sure(cipher.NewGCM(block)), iv: [12]byte(expandLabel(secret, "iv", nil, 12))}
}

func (k *recordKeys) nextNonce() []byte {
	k.nonce = k.iv
	binary.BigEndian.PutUint64(k.nonce[4:], binary.BigEndian.Uint64(k.iv[4:])^k.sequence)
	k.sequence++
	return k.nonce[:]
}

// seal appends plain to wire, as records.
func (k *recordKeys) seal(wire, plain []byte, kind byte) []byte {
	for part := range slices.Chunk(plain, recordPlaintextBytes) {
		size := len(part) + 1 + k.aead.Overhead()
		wire = append(slices.Grow(wire, recordHeaderBytes+size), recordData, 3, 3, byte(size>>8), byte(size))
		body := append(append(wire[len(wire):], part...), kind)
		wire = k.aead.Seal(wire, k.nextNonce(), body, wire[len(wire)-recordHeaderBytes:])
	}
	return wire
}

// open moves the data of each whole record to plain. It returns what the handshake has to send.
func (s *tlsServer) open(plain *input) (reply []byte, err error) {
	plain.start, plain.end = 0, copy(plain.bytes, plain.bytes[plain.start:plain.end])
	for in := &s.records; err == nil && in.end-in.start >= recordHeaderBytes; in.start += in.need {
		record := in.bytes[in.start:in.end]
		if in.need = recordHeaderBytes + int(binary.BigEndian.Uint16(record[3:])); in.need > len(record) {
			break
		}
		header, body := record[:recordHeaderBytes], record[recordHeaderBytes:in.need]
		switch header[0] {
		case recordHandshake:
			reply, err = s.greet(body)
		case recordData:
			if body, err = s.in.aead.Open(plain.bytes[plain.end:plain.end], s.in.nextNonce(), body, header); err != nil {
				break
			}
			switch last := len(body) - 1; body[last] {
			case recordData:
				plain.end += last
			case recordHandshake:
				s.in = s.inLater
			}
		}
	}
	return reply, err
}

// greet answers a ClientHello with all of the server's handshake (RFC 8446, 7.1).
func (s *tlsServer) greet(hello []byte) ([]byte, error) {
	session, share, identity := parseClientHello(hello)
	names := strings.Fields(string(identity))
	if len(names) != 3 {
		return nil, fmt.Errorf("unexpected TLS identity %q", identity)
	}
	psk, err := auth.TLS{Key: sure(auth.ParseTLSKey(tlsKey))}.PSK(names[1], names[2])
	theirs, errShare := ecdh.X25519().NewPublicKey(share)
	if err = errors.Join(err, errShare); err != nil {
		return nil, err
	}
	ours := sure(ecdh.X25519().GenerateKey(rand.Reader))
	shared, err := ours.ECDH(theirs)
	if err != nil {
		return nil, err
	}
	extensions := slices.Concat([]byte{0, extensionVersions, 0, 2, 3, 4, 0, extensionPSK, 0, 2, 0, 0},
		[]byte{0, extensionKeyShare, 0, 36, 0, groupX25519, 0, 32}, ours.PublicKey().Bytes())
	answer := handshakeMessage(messageServerHello, []byte{3, 3}, bytes.Repeat([]byte{1}, 32), []byte{byte(len(session))}, session,
		[]byte{0x13, 0x01, 0, 0, byte(len(extensions))}, extensions)
	transcript := slices.Concat(hello, answer)

	secret := sure(hkdf.Extract(sha256.New, psk.Key(), nil))
	secret = sure(hkdf.Extract(sha256.New, shared, deriveSecret(secret, "derived", nil)))
	serverSecret := deriveSecret(secret, "s hs traffic", transcript)
	s.in, s.out = newRecordKeys(deriveSecret(secret, "c hs traffic", transcript)), newRecordKeys(serverSecret)
	flight := handshakeMessage(messageExtensions, []byte{0, 0})
	digest := sha256.Sum256(slices.Concat(transcript, flight))
	flight = append(flight, handshakeMessage(messageFinished, auth.SHA256.MAC(expandLabel(serverSecret, "finished", nil, sha256.Size), digest[:]))...)
	wire := s.out.seal(append([]byte{recordHandshake, 3, 3, 0, byte(len(answer))}, answer...), flight, recordHandshake)

	transcript = append(transcript, flight...)
	secret = sure(hkdf.Extract(sha256.New, make([]byte, sha256.Size), deriveSecret(secret, "derived", nil)))
	s.inLater, s.out = newRecordKeys(deriveSecret(secret, "c ap traffic", transcript)), newRecordKeys(deriveSecret(secret, "s ap traffic", transcript))
	return wire, nil
}

// handshakeMessage makes one of under 256 bytes.
func handshakeMessage(kind byte, parts ...[]byte) []byte {
	body := slices.Concat(parts...)
	return append([]byte{kind, 0, 0, byte(len(body))}, body...)
}

// parseClientHello leaves empty what it does not find (RFC 8446, 4.1.2).
func parseClientHello(hello cryptobyte.String) (session, share, identity cryptobyte.String) {
	var skipped, extensions, extension, list, entry cryptobyte.String
	var kind uint16
	hello.Skip(4 + 2 + 32)
	hello.ReadUint8LengthPrefixed(&session)
	hello.ReadUint16LengthPrefixed(&skipped)
	hello.ReadUint8LengthPrefixed(&skipped)
	hello.ReadUint16LengthPrefixed(&extensions)
	for extensions.ReadUint16(&kind) && extensions.ReadUint16LengthPrefixed(&extension) {
		extension.ReadUint16LengthPrefixed(&list)
		switch kind {
		case extensionPSK:
			list.ReadUint16LengthPrefixed(&identity)
		case extensionKeyShare:
			for list.ReadUint16(&kind) && list.ReadUint16LengthPrefixed(&entry) {
				if kind == groupX25519 {
					share = entry
				}
			}
		}
	}
	return session, share, identity
}

// sealVectors turns the batch that was gathered into the backlog, which is empty.
func (c *connection) sealVectors() {
	s := c.tls
	s.plain = s.plain[:0]
	for _, v := range c.vectors {
		s.plain = append(s.plain, bytesOf(v)...)
	}
	s.buf = s.out.seal(s.buf[:0], s.plain, recordData)
	c.backlog = s.buf
}
