package tcp

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Group is the I/O queues that one poller has to one subsystem, divided among volumes.
//
// A command that was sent keeps its id until the target answers, so a slow volume cannot be made to give room
// back. Instead the group asks for more queues, and keeps one queue's depth for the volumes that are not slow.
// Only its poller calls it.
type Group struct {
	events GroupEvents
	poller *poller.Poller
	depth  int
	shares atomic.Int32 // ever made

	queues  []*Queue
	home    *Queue // the one with the fewest slow commands, which slow shares avoid
	failed  *Queue
	growing bool
	paused  bool

	active  list.List[Share] // those that have commands or are slow, or lately did
	waiting list.List[Share] // those that have commands to admit
	crowded bool             // one of them may be waiting for room, and not for its own limit
	fastest time.Duration    // the shortest time that any command has taken

	job   poller.Job
	timer *poller.Timer
}

// GroupEvents is what a Group needs of its owner. The poller calls these, so they must not block.
type GroupEvents struct {
	// Failed is called when a queue fails, before the Done of its commands.
	Failed func(error)
	// Grow asks for one more queue. It is not called again until Add.
	Grow func()
	// Replace asks for the association to be ended when Pause and Writing show that no write would be cut off.
	// The reason is ErrAuthentication if the target takes no more commands, and otherwise Withholding is true.
	Replace func(reason error)
}

// NewGroup makes a group of one queue, on that queue's poller.
func NewGroup(first *Queue, events GroupEvents) *Group {
	g := &Group{events: events, poller: first.poller, depth: first.depth, home: first, fastest: math.MaxInt64}
	g.job.Run = g.admitWaiting
	g.timer = g.poller.NewTimer(g.check)
	g.Add(first)
	return g
}

// Add gives the group another queue of the same depth.
func (g *Group) Add(q *Queue) {
	g.queues, g.growing = append(g.queues, q), false
	q.replace, q.paused = g.events.Replace, g.paused
	q.OnFailure(func(err error) {
		g.failed = q
		g.timer.Stop()
		g.poller.Defer(&g.job)
		g.events.Failed(err)
	})
	g.chooseHome()
	g.poller.Defer(&g.job)
}

// Outstanding is the number of commands that await Done.
func (g *Group) Outstanding() (commands int) {
	for s := g.active.Front(); s != nil; s = s.activeNode.Next() {
		commands += s.Outstanding()
	}
	return commands
}

// admitWaiting gives out the free room, always to the share that has the fewest commands in flight. Taking turns
// would not do: a slow share would gather every id that a fast one frees.
func (g *Group) admitWaiting() {
	g.crowded = false
	for level := 0; level != math.MaxInt; {
		next := math.MaxInt
		s := g.waiting.Front()
		for range g.waiting.Len() {
			following := s.waitingNode.Next()
			if s.inFlight.Len() > level || g.admitOne(s) {
				next = min(next, s.inFlight.Len())
			} else if g.crowded && !s.slow && g.full(s.waiting.Front()) {
				return // Others would take every id that comes free, and a fused pair needs two.
			}
			s = following
		}
		level = next
	}
}

// admitOne reports whether it admitted a command of s, and s has more.
func (g *Group) admitOne(s *Share) bool {
	c := s.waiting.Front()
	q := s.placeFor(c)
	if q == nil {
		g.crowded = g.crowded || !s.atLimit(c)
		return false
	}
	s.waiting.Remove(&c.shareNode)
	s.admit(c, q)
	g.waiting.Remove(&s.waitingNode)
	if s.waiting.Len() > 0 {
		g.waiting.Push(&s.waitingNode, s) // Among equals, another goes first next time.
	}
	return s.waiting.Len() > 0
}

// full reports whether no queue has room for c, which may be nil.
func (g *Group) full(c *Command) bool {
	depth := g.depth
	if c != nil {
		depth -= c.companions()
	}
	for _, q := range g.queues {
		if q.outstanding < depth {
			return false
		}
	}
	return true
}

// Pause stops, or resumes, the sending of new commands.
func (g *Group) Pause(paused bool) {
	g.paused = paused
	for _, q := range g.queues {
		q.paused = paused
		g.poller.Defer(&q.job)
	}
}

// Writing reports whether any command but a read or a withheld write has been in flight for at least age.
func (g *Group) Writing(age time.Duration) bool {
	return g.anyInFlight(func(s *slot) bool {
		return !s.withheld && s.command.NVMe.Opcode != nvme.OpRead && g.poller.Now()-s.command.Sent >= age
	})
}

// Withholding reports whether the target still waits for the data of an abandoned write that got no bounce buffer.
func (g *Group) Withholding() bool { return g.anyInFlight(func(s *slot) bool { return s.withheld }) }

func (g *Group) anyInFlight(matches func(*slot) bool) bool {
	for _, q := range g.queues {
		for s := q.inUse.Front(); s != nil; s = s.node.Next() {
			if s.command != nil && matches(s) {
				return true
			}
		}
	}
	return false
}
