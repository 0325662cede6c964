package poller

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// signaller signals eventfds for one poller, without ever blocking.
//
// A plain write could block: the host shares the open file, so it can clear
// O_NONBLOCK and fill the counter. The kernel never blocks when it signals an
// eventfd for a finished asynchronous I/O. So each signal is an asynchronous
// read of no bytes, which names the eventfd for its completion.
type signaller struct {
	opening sync.Once
	err     error

	context uintptr // zero without asynchronous I/O
	empty   int
	unread  int // events

	batching bool // a job that has BatchSignals is running
	pending  int  // requests
	requests [signalBatch]aioRequest
	pointers [signalBatch]*aioRequest
	events   [aioEvents][4]uint64
}

const (
	// signalBatch is the most signals in one system call, and so bounds how long the first waits for the last.
	signalBatch       = 16
	aioEvents         = 4 * signalBatch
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

// PrepareSignals gives the poller its asynchronous I/O context, unless it has tried before. Start calls it.
// It may block, so no poller may call it. Without the context, Signal checks an eventfd's counter and
// then writes to it, and a host that fills the counter between the two blocks the poller.
func (p *Poller) PrepareSignals() error {
	s := &p.signaller
	s.opening.Do(func() { s.err = s.open() })
	return s.err
}

func (s *signaller) open() (err error) {
	for i := range s.requests {
		s.pointers[i] = &s.requests[i]
	}
	if s.empty, err = unix.MemfdCreate("npid-empty", unix.MFD_CLOEXEC); err != nil {
		return fmt.Errorf("memfd_create: %w", err)
	}
	_, _ = unix.FcntlInt(uintptr(s.empty), unix.F_SETFL, unix.O_NOATIME) // It only spares each read a look at the clock.
	if _, _, errno := unix.Syscall(unix.SYS_IO_SETUP, aioEvents, uintptr(unsafe.Pointer(&s.context)), 0); errno != 0 {
		_ = unix.Close(s.empty)
		return fmt.Errorf("io_setup: %w", errno)
	}
	return nil
}

// Signal adds one to an eventfd that a host shares, such as an interrupt's. See PrepareSignals.
// It does so at once, except within a job that has BatchSignals.
func (p *Poller) Signal(eventFD int) {
	s := &p.signaller
	if s.context == 0 {
		writeIfRoom(eventFD)
		return
	}
	s.requests[s.pending] = aioRequest{fd: uint32(s.empty), flags: aioReportsEventFD, eventFD: uint32(eventFD)}
	if s.pending++; !s.batching || s.pending == signalBatch {
		s.submit()
	}
}

// FlushSignals sends the signals that wait in a batch, and has the rest of this job's sent at once. A job that has
// BatchSignals calls it before any step that lets an eventfd be closed, since the number could become another host's.
func (p *Poller) FlushSignals() {
	s := &p.signaller
	if s.batching = false; s.pending > 0 {
		s.submit()
	}
}

func (s *signaller) submit() {
	if s.unread+s.pending > aioEvents {
		n, _, errno := unix.RawSyscall6(unix.SYS_IO_GETEVENTS, s.context, 0, aioEvents, uintptr(unsafe.Pointer(&s.events)), 0, 0)
		if errno == 0 {
			s.unread -= int(n)
		}
	}
	// The kernel stops at a request that it refuses, and says why only if that is the first.
	for rest := s.pointers[:s.pending]; len(rest) > 0; {
		n, _, errno := unix.RawSyscall(unix.SYS_IO_SUBMIT, s.context, uintptr(len(rest)), uintptr(unsafe.Pointer(&rest[0])))
		if errno == 0 {
			s.unread += int(n)
			rest = rest[n:]
			continue
		}
		if errno != unix.EINVAL { // That one means it is no eventfd.
			writeIfRoom(int(rest[0].eventFD))
		}
		rest = rest[1:]
	}
	s.pending = 0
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
	s.opening.Do(func() {}) // Nobody may open it from now on.
	if s.context != 0 {
		_ = unix.Close(s.empty)
		go unix.Syscall(unix.SYS_IO_DESTROY, s.context, 0, 0) //nolint:errcheck // It cannot fail, but it is slow.
	}
}
