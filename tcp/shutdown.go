package tcp

import (
	"context"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

// closeTimeout is how long an orderly close waits for the target to close its end.
const closeTimeout = 500 * time.Millisecond

// Shutdown has the target shut the controller down, which flushes its cache, and then closes it (NVMe 2.1, 3.6.2).
// If the target answers, the connections are closed in order. One with a command in flight is still reset.
func (c *Controller) Shutdown(ctx context.Context) error {
	defer c.Close()
	c.shuttingDown.Store(true)
	defer c.admin.failAfter("shutting down", 2*c.options.AdminTimeout)() // Keep-alives have stopped.
	_, err := c.execute(ctx, "shut down", propertySet(nvme.RegCC, c.configuration()|nvme.CCShutdownNormal), nil)
	if err != nil && !isRefusal(err) {
		return err
	}
	// No Keep Alive is left in the socket, where it could prolong the controller's life past a write fence.
	setLinger(c.admin.raw, lingerInBackground)
	if err == nil {
		err = c.awaitStatus(ctx, "shutting down", c.options.AdminTimeout, nvme.CSTSShutdownMask, nvme.CSTSShutdownComplete)
	}
	c.admin.closeInOrder(ctx)
	return err
}

// closeInOrder sends FIN, and reads on until the target's. Anything that reached a closed socket would draw a reset.
func (bc *blockingConn) closeInOrder(ctx context.Context) {
	bc.closing.Store(true)
	if half, ok := bc.raw.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		select {
		case <-bc.lifetime.Done():
		case <-ctx.Done():
		case <-time.After(closeTimeout):
		}
	}
}

// What closing a socket does with the bytes that it has not sent.
const (
	lingerNever        = 0  // discards them, and resets the connection
	lingerInBackground = -1 // sends them, and then FIN
)

func setLinger(conn net.Conn, seconds int) {
	if lingerer, ok := conn.(interface{ SetLinger(seconds int) error }); ok {
		_ = lingerer.SetLinger(seconds) // It fails only on a dead connection.
	}
}

// orderlyCloser is a Socket whose Close can be made to send FIN.
type orderlyCloser interface{ lingerOnClose() }

func (s *kernelSocket) lingerOnClose() {
	_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{}) // If it fails, Close resets.
}

func (s *tlsSocket) lingerOnClose() { lingerOnClose(s.below) }

func lingerOnClose(socket Socket) {
	if closer, ok := socket.(orderlyCloser); ok {
		closer.lingerOnClose()
	}
}

// closeSocket resets the connection, unless its controller is being shut down and every command has been answered.
func (q *Queue) closeSocket() {
	if q.inUse.Len() == 0 && q.shuttingDown != nil && q.shuttingDown.Load() {
		lingerOnClose(q.socket)
	}
	q.socket.Close()
}
