package psktls

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/npid-project/npid/nvme/auth"
)

// closeWait bounds the attempt to say goodbye to a server that is not reading.
const closeWait = 50 * time.Millisecond

// Conn is a net.Conn protected by TLS.
type Conn struct {
	net.Conn

	reading, writing sync.Mutex
	stream           *Stream // nil once detached; changing it takes both locks
}

// Client runs the handshake on conn. After an error the caller closes conn.
func Client(ctx context.Context, conn net.Conn, psk *auth.PSK) (*Conn, error) {
	return client(ctx, conn, psk, externalBinder)
}

func client(ctx context.Context, conn net.Conn, psk *auth.PSK, binderLabel string) (*Conn, error) {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	stream, err := shakeHands(conn, psk, binderLabel)
	if !stop() {
		return nil, fmt.Errorf("TLS handshake: %w", context.Cause(ctx))
	}
	if err != nil {
		return nil, err
	}
	return &Conn{Conn: conn, stream: stream}, nil
}

func (c *Conn) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	if c.stream == nil {
		return 0, net.ErrClosed
	}
	return c.stream.Read(p, c.Conn.Read)
}

func (c *Conn) Write(p []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.stream == nil {
		return 0, net.ErrClosed
	}
	return c.stream.Writev([][]byte{p}, c.Conn.Write)
}

// Close closes the connection below. It first tells the server, unless the
// stream is detached or a Write is stuck.
func (c *Conn) Close() error {
	if !c.writing.TryLock() {
		return c.Conn.Close()
	}
	defer c.writing.Unlock()
	if s := c.stream; s != nil && !s.Unsent() && c.SetWriteDeadline(time.Now().Add(closeWait)) == nil {
		s.queue(alertContent, []byte{1, byte(closeNotify)})
		_ = s.Flush(c.Conn.Write)
	}
	return c.Conn.Close()
}

// Detach hands the session, with whatever it has read ahead, to a caller that
// will use the socket directly. No Read or Write may be under way.
func (c *Conn) Detach() *Stream {
	c.reading.Lock()
	defer c.reading.Unlock()
	c.writing.Lock()
	defer c.writing.Unlock()
	stream := c.stream
	c.stream = nil
	return stream
}
