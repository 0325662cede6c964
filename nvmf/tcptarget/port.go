package tcptarget

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// acceptPause follows a failed accept, which most often means that descriptors ran out.
const acceptPause = 100 * time.Millisecond

// Port is an address at which a server takes connections, for I/O and discovery alike.
type Port struct {
	server   *Server
	listener *net.TCPListener
	address  netip.AddrPort
	id       uint16
	closed   bool // under Server.mu
}

// Listen opens a port at "host:port". Port 0 takes a free one.
func (s *Server) Listen(address string) (*Port, error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, err
	}
	network := "tcp"
	if resolved.IP.To4() != nil {
		network = "tcp4" // Otherwise 0.0.0.0 would take IPv6 too.
	}
	listener, err := net.ListenTCP(network, resolved)
	if err != nil {
		return nil, err
	}
	port := &Port{server: s, listener: listener, address: addressOf(listener.Addr())}
	err = s.change(func() error {
		s.lastPortID++
		port.id = s.lastPortID
		s.ports = append(s.ports, port)
		return nil
	})
	if err != nil {
		listener.Close()
		return nil, err
	}
	go port.serve()
	return port, nil
}

func addressOf(address net.Addr) netip.AddrPort {
	tcp, _ := address.(*net.TCPAddr)
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), uint16(tcp.Port))
}

// Addr is where the port listens.
func (p *Port) Addr() netip.AddrPort { return p.address }

// Close stops listening, and ends the port's connections.
func (p *Port) Close() {
	_ = p.server.change(func() error { // A closed server has closed its ports.
		p.server.removePort(p)
		return nil
	})
}

func (s *Server) removePort(port *Port) {
	port.closed = true
	port.listener.Close()
	s.ports = slices.DeleteFunc(s.ports, func(p *Port) bool { return p == port })
}

func (p *Port) serve() {
	for {
		socket, err := p.listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			err = p.adopt(socket)
		}
		if err != nil {
			p.server.log.Warn("cannot accept a connection", zap.Stringer("port", p.address), zap.Error(err))
			time.Sleep(acceptPause)
		}
	}
}

// adopt moves a socket from Go's network poller to one of ours.
func (p *Port) adopt(socket *net.TCPConn) error {
	defer socket.Close()
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var fd int
	var dupErr error
	err = raw.Control(func(original uintptr) { fd, dupErr = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, dupErr); err != nil {
		return err
	}
	p.server.admit(p, fd, addressOf(socket.LocalAddr()).Addr(), socket.RemoteAddr().String())
	return nil
}

func (s *Server) admit(port *Port, fd int, local netip.Addr, peer string) {
	s.mu.Lock()
	full := len(s.connections) >= s.config.MaxConnections
	if port.closed || full {
		s.mu.Unlock()
		unix.Close(fd)
		if full {
			s.log.Warn("too many connections", zap.String("peer", peer), zap.Int("limit", s.config.MaxConnections))
		}
		return
	}
	c := newConnection(port, s.place(peer), fd, local, peer)
	s.accepted++
	s.connections[c] = struct{}{}
	s.mu.Unlock()
	c.poller.Post(c.start)
}
