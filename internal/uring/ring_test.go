package uring

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRing(t *testing.T, flags uint32) *Ring {
	t.Helper()
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	r, err := New(4, flags)
	for _, refusal := range []error{unix.ENOSYS, unix.EPERM, unix.EACCES, unix.EINVAL} {
		if errors.Is(err, refusal) {
			t.Skip("io_uring is forbidden or too old here:", err)
		}
	}
	must(t, err)
	t.Cleanup(r.Close)
	return r
}

func next(t *testing.T, r *Ring) Completion {
	for {
		if c, ok := r.Pop(); ok {
			return c
		}
		must(t, r.Enter(Forever))
	}
}

func TestLayouts(t *testing.T) {
	var r Request
	var p setupParams
	got := [...]uintptr{
		unsafe.Sizeof(r), unsafe.Offsetof(r.id), unsafe.Offsetof(r.payload), unsafe.Sizeof(Completion{}),
		unsafe.Sizeof(p), unsafe.Offsetof(p.sq), unsafe.Offsetof(p.cq), unsafe.Sizeof(waitArgument{}),
	}
	if want := [...]uintptr{128, 32, 48, 16, 120, 40, 80, 24}; got != want {
		t.Errorf("sizes and offsets are %v, want %v", got, want)
	}
}

func TestWritesAFileAcrossManyWraps(t *testing.T) {
	const opWrite, pieces = 23, 100
	for _, flags := range []uint32{0, Deferred} {
		r := newRing(t, flags)
		file, err := os.Create(filepath.Join(t.TempDir(), "file"))
		must(t, err)
		defer file.Close()
		data, err := unix.Mmap(-1, 0, pieces, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		must(t, err)
		seen := map[uint64]bool{}
		for first := uint64(0); first < pieces; first += 4 {
			for i := first; i < first+4; i++ {
				data[i] = byte(i + 1)
				r.Push(Request{opcode: opWrite, fd: int32(file.Fd()), offset: i, address: uint64(uintptr(unsafe.Pointer(&data[i]))), length: 1, id: i})
			}
			for range 4 {
				c := next(t, r)
				if c.Result != 1 || seen[c.ID] || !c.Last() {
					t.Fatalf("completion %+v", c)
				}
				seen[c.ID] = true
			}
		}
		if stored, _ := os.ReadFile(file.Name()); !bytes.Equal(stored, data) {
			t.Errorf("the file holds %x", stored)
		}
		must(t, unix.Munmap(data))

		r.Push(Command(7, int(file.Fd()), 1, uint64(0)))
		if c := next(t, r); c.ID != 7 || c.Err() == nil {
			t.Errorf("a file answered a driver's command with %+v", c)
		}
	}
}

func TestWatchReportsEachEventWithoutAllocating(t *testing.T) {
	r := newRing(t, Deferred)
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	must(t, err)
	defer unix.Close(fd)
	r.Push(Watch(9, fd))
	one := []byte{1, 0, 0, 0, 0, 0, 0, 0}
	allocations := testing.AllocsPerRun(20, func() {
		must(t, r.Enter(time.Millisecond))
		if _, ok := r.Pop(); ok {
			t.Fatal("a completion came without an event")
		}
		_, err := unix.Write(fd, one)
		must(t, err)
		if c := next(t, r); c.ID != 9 || c.Last() {
			t.Fatal("the watch has ended, with", c.Result)
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations for each event", allocations)
	}
}
