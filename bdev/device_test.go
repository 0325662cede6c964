package bdev

import (
	"bytes"
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	testBlockBytes = 512
	testBlocks     = 1024
)

func must(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	if got != want {
		t.Helper()
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func closeAtEnd(t testing.TB, device Device) {
	t.Cleanup(func() { must(t, device.Close(context.Background())) })
}

func newTestMemory(t testing.TB) *Memory {
	memory, err := NewMemory(testBlockBytes, testBlocks)
	must(t, err)
	closeAtEnd(t, memory)
	return memory
}

func newTestFile(t testing.TB) *File {
	file, err := OpenFile(filepath.Join(t.TempDir(), "disk"), FileOptions{BlockBytes: testBlockBytes, Blocks: testBlocks})
	must(t, err)
	t.Cleanup(func() { _ = file.Close(context.Background()) }) // Some tests break its sync.
	return file
}

// user is a channel on a poller that the test turns.
type user struct {
	testing.TB
	poller  *poller.Poller
	channel Channel
}

func newUser(t testing.TB, device Device, config poller.Config) *user {
	config.Driver = pollertest.SteppedDriver(t)
	p, err := poller.New(config)
	must(t, err)
	u := &user{TB: t, poller: p, channel: device.Open(p)}
	t.Cleanup(func() {
		u.channel.Close()
		p.Close()
	})
	return u
}

// call is a request with its data and its outcome.
type call struct {
	Request
	region accel.Region
	status nvme.Status
	done   int
}

func newCall(op Op, lba uint64, data []byte) *call {
	c := &call{region: accel.Region{Bytes: data}}
	c.Op, c.LBA, c.Blocks = op, lba, uint32(len(data)/testBlockBytes)
	c.Done = func(status nvme.Status) { c.status, c.done = status, c.done+1 }
	return c
}

func (u *user) submit(c *call) *call {
	c.Data.Begin(u.poller.Accel(), len(c.region.Bytes))
	c.Data.AppendCopy(&c.region)
	u.channel.Submit(&c.Request)
	return c
}

func (u *user) wait(c *call) nvme.Status {
	for deadline := time.Now().Add(30 * time.Second); c.done == 0; runtime.Gosched() {
		if u.poller.Turn(); time.Now().After(deadline) {
			u.Fatalf("operation %d did not complete", c.Op)
		}
	}
	equal(u, "completions", c.done, 1)
	return c.status.Code()
}

func (u *user) do(op Op, lba uint64, data []byte) nvme.Status {
	return u.wait(u.submit(newCall(op, lba, data)))
}

func filled(value byte, blocks int) []byte { return bytes.Repeat([]byte{value}, blocks*testBlockBytes) }

func TestDevicesAgreeWithAModel(t *testing.T) {
	for name, device := range map[string]Device{"memory": newTestMemory(t), "file": newTestFile(t)} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t, device, poller.Config{})
			random := rand.New(rand.NewPCG(1, 1))
			model := filled(0, testBlocks)
			for i := range 400 {
				op, blocks := Op(random.IntN(5)), 1+random.IntN(MaxTransferBytes/testBlockBytes)
				if op >= OpWriteZeroes && !device.Info().WriteZeroes || op == OpFlush && i%8 != 0 {
					op = OpRead
				}
				lba := random.IntN(testBlocks - blocks + 1)
				data, stored := filled(byte(i), blocks), model[lba*testBlockBytes:][:blocks*testBlockBytes]
				equal(t, "status", u.do(op, uint64(lba), data), nvme.Success)
				switch {
				case op == OpWrite:
					copy(stored, data)
				case op.Modifies():
					clear(stored)
				case op == OpRead && !bytes.Equal(data, stored):
					t.Fatalf("step %d read wrong data from %d blocks at %d", i, blocks, lba)
				}
			}
		})
	}
}

func TestBadGeometry(t *testing.T) {
	for _, geometry := range [][2]uint64{{520, 1}, {0, 1}, {512, 0}, {4096, 1 << 60}} {
		if _, err := NewMemory(int(geometry[0]), geometry[1]); err == nil {
			t.Errorf("block size and count %d were accepted", geometry)
		}
	}
}

func TestFileKeepsItsDataAndIsLocked(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	_, err := OpenFile(path, FileOptions{BlockBytes: testBlockBytes})
	equal(t, "a missing file with no size is refused", os.IsNotExist(err), true)

	file, err := OpenFile(path, FileOptions{BlockBytes: testBlockBytes, Blocks: 8})
	must(t, err)
	_, err = OpenFile(path, FileOptions{BlockBytes: testBlockBytes})
	equal(t, "a second opener is refused", err != nil, true)
	equal(t, "write", newUser(t, file, poller.Config{}).do(OpWrite, 7, filled(9, 1)), nvme.Success)
	must(t, file.Close(t.Context()))

	file, err = OpenFile(path, FileOptions{BlockBytes: testBlockBytes, Blocks: 4})
	must(t, err)
	must(t, file.Close(t.Context()))
	file, err = OpenFile(path, FileOptions{BlockBytes: testBlockBytes, ReadOnly: true})
	must(t, err)
	closeAtEnd(t, file)
	equal(t, "info", file.Info(), Info{BlockBytes: testBlockBytes, Blocks: 8, ReadOnly: true})
	u, data := newUser(t, file, poller.Config{}), filled(0, 1)
	equal(t, "write when read-only", u.do(OpWrite, 7, data), nvme.NamespaceWriteProtected)
	equal(t, "read", u.do(OpRead, 7, data), nvme.Success)
	equal(t, "data", data[0], 9)

	must(t, os.Truncate(path, 0))
	equal(t, "read of a truncated file", u.do(OpRead, 7, data), nvme.UnrecoveredReadError)
}

func TestDeallocationFreesSpace(t *testing.T) {
	file := newTestFile(t)
	if !file.Info().Deallocate {
		t.Skip("the file system has no holes")
	}
	u := newUser(t, file, poller.Config{})
	used := func() int64 {
		equal(t, "flush", u.do(OpFlush, 0, nil), nvme.Success)
		var status unix.Stat_t
		must(t, unix.Fstat(file.fd, &status))
		return status.Blocks
	}
	data := make([]byte, MaxTransferBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	u.do(OpWrite, 0, data)
	before := used()
	u.do(OpDeallocate, 0, data)
	if after := used(); after >= before {
		t.Errorf("the file went from %d sectors to %d", before, after)
	}
}

func TestSlowSyncHoldsUpOnlyWhatNeedsIt(t *testing.T) {
	file := newTestFile(t)
	var syncs atomic.Int32
	gate := make(chan struct{})
	file.sync = func(int) error {
		syncs.Add(1)
		<-gate
		return nil
	}
	u := newUser(t, file, poller.Config{})
	flush := u.submit(newCall(OpFlush, 0, nil))
	for syncs.Load() == 0 {
		runtime.Gosched()
	}
	durable := newCall(OpWrite, 0, filled(1, 1))
	durable.FUA = true
	u.submit(durable)
	hole := u.submit(newCall(OpWriteZeroes, 8, filled(0, 8)))
	u.channel.Cancel(&hole.Request)
	equal(t, "cancelled hole", u.wait(hole), nvme.AbortRequested)
	equal(t, "plain write", u.do(OpWrite, 8, filled(2, 8)), nvme.Success)
	equal(t, "completions before the sync", flush.done+durable.done, 0)

	close(gate)
	equal(t, "flush", u.wait(flush), nvme.Success)
	equal(t, "FUA write", u.wait(durable), nvme.Success)
	equal(t, "syncs (the first began too early for the FUA write)", syncs.Load(), 2)
	data := filled(0, 8)
	u.do(OpRead, 8, data)
	equal(t, "the write outlived the cancelled hole", bytes.Equal(data, filled(2, 8)), true)
}

func TestFailedSyncIsNeverForgotten(t *testing.T) {
	file := newTestFile(t)
	failure := error(unix.EIO)
	file.sync = func(int) (err error) {
		err, failure = failure, nil
		return err
	}
	u := newUser(t, file, poller.Config{})
	equal(t, "first flush", u.do(OpFlush, 0, nil), nvme.WriteFault)
	equal(t, "second flush", u.do(OpFlush, 0, nil), nvme.WriteFault)
	equal(t, "Close", file.Close(t.Context()) != nil, true)
}

func TestFileWaitsForABuffer(t *testing.T) {
	u := newUser(t, newTestFile(t), poller.Config{PoolBytes: accel.MaxBufferBytes})
	pool := u.poller.Accel().Pool()
	everything := pool.Get(accel.MaxBufferBytes)
	cancelled, write := u.submit(newCall(OpWrite, 0, filled(1, 1))), u.submit(newCall(OpWrite, 1, filled(1, 1)))
	u.poller.Turn()
	equal(t, "completions with no buffer", cancelled.done+write.done, 0)
	u.channel.Cancel(&cancelled.Request)
	pool.Put(everything)
	equal(t, "cancelled write", u.wait(cancelled), nvme.AbortRequested)
	equal(t, "write", u.wait(write), nvme.Success)
	equal(t, "bytes of buffers in use", pool.Stats().UsedBytes, 0)
}

func TestRestrict(t *testing.T) {
	memory := newTestMemory(t)
	copy(memory.Bytes(), filled(1, 1))
	readOnly, opaque := Restrict(memory, Restrictions{ReadOnly: true}), Restrict(memory, Restrictions{NoDeallocate: true})
	equal(t, "ReadOnly", readOnly.Info().ReadOnly, true)
	equal(t, "Deallocate", opaque.Info().Deallocate, false)

	equal(t, "hidden deallocation", newUser(t, opaque, poller.Config{}).do(OpDeallocate, 0, filled(0, 1)), nvme.Success)
	u, data := newUser(t, readOnly, poller.Config{}), filled(2, 1)
	for _, op := range []Op{OpWrite, OpWriteZeroes, OpDeallocate} {
		equal(t, "change", u.do(op, 0, data), nvme.NamespaceWriteProtected)
	}
	equal(t, "read", u.do(OpRead, 0, data), nvme.Success)
	equal(t, "data", data[0], 1)
}
