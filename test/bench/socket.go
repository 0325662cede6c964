package main

import (
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/tcp/pdu"
)

var loopback = [4]byte{127, 0, 0, 1}

// lookaheadBytes is read beyond a long PDU, to learn the length of the next.
const lookaheadBytes = 256

// input cuts what a non-blocking socket delivers into PDUs.
type input struct {
	bytes      []byte
	start, end int
	need       int // the length of the PDU at start, as far as it is known
}

func newInput() input { return input{bytes: make([]byte, 4*maxIOBytes)} }

// receive reads up to windowBytes into the buffer, or to the end of a long PDU, which therefore is never moved.
func (in *input) receive(fd, windowBytes int) error {
	if buffered := in.end - in.start; buffered <= 2*blockBytes || in.start > windowBytes {
		copy(in.bytes, in.bytes[in.start:in.end])
		in.start, in.end = 0, buffered
	}
	room := in.bytes[in.end:max(windowBytes, in.start+in.need+lookaheadBytes)]
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&room[0])), uintptr(len(room)), 0, 0, 0)
	if n == 0 {
		return io.EOF
	}
	received, err := transferred(n, errno)
	in.end += received
	return err
}

// parse hands over each whole PDU.
func (in *input) parse(framing *pdu.Framing, handle func(pdu.Frame, []byte) error) error {
	for {
		wire := in.bytes[in.start:in.end]
		frame, err := framing.Parse(wire)
		in.need = frame.Bytes
		switch {
		case err == pdu.ErrShort: //nolint:errorlint // It is never wrapped, and this is the hot path.
			return nil
		case err != nil:
			return err
		case frame.DataBytes > maxIOBytes:
			return pdu.Errorf(pdu.LimitExceeded, 0, "%v has %d bytes of data", frame.Type, frame.DataBytes)
		case frame.Bytes > len(wire):
			return nil
		}
		in.start += frame.Bytes
		if err := handle(frame, wire); err != nil {
			return err
		}
	}
}

// sendSome sends as much as there is room for.
func sendSome(fd int, data []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), unix.MSG_NOSIGNAL, 0, 0)
	return transferred(n, errno)
}

func transferred(n uintptr, errno unix.Errno) (int, error) {
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN, unix.EINTR:
		return 0, nil
	}
	return 0, errno
}

// readable asks without taking the socket's lock, which a read would fight the sender for.
func readable(fd int) bool {
	wanted, noWait := unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}, unix.Timespec{}
	n, _, _ := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&wanted)), 1, uintptr(unsafe.Pointer(&noWait)), 0, 0, 0)
	return n == 1
}
