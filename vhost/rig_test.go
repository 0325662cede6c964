package vhost

import (
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/virtio"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

const (
	patience    = 30 * time.Second
	diskBytes   = 1 << 20
	memoryBytes = 1 << 20
	ringSize    = 16
	// The guest's memory starts at address 0, with its ring.
	headersAt  = 0x4000
	statusesAt = 0x5000
	dataAt     = 0x10000
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// storage is a disk in memory whose requests a test can hold or fail.
type storage struct {
	*bdev.Memory

	mu       sync.Mutex
	blocks   uint64
	geometry bdev.Geometry
	readOnly bool // It only says so, and would still take a write.
	holding  bool
	failWith nvme.Status
	held     map[*bdev.Request]*storageChannel
	seen     struct{ requests, flushes, replayed, durable int }
}

func (s *storage) with(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *storage) await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	eventually(t, what, func() (ok bool) { s.with(func() { ok = holds() }); return ok })
}

func (s *storage) Info() bdev.Info {
	info := s.Memory.Info()
	s.with(func() {
		info.Blocks, info.Geometry, info.ReadOnly, info.WriteCache = s.blocks, s.geometry, s.readOnly, true
	})
	return info
}

func (s *storage) Open(p *poller.Poller) bdev.Channel { return &storageChannel{s.Memory.Open(p), s, p} }

func (s *storage) release() {
	s.with(func() {
		s.holding = false
		for r, c := range s.held {
			c.poller.Post(func() { c.Channel.Submit(r) })
		}
		clear(s.held)
	})
}

type storageChannel struct {
	bdev.Channel
	*storage
	poller *poller.Poller
}

func (c *storageChannel) Close() { c.Channel.Close() }

func (c *storageChannel) Submit(r *bdev.Request) {
	c.mu.Lock()
	c.seen.requests++
	if r.Op == bdev.OpFlush {
		c.seen.flushes++
	}
	if r.Replayed {
		c.seen.replayed++
	}
	if r.FUA {
		c.seen.durable++
	}
	holding, failure := c.holding, c.failWith
	if holding {
		c.held[r] = c
	}
	c.mu.Unlock()
	switch {
	case holding:
	case failure != nvme.Success:
		r.Done(failure)
	default:
		c.Channel.Submit(r)
	}
}

func (c *storageChannel) Cancel(r *bdev.Request) {
	var held bool
	c.with(func() { held = c.held[r] != nil; delete(c.held, r) })
	if held {
		r.Done(nvme.AbortRequested)
	} else {
		c.Channel.Cancel(r)
	}
}

// rig is a device, and a guest with one ring.
type rig struct {
	t       testing.TB
	config  Config
	store   *handover.Memory
	path    string
	storage *storage
	device  *Device

	conn   *virtio.Conn
	file   *os.File
	memory []byte
	ring   *virtio.Ring
}

const testSerial = "0123456789abcdefghijklmn"

func newDevice(t testing.TB, blockBytes int, config Config) *rig {
	t.Helper()
	return newShuffledDevice(t, blockBytes, config, 0)
}

// newShuffledDevice moves its queues each period, unless that is zero.
func newShuffledDevice(t testing.TB, blockBytes int, config Config, period time.Duration) *rig {
	t.Helper()
	memory, err := bdev.NewMemory(blockBytes, uint64(2*diskBytes/blockBytes))
	must(t, err)
	folder, err := os.MkdirTemp("", "vhost") // The test's own may be too long for a socket.
	must(t, err)
	config.Name, config.Pollers, config.MaxQueues = "virtio0", pollertest.Start(t, 2), 2
	if period != 0 {
		config.Balancer = balance.New(balance.Config{Pollers: config.Pollers, Shuffle: period})
	}
	r := &rig{
		t: t, config: config, store: handover.NewMemory(), path: filepath.Join(folder, "vhost"),
		storage: &storage{Memory: memory, blocks: uint64(diskBytes / blockBytes), held: map[*bdev.Request]*storageChannel{}},
	}
	r.serve()
	t.Cleanup(func() {
		must(t, r.device.Close())
		if left := r.store.Len(); left != 0 {
			t.Errorf("%d descriptors stay stored", left)
		}
		_ = os.RemoveAll(folder)
	})
	return r
}

func (r *rig) serve() {
	var err error
	r.config.Store = r.store
	r.device, err = NewDevice(r.config)
	must(r.t, err)
	r.device.SetDisk(bdev.NewDisk(r.storage, bdev.DiskOptions{}), testSerial)
	must(r.t, r.device.Serve(r.path))
}

// change alters the storage's description, and tells the device.
func (r *rig) change(alter func()) {
	r.storage.with(alter)
	r.device.DiskChanged()
}

const usualFeatures = virtio.Flush | virtio.BlockSize | virtio.Indirect | virtio.EventIndex

func newRig(t testing.TB) *rig { return newDevice(t, 512, Config{}).attach(usualFeatures).start(0) }

// attach connects. The guest keeps its memory and its ring from an earlier connection.
func (r *rig) attach(features uint64) *rig {
	conn, err := virtio.Dial(r.t.Context(), r.path, features, patience)
	must(r.t, err)
	r.conn = conn
	r.t.Cleanup(conn.Close)
	if r.file == nil {
		r.file, r.memory, err = host.NewSharedMemory(memoryBytes)
		must(r.t, err)
		r.ring, err = virtio.NewRing(0, ringSize, 0, r.memory, conn.Features)
		must(r.t, err)
		r.t.Cleanup(func() { r.ring.Close(); _ = r.file.Close() })
	}
	must(r.t, conn.Share(int(r.file.Fd()), 0, memoryBytes))
	return r
}

func (r *rig) start(base uint16) *rig {
	must(r.t, r.conn.Start(r.ring, base))
	return r
}

func readable(address uint64, length uint32) virtio.Descriptor {
	return virtio.Descriptor{Address: address, Length: length}
}

func writable(address uint64, length uint32) virtio.Descriptor {
	return virtio.Descriptor{Address: address, Length: length, Flags: virtio.FlagWrite}
}

// offer links buffers from head on.
func (r *rig) offer(head uint16, chain ...virtio.Descriptor) {
	for i, d := range chain {
		if i < len(chain)-1 {
			d.Flags, d.Next = d.Flags|virtio.FlagNext, head+uint16(i)+1
		}
		r.ring.Descriptors[int(head)+i] = d
	}
	r.ring.Offer(head)
	r.ring.Kick()
}

func (r *rig) send(head uint16, kind uint32, sector uint64, data ...virtio.Descriptor) {
	header := headersAt + 16*uint64(head)
	le.PutUint64(r.memory[header:], uint64(kind))
	le.PutUint64(r.memory[header+8:], sector)
	r.memory[statusesAt+int(head)] = 0xff
	r.offer(head, append(append([]virtio.Descriptor{readable(header, 16)}, data...), writable(statusesAt+uint64(head), 1))...)
}

// next looks at the used ring only after an interrupt, so that a lost one is noticed.
func (r *rig) next() (head uint32, status byte, written uint32) {
	r.t.Helper()
	for {
		if head, written, ok := r.ring.Pop(); ok {
			return head, r.memory[statusesAt+head], written
		}
		if !r.ring.Await(patience) {
			r.t.Fatalf("no interrupt came; the device is %+v", r.device.Status())
		}
	}
}

func (r *rig) do(kind uint32, sector uint64, data ...virtio.Descriptor) byte {
	r.t.Helper()
	r.send(0, kind, sector, data...)
	_, status, _ := r.next()
	return status
}

func (r *rig) succeed(kind uint32, sector uint64, data ...virtio.Descriptor) {
	r.t.Helper()
	if status := r.do(kind, sector, data...); status != statusOK {
		r.t.Fatalf("a request of type %d ended with status %d", kind, status)
	}
}

func (r *rig) fill(address uint64, length int, value byte) []byte {
	b := r.memory[address:][:length]
	for i := range b {
		b[i] = value + byte(i/7)
	}
	return b
}

// hold sends writes that stay in flight, at heads 0, 3, 6 and so on.
func (r *rig) hold(count int) {
	r.storage.with(func() { r.storage.holding = true })
	for i := range uint64(count) {
		r.fill(dataAt+512*i, 512, byte(i+1))
		r.send(uint16(3*i), typeWrite, i, readable(dataAt+512*i, 512))
	}
	r.storage.await(r.t, "the writes", func() bool { return len(r.storage.held) == count })
}
