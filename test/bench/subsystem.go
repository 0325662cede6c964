package main

import (
	"fmt"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/poller"
)

// subsystem is one of the target's. It does not change once a host has connected.
type subsystem struct {
	nqn         string
	serial      int
	namespaces  uint32
	sectorShift int

	// Trouble: the namespaces that have a gate of their own, and a path that carries few bytes.
	gates              map[uint32]*gate
	slowBytesPerSecond int // Writes over a slow path are not stored.
}

// export is a namespace, as an initiator finds it.
type export struct {
	*subsystem
	nsid uint32
}

func (e export) id() uuid.UUID {
	return uuid.NewSHA1(uuid.NameSpaceOID, fmt.Appendf(nil, "%s/%d", e.nqn, e.nsid))
}

// addSubsystem may be called on any goroutine but the poller's.
func (t *target) addSubsystem(s subsystem) *subsystem {
	t.poller.Call(func() {
		s.serial = len(t.subsystems)
		s.nqn = fmt.Sprint("nqn.2026-01.org.npid:bench-", s.serial)
		t.subsystems[s.nqn] = &s
	})
	return &s
}

func (s *subsystem) exports() (all []export) {
	for nsid := range s.namespaces {
		all = append(all, export{s, nsid + 1})
	}
	return all
}

// gate keeps answers back, and lets them go in order.
type gate struct {
	poller  *poller.Poller
	delay   time.Duration // of each answer
	spacing time.Duration // the least between two
	timer   *poller.Timer
	waiting []delayed
	first   int // in waiting
	lastDue time.Duration
}

type delayed struct {
	answer
	to  *connection
	due time.Duration
}

func newGate(p *poller.Poller, delay, spacing time.Duration) *gate {
	g := &gate{poller: p, delay: delay, spacing: spacing}
	g.timer = p.NewTimer(func() { g.release(p.Now()) })
	return g
}

func (g *gate) pass(to *connection, a answer) {
	if g.delay == 0 && g.spacing == 0 {
		to.answers = append(to.answers, a)
		return
	}
	g.lastDue = max(g.poller.Clock()+g.delay, g.lastDue+g.spacing)
	g.waiting = append(g.waiting, delayed{a, to, g.lastDue})
	if !g.timer.IsSet() {
		g.timer.Reset(g.lastDue - g.poller.Now())
	}
}

// release sends the answers that are due by the given time.
func (g *gate) release(by time.Duration) {
	for ; g.first < len(g.waiting) && g.waiting[g.first].due <= by; g.first++ {
		d := &g.waiting[g.first]
		d.to.answers = append(d.to.answers, d.answer)
		g.poller.Defer(&d.to.job)
	}
	if 2*g.first >= len(g.waiting) {
		g.waiting, g.first = append(g.waiting[:0], g.waiting[g.first:]...), 0
	}
	if len(g.waiting) > 0 {
		g.timer.Reset(g.waiting[g.first].due - g.poller.Now())
	} else {
		g.timer.Stop()
		g.lastDue = min(g.lastDue, g.poller.Now())
	}
}
