// Package faulttest gives tests memory that can vanish, as a host's does when it truncates the file behind it.
package faulttest

import (
	"os"
	"runtime/debug"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Memory is a shared mapping of a file.
type Memory struct {
	Bytes []byte
	fd    int
}

// Map returns size bytes of zeroes, which last as long as the test.
func Map(t testing.TB, size int) *Memory {
	t.Helper()
	fd, err := unix.MemfdCreate("faulttest", unix.MFD_CLOEXEC)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Close(fd)) })
	must(t, unix.Ftruncate(fd, int64(size)))
	data, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(data)) })
	return &Memory{Bytes: data, fd: fd}
}

// Truncate makes every access from offset on fault. offset is a multiple of the page size.
// The signal is SIGBUS or, unless BusErrorsHaveAddresses, SIGSEGV.
func (m *Memory) Truncate(t testing.TB, offset int) {
	t.Helper()
	if BusErrorsHaveAddresses(t) {
		must(t, unix.Ftruncate(m.fd, int64(offset)))
	} else {
		must(t, unix.Mprotect(m.Bytes[offset:], unix.PROT_NONE))
	}
}

// BusErrorsHaveAddresses is true on a real kernel. qemu-user leaves the address
// out of an arm64 SIGBUS, which then looks like a nil dereference and cannot be contained.
func BusErrorsHaveAddresses(t testing.TB) bool {
	t.Helper()
	m := Map(t, os.Getpagesize())
	must(t, unix.Ftruncate(m.fd, 0))
	return Address(func() { m.Bytes[0] = 1 }) == uintptr(unsafe.Pointer(&m.Bytes[0]))
}

// Address returns where access faults, or zero.
func Address(access func()) (address uintptr) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if fault, ok := recover().(interface{ Addr() uintptr }); ok {
			address = fault.Addr()
		}
	}()
	access()
	return 0
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
