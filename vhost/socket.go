package vhost

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	socketMode = 0o660
	// messageTimeout is how long a front end may take over the rest of a message, or over making room for a reply.
	messageTimeout = 30 * time.Second
)

var errHungUp = errors.New("the front end has disconnected")

// listen adopts the stored listener if it is still at path, and otherwise makes one.
func listen(path string, s store) (listener *net.UnixListener, err error) {
	info, _ := os.Lstat(path)
	isSocket := info != nil && info.Mode().Type() == fs.ModeSocket
	if fd, ok := s.take(nameListener); ok {
		file := os.NewFile(uintptr(fd), path)
		stored, _ := net.FileListener(file)
		_ = file.Close()
		if listener, ok = stored.(*net.UnixListener); ok && isSocket && listener.Addr().String() == path {
			return listener, nil
		} else if ok {
			_ = listener.Close()
		}
	}
	address := &net.UnixAddr{Net: "unix", Name: path}
	if isSocket {
		if probe, err := net.DialUnix("unix", nil, address); err == nil {
			_ = probe.Close()
		} else if errors.Is(err, unix.ECONNREFUSED) {
			_ = os.Remove(path) // If it stays, listening fails.
		}
	}
	if listener, err = net.ListenUnix("unix", address); err != nil {
		return nil, err
	}
	if err := errors.Join(os.Chmod(path, socketMode), withFD(listener, func(fd int) error { return s.put(nameListener, fd) })); err != nil {
		s.remove(nameListener)
		return nil, errors.Join(err, listener.Close())
	}
	listener.SetUnlinkOnClose(false)
	return listener, nil
}

func withFD(socket syscall.Conn, use func(fd int) error) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = raw.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return errors.Join(err, useErr)
}

// peek waits for a message, and copies some of its start without taking it from the socket.
func peek(conn *net.UnixConn, start []byte) (n int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peekErr error
	err = raw.Read(func(fd uintptr) bool {
		n, _, peekErr = unix.Recvfrom(int(fd), start, unix.MSG_PEEK|unix.MSG_DONTWAIT)
		return !errors.Is(peekErr, unix.EAGAIN)
	})
	if err == nil && (peekErr != nil || n == 0) {
		err = errHungUp
	}
	return n, err
}

func hasHungUp(conn *net.UnixConn) bool {
	polled := []unix.PollFd{{Events: unix.POLLRDHUP}}
	_ = withFD(conn, func(fd int) error { // After a failure, no event is set.
		polled[0].Fd = int32(fd)
		_, err := unix.Poll(polled, 0)
		return err
	})
	return polled[0].Revents != 0
}

// receive takes one message from the socket. Its descriptors come with its first byte.
func receive(conn *net.UnixConn) (m *message, err error) {
	header, control := make([]byte, headerBytes), make([]byte, unix.CmsgSpace(4*maxPassed))
	n, controlBytes, flags, _, err := conn.ReadMsgUnix(header, control)
	if err != nil {
		return nil, err
	}
	var fds []int
	parts, _ := unix.ParseSocketControlMessage(control[:controlBytes])
	for _, part := range parts {
		passed, _ := unix.ParseUnixRights(&part)
		fds = append(fds, passed...)
	}
	if flags&unix.MSG_CTRUNC != 0 {
		err = errors.New("a message has more descriptors than can be received")
	} else if _, err = io.ReadFull(conn, header[n:]); err == nil {
		if m, err = parseHeader(header); err == nil {
			_, err = io.ReadFull(conn, m.payload)
		}
	}
	if err != nil {
		closeAll(fds...)
		return nil, fmt.Errorf("read a message: %w", err)
	}
	m.fds = fds
	return m, nil
}

func send(conn *net.UnixConn, request uint32, r *reply) error {
	defer closeAll(r.fds...)
	var control []byte
	if len(r.fds) > 0 {
		control = unix.UnixRights(r.fds...)
	}
	_, _, err := conn.WriteMsgUnix(encodeMessage(request, flagReply, r.payload), control, nil)
	if errors.Is(err, unix.EPIPE) {
		return errHungUp
	}
	return err
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
