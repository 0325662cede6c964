package accel_test

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/acceltest"
	"github.com/npid-project/npid/accel/lookaside"
	"github.com/npid-project/npid/accel/xts"
)

// partial is a driver with only some of another's operations. It notes what it is given.
type partial struct {
	accel.Driver
	ops   []accel.Op
	given func(*accel.Sequence)
}

func (partial) Name() string                { return "partial" }
func (p partial) Supports(op accel.Op) bool { return slices.Contains(p.ops, op) }

func (p partial) Open(wake func()) (accel.Context, error) {
	context, err := p.Driver.Open(wake)
	return spy{context, p.given}, err
}

type spy struct {
	accel.Context
	given func(*accel.Sequence)
}

func (s spy) Submit(sequence *accel.Sequence) {
	s.given(sequence)
	s.Context.Submit(sequence)
}

// late is a driver whose Drain leaves completing to the next Poll, and which only digests.
type late struct {
	accel.Driver
	pending []*accel.Sequence
}

func (*late) Supports(op accel.Op) bool            { return op == accel.OpCRC32C }
func (l *late) Open(func()) (accel.Context, error) { return l, nil }
func (l *late) Submit(s *accel.Sequence)           { l.pending = append(l.pending, s) }
func (*late) Drain()                               {}
func (*late) Close()                               {}

func (l *late) Poll() int {
	pending := l.pending
	l.pending = nil
	for _, s := range pending {
		s.Complete(crc32.Checksum(s.Buffer(), crc32.MakeTable(crc32.Castagnoli)), nil)
	}
	return len(pending)
}

type broken struct{ accel.Driver }

func (broken) Open(func()) (accel.Context, error) { return nil, errors.New("no such device") }

var allOps = []accel.Op{accel.OpCopy, accel.OpEncrypt, accel.OpDecrypt, accel.OpCRC32C}

func newChannel(t testing.TB, driver accel.Driver, poolBytes int) *accel.Channel {
	t.Helper()
	c, err := accel.NewChannel(driver, poolBytes, func() {})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

func newCipher(t testing.TB) *accel.Cipher {
	t.Helper()
	key, err := xts.NewKey(bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32))
	if err != nil {
		t.Fatal(err)
	}
	return &accel.Cipher{Key: key, BlockBytes: 4096, UnitBytes: 4096, Step: xts.Tweak{Low: 1}}
}

// transfer runs the three steps of a write or a read, between a region and a buffer of the given sizes.
func transfer(t *testing.T, c *accel.Channel, reads bool, regionBytes, size int) error {
	t.Helper()
	var s accel.Sequence
	s.Begin(c, size)
	s.AppendCopy(&accel.Region{Bytes: make([]byte, regionBytes)})
	if reads {
		s.AppendDecrypt(newCipher(t))
		s.AppendCRC32C()
		s.Reverse()
	} else {
		s.AppendEncrypt(newCipher(t))
		s.AppendCRC32C()
	}
	s.Bind(make([]byte, size))
	outcome := errors.New("never completed")
	s.Finish(func(err error) { outcome = err })
	c.Poll()
	return outcome
}

func mustTransfer(t *testing.T, c *accel.Channel, reads bool, size int) {
	t.Helper()
	if err := transfer(t, c, reads, size, size); err != nil {
		t.Fatal(err)
	}
}

func TestInlineConforms(t *testing.T) { acceltest.Run(t, accel.Inline()) }

func TestPartialDriversConform(t *testing.T) {
	for _, c := range []partial{
		{Driver: lookaside.Unthreaded(), ops: []accel.Op{accel.OpCRC32C}},
		{Driver: lookaside.Unthreaded(), ops: []accel.Op{accel.OpEncrypt, accel.OpDecrypt}},
		{Driver: accel.Inline(), ops: []accel.Op{accel.OpCopy, accel.OpEncrypt}},
		{Driver: accel.Inline(), ops: []accel.Op{accel.OpDecrypt, accel.OpCRC32C}},
	} {
		t.Run(fmt.Sprintf("%v", c.ops), func(t *testing.T) {
			c.given = func(s *accel.Sequence) {
				for _, op := range s.Steps() {
					if !c.Supports(op) && (op != accel.OpCopy || s.Cipher().Key == nil) {
						t.Errorf("the driver was given %v", s.Steps())
					}
				}
			}
			acceltest.Run(t, c)
		})
	}
}

func TestDriverSeesItsStepsInOrderAndIsCounted(t *testing.T) {
	type stats = accel.DriverStats
	for _, c := range []struct {
		ops             []accel.Op
		want            string
		inline, partial stats
	}{
		{
			allOps, "[[copy encrypt crc32c] [crc32c decrypt copy]]",
			stats{}, stats{Sequences: 2, Operations: 6, DroppedCopies: 2, BytesMoved: 8192},
		},
		{
			allOps[:3], "[[copy encrypt] [decrypt copy]]",
			stats{Sequences: 2, Operations: 2}, stats{Sequences: 2, Operations: 4, DroppedCopies: 2, Fallbacks: 2, BytesMoved: 8192},
		},
		{
			allOps[3:], "[[crc32c] [crc32c]]",
			stats{Sequences: 2, Operations: 4, DroppedCopies: 2, BytesMoved: 8192}, stats{Sequences: 2, Operations: 2, Fallbacks: 4},
		},
		{nil, "[]", stats{Sequences: 2, Operations: 6, DroppedCopies: 2, BytesMoved: 8192}, stats{Fallbacks: 6}},
	} {
		var seen [][]accel.Op
		channel := newChannel(t, partial{lookaside.Unthreaded(), c.ops, func(s *accel.Sequence) {
			seen = append(seen, slices.Clone(s.Steps()))
		}}, accel.MaxBufferBytes)
		mustTransfer(t, channel, false, 4096)
		mustTransfer(t, channel, true, 4096)
		if fmt.Sprint(seen) != c.want {
			t.Errorf("a driver of %v saw %v, want %s", c.ops, seen, c.want)
		}
		c.inline.Driver, c.partial.Driver = "inline", "partial"
		if got, want := channel.Stats(), []stats{c.inline, c.partial}; !slices.Equal(got, want) {
			t.Errorf("a driver of %v counted\n%+v, want\n%+v", c.ops, got, want)
		}
	}
}

func TestThresholdKeepsSmallSequencesInline(t *testing.T) {
	c := newChannel(t, accel.Inline(), accel.MaxBufferBytes)
	for range 2 { // Counters outlast a switch.
		if err := c.Switch(lookaside.Unthreaded(), 8192); err != nil {
			t.Fatal(err)
		}
		mustTransfer(t, c, false, 4096)
		mustTransfer(t, c, false, 8192)
	}
	if stats := c.Stats(); len(stats) != 2 || stats[0].BytesMoved != 2*4096 || stats[1].BytesMoved != 2*8192 {
		t.Errorf("counted %+v", stats)
	}
	for i, size := range []int{4096, 8192} {
		if err := transfer(t, c, true, 1, size); !errors.Is(err, accel.ErrUnmapped) || c.Stats()[i].Failures != 1 {
			t.Errorf("a short region gave %v, and counted %+v", err, c.Stats())
		}
	}
}

func TestFailedSwitchKeepsTheOldDriver(t *testing.T) {
	c := newChannel(t, lookaside.Unthreaded(), accel.MaxBufferBytes)
	if c.Switch(broken{accel.Inline()}, 512) == nil || c.Switch(accel.Inline(), -1) == nil {
		t.Error("a bad switch succeeded")
	}
	mustTransfer(t, c, false, 4096)
	if name, threshold := c.Driver(); name != "lookaside" || threshold != 0 || c.Stats()[1].Sequences != 1 {
		t.Errorf("driver is %s above %d, and counted %+v", name, threshold, c.Stats())
	}
}

func TestDrainCoversTheStepsLeftForSoftware(t *testing.T) {
	c := newChannel(t, &late{Driver: accel.Inline()}, accel.MaxBufferBytes)
	region, called := accel.Region{Bytes: []byte("....")}, false
	var s accel.Sequence
	s.Begin(c, 4)
	s.AppendCopy(&region)
	s.AppendCRC32C()
	s.Reverse()
	s.Bind([]byte("data"))
	s.Finish(func(err error) { called = err == nil })
	c.Drain()
	if string(region.Bytes) != "data" || called {
		t.Errorf("after Drain the region holds %s, and called is %t", region.Bytes, called)
	}
	if c.Poll() != 1 || !called {
		t.Error("the next Poll did not deliver it")
	}
}
