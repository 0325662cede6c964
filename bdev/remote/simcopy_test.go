package remote

import (
	"slices"
	"time"

	"github.com/npid-project/npid/nvme"
)

// staleStandby has a port reconnect as a standby that has missed every change. No host may hear of what it says.
func (s *simulation) staleStandby() {
	p := s.ports[s.random.IntN(len(s.ports))]
	if p.ana == 0 {
		return
	}
	s.note("%s is a stale standby", p.address)
	p.describe = func(id *nvme.IdentifyNamespace) {
		if !p.ana.usable() {
			outOfDate(id)
		}
	}
	p.setANA(ANAInaccessible)
	s.cut(p)
	check := func() {
		for _, n := range s.tenants {
			if info := n.drive.Info(); info.Blocks != diskBlocks || info.ReadOnly {
				s.violated("tenant %d was told %+v", n.number, info)
			}
		}
	}
	lasts := s.upTo(6 * time.Second)
	s.after(lasts/2, check)
	s.after(lasts, func() {
		check()
		p.setANA(ANAOptimized)
	})
	s.after(lasts+tick, check)
}

// recoveryCopy restarts the process with one more path, to a copy of the target, while the true paths are down.
func (s *simulation) recoveryCopy() {
	if s.random.IntN(3) != 0 { // A crash cuts every other fault short.
		return
	}
	copied := s.newCopy()
	s.note("%s is a recovery copy", copied.address)
	copied.identify = withSerial("COPY")
	copied.intercept = func(c *simCommand) { s.violated("the copy got a command for namespace %d", c.NSID) }
	for _, n := range s.tenants {
		n.spec.Paths = slices.Concat([]Endpoint{{Address: copied.address}}, n.spec.Paths)
	}
	for _, p := range s.ports {
		if !p.down {
			s.setDown(p, true)
			s.after(s.upTo(3*time.Second), func() { p.down = false })
		}
	}
	s.crash()
}
