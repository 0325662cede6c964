package auth

import (
	"crypto/hmac"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"syscall"
)

// SecurityProtocol is the SECP field of Authentication Send and Receive. Their SPSP0 and SPSP1 are 1
// (NVMe 2.1, 8.3.4.5.10).
const SecurityProtocol = 0xe9

// ErrFailed is wrapped by errors that mean one side refused the other, as
// opposed to errors from the transport.
var ErrFailed = errors.New("DH-HMAC-CHAP failed")

// Authenticate runs one DH-HMAC-CHAP exchange on a queue whose Connect asked for it. send carries a message in an
// Authentication Send; receive fills a zeroed buffer from an Authentication Receive.
func Authenticate(cfg CHAP, hostNQN, subNQN string, send, receive func([]byte) error) error {
	if err := cfg.Validate(); err != nil {
		return fmt.Errorf("%w: %w", ErrFailed, err)
	}
	sequence := nextSequence()
	x := exchange{
		CHAP: cfg.withDefaults(), hostNQN: hostNQN, subNQN: subNQN, send: send, receive: receive,
		sequence: sequence, transaction: uint16(sequence),
	}
	return x.run()
}

// lastSequence starts at a random number, so that a restart repeats none.
var lastSequence = func() *atomic.Uint32 {
	var hmacSuffix [4]byte
	rand.Read(hmacSuffix[:])
	last := new(atomic.Uint32)
	last.Store(le.Uint32(hmacSuffix[:]))
	return last
}()

// nextSequence skips zero, which is reserved even in a one-way exchange (NVMe 2.1, 8.3.4.5.4).
func nextSequence() uint32 {
	for {
		if n := lastSequence.Add(1); n != 0 {
			return n
		}
	}
}

type exchange struct {
	CHAP
	hostNQN, subNQN string
	send, receive   func([]byte) error
	sequence        uint32
	transaction     uint16

	hash       Hash
	sessionKey []byte // the hash of the shared secret; nil with the null group
}

func (x *exchange) run() error {
	if err := x.send(negotiateMessage(x.transaction, x.Hashes, x.Groups)); err != nil {
		return fmt.Errorf("start DH-HMAC-CHAP: %w", err)
	}
	c, err := x.receiveChallenge()
	if err != nil {
		return err
	}
	x.hash = c.hash
	public, err := x.agreeOnKey(c)
	if err != nil {
		return err
	}
	own := nonce{make([]byte, len(c.value)), x.sequence}
	if x.TwoWay() {
		rand.Read(own.value)
	}
	response := x.respond(x.HostSecret, c.nonce, "HostHost", x.hostNQN, x.subNQN)
	if err := x.send(replyMessage(x.transaction, response, own, x.TwoWay(), public)); err != nil {
		return fmt.Errorf("answer the DH-HMAC-CHAP challenge: %w", err)
	}
	success1, err := x.expect(success1Kind)
	if err != nil || !x.TwoWay() {
		return err
	}
	return x.checkController(own, parseSuccess1(success1))
}

func (x *exchange) receiveChallenge() (challenge, error) {
	m, err := x.expect(challengeKind)
	if err != nil {
		return challenge{}, err
	}
	c, ok := parseChallenge(m)
	switch {
	case !ok:
		err = x.refuse(incorrectPayload, "the target's challenge is too long")
	case !slices.Contains(x.Hashes, c.hash):
		err = x.refuse(hashUnusable, "the target picked %v, but only %v are allowed", c.hash, x.Hashes)
	case !slices.Contains(x.Groups, c.group):
		err = x.refuse(groupUnusable, "the target picked the DH group %v, but only %v are allowed", c.group, x.Groups)
	case len(c.value) != c.hash.Size() || c.sequence == 0 || c.group == nullGroup && len(c.public) != 0:
		err = x.refuse(incorrectPayload, "the target's challenge is malformed")
	}
	return c, err
}

// agreeOnKey sets the session key and returns the host's public value.
func (x *exchange) agreeOnKey(c challenge) ([]byte, error) {
	if c.group == nullGroup {
		return nil, nil
	}
	private := dhGroups[c.group].GenerateKey()
	shared, err := private.Shared(c.public)
	if err != nil {
		return nil, x.refuse(incorrectPayload, "in the target's challenge, %v", err)
	}
	digest := x.hash.New()
	digest.Write(shared)
	x.sessionKey = digest.Sum(nil)
	return private.Public(), nil
}

// respond computes what the owner of a secret must answer to a challenge (NVMe 2.1, 8.3.4.5.4 and 8.3.4.5.5).
func (x *exchange) respond(secret *Secret, n nonce, role, ownerNQN, peerNQN string) []byte {
	value := n.value
	if x.sessionKey != nil {
		value = x.hash.MAC(x.sessionKey, value)
	}
	numbers := le.AppendUint16(le.AppendUint32(nil, n.sequence), x.transaction)
	noConcatenation := []byte{0}
	return x.hash.MAC(secret.hmacKey(ownerNQN), value, numbers, noConcatenation, []byte(role+ownerNQN+"\x00"+peerNQN))
}

func (x *exchange) checkController(own nonce, response []byte) error {
	if response == nil {
		return x.refuse(authenticationFailed, "the target did not prove itself; give it the controller secret")
	}
	if !hmac.Equal(response, x.respond(x.ControllerSecret, own, "Controller", x.subNQN, x.hostNQN)) {
		return x.refuse(authenticationFailed, "wrong controller secret: the target's answer does not match it")
	}
	if err := x.send(newMessage(success2Kind, x.transaction, headerBytes)); err != nil {
		return fmt.Errorf("finish DH-HMAC-CHAP: %w", err)
	}
	return nil
}

func (x *exchange) expect(want kind) ([]byte, error) {
	m := make([]byte, receiveBytes)
	if err := x.receive(m); err != nil {
		switch {
		case want != success1Kind:
			return nil, fmt.Errorf("receive the DH-HMAC-CHAP challenge: %w", err)
		case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET): // Linux may hang up before its refusal is sent.
			return nil, fmt.Errorf("%w: the target hung up on our answer (%w); %s", ErrFailed, err, x.secretAdvice())
		}
		return nil, fmt.Errorf("no result of DH-HMAC-CHAP (%s): %w", x.secretAdvice(), err)
	}
	switch got := kindOf(m); {
	case got == failure1Kind && want == success1Kind && reason(m[7]) == authenticationFailed:
		return nil, fmt.Errorf("%w: wrong secret: the target refused host %s; %s", ErrFailed, x.hostNQN, x.secretAdvice())
	case got == failure1Kind:
		return nil, fmt.Errorf("%w: the target refused: %v", ErrFailed, reason(m[7]))
	case got != want:
		return nil, x.refuse(incorrectMessage, "the target sent message %#04x, not %#04x", uint16(got), uint16(want))
	case transactionOf(m) != x.transaction:
		return nil, x.refuse(incorrectPayload, "the target answered another transaction")
	}
	return m, nil
}

func (x *exchange) secretAdvice() string {
	if x.TwoWay() {
		return "check that the target has the same host secret, and a controller secret"
	}
	return "check that the target has the same host secret"
}

// refuse tells the target why the exchange ends. The connection is of no more
// use, so a failure to tell it does not matter.
func (x *exchange) refuse(why reason, format string, args ...any) error {
	_ = x.send(failure2Message(x.transaction, why))
	return fmt.Errorf("%w: %s", ErrFailed, fmt.Sprintf(format, args...))
}
