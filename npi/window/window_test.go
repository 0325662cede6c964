package window_test

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/faulttest"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/internal/windowfile"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/npi/window"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

var must = hosttest.Must

func start(t testing.TB) *hosttest.Drive {
	return hosttest.Start(t, hosttest.Config{Way: hosttest.Window})
}

func verify(t testing.TB, c *host.Controller) {
	t.Helper()
	_, err := workload.Verify(t.Context(), c, workload.VerifyOptions{Commands: 20, Depth: 2, MaxIOBytes: 4096})
	must(t, err)
}

// controlOf maps a host's window a second time.
func controlOf(t testing.TB, c *host.Controller) *windowfile.Control {
	_, file := c.Memory()
	mapping, err := unix.Mmap(int(file.Fd()), 0, windowfile.ControlBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mapping) })
	return windowfile.At(mapping)
}

func overwrite(t *testing.T, path string, offset int64, data string) {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	must(t, err)
	defer file.Close()
	_, err = file.WriteAt([]byte(data), offset)
	must(t, err)
}

func TestNobodyElseCanOpenAHostsMemory(t *testing.T) {
	drive := start(t)
	offered, err := os.Stat(drive.Path)
	must(t, err)
	if mode := offered.Mode().Perm(); mode != 0o600 && mode != 0o660 {
		t.Errorf("the window's mode is %v", mode)
	}
	drive.Open()
	if taken, err := os.Stat(drive.Path); err != nil || os.SameFile(offered, taken) || taken.Size() > nvme.PageBytes {
		t.Errorf("the path still leads to the memory (%v)", err)
	}
	if _, err := host.Open(t.Context(), drive.Path, host.Options{}); !errors.Is(err, host.ErrWindowBusy) {
		t.Errorf("a second host got %v", err)
	}
}

func TestAFormerHostCannotReachTheNext(t *testing.T) {
	drive := start(t)
	first := drive.Open()
	kept := controlOf(t, first)
	first.Abandon()
	second := drive.Open()
	if kept.Header.State.Load() != windowfile.StateRevoked {
		t.Error("the old window is not revoked")
	}
	for i := range kept.Doorbells {
		kept.Doorbells[i] = 0xff
	}
	verify(t, second)
}

// awaitSleep returns once the poller has parked every queue, and sleeps until it is woken.
func awaitSleep(t *testing.T, drive *hosttest.Drive) {
	p := drive.Pollers[0]
	sleeps := func() (n uint64) {
		p.Call(func() { n = p.Stats().Sleeps })
		return n
	}
	// A poller that sleeps until woken has slept once when the second look wakes it.
	hosttest.Eventually(t, "the poller sleeps soundly", func() bool {
		before := sleeps()
		time.Sleep(50 * time.Millisecond)
		return sleeps() == before+1
	})
}

func TestAnIdleHostCostsThePollerNothing(t *testing.T) {
	drive := start(t)
	c := drive.Open()
	_, err := c.NewQueue(t.Context(), 8)
	must(t, err)
	awaitSleep(t, drive)
	verify(t, c)
}

// The driver's short sleeps would hide a missing wake-up.
func TestTheDaemonWakesASleepingHost(t *testing.T) {
	c := start(t).Open(func(o *host.Options) { o.Poll = true })
	control := controlOf(t, c)
	signal := &control.Interrupts[0]
	signal.Waiting.Store(1)
	_, err := c.SMART(t.Context())
	must(t, err)
	hosttest.Eventually(t, "the daemon takes the flag, as it does when it wakes a host", func() bool { return signal.Waiting.Load() == 0 })
}

func TestADamagedOfferIsReplaced(t *testing.T) {
	damages := []func(path string){
		func(path string) { must(t, os.Truncate(path, 1<<20)) },
		func(path string) { overwrite(t, path, 0, strings.Repeat("garbage", 20)) },
	}
	if faulttest.BusErrorsHaveAddresses(t) {
		damages = append(damages, func(path string) { must(t, os.Truncate(path, 0)) })
	}
	for _, damage := range damages {
		drive := start(t)
		damage(drive.Path)
		verify(t, drive.Open())
	}
}

func TestAHostThatRingsAfterTruncatingTheWindowIsDropped(t *testing.T) {
	if !faulttest.BusErrorsHaveAddresses(t) {
		return
	}
	drive := start(t)
	bell, err := os.OpenFile(drive.Path+windowfile.BellSuffix, os.O_WRONLY, 0)
	must(t, err)
	defer bell.Close()
	must(t, os.Truncate(drive.Path, 0))
	_, err = bell.Write([]byte{windowfile.BellRequest})
	must(t, err)
	hosttest.Eventually(t, "a new window is offered", func() bool {
		offered, err := os.Stat(drive.Path)
		return err == nil && offered.Size() > windowfile.ControlBytes
	})
	verify(t, drive.Open())
}

func TestTheDriverRefusesAnotherVersion(t *testing.T) {
	drive := start(t)
	overwrite(t, drive.Path, 8, "\x02")
	if _, err := host.Open(t.Context(), drive.Path, host.Options{}); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got %v", err)
	}
}

func TestHostsLeaveNothingBehind(t *testing.T) {
	drive := start(t)
	count := func(pattern string) int {
		names, err := filepath.Glob(pattern)
		must(t, err)
		return len(names)
	}
	drive.Open().Abandon()
	descriptors := count("/proc/self/fd/*")
	for range 20 {
		drive.Open().Abandon()
	}
	drive.Close()
	if now := count("/proc/self/fd/*"); now > descriptors || count(drive.Dir+"/*") != 0 || drive.Store.Len() != 0 {
		t.Errorf("%d descriptors became %d; %d files and %d stored remain", descriptors, now, count(drive.Dir+"/*"), drive.Store.Len())
	}
}

// swallowBell takes a message off the bell, as a daemon would that died before acting on it.
func swallowBell(t *testing.T, drive *hosttest.Drive) {
	bell, err := unix.Open(drive.Path+windowfile.BellSuffix, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(bell)
	hosttest.Eventually(t, "the host rings", func() bool {
		n, _ := unix.Read(bell, make([]byte, 4096))
		return n > 0
	})
}

func TestASuccessorMakesUpForLostMessages(t *testing.T) {
	drive := start(t)
	c := drive.Open()
	q, err := c.NewQueue(t.Context(), 8)
	must(t, err)
	for _, act := range []func() error{
		func() error {
			_, err := q.Do(t.Context(), nvme.Command{Opcode: nvme.OpFlush, NSID: 1}, host.Buffer{})
			return err
		},
		func() error { return c.Enable(t.Context()) },
	} {
		awaitSleep(t, drive) // A host does not ring for a queue that is awake.
		drive.Suspend(t.Context())
		result := make(chan error, 1)
		go func() { result <- act() }()
		swallowBell(t, drive)
		drive.Resume()
		must(t, <-result)
	}
}

func TestRepeatingAnEnableIsHarmless(t *testing.T) {
	drive := start(t)
	c := drive.Open()
	control := controlOf(t, c)
	drive.Suspend(t.Context())
	control.Done.Count.Add(^uint32(0)) // The last request, which wrote CC, now looks unacknowledged.
	drive.Resume()
	verify(t, c)
	hosttest.Eventually(t, "it is acknowledged", func() bool { return control.Done.Count.Load() == control.Request.Sequence.Load() })
}

func TestAHostIsToldWhenItsWindowIsLost(t *testing.T) {
	for name, lose := range map[string]func(*hosttest.Drive){
		"the window":      func(d *hosttest.Drive) { d.Store.Remove(d.Name + ".window") },
		"the state block": func(d *hosttest.Drive) { d.Store.Remove(d.Name + ".state") },
		"the whole store": func(d *hosttest.Drive) { d.Store.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			drive := start(t)
			c := drive.Open()
			drive.Suspend(t.Context())
			lose(drive)
			drive.Resume()
			if _, err := c.SMART(t.Context()); !errors.Is(err, host.ErrWindowClosed) {
				t.Errorf("got %v", err)
			}
			verify(t, drive.Open())
		})
	}
}

func TestNobodyServesTheWindowOfADeadDaemon(t *testing.T) {
	drive := start(t)
	drive.Suspend(t.Context())
	drive.Store.Close()
	if _, err := host.Open(t.Context(), drive.Path, host.Options{}); !errors.Is(err, host.ErrWindowClosed) {
		t.Errorf("got %v", err)
	}
}

func TestAHostThatComesDuringARestartWaits(t *testing.T) {
	drive := start(t)
	drive.Suspend(t.Context())
	var c *host.Controller
	opened := make(chan error)
	go func() {
		var err error
		c, err = host.Open(context.Background(), drive.Path, host.Options{Timeout: hosttest.Patience})
		opened <- err
	}()
	swallowBell(t, drive)
	drive.Resume()
	must(t, <-opened)
	defer c.Abandon()
	verify(t, c)
}

// deathWatch is a store that checks, at each change, what a host would find if the process died there.
type deathWatch struct {
	handover.Store
	t      *testing.T
	bell   string
	inodes map[string]uint64
	checks atomic.Int32
}

func (w *deathWatch) Put(name string, fd int) error {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	w.change(name, stat.Ino)
	return err
}

func (w *deathWatch) Remove(name string) { w.change(name, 0) }

func (w *deathWatch) change(name string, inode uint64) {
	if !strings.Contains(name, "-bell") {
		return
	}
	w.check()
	w.inodes[name] = inode
	w.check()
}

func (w *deathWatch) check() {
	var atPath unix.Stat_t
	if unix.Stat(w.bell, &atPath) == nil {
		if w.checks.Add(1); !slices.Contains(slices.Collect(maps.Values(w.inodes)), atPath.Ino) {
			w.t.Error("the bell at the path is not stored, so a host would give up")
		}
	}
}

func TestTheBellOutlivesACrashBetweenTwoHosts(t *testing.T) {
	path := filepath.Join(hosttest.TempDir(t), "window")
	store := &deathWatch{Store: handover.None, t: t, bell: path + windowfile.BellSuffix, inodes: map[string]uint64{}}
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: "nqn.2026-01.org.example:empty"})
	must(t, err)
	function, err := npi.NewFunction(npi.Config{Name: "pf0vf0", Subsystem: subsystem, Pollers: pollertest.Start(t, 1), Store: store})
	must(t, err)
	server, err := window.Serve(function, path, window.Options{MemoryBytes: 1 << 20})
	must(t, err)
	for range 3 {
		c, err := host.Open(t.Context(), path, host.Options{})
		must(t, err)
		c.Abandon()
	}
	must(t, server.Suspend(t.Context()))
	if store.check(); store.checks.Load() < 4 {
		t.Error("the bell was never replaced")
	}
}

// FuzzRequests sends any requests to a running controller. Each must be acknowledged, and the next host served.
func FuzzRequests(f *testing.F) {
	type request struct {
		Operation, Size uint8
		Offset          uint16
		Value           uint64
	}
	const requestBytes = 12
	f.Add(nvme.Marshal([]request{{1, 4, nvme.RegCC, 0}, {1, 8, nvme.RegASQ, 1 << 63}, {1, 4, nvme.RegCC, 0x460001}, {2, 0, 0, 0}}))
	f.Add(nvme.Marshal([]request{{1, 8, 0xffc, 1}, {1, 255, 0, 0}, {9, 4, nvme.RegCC, 0}, {1, 4, nvme.RegCC, 0xffffffff}}))
	f.Fuzz(func(t *testing.T, input []byte) {
		requests := make([]request, min(len(input)/requestBytes, 32))
		must(t, nvme.Unmarshal(input, requests))
		drive := start(t)
		c := drive.Open()
		control := controlOf(t, c)
		bell, err := os.OpenFile(drive.Path+windowfile.BellSuffix, os.O_WRONLY, 0)
		must(t, err)
		for _, r := range requests {
			control.Request.Operation.Store(uint32(r.Operation))
			control.Request.Size.Store(uint32(r.Size))
			control.Request.Offset.Store(uint32(int16(r.Offset)))
			control.Request.Value.Store(r.Value)
			sequence := control.Request.Sequence.Add(1)
			_, err := bell.Write([]byte{byte(r.Value), windowfile.BellRequest})
			must(t, err)
			hosttest.Eventually(t, "the request is acknowledged", func() bool { return control.Done.Await(sequence-1, time.Second) == sequence })
		}
		must(t, bell.Close())
		c.Abandon()
		drive.Open()
	})
}
