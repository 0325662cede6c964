package vfiouser

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// signaller signals eventfds for one poller, without ever blocking.
//
// A plain write will not do. The client shares the open file, so it can clear
// O_NONBLOCK and fill the counter, and the write would wait until it reads. But
// the kernel never waits when it reports the end of an asynchronous I/O to an
// eventfd. So a signal is an empty read from an empty file, with such a report.
type signaller struct {
	context uintptr // zero where the kernel has no asynchronous I/O
	empty   int
	unread  int // events

	request  aioRequest
	requests [1]*aioRequest
	events   [aioEvents][4]uint64
}

const (
	aioEvents         = 16
	aioReportsEventFD = 1 << 0
)

// aioRequest is the kernel's struct iocb. Its zero opcode is a read.
type aioRequest struct {
	_       [20]byte
	fd      uint32
	_       [32]byte
	flags   uint32
	eventFD uint32
}

// newSignaller returns a usable signaller even with an error. That one checks
// the counter before it writes, which a client could race with.
func newSignaller() (*signaller, error) {
	s := &signaller{}
	s.requests[0] = &s.request
	var err error
	if s.empty, err = unix.MemfdCreate("npid-empty", unix.MFD_CLOEXEC); err != nil {
		return s, err
	}
	if _, _, errno := unix.Syscall(unix.SYS_IO_SETUP, aioEvents, uintptr(unsafe.Pointer(&s.context)), 0); errno != 0 {
		_ = unix.Close(s.empty)
		return s, fmt.Errorf("io_setup: %w", errno)
	}
	return s, nil
}

func (s *signaller) signal(eventFD int) {
	if s.context == 0 {
		writeIfRoom(eventFD)
		return
	}
	if s.unread == aioEvents {
		n, _, errno := unix.RawSyscall6(unix.SYS_IO_GETEVENTS, s.context, 0, aioEvents, uintptr(unsafe.Pointer(&s.events)), 0, 0)
		if errno == 0 {
			s.unread -= int(n)
		}
	}
	s.request = aioRequest{fd: uint32(s.empty), flags: aioReportsEventFD, eventFD: uint32(eventFD)}
	if _, _, errno := unix.RawSyscall(unix.SYS_IO_SUBMIT, s.context, 1, uintptr(unsafe.Pointer(&s.requests))); errno == 0 {
		s.unread++
	} else if errno != unix.EINVAL { // That one means it is no eventfd.
		writeIfRoom(eventFD)
	}
}

func writeIfRoom(eventFD int) {
	fds := [1]unix.PollFd{{Fd: int32(eventFD), Events: unix.POLLOUT}}
	for {
		if _, err := unix.Poll(fds[:], 0); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if fds[0].Revents&unix.POLLOUT != 0 { // A full counter is signalled already.
		one := [8]byte{1}
		_, _ = unix.Write(eventFD, one[:])
	}
}

func (s *signaller) close() {
	if s.context != 0 {
		_ = unix.Close(s.empty)
		go unix.Syscall(unix.SYS_IO_DESTROY, s.context, 0, 0) //nolint:errcheck // It only takes long.
	}
}

func checkEventFDs(fds []int) error {
	for _, fd := range fds {
		// Without /proc the kernel still refuses to signal anything else.
		if kind, err := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd)); err == nil && kind != "anon_inode:[eventfd]" {
			return fmt.Errorf("an interrupt's descriptor is no eventfd: %w", unix.EBADF)
		}
	}
	return nil
}
