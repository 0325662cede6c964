package daemon

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"syscall"

	"github.com/npid-project/npid/internal/control/config"
)

// listen opens an address until the daemon stops. A Unix socket is for its owner and group.
func (d *Daemon) listen(text string, group int) (listener net.Listener, err error) {
	network, address, err := config.SplitAddress(text)
	if err != nil {
		return nil, err
	}
	if network == "unix" {
		listener, err = listenUnix(address, group)
	} else {
		listener, err = net.Listen(network, address)
	}
	if err != nil {
		return nil, err
	}
	d.atStop(func() { listener.Close() })
	if tcp, ok := listener.Addr().(*net.TCPAddr); ok {
		d.options.filter.AdmitListener(tcp.AddrPort())
	}
	return listener, nil
}

func listenUnix(path string, group int) (net.Listener, error) {
	if abandoned(path) {
		os.Remove(path)
	}
	// The file takes the socket's mode when it is bound, so it is never open to others.
	private := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) (err error) {
		controlErr := socket.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(controlErr, err)
	}}
	listener, err := private.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	if err = os.Chown(path, -1, group); err == nil {
		err = os.Chmod(path, 0o660)
	}
	if err != nil {
		listener.Close()
		return nil, err
	}
	return listener, nil
}

// abandoned reports whether path is a socket that nobody listens on.
func abandoned(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

// isLocal reports whether only this machine can reach a listener.
func isLocal(address net.Addr) bool {
	tcp, ok := address.(*net.TCPAddr)
	return !ok || tcp.IP.IsLoopback()
}

func addressOf(listener net.Listener) string {
	if address := listener.Addr(); address.Network() == "unix" {
		return "unix:" + address.String()
	}
	return listener.Addr().String()
}
