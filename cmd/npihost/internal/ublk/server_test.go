package ublk

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
)

const failed = -int32(unix.EIO)

// fixture is a server between a fake kernel and a real controller.
type fixture struct {
	*hosttest.Drive
	t      *testing.T
	kernel *fakeKernel
	server *server
}

func newFixture(t *testing.T, config hosttest.Config) *fixture {
	f := &fixture{Drive: hosttest.Start(t, config), t: t, kernel: &fakeKernel{}}
	f.server = newServer(f.kernel, Config{
		Device: f.Dir, Options: config.Way.Options, Links: t.TempDir(),
		Changed: func(uuid.UUID, string, bool) {}, Ready: func() {}, Warn: func(err error) { t.Log(err) },
	})
	return f
}

func (f *fixture) run() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	f.AwaitVacancy()
	go func() { done <- f.server.run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			f.t.Error(err)
		}
	})
	f.t.Cleanup(stop)
	return stop
}

// runDoomed starts a session over vfio-user. kill ends it with no word to the controller, and leaves the disks.
func (f *fixture) runDoomed() (kill func()) {
	c, done := f.Open(), make(chan error)
	go func() { done <- f.server.runSession(context.Background(), c) }()
	return func() {
		c.VFIO().Close()
		<-done
	}
}

func (f *fixture) disk(volume uuid.UUID) (device *fakeDevice) {
	f.t.Helper()
	hosttest.Eventually(f.t, "the volume has a live disk and a link to it", func() bool {
		target, _ := os.Readlink(f.server.links.path(volume))
		f.kernel.locked(func() {
			for _, d := range f.kernel.devices {
				if d != nil && d.info.state == stateLive && diskPath(d.info.id) == target {
					device = d
				}
			}
		})
		return device != nil
	})
	return device
}

func (f *fixture) awaitRemoval(volume uuid.UUID) {
	f.t.Helper()
	hosttest.Eventually(f.t, "the disk and its link have gone", func() bool {
		info, _, _ := f.kernel.find(f.server.mark(volume))
		_, err := os.Lstat(f.server.links.path(volume))
		return info == nil && err != nil
	})
}

func (f *fixture) expect(result <-chan int32, want int32) {
	f.t.Helper()
	select {
	case got := <-result:
		if got != want {
			f.t.Fatalf("the request's result is %d, want %d", got, want)
		}
	case <-time.After(hosttest.Patience):
		f.t.Fatal("the request got no answer")
	}
}

func (f *fixture) expectData(d *fakeDevice, sector uint64, want []byte) {
	f.t.Helper()
	got := filled(0xee, len(want))
	if f.expect(d.submit(opRead, sector, got), int32(len(want))); !bytes.Equal(got, want) {
		f.t.Fatalf("sector %d starts with %x, want %x", sector, got[:4], want[:4])
	}
}

func (f *fixture) awaitHeld() {
	hosttest.Eventually(f.t, "the volume holds a request", func() bool { return f.Gate.Held() > 0 })
}

func filled(value byte, length int) []byte { return bytes.Repeat([]byte{value}, length) }

func TestEveryOperation(t *testing.T) {
	for _, way := range hosttest.Ways {
		t.Run(way.Name, func(t *testing.T) {
			f := newFixture(t, hosttest.Config{Way: way, BlockBytes: 4096})
			stop := f.run()
			d, data := f.disk(f.UUID), filled(1, bufferBytes)
			f.expect(d.submit(opWrite|flagFUA, 8, data), bufferBytes)
			f.expect(d.submit(opFlush, 0, nil), 0)
			f.expect(d.submit(opWriteZeroes, 16, data[:4096]), 0)
			f.expect(d.submit(opDiscard, 1024, data), 0)
			clear(data[4096:8192])
			f.expectData(d, 8, data)
			if g := f.Gate; g.FUAWrites.Load() != 1 || g.Flushes.Load() != 1 || g.Deallocations.Load() != 1 {
				t.Errorf("the volume saw %d FUA writes, %d flushes and %d deallocations", g.FUAWrites.Load(), g.Flushes.Load(), g.Deallocations.Load())
			}
			f.expect(d.submit(opRead, 1, data[:4096]), -int32(unix.EINVAL))
			f.expect(d.submit(opRead, 1<<40, data), failed)
			f.expect(d.submit(18, 0, data), -int32(unix.EOPNOTSUPP))
			stop()
			f.awaitRemoval(f.UUID)

			disk, err := f.Open().OpenDisk(t.Context(), 1)
			hosttest.Must(t, err)
			stored := make([]byte, len(data))
			if hosttest.Must(t, disk.ReadAt(t.Context(), stored, 4096)); !bytes.Equal(stored, data) {
				t.Error("another host reads other data")
			}
		})
	}
}

func TestFollowsTheVolumes(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	f.Change(func(info *bdev.Info) { info.Blocks, info.ReadOnly = 1000, true })
	f.run()
	first := f.disk(f.UUID)
	f.Change(func(info *bdev.Info) { info.Blocks = 2000 })
	hosttest.Eventually(t, "the read-only disk has grown", func() bool {
		_, p, _ := f.kernel.find(f.server.mark(f.UUID))
		return p.sectors == 2000 && p.attributes&attrReadOnly != 0
	})
	f.expect(first.submit(opRead, 1999, make([]byte, 512)), 512)

	for range 17 { // more than the controller has queues
		second := f.Attach(2)
		f.expect(f.disk(second.UUID).submit(opWrite, 0, filled(2, 512)), 512)
		hosttest.Must(t, f.Subsystem.RemoveNamespace(2))
		f.awaitRemoval(second.UUID)
	}
}

func TestWaitsThroughAnOutageButNotForABadBlock(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	f.run()
	d := f.disk(f.UUID)
	f.Gate.Fail(nvme.NamespaceNotReady)
	write := d.submit(opWrite|flagFUA, 0, filled(3, 512))
	hosttest.Eventually(t, "the write has been tried often", func() bool { return f.Gate.FUAWrites.Load() > maxRetries+1 })
	f.Gate.Fail(nvme.Success)
	f.expect(write, 512)
	f.Gate.Fail(nvme.UnrecoveredReadError)
	f.expect(d.submit(opRead, 0, make([]byte, 512)), -int32(unix.ENODATA))
}

func TestSuccessorFinishesAWriteAndTheOldCopyNeverLands(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	kill := f.runDoomed()
	d := f.disk(f.UUID)
	f.Gate.Hold()
	write := d.submit(opWrite|flagFUA, 0, filled(4, 512))
	f.awaitHeld()
	kill()
	f.run()
	hosttest.Eventually(t, "the write has come again", func() bool { return f.Gate.FUAWrites.Load() == 2 && f.Gate.Held() > 0 })
	if held := f.Gate.Held(); held != 1 {
		t.Errorf("%d copies of the write are in flight", held)
	}
	f.Gate.Release()
	f.expect(write, 512)
	f.expectData(d, 0, filled(4, 512))
}

func TestSuccessorGoesByVolumeAndNotByNSID(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	gone := f.Attach(2)
	kill := f.runDoomed()
	kept, stale := f.disk(f.UUID), f.disk(gone.UUID)
	kill()
	write := stale.submit(opWrite|flagFUA, 0, filled(5, 512))
	hosttest.Must(t, f.Subsystem.RemoveNamespace(2))
	other := uuid.New()
	memory, err := bdev.NewMemory(512, 64)
	hosttest.Must(t, err)
	hosttest.Must(t, f.Subsystem.AddNamespace(2, other, memory))
	f.run()
	f.expect(write, failed)
	f.awaitRemoval(gone.UUID)
	f.expectData(f.disk(other), 0, filled(0, 512))
	if f.disk(f.UUID) != kept {
		t.Error("the volume that stayed has another disk")
	}
}

func TestDiskOutlastsTheDevice(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	f.run()
	d := f.disk(f.UUID)
	f.Close()
	write := d.submit(opWrite, 0, filled(6, 512))
	f.Resume()
	f.expect(write, 512)
	f.expectData(d, 0, filled(6, 512))
}

func TestStopWhileTheDeviceIsAwayFailsTheWaitingIO(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	stop := f.run()
	d := f.disk(f.UUID)
	f.Close()
	hosttest.Eventually(t, "the session has ended", func() bool {
		info, _, _ := f.kernel.find(f.server.mark(f.UUID))
		return info.state == stateQuiesced
	})
	write := d.submit(opWrite, 0, filled(7, 512))
	stop()
	f.expect(write, failed)
	f.awaitRemoval(f.UUID)
}

func TestASlowFirstReadHoldsUpNothingElse(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	f.kernel.duringStart = func(d *fakeDevice) { <-d.submit(opRead, 0, make([]byte, 512)) }
	f.Gate.Hold()
	kill := f.runDoomed()
	f.awaitHeld()
	f.expect(f.disk(f.Attach(2).UUID).submit(opWrite, 0, filled(8, 512)), 512)
	kill()
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	f := newFixture(t, hosttest.Config{})
	config := f.server.Config
	config.Device = filepath.Join(f.Dir, "missing")
	if err := newServer(f.kernel, config).run(t.Context()); err == nil {
		t.Error("a device that does not exist was accepted")
	}
	f.run()
	f.disk(f.UUID)
	if err := f.server.run(t.Context()); err == nil || !strings.Contains(err.Error(), "another npihost") {
		t.Errorf("a second server got %v", err)
	}
}

func TestMarkIsFixedForEverySpellingOfADevice(t *testing.T) {
	alias := filepath.Join(t.TempDir(), "alias")
	hosttest.Must(t, os.Symlink("/", alias))
	volume := uuid.MustParse("11111111-2222-4333-8444-555555555555")
	for _, path := range []string{"/absent/pf0vf0", "/absent/pf0vf0/", "/absent/pf0vf0/cntrl", alias + "/absent/pf0vf0/window"} {
		if mark := newServer(nil, Config{Device: path}).mark(volume); mark != 0x67c278a810c25b07 {
			t.Errorf("the mark for %s is %#x", path, mark)
		}
	}
}

// loopPort has a read arrive on tag 0 as soon as the last is answered.
type loopPort struct {
	port
	busy bool
}

func (p *loopPort) commit(int, int32) { p.busy = false }

func (p *loopPort) wait(_ time.Duration, arrived func(int, request)) error {
	if !p.busy {
		p.busy = true
		arrived(0, request{opFlags: opRead, sectors: 8})
	}
	return nil
}

func TestAnIOAllocatesNothing(t *testing.T) {
	c := hosttest.Start(t, hosttest.Config{Way: hosttest.Mapped}).Open()
	ns, err := c.Namespace(t.Context(), 1)
	hosttest.Must(t, err)
	q, err := newQueue(t.Context(), c, ns)
	hosttest.Must(t, err)
	defer unix.Close(q.wakeFD)
	q.port = &loopPort{}
	arrived := q.arrived
	allocations := testing.AllocsPerRun(100, func() {
		hosttest.Must(t, q.turn(false, arrived))
		for q.commands.Outstanding() > 0 {
			host.Yield()
			hosttest.Must(t, q.turn(false, arrived))
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations for each I/O", allocations)
	}
}
