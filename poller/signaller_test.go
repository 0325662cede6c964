package poller

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestSignalCountsAndNeverBlocks(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, prepared := range []bool{false, true} {
		p, err := New(Config{})
		must(err)
		if prepared && p.PrepareSignals() != nil {
			t.Log("this kernel has no asynchronous I/O")
		}
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		must(err)
		const signals = 3 * aioEvents
		for range signals {
			p.Signal(fd)
		}
		var count [8]byte
		_, err = unix.Read(fd, count[:])
		must(err)
		if got := binary.NativeEndian.Uint64(count[:]); got != signals {
			t.Errorf("prepared %t: the count is %d, want %d", prepared, got, signals)
		}

		_, err = unix.Write(fd, binary.NativeEndian.AppendUint64(nil, math.MaxUint64-1))
		must(err)
		p.Signal(fd) // A write to this full, blocking eventfd would never return.
		p.Close()
		must(unix.Close(fd))
	}
}

// signalRig is a poller that is driven by hand, with eventfds.
type signalRig struct {
	*testing.T
	*Poller
}

func newSignalRig(t *testing.T) signalRig {
	p, err := New(Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	if err := p.PrepareSignals(); err != nil {
		t.Log("signals are not batched:", err)
	}
	return signalRig{t, p}
}

func (r signalRig) eventFD() int {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		r.Fatal(err)
	}
	r.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func (r signalRig) deferBatched(run func()) { r.Defer(&Job{Run: run, BatchSignals: true}) }

// expect reads an eventfd, which clears it.
func (r signalRig) expect(when string, fd int, want uint64) {
	r.Helper()
	var count [8]byte
	_, _ = unix.Read(fd, count[:]) // It fails if the count is zero.
	if got := binary.NativeEndian.Uint64(count[:]); got != want {
		r.Errorf("%s: the count is %d, want %d", when, got, want)
	}
}

func TestBatchedSignalsWaitOnlyForJobsOfTheirKind(t *testing.T) {
	r := newSignalRig(t)
	fd := r.eventFD()
	r.deferBatched(func() { r.Signal(fd) })
	r.deferBatched(func() {
		if r.signaller.context != 0 {
			r.expect("within the batch", fd, 0)
		}
		r.Signal(fd)
	})
	r.Defer(&Job{Run: func() {
		r.expect("before another kind of job", fd, 2)
		r.Signal(fd)
		r.expect("within another kind of job", fd, 1)
	}})
	r.deferBatched(func() {
		r.Signal(fd)
		r.FlushSignals()
		r.expect("after a flush", fd, 1)
		r.Signal(fd)
		r.expect("in the rest of a job that has flushed", fd, 1)
	})
	r.deferBatched(func() { r.Signal(fd) })
	r.Turn()
	r.expect("after the turn", fd, 1)
	r.Signal(fd)
	r.expect("outside a job", fd, 1)
}

func TestOneHostsEventFDCostsNoOtherItsSignal(t *testing.T) {
	r := newSignalRig(t)
	full := r.eventFD()
	if _, err := unix.Write(full, binary.NativeEndian.AppendUint64(nil, math.MaxUint64-1)); err != nil {
		t.Fatal(err)
	}
	if err := unix.SetNonblock(full, false); err != nil {
		t.Fatal(err)
	}
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer null.Close()
	const notOpen = math.MaxInt32
	bad := []int{full, int(null.Fd()), notOpen}

	healthy := make([]int, 2*aioEvents+1)
	for i := range healthy {
		healthy[i] = r.eventFD()
		r.deferBatched(func() {
			for _, fd := range bad[:i%(len(bad)+1)] { // So that each comes at many places in a batch.
				r.Signal(fd)
			}
			r.Signal(healthy[i])
		})
	}
	r.Turn()
	for i, fd := range healthy {
		r.expect(fmt.Sprint("eventfd ", i), fd, 1)
	}
}
