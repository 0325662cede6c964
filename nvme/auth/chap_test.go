package auth

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/ffdhe"
)

const (
	hostNQN = "nqn.2026-01.test:host"
	subNQN  = "nqn.2026-01.test:subsystem"
)

func secret(text string) *Secret {
	s, err := ParseSecret(text)
	if err != nil {
		panic(err)
	}
	return s
}

var (
	hostSecret       = secret("DHHC-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:")
	controllerSecret = secret("DHHC-1:03:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwP/w0S89ELi3W2LxIcLXVsDn8kXZQ==:")
	plainSecret      = secret("DHHC-1:00:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:")
	oneWay           = CHAP{HostSecret: hostSecret}
	twoWay           = CHAP{HostSecret: hostSecret, ControllerSecret: controllerSecret}
)

// target is the controller's side, written from the byte offsets alone.
type target struct {
	hash             Hash
	group            Group
	host, controller *Secret
	edit             func(message []byte) // spoils what it sends

	private   *ffdhe.PrivateKey
	challenge []byte
	next      []byte
	seen      [][]byte
	shared    []byte
	accepted  bool
}

func newTarget(hash Hash, group Group) *target {
	return &target{hash: hash, group: group, host: hostSecret, controller: controllerSecret}
}

func (t *target) serve(cfg CHAP) error {
	return Authenticate(cfg, hostNQN, subNQN, t.take, func(buf []byte) error {
		if copy(buf, t.next); t.edit != nil {
			t.edit(buf)
		}
		return nil
	})
}

func (t *target) take(m []byte) error {
	t.seen = append(t.seen, m)
	switch m[1] {
	case 0:
		t.makeChallenge(m)
	case 2:
		return t.judge(m)
	case 4:
		t.accepted = len(m) == 16
	}
	return nil
}

func (t *target) makeChallenge(negotiate []byte) {
	value := make([]byte, t.hash.Size())
	rand.Read(value)
	var public []byte
	if t.group != nullGroup {
		t.private = dhGroups[t.group].GenerateKey()
		public = t.private.Public()
	}
	t.challenge = slices.Concat([]byte{1, 1, 0, 0, negotiate[4], negotiate[5], byte(len(value)), 0,
		byte(t.hash), byte(t.group), byte(len(public)), byte(len(public) >> 8), 9, 0, 0, 0}, value, public)
	t.next = t.challenge
}

func (t *target) judge(reply []byte) (err error) {
	size, id := t.hash.Size(), reply[4:6]
	public := reply[16+2*size:]
	if le.Uint32(reply[12:]) == 0 || int(le.Uint16(reply[10:])) != len(public) || len(public) != len(t.challenge)-16-size {
		return errors.New("malformed reply")
	}
	if t.private != nil {
		if t.shared, err = t.private.Shared(public); err != nil {
			return err
		}
	}
	answer := func(key, value, sequence []byte, text string) []byte {
		if t.shared != nil {
			h := t.hash.New()
			h.Write(t.shared)
			value = t.hash.MAC(h.Sum(nil), value)
		}
		return t.hash.MAC(key, value, sequence, id, []byte("\x00"+text))
	}
	want := answer(t.host.hmacKey(hostNQN), t.challenge[16:16+size], t.challenge[12:16], "HostHost"+hostNQN+"\x00"+subNQN)
	if !bytes.Equal(reply[16:16+size], want) {
		t.next = []byte{0, 0xf1, 0, 0, id[0], id[1], 1, 1}
		return nil
	}
	t.next = []byte{1, 3, 0, 0, id[0], id[1], byte(size), 0, reply[8], 15: 0}
	if t.accepted = reply[8] == 0; !t.accepted {
		t.next = append(t.next, answer(t.controller.hmacKey(subNQN), reply[16+size:16+2*size], reply[12:16], "Controller"+subNQN+"\x00"+hostNQN)...)
	}
	return nil
}

func TestEveryHashAndGroup(t *testing.T) {
	for _, hash := range allHashes {
		for _, group := range allGroups {
			if testing.Short() && group > ffdhe3072 {
				continue
			}
			for messages, cfg := range map[int]CHAP{2: oneWay, 3: twoWay} {
				target := newTarget(hash, group)
				if err := target.serve(cfg); err != nil || !target.accepted || len(target.seen) != messages {
					t.Errorf("%v %v two-way %t: %v after %d messages", hash, group, cfg.TwoWay(), err, len(target.seen))
				}
			}
		}
	}
}

// About one value in 256 starts with a zero byte.
func TestLeadingZeroes(t *testing.T) {
	if testing.Short() {
		t.Skip("takes hundreds of exchanges")
	}
	for public, shared := false, false; !public || !shared; {
		target := newTarget(SHA256, ffdhe2048)
		if err := target.serve(twoWay); err != nil {
			t.Fatal(err)
		}
		public, shared = public || target.seen[1][16+2*32] == 0, shared || target.shared[0] == 0
	}
}

func TestSequenceNumberSkipsZero(t *testing.T) {
	lastSequence.Store(math.MaxUint32)
	if err := newTarget(SHA256, nullGroup).serve(oneWay); err != nil {
		t.Error(err)
	}
}

func TestOnlyAllowedChoicesAreOffered(t *testing.T) {
	target := newTarget(SHA512, ffdhe2048)
	err := target.serve(CHAP{HostSecret: hostSecret, Hashes: allHashes[2:], Groups: allGroups[1:3]})
	want := []byte{1, 0, 1, 2, 3, 34: 1, 2, 63: 0}
	if got := target.seen[0]; err != nil || got[7] != 1 || !bytes.Equal(got[8:], want) {
		t.Errorf("%v: offered %x", err, got)
	}
}

func TestRefusals(t *testing.T) {
	set := func(id byte, at int, values ...byte) func(*target, *CHAP) {
		return func(t *target, _ *CHAP) {
			t.edit = func(m []byte) {
				if m[1] == id {
					copy(m[at:], values)
				}
			}
		}
	}
	for _, c := range []struct {
		want  string
		told  reason // in a Failure2, if any
		spoil func(*target, *CHAP)
	}{
		{"wrong secret", 0, func(t *target, _ *CHAP) { t.host = plainSecret }},
		{"wrong controller secret", authenticationFailed, func(t *target, _ *CHAP) { t.controller = plainSecret }},
		{"wrong controller secret", authenticationFailed, set(3, 6, 0)},
		{"did not prove itself", authenticationFailed, set(3, 8, 0)},
		{"only [sha512]", hashUnusable, func(_ *target, c *CHAP) { c.Hashes = allHashes[2:] }},
		{"DH group null", groupUnusable, func(t *target, c *CHAP) { t.group, c.Groups = nullGroup, allGroups[1:] }},
		{"hash 9", hashUnusable, set(1, 8, 9)},
		{"malformed", incorrectPayload, set(1, 12, 0)},
		{"malformed", incorrectPayload, set(1, 6, 16)},
		{"too long", incorrectPayload, set(1, 10, 0xff, 0xff)},
		{"out of range", incorrectPayload, set(1, 10, 0, 0)},
		{"another transaction", incorrectPayload, func(t *target, _ *CHAP) { t.edit = func(m []byte) { m[4]++ } }},
		{"sent message 0x0103", incorrectMessage, set(1, 1, 3)},
		{"none of the DH groups", 0, set(1, 0, 0, 0xf1, 0, 0, 0, 0, 1, 5)},
	} {
		target, cfg := newTarget(SHA256, ffdhe2048), twoWay
		c.spoil(target, &cfg)
		if err := target.serve(cfg); !errors.Is(err, ErrFailed) || !strings.Contains(err.Error(), c.want) || target.accepted {
			t.Errorf("got %v, want %q", err, c.want)
		}
		var told reason
		if last := target.seen[len(target.seen)-1]; kindOf(last) == failure2Kind {
			told = reason(last[7])
		}
		if told != c.told {
			t.Errorf("%q: the target was told %d, want %d", c.want, told, c.told)
		}
	}
}

func TestTransportErrorsAreNotRefusals(t *testing.T) {
	err := Authenticate(oneWay, hostNQN, subNQN, func([]byte) error { return nil }, func([]byte) error { return io.EOF })
	if !errors.Is(err, io.EOF) || errors.Is(err, ErrFailed) {
		t.Errorf("got %v", err)
	}
}

func TestHangingUpOnTheAnswerIsARefusal(t *testing.T) {
	target := newTarget(SHA256, nullGroup)
	err := Authenticate(oneWay, hostNQN, subNQN, target.take, func(buf []byte) error {
		if kindOf(target.next) != challengeKind {
			return io.EOF
		}
		copy(buf, target.next)
		return nil
	})
	if !errors.Is(err, ErrFailed) || !strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

func TestConfig(t *testing.T) {
	for _, want := range allGroups {
		var got Group
		if err := got.UnmarshalText(fmt.Append(nil, want)); err != nil || got != want {
			t.Errorf("%v: got %v, %v", want, got, err)
		}
	}
	for _, bad := range []CHAP{
		{ControllerSecret: controllerSecret},
		{HostSecret: hostSecret, Groups: []Group{6}},
		{HostSecret: hostSecret, Hashes: []Hash{1, 1}},
	} {
		if bad.Validate() == nil {
			t.Errorf("%+v was accepted", bad)
		}
	}
}

// No fixed bytes can answer a fresh challenge.
func FuzzTargetMessages(f *testing.F) {
	for _, group := range []Group{nullGroup, ffdhe2048} {
		target := newTarget(SHA256, group)
		if err := target.serve(twoWay); err != nil {
			f.Fatal(err)
		}
		f.Add(target.challenge, target.next)
	}
	f.Fuzz(func(t *testing.T, challenge, success1 []byte) {
		var sent []byte
		err := Authenticate(twoWay, hostNQN, subNQN, func(m []byte) error {
			sent = m
			return nil
		}, func(buf []byte) error {
			copy(buf, challenge)
			copy(buf[4:6], sent[4:6])
			challenge = success1
			return nil
		})
		if !errors.Is(err, ErrFailed) {
			t.Errorf("got %v", err)
		}
	})
}
