package tcp

import "github.com/npid-project/npid/internal/invariants"

// These checks catch our own bugs. Without the build tag "invariants" they compile to nothing.

// freedByte fills a released buffer, so that a late reader gets data that is plainly wrong.
const freedByte = 0xdb

func (c *Command) markSubmitted() {
	if invariants.Enabled {
		c.submitted = true
	}
}

func (c *Command) markCompleted() {
	if invariants.Enabled {
		if !c.submitted {
			panic("tcp: command completed twice")
		}
		c.submitted = false
	}
}

func (s *slot) checkInUse() {
	if invariants.Enabled && !s.node.Linked() {
		panic("tcp: slot used after release")
	}
}

// checkUnreferenced runs before s is released.
func (q *Queue) checkUnreferenced(s *slot) {
	if invariants.Enabled {
		for p := q.out.pdus.Front(); p != nil; p = p.node.Next() {
			if p.slot == s {
				panic("tcp: slot released with a PDU still to send")
			}
		}
		for _, waiting := range q.out.r2tQueue {
			if waiting == s {
				panic("tcp: slot released with an R2T still to answer")
			}
		}
	}
}

func (p *pduBuffer) checkInUse() {
	if invariants.Enabled && !p.inUse {
		panic("tcp: PDU buffer used after release")
	}
}

func (p *pduBuffer) markTaken() {
	if invariants.Enabled {
		p.inUse = true
	}
}

func (p *pduBuffer) markReleased() {
	if invariants.Enabled {
		p.checkInUse()
		if p.running || p.node.Linked() {
			panic("tcp: PDU buffer released while the accel driver or the socket needs it")
		}
		p.inUse = false
	}
}

func (p *pduBuffer) checkRunning() {
	if invariants.Enabled && !p.running {
		panic("tcp: accel sequence completed twice")
	}
}

func (b *socketBuffer) checkInUse() {
	if invariants.Enabled && b.users <= 0 {
		panic("tcp: socket buffer used after release")
	}
}

// scribble overwrites a buffer that is going back to the pool.
func (b *socketBuffer) scribble() {
	if invariants.Enabled {
		b.bytes[0] = freedByte
		for filled := 1; filled < len(b.bytes); filled *= 2 {
			copy(b.bytes[filled:], b.bytes[:filled])
		}
	}
}
