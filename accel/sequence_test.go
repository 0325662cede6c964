package accel_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/lookaside"
)

func TestAbortedSequenceAndItsSlicesTouchNothing(t *testing.T) {
	var whole, slice accel.Sequence
	whole.Begin(newChannel(t, accel.Inline(), accel.MaxBufferBytes), 1)
	whole.AppendCopy(&accel.Region{Bytes: []byte{1}})
	whole.Abort()
	slice.BeginSlice(&whole, 0, 1)
	for _, s := range []*accel.Sequence{&slice, &whole} {
		buffer := []byte{0}
		var outcome error
		s.Bind(buffer)
		s.Finish(func(err error) { outcome = err })
		if !errors.Is(outcome, accel.ErrAborted) || buffer[0] != 0 {
			t.Errorf("gave %v, and left %v", outcome, buffer)
		}
	}
}

func TestMisuseOfASequencePanics(t *testing.T) {
	cipher := newCipher(t)
	finish := func(s *accel.Sequence) {
		s.Bind(make([]byte, s.Size()))
		s.Finish(func(error) {})
	}
	for name, misuse := range map[string]func(s *accel.Sequence){
		"second copy":         func(s *accel.Sequence) { s.AppendCopy(new(accel.Region)) },
		"second cipher":       func(s *accel.Sequence) { s.AppendEncrypt(cipher); s.AppendEncrypt(cipher) },
		"cipher after digest": func(s *accel.Sequence) { s.AppendCRC32C(); s.AppendEncrypt(cipher) },
		"step after reverse":  func(s *accel.Sequence) { s.Reverse(); s.AppendCRC32C() },
		"part of a block":     func(s *accel.Sequence) { s.Begin(nil, 512); s.AppendEncrypt(cipher) },
		"slice cuts a block":  func(s *accel.Sequence) { s.AppendEncrypt(cipher); new(accel.Sequence).BeginSlice(s, 512, 4096) },
		"slice out of range":  func(s *accel.Sequence) { new(accel.Sequence).BeginSlice(s, 4096, 8192) },
		"wrong buffer size":   func(s *accel.Sequence) { s.Bind(make([]byte, 1)) },
		"unbound":             func(s *accel.Sequence) { s.Finish(func(error) {}) },
		"reuse in flight":     func(s *accel.Sequence) { finish(s); s.Begin(nil, 0) },
		"complete when idle":  func(s *accel.Sequence) { s.Complete(0, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			var s accel.Sequence
			s.Begin(newChannel(t, lookaside.Unthreaded(), accel.MaxBufferBytes), 8192)
			s.AppendCopy(&accel.Region{Bytes: make([]byte, 8192)})
			defer func() {
				if message, _ := recover().(string); !strings.HasPrefix(message, "accel: ") {
					t.Errorf("panic was %q", message)
				}
			}()
			misuse(&s)
		})
	}
}
