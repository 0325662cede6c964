package psktls

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// loop returns a stream that can read what it writes.
func loop() *Stream {
	s := newStream()
	s.in, s.out = newKeys(suite256, make([]byte, 32)), newKeys(suite256, make([]byte, 32))
	return s
}

func readAll(s *Stream, wire []byte, size int) (data []byte, err error) {
	source, p := bytes.NewReader(wire), make([]byte, size)
	for err == nil {
		var n int
		n, err = s.Read(p, source.Read)
		data = append(data, p[:n]...)
	}
	return data, err
}

// choppy is a non-blocking socket that moves any number of bytes, or none.
type choppy struct {
	bytes.Buffer
	*rand.Rand
}

func (c *choppy) size() int { return 1 + c.IntN(1<<c.IntN(18)) }

func (c *choppy) write(p []byte) (int, error) {
	if c.IntN(3) == 0 {
		return -1, syscall.EAGAIN
	}
	return c.Write(p[:min(len(p), c.size())])
}

func (c *choppy) read(p []byte) (int, error) {
	if c.Len() == 0 || c.IntN(3) == 0 {
		return -1, syscall.EAGAIN
	}
	return c.Read(p[:min(len(p), c.size())])
}

func TestStreamSurvivesAnyCut(t *testing.T) {
	want := randomBytes(1 << 19)
	for seed := range uint64(30) {
		s, socket := loop(), &choppy{Rand: rand.New(rand.NewPCG(seed, 0))}
		var got []byte
		for rest := want; len(got) < len(want); {
			offer := rest[:min(len(rest), socket.size())]
			cut := socket.IntN(len(offer) + 1)
			s.updateAsked.Store(socket.IntN(10) == 0)
			taken, err := s.Writev([][]byte{offer[:cut], nil, offer[cut:]}, socket.write)
			if rest = rest[taken:]; err == nil && (s.Unsent() || taken != len(offer)) {
				t.Fatalf("seed %d: a short write with no error", seed)
			}
			p := make([]byte, socket.size())
			n, err := s.Read(p, socket.read)
			if got = append(got, p[:n]...); err != nil && (!errors.Is(err, syscall.EAGAIN) || s.Buffered()) {
				t.Fatalf("seed %d: %v, buffered %t", seed, err, s.Buffered())
			}
		}
		if !bytes.Equal(got, want) {
			t.Fatalf("seed %d: the data changed", seed)
		}
	}
}

func TestStreamAllocatesNothing(t *testing.T) {
	s, bufs, p := loop(), [][]byte{make([]byte, 72), make([]byte, 40_000)}, make([]byte, 20_000)
	var wire bytes.Buffer
	if allocations := testing.AllocsPerRun(20, func() {
		for left := must(s.Writev(bufs, wire.Write)); left > 0; {
			left -= must(s.Read(p, wire.Read))
		}
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestRecordsAfterTheHandshake(t *testing.T) {
	one := func(kind contentType, content ...byte) func(*keys) []byte {
		return func(k *keys) []byte { return sealed(k, kind, content) }
	}
	for want, bad := range map[string]func(*keys) []byte{
		"EOF":                          one(alertContent, 1, 0),
		"internal error":               one(alertContent, 2, 80),
		"malformed alert":              one(alertContent, 2),
		"no type":                      one(0, 0, 0),
		"unexpected type":              one(changeCipherSpec, 1),
		"too long":                     one(applicationData, make([]byte, maxPlaintext+1)...),
		"malformed KeyUpdate":          one(handshakeContent, newMessage(keyUpdate, []byte{2})...),
		"span a key change":            one(handshakeContent, keyUpdate, 0, 0, 1, 0, keyUpdate),
		"unexpected handshake message": one(handshakeContent, newMessage(13, nil)...),
		"of an unexpected type":        one(handshakeContent, newSessionTicket, 0), // data in mid-message
		"unprotected":                  func(*keys) []byte { return []byte{21, 3, 3, 0, 2, 1, 0} },
		"fails authentication":         func(k *keys) []byte { k.sequence--; return sealed(k, applicationData, []byte("replay")) },
		"too many records": func(k *keys) (wire []byte) {
			for range 3 * maxIdleRecords {
				wire = append(wire, sealed(k, applicationData, nil)...)
			}
			return wire
		},
	} {
		s := loop()
		padded := sealed(&s.out, 0, []byte{'o', 'k', byte(applicationData), 0, 0})
		wire := slices.Concat(padded, bad(&s.out), sealed(&s.out, applicationData, []byte("late")))
		if got, err := readAll(s, wire, 2); string(got) != "ok" || !strings.Contains(err.Error(), want) {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
}

func TestNoChangedByteGetsThrough(t *testing.T) {
	wire := sealed(&loop().out, applicationData, []byte("a block"))
	for i := range wire {
		changed := bytes.Clone(wire)
		changed[i] ^= 1
		for _, bad := range [][]byte{changed, wire[:max(i, 1)]} {
			if got, err := readAll(loop(), bad, 64); len(got) > 0 || errors.Is(err, io.EOF) {
				t.Errorf("byte %d: got %q and %v", i, got, err)
			}
		}
	}
}

// Each chunk of the input becomes the inside of an authentic record. How the
// reader cuts its buffers must not change what it gets.
func FuzzRecords(f *testing.F) {
	f.Add([]byte("data\x17|\x04\x00\x00|\x01x\x16|\x18\x00\x00\x01\x01\x16|\x01\x00\x15"), []byte{23, 3, 3, 0, 1, 0})
	f.Fuzz(func(t *testing.T, insides, trailer []byte) {
		var wire []byte
		out := loop().out
		for inside := range bytes.SplitSeq(insides[:min(len(insides), maxIdleRecords)], []byte("|")) {
			wire = append(wire, sealed(&out, 0, inside)...)
		}
		wire = append(wire, trailer...)
		small, smallErr := readAll(loop(), wire, 1)
		large, largeErr := readAll(loop(), wire, 4096)
		if !bytes.Equal(small, large) || smallErr.Error() != largeErr.Error() {
			t.Errorf("%q and %v, but %q and %v", small, smallErr, large, largeErr)
		}
	})
}

func BenchmarkStream(b *testing.B) {
	s, p := loop(), make([]byte, 128<<10)
	var wire bytes.Buffer
	b.SetBytes(int64(len(p)))
	for b.Loop() {
		for left := must(s.Writev([][]byte{p}, wire.Write)); left > 0; {
			left -= must(s.Read(p, wire.Read))
		}
	}
}
