package remote

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp"
	"github.com/npid-project/npid/tcp/pdu"
)

// simConn is a connection in memory. The host has it as a net.Conn and then as
// a tcp.Socket; the simulated target reads and writes its buffers directly.
type simConn struct {
	net.Conn // Only the methods below are used.
	world    *world
	port     *simPort
	card     *simCard // nil for the world's own fabric
	arrived  signal

	mu       sync.Mutex
	toTarget []byte // These survive a close, like packets already in the network.
	toHost   []byte
	closed   bool // by the host
	reset    bool // by the target

	ready  func(poller.Ready)
	wanted poller.Ready

	// The target's side.
	rx, tx     pdu.Framing
	controller *simController
	qid        uint16
	writes     map[uint16]*simCommand // waiting for data
	unpaired   *simCommand
	held       *simCommand // a Compare whose Write was refused; the next command ends it
}

func (w *world) dial(ctx context.Context, _, address string) (net.Conn, error) {
	time.Sleep(w.dialTime(address))
	w.mu.Lock()
	if resolved, isName := w.names[address]; isName {
		address = resolved
	}
	port := w.ports[address]
	if port == nil {
		w.mu.Unlock()
		return nil, unix.EHOSTUNREACH
	}
	port.dials = append(port.dials, time.Now())
	down, silent := port.down, port.silent
	c := &simConn{world: w, port: port, arrived: newSignal(), rx: pdu.Framing{FromHost: true}, writes: map[uint16]*simCommand{}}
	if !down && !silent {
		w.conns = append(w.conns, c)
	}
	w.mu.Unlock()
	switch {
	case silent:
		<-ctx.Done()
		return nil, ctx.Err()
	case down:
		return nil, unix.ECONNREFUSED
	}
	return c, nil
}

func (c *simConn) LocalAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 200)} }

func (c *simConn) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.port.address))
}

func (c *simConn) Read(buffer []byte) (int, error) {
	for {
		if n, err := c.take(buffer); err != unix.EAGAIN { //nolint:errorlint // take does not wrap it.
			return n, err
		}
		<-c.arrived
	}
}

func (c *simConn) take(buffer []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return 0, net.ErrClosed
	case len(c.toHost) > 0:
		n := copy(buffer, c.toHost)
		c.toHost = c.toHost[n:]
		return n, nil
	case c.reset:
		return 0, io.EOF
	}
	return 0, unix.EAGAIN
}

func (c *simConn) Write(data []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.reset {
		return 0, unix.EPIPE
	}
	c.toTarget = append(c.toTarget, data...)
	c.world.activity.raise()
	return len(data), nil
}

func (c *simConn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.arrived.raise()
	c.world.activity.raise()
	return nil
}

func (c *simConn) Detach() (tcp.Socket, error) { return simSocket{c}, nil }

// send is the target's write.
func (c *simConn) send(wire []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed && !c.reset {
		c.toHost = append(c.toHost, wire...)
		c.arrived.raise()
	}
}

// cut breaks the connection. What the target has not read is lost, and so is what the host has not.
func (c *simConn) cut() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reset, c.toTarget, c.toHost = true, nil, nil
	c.arrived.raise()
}

func (c *simConn) open() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.closed && !c.reset
}

// notify tells the poller what it wants to know, and reports whether there was anything.
func (c *simConn) notify() bool {
	c.mu.Lock()
	ready := c.wanted & poller.Writable
	if len(c.toHost) > 0 || c.reset {
		ready |= c.wanted & poller.Readable
	}
	closed := c.closed
	c.mu.Unlock()
	if closed || ready == 0 {
		return false
	}
	c.ready(ready)
	return true
}

type simSocket struct{ *simConn }

func (s simSocket) Watch(_ *poller.Poller, ready func(poller.Ready)) error {
	s.ready, s.wanted = ready, poller.Readable
	return nil
}

func (s simSocket) Want(wanted poller.Ready) { s.wanted = wanted }

func (s simSocket) Close() { _ = s.simConn.Close() }

func (s simSocket) Read(buffer []byte) (int, error) {
	return s.take(buffer[:s.world.cutAnywhere(len(buffer))])
}

func (s simSocket) Writev(buffers [][]byte) (total int, err error) {
	for _, buffer := range buffers {
		n, err := s.Write(buffer[:s.world.cutAnywhere(len(buffer))])
		if total += n; err != nil || n < len(buffer) {
			return total, err
		}
	}
	return total, nil
}

func (w *world) dialTime(address string) time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if p := w.ports[address]; p != nil {
		return p.dialTime
	}
	return 0
}
