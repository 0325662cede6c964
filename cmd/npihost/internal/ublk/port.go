package ublk

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/uring"
)

var errStopped = errors.New("the kernel has stopped the disk")

// port is the kernel's end of a disk's queue. Only the thread that opened it may use it.
type port interface {
	// commit answers a tag's request with a count of bytes or a negative errno. The next wait delivers the answer.
	commit(tag int, result int32)
	// wait calls arrived for each new request. It may return early with none.
	wait(timeout time.Duration, arrived func(tag int, r request)) error
	// close leaves the unanswered requests to the next server.
	close()
}

// ringPort gives each tag's command the tag as its id. The ids from depth on watch the eventfds.
type ringPort struct {
	ring     *uring.Ring
	fd       int
	requests []byte
	buffers  []byte
	eventFDs []int
}

func (k *linux) open(id uint32, buffers []byte, eventFDs []int) (port, error) {
	// Reclaiming memory for this thread must not wait for the I/O that it serves. Without CAP_SYS_RESOURCE it may.
	_ = unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0)
	// With a deferred ring the kernel touches the buffers only during wait, and so never after they are freed.
	ring, err := uring.New(depth+len(eventFDs), uring.Deferred)
	if err != nil {
		return nil, err
	}
	p := &ringPort{ring: ring, buffers: buffers, eventFDs: eventFDs}
	path := fmt.Sprint("/dev/ublkc", id)
	if p.fd, err = unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
		p.requests, err = unix.Mmap(p.fd, 0, depth*int(unsafe.Sizeof(request{})), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
	}
	if err == nil {
		for tag := range depth {
			p.send(cmdFetch, tag, 0)
		}
		for i, fd := range eventFDs {
			ring.Push(uring.Watch(uint64(depth+i), fd))
		}
		err = ring.Enter(0)
	}
	if err != nil {
		p.close()
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	return p, nil
}

func (p *ringPort) send(number uint32, tag int, result int32) {
	address := uint64(uintptr(unsafe.Pointer(&p.buffers[tag*bufferBytes])))
	p.ring.Push(uring.Command(uint64(tag), p.fd, number, queueCommand{tag: uint16(tag), result: result, address: address}))
}

func (p *ringPort) commit(tag int, result int32) { p.send(cmdCommitAndFetch, tag, result) }

func (p *ringPort) wait(timeout time.Duration, arrived func(tag int, r request)) error {
	if err := p.ring.Enter(timeout); err != nil {
		return err
	}
	requests := (*[depth]request)(unsafe.Pointer(&p.requests[0]))
	for completion, ok := p.ring.Pop(); ok; completion, ok = p.ring.Pop() {
		switch {
		case completion.Result == -int32(unix.ENODEV):
			return errStopped
		case completion.Result < 0:
			return fmt.Errorf("fetch a request from the kernel: %w", completion.Err())
		case completion.ID < depth:
			arrived(int(completion.ID), requests[completion.ID])
		case completion.Last():
			p.ring.Push(uring.Watch(completion.ID, p.eventFDs[completion.ID-depth]))
		}
	}
	return nil
}

func (p *ringPort) close() {
	p.ring.Close()
	// Either is harmless if open did not get that far.
	_ = unix.Munmap(p.requests)
	_ = unix.Close(p.fd)
}
