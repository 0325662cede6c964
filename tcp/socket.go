package tcp

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/poller"
)

// Socket is the connection of an I/O queue. Only its poller calls it, and no method blocks.
type Socket interface {
	// Watch has ready called in every turn of p in which a wanted condition
	// holds, or the socket is broken. At first only Readable is wanted.
	Watch(p *poller.Poller, ready func(poller.Ready)) error
	// Want changes the wanted conditions.
	Want(poller.Ready)
	// Read fails with unix.EAGAIN if nothing has arrived, and with io.EOF at the end.
	Read(buffer []byte) (int, error)
	// Writev takes as much as there is room for, and fails with unix.EAGAIN if that is nothing.
	Writev(buffers [][]byte) (int, error)
	// Close resets the connection, discarding what has not been sent.
	Close()
}

// Detacher is a connection that brings its own Socket, such as one in a simulation.
type Detacher interface {
	// Detach ends the blocking use of the connection. The Socket takes over, and closes it.
	Detach() (Socket, error)
}

// maxVectors is the most buffers in one Writev.
const maxVectors = 16

// ioVectors is buffers as a system call takes them.
type ioVectors [maxVectors]unix.Iovec

func (v *ioVectors) set(buffers [][]byte) {
	for i, buffer := range buffers {
		v[i].Base = &buffer[0]
		v[i].SetLen(len(buffer))
	}
}

// setTCPOption does nothing on a connection that is not the kernel's, or has ended.
func setTCPOption(conn net.Conn, option, value int) {
	if withDescriptor, ok := conn.(syscall.Conn); ok {
		if raw, err := withDescriptor.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, option, value) })
		}
	}
}

// detach takes conn away from the Go runtime's poller.
func detach(conn net.Conn) (Socket, error) {
	if own, ok := conn.(Detacher); ok {
		return own.Detach()
	}
	withDescriptor, ok := conn.(syscall.Conn)
	if !ok {
		return nil, fmt.Errorf("a %T cannot be handed to a poller", conn)
	}
	raw, err := withDescriptor.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := new(kernelSocket)
	var dupErr error
	err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = cmp.Or(err, dupErr); err != nil {
		return nil, fmt.Errorf("duplicate socket: %w", err)
	}
	_ = conn.Close() // The duplicate keeps the connection open.
	return s, nil
}

// kernelSocket is a non-blocking descriptor. Its calls bypass the Go scheduler.
type kernelSocket struct {
	fd      int
	watch   *poller.Watch
	message unix.Msghdr
	vectors ioVectors
}

func (s *kernelSocket) Watch(p *poller.Poller, ready func(poller.Ready)) (err error) {
	s.watch, err = p.Watch(s.fd, poller.Readable, ready)
	return err
}

func (s *kernelSocket) Want(want poller.Ready) { s.watch.Want(want) }

// Read uses recvfrom, which skips the file layer's checks that read goes through.
func (s *kernelSocket) Read(buffer []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM,
		uintptr(s.fd), uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)), 0, 0, 0)
	if n == 0 && errno == 0 {
		return 0, io.EOF
	}
	return transferred(n, errno)
}

func (s *kernelSocket) Writev(buffers [][]byte) (int, error) {
	if len(buffers) == 1 {
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO,
			uintptr(s.fd), uintptr(unsafe.Pointer(&buffers[0][0])), uintptr(len(buffers[0])), unix.MSG_NOSIGNAL, 0, 0)
		return transferred(n, errno)
	}
	s.vectors.set(buffers)
	s.message.Iov = &s.vectors[0]
	s.message.SetIovlen(len(buffers))
	n, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&s.message)), unix.MSG_NOSIGNAL)
	clear(s.vectors[:len(buffers)])
	return transferred(n, errno)
}

func transferred(n uintptr, errno unix.Errno) (int, error) {
	switch errno {
	case 0:
		return int(n), nil
	case unix.EINTR:
		return 0, unix.EAGAIN
	default:
		return 0, errno
	}
}

func (s *kernelSocket) Close() {
	if s.watch != nil {
		s.watch.Stop()
	}
	_ = unix.Close(s.fd)
}
