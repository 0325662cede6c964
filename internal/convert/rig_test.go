package convert

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// faults decides the fate of each request of one process, on its poller.
type faults struct {
	random    *rand.Rand
	untilKill int // requests; zero is never
	cutOneIn  int // how many requests there are for each that is given up
	dead      bool
	atKill    func()
}

func (f *faults) fails() bool {
	if f.untilKill--; f.untilKill == 0 {
		if f.dead = true; f.atKill != nil {
			f.atKill()
		}
	}
	return f.dead || f.cutOneIn > 0 && f.random.IntN(f.cutOneIn) == 0
}

// target is a device with a volatile cache. A write that fails reaches some of its blocks, and only in the cache.
type target struct {
	*faults
	blockBytes int
	data       []byte
	durable    map[int][]byte // what blocks that are not flushed held before, by offset
}

func newTarget(t *testing.T, f *faults, blockBytes, size int) *target {
	memory, err := bdev.NewMemory(blockBytes, uint64(size/blockBytes)) // It is sparse.
	must(t, err)
	t.Cleanup(func() { must(t, memory.Close(context.Background())) })
	return &target{f, blockBytes, memory.Bytes(), map[int][]byte{}}
}

func (d *target) Info() bdev.Info {
	return bdev.Info{BlockBytes: d.blockBytes, Blocks: uint64(len(d.data) / d.blockBytes), WriteCache: true}
}
func (d *target) Open(p *poller.Poller) bdev.Channel { return targetChannel{d, p} }
func (*target) Close(context.Context) error          { return nil }

// losePower drops about half of what is not flushed.
func (d *target) losePower() {
	for at, old := range d.durable {
		if d.random.IntN(2) == 0 {
			copy(d.data[at:], old)
		}
	}
	clear(d.durable)
}

type targetChannel struct {
	*target
	poller *poller.Poller
}

func (targetChannel) Cancel(*bdev.Request) {}
func (targetChannel) Close()               {}

func (c targetChannel) Submit(r *bdev.Request) {
	wasDead, status := c.dead, nvme.Success
	if c.fails() {
		status = nvme.InternalError
	}
	start, buffer := int(r.LBA)*c.blockBytes, make([]byte, int(r.Blocks)*c.blockBytes)
	switch {
	case wasDead || status != nvme.Success && r.Op != bdev.OpWrite:
	case r.Op == bdev.OpFlush:
		clear(c.durable)
	case r.Op == bdev.OpRead:
		copy(buffer, c.data[start:])
		r.Data.Reverse()
		c.run(r, buffer)
	default:
		c.run(r, buffer)
		for block := range slices.Chunk(buffer, c.blockBytes) {
			if status == nvme.Success && r.FUA {
				delete(c.durable, start)
			} else if c.durable[start] == nil {
				c.durable[start] = bytes.Clone(c.data[start:][:c.blockBytes])
			}
			if status == nvme.Success || c.random.IntN(2) == 0 {
				copy(c.data[start:], block)
			}
			start += c.blockBytes
		}
	}
	c.poller.Post(func() { r.Done(status) })
}

func (c targetChannel) run(r *bdev.Request, buffer []byte) {
	r.Data.Bind(buffer)
	r.Data.Finish(func(error) {})
	c.poller.Accel().Drain()
}

// hostIO passes quiesced ranges as a host's command does. It is cancelled when ctx ends.
func hostIO(ctx context.Context, disk *bdev.Disk, p *poller.Poller, op bdev.Operation, offset int, data []byte) bool {
	blockBytes, done := disk.Info().BlockBytes, make(chan nvme.Status, 1)
	io := &bdev.IO{Op: op, LBA: uint64(offset / blockBytes), Blocks: uint32(len(data) / blockBytes), Done: func(s nvme.Status) { done <- s }}
	p.Post(func() {
		io.Data().Begin(p.Accel(), len(data))
		io.Data().AppendCopy(&accel.Region{Bytes: data})
		disk.Channel(p).Submit(io)
	})
	defer context.AfterFunc(ctx, func() { p.Post(io.Cancel) })()
	return <-done == nvme.Success
}

const (
	sector    = 512
	page      = 4096
	dataBytes = 4 * minZoneBytes
	// The host leaves one whole zone unwritten, and part of another.
	holeStart, holeEnd = minZoneBytes, 2*minZoneBytes + 3*page
)

// host knows which versions each sector may hold. Version zero is all zeroes.
type host struct {
	t         *testing.T
	poller    *poller.Poller
	random    *rand.Rand
	version   uint64
	possible  [dataBytes / sector][]uint64 // after a power failure
	unflushed map[int]uint64
	failed    func(*bdev.Disk) // repeats the last write, if that failed
}

func newHost(t *testing.T, p *poller.Poller, disk *bdev.Disk, seed uint64) *host {
	h := &host{t: t, poller: p, random: rand.New(rand.NewPCG(seed, 1)), unflushed: map[int]uint64{}}
	for i := range h.possible {
		h.possible[i] = []uint64{0}
	}
	h.write(t.Context(), disk, 0, holeStart)
	h.write(t.Context(), disk, holeEnd, dataBytes-holeEnd)
	h.flush(t.Context(), disk)
	return h
}

func content(index int, version uint64) []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, version), version*uint64(index)), sector/16)
}

// write repeats a failed write, as a host does. If ctx ends first, that is left for a replay.
func (h *host) write(ctx context.Context, disk *bdev.Disk, offset, size int) {
	h.version++
	var data []byte
	for i := offset / sector; i < (offset+size)/sector; i++ {
		data, h.possible[i] = append(data, content(i, h.version)...), append(h.possible[i], h.version)
		delete(h.unflushed, i)
	}
	for !hostIO(ctx, disk, h.poller, bdev.OperationWrite, offset, data) {
		if ctx.Err() != nil {
			h.failed = func(disk *bdev.Disk) { h.write(h.t.Context(), disk, offset, size) }
			return
		}
	}
	for i := offset / sector; i < (offset+size)/sector; i++ {
		h.unflushed[i] = h.version
	}
}

func (h *host) flush(ctx context.Context, disk *bdev.Disk) {
	if hostIO(ctx, disk, h.poller, bdev.OperationFlush, 0, nil) {
		for i, version := range h.unflushed {
			h.possible[i] = []uint64{version}
		}
		clear(h.unflushed)
	}
}

func (h *host) check(ctx context.Context, disk *bdev.Disk, offset, size int) {
	data := make([]byte, size)
	if !hostIO(ctx, disk, h.poller, bdev.OperationRead, offset, data) {
		if ctx == h.t.Context() {
			h.t.Error("a read failed with no fault")
		}
		return
	}
	for at := 0; at < size; at += sector {
		i := (offset + at) / sector
		want := h.possible[i]
		if version, known := h.unflushed[i]; known {
			want = []uint64{version}
		}
		if got := binary.BigEndian.Uint64(data[at:]); !slices.Contains(want, got) || !bytes.Equal(data[at:at+sector], content(i, got)) {
			h.t.Errorf("sector %d has version %d or is damaged, want one of %v", i, got, want)
			return
		}
	}
}

// work does one random command, which often straddles two zones.
func (h *host) work(ctx context.Context, disk *bdev.Disk) {
	size := (1 + h.random.IntN(6)) * page
	offset := h.random.IntN((dataBytes-size)/page+1) * page
	switch choice := h.random.IntN(5); {
	case choice == 0:
		h.flush(ctx, disk)
	case choice == 1 || offset < holeEnd && offset+size > holeStart:
		h.check(ctx, disk, offset, size)
	default:
		h.write(ctx, disk, offset, size)
	}
}
