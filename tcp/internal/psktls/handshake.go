package psktls

import (
	"crypto/hmac"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"

	"golang.org/x/crypto/cryptobyte"

	"github.com/npid-project/npid/nvme/auth"
)

// externalBinder tells an external key from one that resumes a session.
const externalBinder = "ext binder"

type handshake struct {
	suite
	conn   io.ReadWriter
	stream *Stream

	hello      clientHello
	early      []byte
	binderKey  []byte
	transcript []byte
	records    int
}

// shakeHands returns a stream with the application keys in place.
func shakeHands(conn io.ReadWriter, psk *auth.PSK, binderLabel string) (*Stream, error) {
	s, ok := suites[psk.Hash]
	if !ok || psk.Identity == "" || len(psk.Identity) > maxFieldBytes {
		return nil, errors.New("TLS: the key's hash or identity is unusable")
	}
	h := handshake{suite: s, conn: conn, stream: newStream(), early: s.earlySecret(psk.Key())}
	h.binderKey = s.deriveSecret(h.early, binderLabel, nil)
	h.hello = clientHello{suite: s, share: newKeyShare(groups[0].id), identity: psk.Identity}
	rand.Read(h.hello.random[:])

	err := h.run()
	var fault *violation
	switch {
	case err == nil:
		return h.stream, nil
	case errors.As(err, &fault):
		_ = h.send(alertContent, []byte{2, byte(fault.answer)}) // a courtesy; err is what matters
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET): // Linux gives no reason.
		return nil, fmt.Errorf("%w for identity %q, or has no TLS at that port: it hung up in the TLS handshake (%w); %s",
			ErrRefused, psk.Identity, err, refusalAdvice)
	}
	// Servers differ in which alert they send for an unknown identity or a wrong key.
	if errors.As(err, new(alert)) || errors.Is(err, errDeclined) {
		return nil, fmt.Errorf("%w for identity %q (%w); %s", ErrRefused, psk.Identity, err, refusalAdvice)
	}
	return nil, err
}

func (h *handshake) run() error {
	reply, err := h.exchangeHellos()
	if err == nil && reply.retry {
		reply, err = h.retry(reply)
	}
	if err != nil {
		return err
	}
	shared, err := h.agree(reply)
	if err != nil {
		return err
	}
	secret := h.handshakeSecret(h.early, shared)
	h.stream.in = newKeys(h.suite, h.deriveSecret(secret, "s hs traffic", h.transcript))
	h.stream.out = newKeys(h.suite, h.deriveSecret(secret, "c hs traffic", h.transcript))

	if err := h.receiveExtensions(); err != nil {
		return err
	}
	if err := h.receiveFinished(); err != nil {
		return err
	}
	if err := h.send(handshakeContent, newMessage(finishedType, h.finished(h.stream.out.secret, h.transcript))); err != nil {
		return err
	}
	// These keys cover the transcript up to the server's Finished.
	secret = h.masterSecret(secret)
	h.stream.in = newKeys(h.suite, h.deriveSecret(secret, "s ap traffic", h.transcript))
	h.stream.out = newKeys(h.suite, h.deriveSecret(secret, "c ap traffic", h.transcript))
	return nil
}

func (h *handshake) exchangeHellos() (serverHello, error) {
	hello := h.hello.marshal()
	binderAt := len(hello) - h.hash.Size()
	const binderLengthBytes = 2 + 1 // of the list and of its one binder
	covered := slices.Concat(h.transcript, hello[:binderAt-binderLengthBytes])
	copy(hello[binderAt:], h.finished(h.binderKey, covered))

	h.transcript = append(h.transcript, hello...)
	if err := h.send(handshakeContent, hello); err != nil {
		return serverHello{}, err
	}
	body, err := h.receive(serverHelloType)
	if err != nil {
		return serverHello{}, err
	}
	if err := h.stream.atKeyChange(); err != nil {
		return serverHello{}, err
	}
	return parseServerHello(body, h.suite)
}

// retry answers a HelloRetryRequest. A second one is refused.
func (h *handshake) retry(request serverHello) (serverHello, error) {
	first := len(h.hello.marshal())
	h.transcript = append(newMessage(messageHash, h.digest(h.transcript[:first])), h.transcript[first:]...)
	if err := h.amendHello(request); err != nil {
		return serverHello{}, err
	}
	reply, err := h.exchangeHellos()
	if err == nil && reply.retry {
		err = &violation{unexpectedMessage, "asked twice for another hello"}
	}
	return reply, err
}

func (h *handshake) amendHello(request serverHello) error {
	if err := request.allowOnly(extSupportedVersions, extKeyShare, extCookie); err != nil {
		return err
	}
	if !request.has(extKeyShare) && !request.has(extCookie) {
		return &violation{illegalParameter, "asked for the same hello again"}
	}
	if body, ok := request.extensions[extCookie]; ok {
		var cookie cryptobyte.String
		if !body.ReadUint16LengthPrefixed(&cookie) || !body.Empty() || cookie.Empty() || len(cookie) > maxFieldBytes {
			return errMalformed
		}
		h.hello.cookie = cookie
	}
	if request.has(extKeyShare) {
		group, ok := request.number(extKeyShare)
		share := newKeyShare(group)
		if !ok || share == nil || group == h.hello.share.group {
			return &violation{illegalParameter, "asked for a key share that was not offered or was already sent"}
		}
		h.hello.share = share
	}
	return nil
}

// agree checks that the server took the key, and finishes the key exchange.
func (h *handshake) agree(reply serverHello) ([]byte, error) {
	if !reply.has(extPreSharedKey) {
		return nil, errDeclined
	}
	if err := reply.allowOnly(extSupportedVersions, extKeyShare, extPreSharedKey); err != nil {
		return nil, err
	}
	if index, ok := reply.number(extPreSharedKey); !ok || index != 0 {
		return nil, &violation{illegalParameter, "picked a key that was not offered"}
	}
	body, ok := reply.extensions[extKeyShare]
	if !ok {
		return nil, &violation{missingExtension, "left out the key exchange"}
	}
	var group uint16
	var public cryptobyte.String
	if !body.ReadUint16(&group) || !body.ReadUint16LengthPrefixed(&public) || !body.Empty() {
		return nil, errMalformed
	}
	if share := h.hello.share; group == share.group && len(public) == len(share.public) {
		if shared, err := share.shared(public); err == nil {
			return shared, nil
		}
	}
	return nil, &violation{illegalParameter, "sent an invalid key share"}
}

func (h *handshake) receiveExtensions() error {
	body, err := h.receive(encryptedExtensions)
	if err != nil {
		return err
	}
	found, err := parseExtensions(body)
	if err != nil {
		return err
	}
	return found.allowOnly(extSupportedGroups)
}

func (h *handshake) receiveFinished() error {
	want := h.finished(h.stream.in.secret, h.transcript)
	got, err := h.receive(finishedType)
	if err != nil {
		return err
	}
	if !hmac.Equal(got, want) {
		return &violation{decryptError, "sent a Finished that does not match the handshake"}
	}
	return h.stream.atKeyChange()
}

func (h *handshake) send(kind contentType, content []byte) error {
	h.stream.queue(kind, content)
	return h.stream.Flush(h.conn.Write)
}

// receive adds the next message, which must be of that kind, to the transcript
// and returns its body.
func (h *handshake) receive(kind uint8) ([]byte, error) {
	for {
		message, err := h.stream.nextMessage()
		switch {
		case err != nil:
			return nil, err
		case message == nil:
			if err := h.receiveRecord(); err != nil {
				return nil, err
			}
		case message[0] != kind:
			return nil, errUnexpectedMessage
		default:
			h.transcript = append(h.transcript, message...)
			return message[messageHeaderBytes:], nil
		}
	}
}

func (h *handshake) receiveRecord() error {
	s := h.stream
	record, err := s.nextRecord()
	if err != nil {
		return err
	}
	if record == nil {
		return s.fill(h.conn.Read)
	}
	kind, content := contentType(record[0]), record[headerBytes:]
	switch h.records++; {
	case h.records > maxIdleRecords:
		return errTooManyIdle
	case kind == changeCipherSpec && len(content) == 1 && content[0] == 1 && len(s.messages) == 0:
		return nil // sent to please middleboxes
	case s.in.aead != nil:
		if kind, content, err = s.in.open(record, nil); err != nil {
			return err
		}
	case len(content) > maxPlaintext:
		return errRecordTooLong
	}
	switch {
	case kind == alertContent:
		return handleAlert(content)
	case kind != handshakeContent || len(content) == 0:
		return errUnexpectedRecord
	}
	s.messages = append(s.messages, content...)
	return nil
}
