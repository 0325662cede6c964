package tcp

import (
	"time"

	"github.com/npid-project/npid/internal/list"
)

// maxTakenFirst bounds a share's commands in flight while its writes need bounce buffers.
const maxTakenFirst = 8

// Share is one volume's part of a [Group]: its own wait queue, and a limit on what it has in flight. Its methods
// are like those of a [Queue], and only the group's poller calls them.
type Share struct {
	group    *Group
	waiting  list.List[Command]
	inFlight list.List[Command] // given to a queue; oldest first
	limit    int

	slow       bool
	lateChecks int           // in a row
	lateAt     time.Duration // the last time that it was late
	answeredAt time.Duration

	activeNode, waitingNode list.Node[Share]
}

// NewShare adds a volume to the group. Any goroutine may call it. A share needs no closing.
func (g *Group) NewShare() *Share {
	g.shares.Add(1)
	return &Share{group: g, limit: g.depth}
}

// Outstanding is the number of this share's commands that await Done.
func (s *Share) Outstanding() int { return s.waiting.Len() + s.inFlight.Len() }

// Submit has c sent at the end of this turn, or once it is this share's turn and there is room.
func (s *Share) Submit(c *Command) {
	g := s.group
	if !s.activeNode.Linked() {
		g.active.Push(&s.activeNode, s)
	}
	g.watch()
	if g.waiting.Len() == 0 || !g.crowded && s.waiting.Len() == 0 {
		if q := s.placeFor(c); q != nil {
			s.admit(c, q)
			return
		}
	}
	s.waiting.Push(&c.shareNode, c)
	if !s.waitingNode.Linked() {
		g.waiting.Push(&s.waitingNode, s)
	}
	g.crowded = true
	g.poller.Defer(&g.job)
}

// Abandon is Queue.Abandon.
func (s *Share) Abandon(c *Command) (withdrawn bool) {
	if s.waiting.Remove(&c.shareNode) {
		if s.waiting.Len() == 0 {
			s.group.waiting.Remove(&s.waitingNode)
		}
		return true
	}
	switch {
	case c.share != s:
	case c.companions() > 0:
		withdrawn = c.queue.abandonPair(c)
	default:
		withdrawn = c.queue.Abandon(c)
	}
	if withdrawn {
		s.release(c)
	}
	return withdrawn
}

// placeFor returns the queue that may take c now, or nil.
func (s *Share) placeFor(c *Command) *Queue {
	g := s.group
	depth := g.depth - c.companions()
	switch {
	case g.failed != nil:
		return g.failed // It completes the command as not sent.
	case s.atLimit(c):
		return nil
	case c.Pinned:
		return s.placePinned(c)
	case !s.slow && g.home.outstanding < depth:
		return g.home
	}
	for _, q := range g.queues {
		if q != g.home && q.outstanding < depth {
			return q
		}
	}
	// There is no other room yet, or the target gives none. A slow share must still move.
	if s.slow && g.home.outstanding < (g.depth+1)/2 && (s.inFlight.Len() == 0 || len(g.queues) == 1) {
		return g.home
	}
	return nil
}

func (s *Share) atLimit(c *Command) bool {
	return s.inFlight.Len() >= s.limit || c.TakeFirst && s.inFlight.Len() >= maxTakenFirst
}

func (s *Share) admit(c *Command, q *Queue) {
	c.share, c.queue, c.admitted, c.ControllerID = s, q, s.group.poller.Now(), q.controllerID
	s.inFlight.Push(&c.shareNode, c)
	if s.slow {
		c.markSlow()
	}
	if c.companions() > 0 {
		q.Submit(c.First)
	}
	q.Submit(c)
}

func (c *Command) markSlow() {
	if !c.slow {
		c.slow = true
		c.queue.slowCommands++
	}
}

// completed runs before the Done of one of the share's commands.
func (s *Share) completed(c *Command) {
	g := s.group
	s.answeredAt = g.poller.Now()
	if took := s.answeredAt - c.admitted; took < g.fastest {
		g.fastest = took
	}
	s.release(c)
}

func (s *Share) release(c *Command) {
	s.inFlight.Remove(&c.shareNode)
	if c.slow {
		c.queue.slowCommands--
	}
	c.share, c.queue, c.slow = nil, nil, false
	if g := s.group; g.waiting.Len() > 0 && (g.crowded || s.waiting.Len() > 0) {
		g.poller.Defer(&g.job)
	}
}
