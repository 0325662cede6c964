package tcptarget

import (
	"errors"
	"io"
	"net/netip"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
	"github.com/npid-project/npid/tcp/pdu"
)

// terminationTimeout is how long a host has to read a termination request and hang up (NVMe/TCP 1.0, 3.5).
const terminationTimeout = 2 * time.Second

// Reasons to end a connection.
var (
	errWithdrawn      = errors.New("its port, subsystem or access was withdrawn")
	errControllerGone = errors.New("its controller was reset or ended")
	errNoConnect      = errors.New("the host sent no Connect command in time")
	errKeepAlive      = errors.New("the keep-alive timer expired")
)

type phase uint8

const (
	phaseNew         phase = iota // waiting for ICReq
	phaseOpen                     // taking commands
	phaseTerminating              // sending a termination request
	phaseClosed
)

// connection is one queue pair (NVMe/TCP 1.0, 3.2). It belongs to its poller.
type connection struct {
	server    *Server
	port      *Port
	placement *balance.Placement
	poller    *poller.Poller
	local     netip.Addr
	peer      string
	done      chan struct{} // closed when the socket is, and no command is left

	fd       int
	phase    phase
	watch    *poller.Watch
	deadline *poller.Timer
	receiver receiver
	sender   sender

	// Connect sets these. association is also read under Server.mu.
	association *association
	queue       *nvmf.Queue // nil for an admin queue
	qid         uint16
	entries     uint16
	flowControl bool

	head      uint16
	commands  []*command // by transfer tag
	free      []*command
	starved   []*command // waiting for a buffer
	unpaired  *command   // the last to come, if it opens a fused pair
	buffers   buffers
	executing int
}

func newConnection(port *Port, placement *balance.Placement, fd int, local netip.Addr, peer string) *connection {
	p := placement.Poller()
	c := &connection{
		server: port.server, port: port, placement: placement, poller: p, local: local, peer: peer, done: make(chan struct{}),
		fd: fd, entries: 2, flowControl: true,
	}
	c.receiver = receiver{framing: pdu.Framing{FromHost: true}, window: adminWindowBytes}
	c.sender.job.Run = c.send
	c.deadline = p.NewTimer(func() { c.close(errNoConnect) })
	return c
}

func (c *connection) start() {
	if c.phase == phaseClosed {
		return
	}
	var err error
	if c.watch, err = c.poller.Watch(c.fd, poller.Readable, c.ready); err != nil {
		c.close(err)
		return
	}
	c.deadline.Reset(c.server.config.ConnectTimeout)
}

func (c *connection) ready(ready poller.Ready) {
	if ready&poller.Writable != 0 {
		c.sender.blocked = false
		c.poller.Defer(&c.sender.job)
	}
	if ready&(poller.Readable|poller.Broken) != 0 {
		c.receive()
	}
}

// allowed reports whether the connection may go on. It needs Server.mu.
func (c *connection) allowed() bool {
	a := c.association
	return !c.port.closed && (a == nil || a.export.access.admits(a.hostNQN) && a.export.access.offers(c.port))
}

// terminate answers a breach of the protocol by the PDU that starts offender (NVMe/TCP 1.0, 3.6.2.5).
func (c *connection) terminate(breach *pdu.Error, offender []byte) {
	request := make([]byte, pdu.MaxTermBytes)
	c.sender.control = append(c.sender.control, request[:c.sender.framing.PutTerm(request, breach, offender)]...)
	c.leave(phaseTerminating, breach)
	c.deadline.Reset(terminationTimeout)
	c.poller.Defer(&c.sender.job)
}

func (c *connection) close(reason error) {
	if c.phase == phaseClosed {
		return
	}
	if c.watch != nil {
		c.watch.Stop()
	}
	c.deadline.Stop()
	unix.Close(c.fd)
	c.executing++ // Cancelled commands must not release the connection under us.
	c.leave(phaseClosed, reason)
	c.commandEnded()
}

// leave moves on to a phase that takes no commands, and ends those there are.
func (c *connection) leave(next phase, reason error) {
	earlier := c.phase
	c.phase = next
	if earlier == phaseTerminating {
		return
	}
	c.logEnd(reason)
	c.starved, c.sender.ready = nil, nil
	for _, command := range c.commands {
		command.Cancel()
	}
	if a := c.association; a != nil && a.admin == c {
		a.end()
	}
}

func (c *connection) logEnd(reason error) {
	fields := []zap.Field{zap.String("peer", c.peer), zap.Uint16("queue", c.qid), zap.NamedError("reason", reason)}
	if a := c.association; a != nil {
		fields = append(fields, zap.String("host", a.hostNQN), zap.String("subsystem", a.export.subsystem.NQN()))
	}
	if _, breach := errors.AsType[*pdu.Error](reason); breach || errors.Is(reason, errKeepAlive) {
		c.server.log.Warn("connection failed", fields...)
	} else if c.association != nil && c.queue == nil {
		c.server.log.Info("host disconnected", fields...)
	} else if !errors.Is(reason, io.EOF) {
		c.server.log.Debug("connection closed", fields...)
	}
}

// commandEnded releases a closed connection once nothing of it is executing.
func (c *connection) commandEnded() {
	c.executing--
	if c.phase != phaseClosed || c.executing > 0 {
		return
	}
	c.closeBuffers()
	s := c.server
	s.mu.Lock()
	delete(s.connections, c)
	if c.queue != nil {
		c.queue.Close()
		delete(c.association.queues, c.qid)
	}
	s.mu.Unlock()
	close(c.done)
}
