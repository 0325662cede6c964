package tcp

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// receiveWindowBytes takes 32 of the largest reads.
const receiveWindowBytes = 32 * maxTransferBytes

// growReceiveBuffer raises the limit on what the kernel holds unread. Left alone, Linux sizes it by the round trip,
// and on a short one can settle below what the reads in flight need.
//
// SO_RCVBUF would stop at net.core.rmem_max, often 208 KiB, and end autotuning. But Linux also grows the buffer to
// fit SO_RCVLOWAT, within net.ipv4.tcp_rmem, and keeps that size when the mark is lowered again.
func growReceiveBuffer(conn net.Conn) {
	if withDescriptor, ok := conn.(syscall.Conn); ok {
		if raw, err := withDescriptor.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				for _, mark := range [...]int{receiveWindowBytes, 1} {
					_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, mark)
				}
			})
		}
	}
}
