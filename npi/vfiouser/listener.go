package vfiouser

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const (
	socketMode = 0o660
	backlog    = 4
)

// openListener adopts the stored listener if it is still at path, and otherwise makes one.
func openListener(path string, s store) (int, error) {
	if fd, ok := s.take(nameListener); ok {
		address, _ := unix.Getsockname(fd)
		if bound, ok := address.(*unix.SockaddrUnix); ok && bound.Name == path && isSocket(path) {
			return fd, nil
		}
		_ = unix.Close(fd)
	}
	fd, err := newSocket()
	if err != nil {
		return -1, err
	}
	if err = bind(fd, path); err == nil {
		if err = errors.Join(os.Chmod(path, socketMode), unix.Listen(fd, backlog), s.put(nameListener, fd)); err != nil {
			s.remove(nameListener)
			_ = os.Remove(path)
		}
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func newSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

func acceptFrom(listener int) (int, error) {
	socket, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err != nil {
		return -1, err
	}
	return socket, nil
}

// bind replaces a socket that nobody listens on, and nothing else.
func bind(fd int, path string) error {
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return fmt.Errorf("a socket's path may have %d bytes, and this has %d", limit, len(path))
	}
	address := &unix.SockaddrUnix{Name: path}
	err := unix.Bind(fd, address)
	if errors.Is(err, unix.EADDRINUSE) && isSocket(path) && isAbandoned(address) {
		if err = os.Remove(path); err == nil {
			err = unix.Bind(fd, address)
		}
	}
	return err
}

func isSocket(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode().Type() == fs.ModeSocket
}

func isAbandoned(address *unix.SockaddrUnix) bool {
	probe, err := newSocket()
	if err != nil {
		return false
	}
	defer unix.Close(probe)
	return errors.Is(unix.Connect(probe, address), unix.ECONNREFUSED)
}
