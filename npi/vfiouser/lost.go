package vfiouser

import (
	"errors"

	"golang.org/x/sys/unix"
)

// isLost reports whether the client has shut its end for reading, and yet keeps the socket. QEMU does so for good
// when a reply comes after its x-msg-timeout. The socket itself remembers that, so a successor sees it too.
func (c *connection) isLost() bool {
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(c.socket), 0, 0, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	if errno != unix.EPIPE || c.hasHungUp() {
		return false
	}
	if !c.loggedLoss {
		c.loggedLoss = true
		c.server.log.Error("the host no longer reads replies, as after a message that timed out: restart the VM, with a higher x-msg-timeout")
	}
	return true
}

// sendReply drops the reply to a lost client. Its connection stays, so that the loss is reported until the VM ends.
func (c *connection) sendReply() error {
	err := c.flush(c.page.fd)
	if errors.Is(err, unix.EPIPE) && c.isLost() {
		c.out.count.Store(uint64(c.replyEnd()) << 32)
		return nil
	}
	return err
}
