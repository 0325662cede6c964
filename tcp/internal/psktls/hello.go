package psktls

import (
	"bytes"
	"crypto/sha256"
	"slices"

	"golang.org/x/crypto/cryptobyte"
)

// Handshake message types.
const (
	clientHelloType     = 1
	serverHelloType     = 2
	newSessionTicket    = 4
	encryptedExtensions = 8
	finishedType        = 20
	keyUpdate           = 24
	messageHash         = 254

	messageHeaderBytes = 4
)

// Extension types.
const (
	extSupportedGroups   = 10
	extPreSharedKey      = 41
	extSupportedVersions = 43
	extCookie            = 44
	extKeyExchangeModes  = 45
	extKeyShare          = 51
)

const (
	tls13    = 0x0304
	pskDHEKE = 1
	// maxFieldBytes bounds the identity and the cookie, so that a hello fits its length fields.
	maxFieldBytes = 1 << 14
)

// retryRandom marks a ServerHello as a HelloRetryRequest.
var retryRandom = sha256.Sum256([]byte("HelloRetryRequest"))

type builder = cryptobyte.Builder

func newMessage(kind uint8, body []byte) []byte {
	return append([]byte{kind, byte(len(body) >> 16), byte(len(body) >> 8), byte(len(body))}, body...)
}

func addVector16(b *builder, content []byte) {
	b.AddUint16LengthPrefixed(func(b *builder) { b.AddBytes(content) })
}

func addExtension(b *builder, kind uint16, body func(*builder)) {
	b.AddUint16(kind)
	b.AddUint16LengthPrefixed(body)
}

type clientHello struct {
	random   [32]byte
	suite    suite
	share    *keyShare
	cookie   []byte
	identity string
}

// marshal leaves the binder, which is the message's last bytes, as zeroes.
func (h *clientHello) marshal() []byte {
	var b builder
	b.AddUint16(legacyVersion)
	b.AddBytes(h.random[:])
	b.AddUint8(0) // no session id
	b.AddUint16LengthPrefixed(func(b *builder) { b.AddUint16(h.suite.id) })
	b.AddBytes([]byte{1, 0}) // no compression
	b.AddUint16LengthPrefixed(h.addExtensions)
	return newMessage(clientHelloType, b.BytesOrPanic())
}

func (h *clientHello) addExtensions(b *builder) {
	addExtension(b, extSupportedVersions, func(b *builder) {
		b.AddUint8LengthPrefixed(func(b *builder) { b.AddUint16(tls13) })
	})
	addExtension(b, extSupportedGroups, func(b *builder) {
		b.AddUint16LengthPrefixed(func(b *builder) {
			for _, g := range groups {
				b.AddUint16(g.id)
			}
		})
	})
	addExtension(b, extKeyShare, func(b *builder) {
		b.AddUint16LengthPrefixed(func(b *builder) {
			b.AddUint16(h.share.group)
			addVector16(b, h.share.public)
		})
	})
	if h.cookie != nil {
		addExtension(b, extCookie, func(b *builder) { addVector16(b, h.cookie) })
	}
	addExtension(b, extKeyExchangeModes, func(b *builder) { b.AddBytes([]byte{1, pskDHEKE}) })
	addExtension(b, extPreSharedKey, func(b *builder) { // must come last
		b.AddUint16LengthPrefixed(func(b *builder) {
			addVector16(b, []byte(h.identity))
			b.AddUint32(0) // an external key has no age
		})
		b.AddUint16LengthPrefixed(func(b *builder) {
			b.AddUint8LengthPrefixed(func(b *builder) { b.AddBytes(make([]byte, h.suite.hash.Size())) })
		})
	})
}

// extensions maps each type to its body.
type extensions map[uint16]cryptobyte.String

var errMalformed = &violation{decodeError, "sent a malformed handshake message"}

// parseExtensions reads the list that ends a message.
func parseExtensions(s cryptobyte.String) (extensions, error) {
	var list cryptobyte.String
	if !s.ReadUint16LengthPrefixed(&list) || !s.Empty() {
		return nil, errMalformed
	}
	found := extensions{}
	for !list.Empty() {
		var kind uint16
		var body cryptobyte.String
		if !list.ReadUint16(&kind) || !list.ReadUint16LengthPrefixed(&body) {
			return nil, errMalformed
		}
		if found.has(kind) {
			return nil, &violation{illegalParameter, "repeated an extension"}
		}
		found[kind] = body
	}
	return found, nil
}

func (e extensions) has(kind uint16) bool {
	_, ok := e[kind]
	return ok
}

// number reads an extension that is one 16-bit number.
func (e extensions) number(kind uint16) (n uint16, ok bool) {
	body := e[kind]
	ok = body.ReadUint16(&n) && body.Empty()
	return n, ok
}

func (e extensions) allowOnly(kinds ...uint16) error {
	for kind := range e {
		if !slices.Contains(kinds, kind) {
			return &violation{unsupportedExtension, "sent an extension that was not offered"}
		}
	}
	return nil
}

type serverHello struct {
	retry bool
	extensions
}

// parseServerHello checks what a ServerHello and a HelloRetryRequest have in common.
func parseServerHello(body cryptobyte.String, offered suite) (serverHello, error) {
	var (
		version, suiteID uint16
		random           []byte
		sessionID        cryptobyte.String
		compression      uint8
	)
	if !body.ReadUint16(&version) || !body.ReadBytes(&random, len(retryRandom)) ||
		!body.ReadUint8LengthPrefixed(&sessionID) || !body.ReadUint16(&suiteID) || !body.ReadUint8(&compression) {
		return serverHello{}, errMalformed
	}
	var found extensions
	if !body.Empty() { // older versions may leave the list out
		var err error
		if found, err = parseExtensions(body); err != nil {
			return serverHello{}, err
		}
	}
	if selected, ok := found.number(extSupportedVersions); !ok || selected != tls13 || version != legacyVersion {
		return serverHello{}, &violation{protocolVersion, "does not speak TLS 1.3"}
	}
	if suiteID != offered.id || !sessionID.Empty() || compression != 0 {
		return serverHello{}, &violation{illegalParameter, "picked a cipher suite, session or compression that was not offered"}
	}
	return serverHello{bytes.Equal(random, retryRandom[:]), found}, nil
}
