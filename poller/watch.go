package poller

import (
	"fmt"
	"math"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Ready is a set of conditions on a descriptor.
type Ready uint32

// The conditions. Broken is reported whether or not it was asked for.
const (
	Readable Ready = unix.EPOLLIN
	Writable Ready = unix.EPOLLOUT
	Broken   Ready = unix.EPOLLERR | unix.EPOLLHUP
)

// Watch is a poller's interest in one descriptor.
type Watch struct {
	events *events
	handle func(Ready)
	fd     int32
	serial int32 // tells this watch's events from those of an earlier user of fd
	want   Ready
}

// Watch calls handle in every turn in which the non-blocking descriptor fd meets one of the wanted conditions.
func (p *Poller) Watch(fd int, want Ready, handle func(Ready)) (*Watch, error) {
	e := &p.events
	e.serial++
	w := &Watch{events: e, handle: handle, fd: int32(fd), serial: e.serial, want: want}
	if err := w.control(unix.EPOLL_CTL_ADD); err != nil {
		return nil, fmt.Errorf("watch descriptor: %w", err)
	}
	if missing := fd + 1 - len(e.watches); missing > 0 {
		e.watches = append(e.watches, make([]*Watch, missing)...)
	}
	e.watches[fd] = w
	return w, nil
}

// Want changes the conditions. It is free if they stay the same.
func (w *Watch) Want(want Ready) {
	if want != w.want && w.events.watches[w.fd] == w {
		w.want = want
		_ = w.control(unix.EPOLL_CTL_MOD) // It cannot fail for a descriptor that is watched.
	}
}

// Stop ends the watch. Call it before closing the descriptor.
func (w *Watch) Stop() {
	if w.events.watches[w.fd] == w {
		w.events.watches[w.fd] = nil
		_ = w.control(unix.EPOLL_CTL_DEL) // It fails only if the poller has stopped.
	}
}

func (w *Watch) control(op int) error {
	event := unix.EpollEvent{Events: uint32(w.want), Fd: w.fd, Pad: w.serial}
	return unix.EpollCtl(w.events.epoll, op, int(w.fd), &event)
}

// events is an epoll instance, with an eventfd to interrupt a wait on it.
type events struct {
	epoll   int
	watches []*Watch // by descriptor
	serial  int32
	ready   [64]unix.EpollEvent
	waiting int // entries of ready that a wait filled, for the next dispatch

	wakeMu sync.Mutex // keeps a late interrupt off a reused descriptor
	wakeFD int
}

func (e *events) open() (err error) {
	if e.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return fmt.Errorf("create epoll instance: %w", err)
	}
	if e.wakeFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err == nil {
		// Edge-triggered, so the counter never needs reading.
		event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(e.wakeFD)}
		err = unix.EpollCtl(e.epoll, unix.EPOLL_CTL_ADD, e.wakeFD, &event)
	}
	if err != nil {
		e.close()
		return fmt.Errorf("create wake-up eventfd: %w", err)
	}
	return nil
}

func (e *events) close() {
	e.wakeMu.Lock()
	defer e.wakeMu.Unlock()
	_ = unix.Close(e.epoll)
	_ = unix.Close(e.wakeFD)
	e.epoll, e.wakeFD = -1, -1
}

func (e *events) interrupt() {
	e.wakeMu.Lock()
	defer e.wakeMu.Unlock()
	one := [8]byte{1}
	_, _ = unix.Write(e.wakeFD, one[:]) // It fails only if the poller has stopped.
}

// wait blocks until a descriptor is ready or timeout has passed. A negative timeout never passes.
func (e *events) wait(timeout time.Duration) {
	milliseconds := -1
	if timeout >= time.Millisecond {
		milliseconds = int(min(timeout.Milliseconds(), math.MaxInt32))
	} else if timeout >= 0 { // epoll_wait cannot time less than a millisecond.
		fds := [1]unix.PollFd{{Fd: int32(e.epoll), Events: unix.POLLIN}}
		limit := unix.NsecToTimespec(int64(timeout))
		_, _ = unix.Ppoll(fds[:], &limit, nil) // A signal only ends the sleep early.
		return
	}
	n, _ := unix.EpollWait(e.epoll, e.ready[:], milliseconds)
	e.waiting = max(n, 0)
}

func (e *events) dispatch() (handled int) {
	n := e.waiting
	e.waiting = 0
	if n == 0 && len(e.watches) > 0 {
		// This call cannot block, so the Go scheduler need not hear of it.
		count, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT,
			uintptr(e.epoll), uintptr(unsafe.Pointer(&e.ready[0])), uintptr(len(e.ready)), 0, 0, 0)
		if errno == 0 {
			n = int(count)
		}
	}
	for i := range n {
		event := &e.ready[i]
		if int(event.Fd) >= len(e.watches) {
			continue
		}
		if w := e.watches[event.Fd]; w != nil && w.serial == event.Pad {
			w.handle(Ready(event.Events))
			handled++
		}
	}
	return handled
}
