package tcp

import (
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestGrownReceiveBufferStillReportsOneByte(t *testing.T) {
	conn, peer := loopbackPair(t)
	defer peer.Close()
	raw, err := conn.(syscall.Conn).SyscallConn()
	must(t, err)
	defer conn.Close()
	option := func(name int) (value int) {
		must(t, raw.Control(func(fd uintptr) { value, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, name) }))
		must(t, err)
		return value
	}
	before := option(unix.SO_RCVBUF)
	growReceiveBuffer(conn)
	if after := option(unix.SO_RCVBUF); after <= before && after < receiveWindowBytes {
		t.Errorf("the receive buffer went from %d to %d bytes", before, after)
	}
	if mark := option(unix.SO_RCVLOWAT); mark != 1 {
		t.Errorf("the socket is not readable until it has %d bytes", mark)
	}
}
