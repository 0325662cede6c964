// Package tcptarget serves nvmf subsystems over NVMe/TCP, with discovery.
//
// A [Server] and its ports belong to the control plane, and no poller may call
// them. Each connection belongs to one poller, which parses many PDUs from one
// read and sends a whole turn's answers in one system call. A connection owns
// its buffers, so a host that stops reading holds up nobody else.
package tcptarget

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

const (
	queueEntries        = 256
	adminInCapsuleBytes = 8 << 10 // (NVMe/TCP 1.0, 3.3.1)
	maxInCapsuleBytes   = 64 << 10
)

// Errors of a server's methods.
var (
	ErrSubsystemExists = errors.New("subsystem is already served")
	ErrNoSubsystem     = errors.New("subsystem is not served")
	ErrClosed          = errors.New("target is closed")
)

// Config sets up a server. Only Pollers is required.
type Config struct {
	Pollers []*poller.Poller // take new connections in turn
	// Balancer, if set, places connections by load instead. They never move. It must have all of Pollers.
	Balancer *balance.Balancer
	Log      *zap.Logger
	// InCapsuleBytes is the most data in an I/O command's capsule: a multiple
	// of 16, up to 64 KiB. Default: 8 KiB. A negative value allows none.
	InCapsuleBytes int
	// MaxH2CData is the most data in one PDU from a host: a multiple of 4, from 4 KiB to the default of 128 KiB
	// (NVMe/TCP 1.0, 3.6.2.3).
	MaxH2CData     int
	MaxConnections int           // default: 1024
	ConnectTimeout time.Duration // from accepting a connection to its Connect command; default: 10 s
}

// Access says who can reach a subsystem, and where.
type Access struct {
	AnyHost bool
	Hosts   []string // the NQNs that may connect, unless AnyHost
	Ports   []*Port  // default: every port, including later ones
}

func (a *Access) admits(hostNQN string) bool { return a.AnyHost || slices.Contains(a.Hosts, hostNQN) }

func (a *Access) offers(port *Port) bool { return len(a.Ports) == 0 || slices.Contains(a.Ports, port) }

// export is a subsystem on offer. Server.mu guards it.
type export struct {
	subsystem    *nvmf.Subsystem
	access       Access
	associations map[uint16]*association // by controller ID
	lastID       uint16
}

// Server is an NVMe/TCP target.
type Server struct {
	config Config
	log    *zap.Logger

	mu          sync.Mutex // pollers take it to connect and disconnect, so it is never held across a wait
	exports     map[string]*export
	ports       []*Port
	connections map[*connection]struct{}
	accepted    int
	lastPortID  uint16
	generation  uint64 // of the discovery log
	closed      bool
}

// NewServer returns a server with no ports, and only the discovery subsystem.
func NewServer(config Config) (*Server, error) {
	config.InCapsuleBytes = max(cmp.Or(config.InCapsuleBytes, adminInCapsuleBytes), 0)
	config.MaxH2CData = cmp.Or(config.MaxH2CData, bdev.MaxTransferBytes)
	config.MaxConnections = cmp.Or(config.MaxConnections, 1024)
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, 10*time.Second)
	switch {
	case len(config.Pollers) == 0:
		return nil, errors.New("a target needs a poller")
	case config.InCapsuleBytes%16 != 0 || config.InCapsuleBytes > maxInCapsuleBytes:
		return nil, fmt.Errorf("in-capsule size %d is not a multiple of 16 up to %d", config.InCapsuleBytes, maxInCapsuleBytes)
	case config.MaxH2CData%4 != 0 || config.MaxH2CData < 4096 || config.MaxH2CData > bdev.MaxTransferBytes:
		return nil, fmt.Errorf("MAXH2CDATA %d is not a multiple of 4 from 4096 to %d", config.MaxH2CData, bdev.MaxTransferBytes)
	}
	s := &Server{
		config:      config,
		log:         cmp.Or(config.Log, zap.NewNop()).WithOptions(zap.WrapCore(sampled)),
		exports:     make(map[string]*export),
		connections: make(map[*connection]struct{}),
	}
	discovery, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: nvme.DiscoveryNQN})
	if err != nil {
		return nil, err
	}
	return s, s.AddSubsystem(discovery, Access{AnyHost: true})
}

// sampled keeps hosts from flooding the log.
func sampled(core zapcore.Core) zapcore.Core {
	const linesPerSecond = 10 // of each message
	return zapcore.NewSamplerWithOptions(core, time.Second, linesPerSecond, 0)
}

// AddSubsystem offers a subsystem to hosts.
func (s *Server) AddSubsystem(subsystem *nvmf.Subsystem, access Access) error {
	return s.change(func() error {
		if s.exports[subsystem.NQN()] != nil {
			return fmt.Errorf("%w: %s", ErrSubsystemExists, subsystem.NQN())
		}
		s.exports[subsystem.NQN()] = &export{subsystem: subsystem, access: access.clone(), associations: make(map[uint16]*association)}
		return nil
	})
}

func (a *Access) clone() Access {
	return Access{AnyHost: a.AnyHost, Hosts: slices.Clone(a.Hosts), Ports: slices.Clone(a.Ports)}
}

// SetAccess replaces a subsystem's access, and disconnects the hosts that have lost it.
func (s *Server) SetAccess(nqn string, access Access) error {
	return s.changeExport(nqn, func(e *export) { e.access = access.clone() })
}

// RemoveSubsystem disconnects a subsystem's hosts, and waits until their commands have ended.
func (s *Server) RemoveSubsystem(nqn string) error {
	return s.changeExport(nqn, func(e *export) {
		e.access = Access{}
		delete(s.exports, nqn)
	})
}

func (s *Server) changeExport(nqn string, edit func(*export)) error {
	return s.change(func() error {
		e := s.exports[nqn]
		if e == nil || nqn == nvme.DiscoveryNQN {
			return fmt.Errorf("%w: %s", ErrNoSubsystem, nqn)
		}
		edit(e)
		return nil
	})
}

// Hosts returns the NQNs of the hosts that are connected to a subsystem, one for each controller.
func (s *Server) Hosts(nqn string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var hosts []string
	if e := s.exports[nqn]; e != nil {
		for _, a := range e.associations {
			hosts = append(hosts, a.hostNQN)
		}
	}
	slices.Sort(hosts)
	return hosts
}

// Close ends every port and connection. It closes no subsystem and stops no poller.
func (s *Server) Close() {
	_ = s.change(func() error { // It fails only if the server is closed already.
		s.closed = true
		for len(s.ports) > 0 {
			s.removePort(s.ports[0])
		}
		return nil
	})
}

// change runs edit under the lock. Then it ends the connections that have no
// right to go on, and tells discovery controllers.
func (s *Server) change(edit func() error) error {
	s.mu.Lock()
	err := ErrClosed
	if !s.closed {
		err = edit()
	}
	if err != nil {
		s.mu.Unlock()
		return err
	}
	s.generation++
	evicted := slices.DeleteFunc(slices.Collect(maps.Keys(s.connections)), (*connection).allowed)
	watchers := slices.Collect(maps.Values(s.exports[nvme.DiscoveryNQN].associations))
	s.mu.Unlock()

	for _, c := range evicted {
		c.poller.Post(func() { c.close(errWithdrawn) })
	}
	for _, c := range evicted {
		<-c.done
	}
	for _, a := range watchers {
		a.admin.poller.Post(a.discoveryChanged)
	}
	return nil
}
