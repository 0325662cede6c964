// Package nbd serves one device over the Network Block Device protocol: fixed
// newstyle negotiation, simple replies, and any export name.
//
// Each connection has a goroutine that reads requests, and each request one
// that runs it and replies, so replies come in any order. All of them end
// before Serve returns.
package nbd

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// Device is what is served. Its methods take any range of bytes within it, and run concurrently.
type Device interface {
	ReadAt(ctx context.Context, data []byte, offset int64) error
	WriteAt(ctx context.Context, data []byte, offset int64) error
	// WriteThrough returns once the data is durable.
	WriteThrough(ctx context.Context, data []byte, offset int64) error
	WriteZeroes(ctx context.Context, offset, length int64) error
	Deallocate(ctx context.Context, offset, length int64) error
	// Flush covers the completed writes of every connection.
	Flush(ctx context.Context) error
}

// Server is one export.
type Server struct {
	Device     Device
	Bytes      int64
	BlockBytes int // the size below which requests are slow

	ReadOnly, CanDeallocate, CanWriteZeroes bool

	// Report, if set, hears of each error of the device, and ErrProtocol. Many goroutines call it.
	Report func(error)
}

// ErrProtocol means that a client was dropped for breaking the protocol.
var ErrProtocol = errors.New("NBD protocol error")

// Serve serves clients until ctx ends or the listener fails. It closes the listener, and lets started requests finish.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	defer listener.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		conn, err := listener.Accept()
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		clients.Go(func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { windDown(conn) })()
			s.serveClient(context.WithoutCancel(ctx), conn)
		})
	}
}

// windDown takes no more requests, and gives a client that does not read only so long to take its replies.
func windDown(conn net.Conn) {
	const grace = 5 * time.Second
	_ = conn.SetReadDeadline(time.Now())
	_ = conn.SetWriteDeadline(time.Now().Add(grace))
}

// client is one connection.
type client struct {
	*Server
	in *bufio.Reader

	outMu sync.Mutex
	out   io.Writer
}

func (s *Server) serveClient(ctx context.Context, conn io.ReadWriter) {
	c := &client{Server: s, in: bufio.NewReaderSize(conn, 64<<10), out: conn}
	err := c.negotiate()
	if err == nil {
		err = c.transmit(ctx)
	}
	if errors.Is(err, ErrProtocol) {
		s.report(err)
	}
}

func (s *Server) report(err error) {
	if s.Report != nil {
		s.Report(err)
	}
}

func (c *client) send(parts ...[]byte) error {
	c.outMu.Lock()
	defer c.outMu.Unlock()
	buffers := net.Buffers(parts)
	_, err := buffers.WriteTo(c.out)
	return err
}
