package tcp

import (
	"math"
	"time"
)

// How a Group finds the volumes that the target is throttling or has left hanging.
const (
	checkInterval = 5 * time.Millisecond
	// A command is late after lateTime plus lateFactor times the fastest answer, so a distant target is not slow.
	lateTime   = 10 * time.Millisecond
	lateFactor = 4
	// lateChecksNeeded keeps one stall of the poller itself from making every share slow.
	lateChecksNeeded = 2
	// slowTime is how long a share stays slow after it was last late. It is stuck after as long with no answer.
	slowTime = time.Second

	// slowDepths is how many queue depths the slow shares divide among them. More would gain them nothing, and a
	// target such as SPDK's gives each throttled command a buffer from a pool that all its hosts share.
	slowDepths = 4
	// leastDepthFraction gives the least limit of a slow share, as a part of the queue depth.
	leastDepthFraction = 16
	// slackFraction is the part of a queue that slow shares may hold, while nobody waits, before another is opened.
	slackFraction = 8
)

// watch keeps the checks running, unless one volume has the group to itself.
func (g *Group) watch() {
	if !g.timer.IsSet() && g.shares.Load() > 1 && g.failed == nil {
		g.timer.Reset(checkInterval)
	}
}

// check sets each share's limit, and asks for a queue if slow shares need part of the others' depth.
func (g *Group) check() {
	now, lateAfter, throttled := g.poller.Now(), lateTime, 0
	if g.fastest != math.MaxInt64 {
		lateAfter += lateFactor * g.fastest
	}
	for s := g.active.Front(); s != nil; s = s.activeNode.Next() {
		if s.classify(now, lateAfter); s.slow && !s.stuck(now) {
			throttled++
		}
	}
	least := max(g.depth/leastDepthFraction, 1)
	allowance := min(max(slowDepths*g.depth/max(throttled, 1), least), g.depth)
	demand := 0
	var next *Share
	for s := g.active.Front(); s != nil; s = next {
		switch next = s.activeNode.Next(); {
		case !s.slow:
			s.limit = g.depth
		case s.stuck(now):
			s.limit = least
		case s.lateChecks > 0:
			s.limit = allowance
		default:
			s.limit = min(s.limit+s.limit/4+1, g.depth)
		}
		if s.slow {
			demand += max(s.inFlight.Len(), min(s.Outstanding(), s.limit))
		} else if s.Outstanding() == 0 {
			g.active.Remove(&s.activeNode)
		}
	}
	g.chooseHome()
	g.growFor(demand)
	if g.waiting.Len() > 0 {
		g.poller.Defer(&g.job)
	}
	if g.active.Len() > 0 {
		g.watch()
	}
}

func (s *Share) classify(now, lateAfter time.Duration) {
	if oldest := s.inFlight.Front(); oldest == nil || now-oldest.admitted < lateAfter {
		s.lateChecks = 0
		s.slow = s.slow && now-s.lateAt < slowTime
		return
	}
	if s.lateChecks++; s.lateChecks < lateChecksNeeded {
		return
	}
	if s.lateAt = now; !s.slow {
		s.slow = true
		for c := s.inFlight.Front(); c != nil; c = c.shareNode.Next() {
			c.markSlow()
		}
	}
}

func (s *Share) stuck(now time.Duration) bool {
	oldest := s.inFlight.Front()
	return oldest != nil && now-max(oldest.admitted, s.answeredAt) >= slowTime
}

func (g *Group) chooseHome() {
	for _, q := range g.queues {
		if q.slowCommands < g.home.slowCommands {
			g.home = q
		}
	}
}

// growFor asks for a queue unless one is left over when slow shares have demand commands in flight.
func (g *Group) growFor(demand int) {
	short := demand - (len(g.queues)-1)*g.depth
	if !g.growing && (short > g.depth/slackFraction || short > 0 && g.crowded) {
		g.growing = true
		g.events.Grow()
	}
}
