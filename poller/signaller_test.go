package poller

import (
	"encoding/binary"
	"math"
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
