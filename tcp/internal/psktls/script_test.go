package psktls

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/npid-project/npid/nvme/auth"
)

var (
	suite256 = suites[auth.SHA256]
	psk256   = testPSK(auth.SHA256, auth.RFC8446)
)

// script is a server that answers each ClientHello with the next of its turns.
type script struct {
	turns  []func(hello []byte) []byte
	hellos [][]byte
	output bytes.Buffer
}

func (s *script) Read(p []byte) (int, error) { return s.output.Read(p) }

func (s *script) Write(p []byte) (int, error) {
	if contentType(p[0]) == handshakeContent && len(s.hellos) < len(s.turns) {
		hello := bytes.Clone(p[headerBytes:])
		s.output.Write(s.turns[len(s.hellos)](hello))
		s.hellos = append(s.hellos, hello)
	}
	return len(p), nil
}

func replying(replies ...[]byte) *script {
	s := &script{}
	for _, reply := range replies {
		s.turns = append(s.turns, func([]byte) []byte { return reply })
	}
	return s
}

func sealed(k *keys, kind contentType, content []byte) []byte {
	record := append(make([]byte, headerBytes, headerBytes+len(content)+1+tagBytes), content...)
	return record[:k.seal(record, kind)]
}

func plainRecord(content ...[]byte) []byte {
	return sealed(&keys{}, handshakeContent, slices.Concat(content...))
}

func extension(kind uint16, body ...byte) []byte {
	var b builder
	addExtension(&b, kind, func(b *builder) { b.AddBytes(body) })
	return b.BytesOrPanic()
}

func helloMessage(random [32]byte, suiteID uint16, extensions ...[]byte) []byte {
	var b builder
	b.AddUint16(legacyVersion)
	b.AddBytes(random[:])
	b.AddUint8(0)
	b.AddUint16(suiteID)
	b.AddUint8(0)
	addVector16(&b, slices.Concat(extensions...))
	return newMessage(serverHelloType, b.BytesOrPanic())
}

func shareExtension(public []byte) []byte {
	return extension(extKeyShare, append([]byte{0, 0x1d, 0, byte(len(public))}, public...)...)
}

var (
	version13 = extension(extSupportedVersions, 3, 4)
	firstKey  = extension(extPreSharedKey, 0, 0)
	someShare = shareExtension(randomBytes(32))
)

func helloWith(extensions ...[]byte) []byte {
	return plainRecord(helloMessage([32]byte{}, suite256.id, extensions...))
}

func retryWith(extensions ...[]byte) []byte {
	return plainRecord(helloMessage(retryRandom, suite256.id, append(extensions, version13)...))
}

func TestBadHellos(t *testing.T) {
	toP256 := extension(extKeyShare, 0, 0x17)
	for want, server := range map[string]*script{
		"without the pre-shared key": replying(helloWith(version13, someShare)),
		"left out the key exchange":  replying(helloWith(version13, firstKey)),
		"does not speak TLS 1.3":     replying(helloWith(firstKey, someShare)),
		"key that was not offered":   replying(helloWith(version13, extension(extPreSharedKey, 0, 1), someShare)),
		"invalid key share":          replying(helloWith(version13, firstKey, shareExtension(make([]byte, 32)))),
		"repeated an extension":      replying(helloWith(version13, firstKey, firstKey, someShare)),
		"extension that was not":     replying(helloWith(version13, firstKey, someShare, extension(16))),
		"cipher suite":               replying(plainRecord(helloMessage([32]byte{}, 0x1302, version13, firstKey, someShare))),
		"span a key change":          replying(plainRecord(helloMessage([32]byte{}, suite256.id, version13, firstKey, someShare), []byte{8})),
		"unprotected record":         replying(append(helloWith(version13, firstKey, someShare), plainRecord([]byte{8})...)),
		"asked twice":                replying(retryWith(toP256), retryWith(extension(extKeyShare, 0, 0x18))),
		"same hello again":           replying(retryWith()),
		"already sent":               replying(retryWith(extension(extKeyShare, 0, 0x1d))),
		"share that was not offered": replying(retryWith(extension(extKeyShare, 0, 0x19))),
		"sent an invalid key share":  replying(retryWith(toP256), helloWith(version13, firstKey, someShare)),
		"other than TLS":             replying([]byte{3, 0, 24, 0, 24, 0, 0, 0}), // an NVMe/TCP termination request
		"hung up":                    replying(),
		"unknown PSK identity":       replying([]byte{21, 3, 3, 0, 2, 2, 115}),
		"message that is too long":   replying(plainRecord([]byte{2, 0xff, 0, 0})),
		"record that is too long":    replying([]byte{22, 3, 3, 0xff, 0xff}),
		"too many records":           replying(bytes.Repeat([]byte{20, 3, 3, 0, 1, 1}, 2*maxIdleRecords)),
	} {
		_, err := shakeHands(server, psk256, externalBinder)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if refusal := strings.Contains(want, "pre-shared") || strings.Contains(want, "PSK") || want == "hung up"; errors.Is(err, ErrRefused) != refusal {
			t.Errorf("%q: a refusal is %t", want, !refusal)
		}
	}
}

func TestResetInTheHandshakeNamesTheKey(t *testing.T) {
	resetting := struct {
		io.Reader
		io.Writer
	}{iotest.ErrReader(syscall.ECONNRESET), io.Discard}
	if _, err := shakeHands(resetting, psk256, externalBinder); !errors.Is(err, ErrRefused) {
		t.Errorf("got %v", err)
	}
}

func TestCookieIsEchoed(t *testing.T) {
	cookie := extension(extCookie, 0, 3, 'a', 'b', 'c')
	server := replying(retryWith(cookie), nil)
	if _, err := shakeHands(server, psk256, externalBinder); !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	if !bytes.Contains(server.hellos[1], cookie) {
		t.Error("the second hello lacks the cookie")
	}
}

// flightServer holds key and sends a correct ServerHello. Then it encrypts what
// flight returns; finish gives the Finished that follows some messages.
func flightServer(key []byte, flight func(finish func(messages []byte) []byte) []byte) *script {
	return &script{turns: []func([]byte) []byte{func(hello []byte) []byte {
		s, share := suite256, newKeyShare(groups[0].id)
		_, public, _ := bytes.Cut(hello, []byte{0, extKeyShare, 0, 38, 0, 36, 0, 0x1d, 0, 32})
		reply := helloMessage([32]byte{}, s.id, version13, firstKey, shareExtension(share.public))
		transcript := slices.Concat(hello, reply)
		secret := s.handshakeSecret(s.earlySecret(key), must(share.shared(public[:32])))
		k := newKeys(s, s.deriveSecret(secret, "s hs traffic", transcript))
		return append(plainRecord(reply), sealed(&k, handshakeContent, flight(func(messages []byte) []byte {
			return slices.Concat(messages, newMessage(finishedType, s.finished(k.secret, slices.Concat(transcript, messages))))
		}))...)
	}}}
}

var noExtensions = newMessage(encryptedExtensions, []byte{0, 0})

func TestServerMustProveTheKey(t *testing.T) {
	type finisher = func([]byte) []byte
	honest := func(finish finisher) []byte { return finish(noExtensions) }
	if _, err := shakeHands(flightServer(psk256.Key(), honest), psk256, externalBinder); err != nil {
		t.Fatal(err)
	}
	for want, server := range map[string]*script{
		"fails authentication": flightServer(make([]byte, 32), honest),
		"does not match": flightServer(psk256.Key(), func(finish finisher) []byte {
			flight := finish(noExtensions)
			flight[len(flight)-1] ^= 1
			return flight
		}),
		"unexpected handshake message": flightServer(psk256.Key(), func(finish finisher) []byte {
			return finish(slices.Concat(noExtensions, newMessage(11, make([]byte, 4)))) // a certificate
		}),
		"extension that was not": flightServer(psk256.Key(), func(finish finisher) []byte {
			return finish(newMessage(encryptedExtensions, []byte{0, 4, 0, 42, 0, 0})) // early data
		}),
		"span a key change": flightServer(psk256.Key(), func(finish finisher) []byte {
			return append(finish(noExtensions), keyUpdate)
		}),
	} {
		if _, err := shakeHands(server, psk256, externalBinder); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// No fixed bytes can finish a handshake, since each has a fresh key share.
func FuzzHellos(f *testing.F) {
	f.Add(helloWith(version13, firstKey, someShare), []byte{})
	f.Add(retryWith(extension(extKeyShare, 0, 0x17), extension(extCookie, 0, 1, 7)), helloWith(version13, firstKey, someShare))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		if _, err := shakeHands(replying(first, second), psk256, externalBinder); err == nil {
			t.Error("the handshake succeeded")
		}
	})
}

func FuzzEncryptedFlight(f *testing.F) {
	f.Add(noExtensions)
	f.Add(newMessage(encryptedExtensions, []byte{0, 8, 0, extSupportedGroups, 0, 4, 0, 2, 0, 0x17}))
	f.Fuzz(func(t *testing.T, messages []byte) {
		messages = messages[:min(len(messages), maxPlaintext)]
		server := flightServer(psk256.Key(), func(finish func([]byte) []byte) []byte { return finish(messages) })
		if _, err := shakeHands(server, psk256, externalBinder); err == nil && messages[0] != encryptedExtensions {
			t.Error("the handshake succeeded without EncryptedExtensions")
		}
	})
}
