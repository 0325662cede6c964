package tcp

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// splicerBytes is the size of a splicer's pipe. It has a slot for each page of a batch.
const splicerBytes = 512 << 10

// splicer passes pages to a socket by reference, through a pipe that is empty between calls.
// MSG_ZEROCOPY would copy after all for a target on the same machine, and counts against the locked memory limit.
type splicer struct {
	socket  int
	pipe    [2]int
	null    int
	vectors ioVectors
}

func newSplicer(socket int) (_ *splicer, err error) {
	s := &splicer{socket: socket, pipe: [2]int{-1, -1}}
	if s.null, err = unix.Open("/dev/null", unix.O_WRONLY|unix.O_CLOEXEC, 0); err != nil {
		return nil, err
	}
	if err = unix.Pipe2(s.pipe[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err == nil {
		_, err = unix.FcntlInt(uintptr(s.pipe[0]), unix.F_SETPIPE_SZ, splicerBytes)
	}
	if err == nil { // A sandbox may forbid either call.
		_, err = s.fill([][]byte{{0}})
	}
	if err == nil {
		err = s.discard(1)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *splicer) close() {
	for _, fd := range [...]int{s.pipe[0], s.pipe[1], s.null} {
		_ = unix.Close(fd)
	}
}

// writev is Socket.Writev without the copy: the kernel goes on reading the buffers after it returns.
func (s *splicer) writev(buffers [][]byte) (taken int, err error) {
	piped, err := s.fill(buffers)
	if err != nil {
		return 0, err
	}
	if taken, err = s.move(s.socket, piped); taken < piped {
		if err := s.discard(piped - taken); err != nil {
			return taken, err
		}
	}
	return taken, err
}

func (s *splicer) fill(buffers [][]byte) (int, error) {
	s.vectors.set(buffers)
	n, _, errno := unix.RawSyscall6(unix.SYS_VMSPLICE,
		uintptr(s.pipe[1]), uintptr(unsafe.Pointer(&s.vectors[0])), uintptr(len(buffers)), unix.SPLICE_F_NONBLOCK, 0, 0)
	clear(s.vectors[:len(buffers)])
	return transferred(n, errno)
}

func (s *splicer) move(to, bytes int) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(s.pipe[0]), 0, uintptr(to), 0, uintptr(bytes), unix.SPLICE_F_NONBLOCK)
	return transferred(n, errno)
}

// discard empties the pipe, since a command that the socket has not taken can still be withdrawn.
func (s *splicer) discard(bytes int) error {
	for bytes > 0 {
		n, err := s.move(s.null, bytes)
		if n == 0 {
			return fmt.Errorf("empty a pipe: %v", err) //nolint:errorlint // A wrapped EAGAIN would pass for a full socket.
		}
		bytes -= n
	}
	return nil
}
