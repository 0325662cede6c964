package remote

import (
	"time"

	"github.com/npid-project/npid/nvme"
)

const shortestStall = 15 * time.Second

// A fault draws what it needs from s.random, says what it does with s.note, and ends itself with s.after.
var (
	// pathFaults may delay every tenant, and must damage nobody's data. They happen in stormy runs.
	pathFaults = []func(*simulation){
		(*simulation).powerFails,
		(*simulation).breakPort,
		(*simulation).breakPort,
		(*simulation).breakPort,
		(*simulation).updateAnyTenant,
		(*simulation).staleStandby,
		(*simulation).recoveryCopy,
	}
	// tenantFaults must delay only their own tenant. They happen in every run.
	tenantFaults = []func(*tenant){
		(*tenant).throttle,
		(*tenant).stick,
		(*tenant).flood,
		(*tenant).stall,
		(*tenant).update,
	}
)

// chooseFate decides what becomes of a command at the target.
func (s *simulation) chooseFate(c *simCommand) {
	c.delay = s.upTo(20 * time.Millisecond) // This reorders completions.
	n := s.tenants[c.NSID-1]
	if wait := time.Until(n.busyUntil); wait > 0 || n.spacing > 0 {
		c.delay += max(wait, 0)
		n.busyUntil = time.Now().Add(max(wait, 0) + n.spacing)
	}
	if n.stallsNext && c.Opcode != nvme.OpRead {
		n.stallsNext, c.delay, c.outlivesController = false, shortestStall+s.upTo(20*time.Second), true
		if s.off == patience {
			s.after(10*time.Second, c.conn.cut)
		}
	}
	if !s.stormy {
		return
	}
	switch roll := s.random.IntN(200); {
	case roll < 12:
		c.delay = s.upTo(4 * time.Second)
	case roll < 18:
		c.corrupt = true
	case roll < 19:
		c.mute = true
	case roll < 20:
		c.status = nvme.InternalPathError
	case roll < 21:
		c.status = nvme.WriteFault
	case roll < 22:
		c.status = nvme.WriteFault | nvme.DoNotRetry
	}
}

func (s *simulation) breakPort() {
	p := s.ports[s.random.IntN(len(s.ports))]
	switch kind := s.random.IntN(4); {
	case p.down || p.silent:
	case kind == 0:
		s.note("%s is down", p.address)
		p.down = true
		s.cut(p)
		s.after(s.upTo(12*time.Second), func() { p.down = false })
	case kind == 1:
		s.note("%s is silent", p.address)
		p.silent = true
		s.after(s.upTo(8*time.Second), func() { p.silent = false })
	case kind == 2 && p.ana != 0:
		state := []ANAState{ANANonOptimized, ANAInaccessible, ANAChange}[s.random.IntN(3)]
		s.note("%s is %v", p.address, state)
		p.setANA(state)
		s.after(s.upTo(6*time.Second), func() { p.setANA(ANAOptimized) })
	default:
		s.note("%s is cut", p.address)
		s.cut(p)
	}
}

func (s *simulation) powerFails() {
	s.settle()
	s.note("the target loses power")
	s.losePower(s.ports...)
}

// crash kills the process, or stops it with no time to drain, and starts another.
func (s *simulation) crash() {
	s.settle()
	crashed := s.random.IntN(2) == 0
	s.note("the process ends; crashed: %v", crashed)
	var restores []func()
	for _, n := range s.tenants {
		restores = append(restores, n.die(crashed))
	}
	s.call(s.fabric.Close)
	s.startFabric()
	for _, restore := range restores {
		restore()
	}
}

func (n *tenant) throttle() {
	n.note("tenant %d is throttled", n.number)
	n.spacing = n.upTo(100 * time.Millisecond)
	n.after(n.upTo(5*time.Second), func() { n.spacing = 0 })
}

func (n *tenant) stick() {
	n.note("tenant %d is stuck", n.number)
	n.busyUntil = time.Now().Add(n.upTo(6 * time.Second))
}

// stall has the back end hold one command for longer than any timeout, and then run it whatever has become of its
// controller. Only a connection that lasts protects against that, so it is left out where connections may end.
func (n *tenant) stall() {
	n.note("tenant %d has a stalled back end", n.number)
	n.stallsNext = !n.stormy
}

// flood queues more commands for a stuck namespace than a connection has slots.
func (n *tenant) flood() {
	n.stick()
	for range 80 {
		io := read(simBlocks, 1).on(n.random.IntN(len(n.pollers)))
		n.flooding = append(n.flooding, n.drive.submit(io))
	}
}
