package engine

import (
	"bytes"
	"hash/crc32"
	"math"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/faulttest"
)

// host is a space that can stall a worker inside a chain.
type host struct {
	memory  []byte
	entered atomic.Int32
	gate    chan struct{}
}

func (*host) Fault(uintptr) bool { return true }

func (h *host) Resolve(address uint64, length int, _ bool) []byte {
	h.entered.Add(1)
	if h.gate != nil {
		<-h.gate
	}
	return h.memory[address:][:length]
}

func (h *host) space(extents ...accel.Extent) AddressSpace {
	return AddressSpace{Region: accel.Region{Space: h, Extents: extents}, Read: true, Write: true}
}

func local(memory []byte) AddressSpace {
	return AddressSpace{Region: accel.Region{Bytes: memory}, Read: true, Write: true}
}

func newRing(t testing.TB, workers int) (*Ring, *observer.ObservedLogs) {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	e, err := New(workers, nil, zap.New(core))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(e.Close)
	r := e.NewRing(func() {})
	t.Cleanup(r.Close)
	return r, logs
}

func eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting for " + what)
		}
	}
}

func retire(t testing.TB, r *Ring) (code Code, crc uint32) {
	t.Helper()
	eventually(t, "a chain", func() bool {
		code, crc = r.Retire()
		return code != Pending
	})
	return code, crc
}

func expect(t *testing.T, r *Ring, codes ...Code) {
	t.Helper()
	for i, want := range codes {
		if got, _ := retire(t, r); got != want {
			t.Errorf("chain %d: %v, want %v", i, got, want)
		}
	}
}

func fill(key uint16, address uint64, length uint32, b byte) Descriptor {
	return Descriptor{Op: OpFill, DstKey: key, Dst: address, Length: length, Operand: uint32(b)}
}

func TestDescriptorsAndStatusBlocksAreOneCacheLine(t *testing.T) {
	if d, s := unsafe.Sizeof(Descriptor{}), unsafe.Sizeof(statusBlock{}); d != 64 || s != 64 {
		t.Errorf("they have %d and %d bytes", d, s)
	}
}

func TestChainsRunInOrderAroundTheRing(t *testing.T) {
	r, _ := newRing(t, 2)
	h, buffer := &host{memory: []byte("..........")}, []byte("------")
	r.Spaces[1], r.Spaces[2] = h.space(accel.Extent{Address: 6, Length: 4}, accel.Extent{Length: 4}), local(buffer)
	for i := range RingSize / 2 { // Three does not divide the ring, so a chain straddles its end.
		b := 'a' + byte(i%26)
		r.Submit([]Descriptor{
			fill(1, 3, 3, b),
			{Op: OpCopy, SrcKey: 1, Src: 2, DstKey: 2, Dst: 1, Length: 5},
			{Op: OpCRC32C, SrcKey: 2, Length: 6},
		})
		code, crc := retire(t, r)
		wantHost, want := strings.ReplaceAll("xx.......x", "x", string(b)), strings.ReplaceAll("-.xxx.", "x", string(b))
		if code != Done || string(h.memory) != wantHost || string(buffer) != want || crc != crc32.Checksum(buffer, crc32.MakeTable(crc32.Castagnoli)) {
			t.Fatalf("%v: host has %s, buffer has %s, CRC is %#x", code, h.memory, buffer, crc)
		}
	}
	if r.Free() != RingSize {
		t.Errorf("%d descriptors are free", r.Free())
	}
}

const (
	keyLocal = 1 + iota
	keyHost
	keyNoAccess
	keyTruncated
	keyWitness
)

func furnish(t testing.TB, r *Ring, memory []byte) {
	t.Helper()
	truncated := faulttest.Map(t, os.Getpagesize())
	truncated.Truncate(t, 0)
	r.Spaces[keyLocal] = local(memory[:4096])
	r.Spaces[keyHost] = (&host{memory: memory}).space(accel.Extent{Address: 7000, Length: 1000}, accel.Extent{Address: 4096, Length: 1048})
	r.Spaces[keyNoAccess].Region.Bytes = memory[8192:]
	r.Spaces[keyTruncated] = (&host{memory: truncated.Bytes}).space(accel.Extent{Length: 4096})
	var err error
	if r.CipherKeys[1], err = xts.NewKey(bytes.Repeat([]byte{1}, 16), bytes.Repeat([]byte{2}, 16)); err != nil {
		t.Fatal(err)
	}
}

func TestBadDescriptorFailsOnlyItsChainAndIsLogged(t *testing.T) {
	for name, c := range map[string]struct {
		corrupt func(*Descriptor)
		want    Code
	}{
		"no operation":         {func(d *Descriptor) { d.Op = 0 }, BadDescriptor},
		"unknown operation":    {func(d *Descriptor) { d.Op = 99 }, BadDescriptor},
		"unknown flag":         {func(d *Descriptor) { d.Flags = 0x80 }, BadDescriptor},
		"key past the table":   {func(d *Descriptor) { d.DstKey = RingSize }, BadDescriptor},
		"no cipher key":        {func(d *Descriptor) { d.Operand = 2 }, BadDescriptor},
		"part of a block":      {func(d *Descriptor) { d.Length = 500 }, BadDescriptor},
		"unit above block":     {func(d *Descriptor) { d.UnitShift = 10 }, BadDescriptor},
		"host to host":         {func(d *Descriptor) { d.DstKey = keyHost }, BadDescriptor},
		"digest of a host":     {func(d *Descriptor) { d.Op = OpCRC32C }, BadDescriptor},
		"unused key":           {func(d *Descriptor) { d.SrcKey = 77 }, Denied},
		"unreadable source":    {func(d *Descriptor) { d.SrcKey = keyNoAccess }, Denied},
		"unwritable target":    {func(d *Descriptor) { d.DstKey = keyNoAccess }, Denied},
		"past a host's space":  {func(d *Descriptor) { d.Src = 2048 - 511 }, Denied},
		"past a local space":   {func(d *Descriptor) { d.Dst = 4096 - 511 }, Denied},
		"address wraps":        {func(d *Descriptor) { d.Dst = math.MaxUint64 - 100 }, Denied},
		"fault while reading":  {func(d *Descriptor) { d.SrcKey = keyTruncated }, Fault},
		"fault while filling":  {func(d *Descriptor) { *d = fill(keyTruncated, 0, 1, 1) }, Fault},
		"fill past the region": {func(d *Descriptor) { *d = fill(keyHost, 1, 2048, 1) }, Denied},
	} {
		t.Run(name, func(t *testing.T) {
			r, logs := newRing(t, 1)
			furnish(t, r, make([]byte, 3*4096))
			witness := []byte("..")
			r.Spaces[keyWitness] = local(witness)
			good := Descriptor{Op: OpEncrypt, SrcKey: keyHost, DstKey: keyLocal, Length: 512, Operand: 1, BlockShift: 9, UnitShift: 9}
			bad := good
			c.corrupt(&bad)
			r.Submit([]Descriptor{bad, fill(keyWitness, 0, 1, 'x')})
			r.Submit([]Descriptor{good, fill(keyWitness, 1, 1, 'y')})
			expect(t, r, c.want, Done)
			if string(witness) != ".y" || logs.Len() != 1 || logs.All()[0].ContextMap()["reason"] != c.want.String() {
				t.Errorf("witness is %s, and the log has %v", witness, logs.All())
			}
		})
	}
}

// FuzzChain holds that no bytes in the ring crash the engine, or reach memory that no key grants.
func FuzzChain(f *testing.F) {
	r, _ := newRing(f, 0)
	r.helper.log = zap.NewNop()
	memory := make([]byte, 3*4096)
	furnish(f, r, memory)
	raw := func(chain []Descriptor) []byte {
		return unsafe.Slice((*byte)(unsafe.Pointer(&chain[0])), 64*len(chain))
	}
	f.Add(raw([]Descriptor{fill(keyHost, 900, 200, 1), {Op: OpCopy, SrcKey: keyHost, DstKey: keyLocal, Length: 2048}, {Op: OpCRC32C, SrcKey: keyLocal, Length: 2048}}))
	f.Add(raw([]Descriptor{{Op: OpDecrypt, SrcKey: keyLocal, DstKey: keyHost, Dst: 5, Length: 1024, Operand: 1, BlockShift: 10, UnitShift: 9}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		chain := make([]Descriptor, min(1+len(data)/65, MaxChain))
		copy(raw(chain), data)
		r.Submit(chain)
		retire(t, r)
		for _, private := range [][]byte{memory[4096+1048 : 7000], memory[8000:]} {
			if bytes.Count(private, []byte{0}) != len(private) {
				t.Fatal("the chain wrote outside its address spaces")
			}
		}
	})
}

// stall submits a chain that stores 'a' in the returned memory, and keeps its worker until release is called.
func stall(t *testing.T, r *Ring) (memory []byte, release func()) {
	t.Helper()
	h := &host{memory: []byte("."), gate: make(chan struct{})}
	r.Spaces[keyHost], r.Spaces[keyLocal] = h.space(accel.Extent{Length: 1}), local(h.memory)
	r.Submit([]Descriptor{fill(keyHost, 0, 1, 'a')})
	eventually(t, "a worker to start", func() bool { return h.entered.Load() > 0 })
	return h.memory, func() { close(h.gate) }
}

// passOver returns once the free worker has run another ring's chains, and so has looked at this one.
func passOver(t *testing.T, r *Ring) {
	t.Helper()
	other := r.engine.NewRing(func() {})
	defer other.Close()
	for range 2 {
		other.Submit([]Descriptor{{}})
		expect(t, other, BadDescriptor)
	}
}

func TestOnlyAFenceKeepsAChainBehindAnEarlierOne(t *testing.T) {
	r, _ := newRing(t, 2)
	memory, release := stall(t, r)
	witness := []byte("..")
	r.Spaces[keyWitness] = local(witness)
	r.Submit([]Descriptor{fill(keyWitness, 0, 1, 'u')})
	r.Submit([]Descriptor{{Op: OpCopy, Flags: FlagFence, SrcKey: keyLocal, DstKey: keyWitness, Dst: 1, Length: 1}})
	eventually(t, "the unfenced chain to overtake", func() bool { return Code(r.statuses[1].code.Load()) == Done })
	passOver(t, r)
	release()
	expect(t, r, Done, Done, Done)
	if string(witness) != "ua" {
		t.Errorf("the fenced chain saw %s, and the earlier one stored %s", witness[1:], memory)
	}
}

func TestStopDrainAndResume(t *testing.T) {
	r, _ := newRing(t, 2)
	memory, release := stall(t, r)
	go func() {
		for !r.stopped.Load() {
			time.Sleep(time.Millisecond)
		}
		release()
	}()
	r.Stop()
	if string(memory) != "a" {
		t.Fatal("Stop returned during a chain")
	}
	for _, proceed := range []func(){r.Drain, r.Resume} {
		before := memory[0]
		r.Submit([]Descriptor{fill(keyLocal, 0, 1, before+1)})
		passOver(t, r)
		if memory[0] != before {
			t.Fatal("a stopped ring ran a chain")
		}
		proceed()
	}
	expect(t, r, Done, Done, Done)
	if string(memory) != "c" {
		t.Errorf("memory holds %s", memory)
	}
}

func TestIdleWorkersSleepAndTheDoorbellWakesThem(t *testing.T) {
	r, _ := newRing(t, 3)
	r.Spaces[keyLocal] = local(make([]byte, 1))
	for range 20 {
		eventually(t, "the workers to sleep", func() bool { return r.engine.sleepers.Load() == 3 })
		r.Submit([]Descriptor{fill(keyLocal, 0, 1, 1)})
		expect(t, r, Done)
	}
}
