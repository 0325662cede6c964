// Package uring is a small io_uring. Its layouts follow Linux's include/uapi/linux/io_uring.h.
//
// A Ring belongs to one goroutine, takes no lock and allocates nothing. The kernel ties a request to the thread that
// submitted it, so lock that goroutine to its thread. Memory that a request names must be mapped or pinned until
// the request completes.
package uring

import (
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Flags for New.
const (
	// Deferred has the kernel finish requests only within Enter, which only the thread that called New may call.
	Deferred = setupSingleIssuer | setupDeferTaskrun

	setupLongEntries  = 1 << 10
	setupSingleIssuer = 1 << 12
	setupDeferTaskrun = 1 << 13
)

const (
	enterGetEvents   = 1 << 0
	enterExtendedArg = 1 << 3

	entriesOffset = 0x10000000
)

// setupParams is struct io_uring_params. The fields of sq and cq are offsets into the rings' mapping.
type setupParams struct {
	sqEntries, cqEntries, flags uint32
	_                           [7]uint32
	sq                          struct {
		head, tail uint32
		_          [4]uint32
		array      uint32
		_          [3]uint32
	}
	cq struct {
		head, tail uint32
		_          [3]uint32
		entries    uint32
		_          [4]uint32
	}
}

// waitArgument is struct io_uring_getevents_arg.
type waitArgument struct {
	_       [2]uint64
	timeout uint64
}

// Ring is a submission queue and its completion queue.
type Ring struct {
	fd             int
	rings, entries []byte

	sq             []Request
	sqHead, sqTail *atomic.Uint32
	pushed         uint32
	cq             []Completion
	cqHead, cqTail *atomic.Uint32

	// The kernel gets these by address, so they must not be on a stack, which can move.
	argument waitArgument
	timeout  unix.Timespec
}

// New makes a ring that takes at least depth requests between calls of Enter. It needs Linux 5.19, or 6.1 for Deferred.
func New(depth int, flags uint32) (*Ring, error) {
	params := setupParams{flags: flags | setupLongEntries}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(depth), uintptr(unsafe.Pointer(&params)), 0)
	if errno != 0 {
		return nil, fmt.Errorf("set up io_uring: %w", errno)
	}
	r := &Ring{fd: int(fd)}
	if err := r.mapQueues(&params); err != nil {
		r.Close()
		return nil, fmt.Errorf("map io_uring: %w", err)
	}
	return r, nil
}

func (r *Ring) mapQueues(p *setupParams) (err error) {
	const access, sharing = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	size := max(p.sq.array+4*p.sqEntries, p.cq.entries+p.cqEntries*uint32(unsafe.Sizeof(Completion{})))
	if r.rings, err = unix.Mmap(r.fd, 0, int(size), access, sharing); err != nil {
		return err
	}
	if r.entries, err = unix.Mmap(r.fd, entriesOffset, int(p.sqEntries)*int(unsafe.Sizeof(Request{})), access, sharing); err != nil {
		return err
	}
	r.sqHead, r.sqTail = at[atomic.Uint32](r.rings, p.sq.head), at[atomic.Uint32](r.rings, p.sq.tail)
	r.cqHead, r.cqTail = at[atomic.Uint32](r.rings, p.cq.head), at[atomic.Uint32](r.rings, p.cq.tail)
	r.sq = unsafe.Slice(at[Request](r.entries, 0), p.sqEntries)
	r.cq = unsafe.Slice(at[Completion](r.rings, p.cq.entries), p.cqEntries)
	order := unsafe.Slice(at[uint32](r.rings, p.sq.array), p.sqEntries)
	for i := range order {
		order[i] = uint32(i)
	}
	return nil
}

func at[T any](memory []byte, offset uint32) *T { return (*T)(unsafe.Pointer(&memory[offset])) }

// Push queues a request for the next Enter. It panics if the ring is full.
func (r *Ring) Push(request Request) {
	size := uint32(len(r.sq))
	if r.pushed-r.sqHead.Load() == size {
		panic("uring: more requests than the ring's depth")
	}
	r.sq[r.pushed&(size-1)] = request
	r.pushed++
}

// Forever is a timeout that does not expire.
const Forever time.Duration = -1

// Enter submits what was pushed, and waits until there is a completion to pop. A signal or the timeout
// also ends the wait, and neither is an error.
func (r *Ring) Enter(timeout time.Duration) error {
	r.sqTail.Store(r.pushed)
	r.argument.timeout = 0
	if timeout != Forever {
		r.timeout = unix.NsecToTimespec(int64(timeout))
		r.argument.timeout = uint64(uintptr(unsafe.Pointer(&r.timeout)))
	}
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(r.pushed-r.sqHead.Load()), 1,
		enterGetEvents|enterExtendedArg, uintptr(unsafe.Pointer(&r.argument)), unsafe.Sizeof(r.argument))
	if errno == 0 || errno == unix.EINTR || errno == unix.ETIME {
		return nil
	}
	return fmt.Errorf("enter io_uring: %w", errno)
}

// Pop takes the next completion, if there is one.
func (r *Ring) Pop() (Completion, bool) {
	head := r.cqHead.Load()
	if head == r.cqTail.Load() {
		return Completion{}, false
	}
	completion := r.cq[head&uint32(len(r.cq)-1)]
	r.cqHead.Store(head + 1)
	return completion, true
}

// Close lets go of the ring. The kernel cancels its requests in the background.
func (r *Ring) Close() {
	// Unmapping what was never mapped is harmless.
	_ = unix.Munmap(r.entries)
	_ = unix.Munmap(r.rings)
	_ = unix.Close(r.fd)
}
