package uring

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	opPollAdd = 6
	opCommand = 46

	pollMultishot  = 1 << 0
	completionMore = 1 << 1
)

// Request is struct io_uring_sqe, in its form of 128 bytes.
type Request struct {
	opcode  uint8
	_       [3]byte
	fd      int32
	offset  uint64 // or a driver's command number
	address uint64
	length  uint32
	events  uint32
	id      uint64
	_       [8]byte
	payload [80]byte
}

// Command is a command for the driver behind fd. The payload is a struct of that driver's, of at most 80 bytes.
func Command[T any](id uint64, fd int, number uint32, payload T) Request {
	r := Request{opcode: opCommand, fd: int32(fd), offset: uint64(number), id: id}
	copy(r.payload[:unsafe.Sizeof(payload)], unsafe.Slice((*byte)(unsafe.Pointer(&payload)), unsafe.Sizeof(payload)))
	return r
}

// Watch completes whenever fd gets something to read, until a completion is the Last. Nothing needs to be read.
func Watch(id uint64, fd int) Request {
	return Request{opcode: opPollAdd, fd: int32(fd), length: pollMultishot, events: unix.POLLIN, id: id}
}

// Completion is struct io_uring_cqe.
type Completion struct {
	ID     uint64
	Result int32
	flags  uint32
}

// Err is nil, or the unix.Errno with which the request failed.
func (c Completion) Err() error {
	if c.Result < 0 {
		return unix.Errno(-c.Result)
	}
	return nil
}

// Last reports whether the request has ended.
func (c Completion) Last() bool { return c.flags&completionMore == 0 }
