// Package balance spreads queues over pollers by their load.
//
// A front end asks a [Balancer] where to put each new queue, and reaches the
// queue only through the [Placement] that it gets. When a poller has been
// saturated for a second while another was at most half busy, some of its queues move there.
//
// There is no goroutine. A poller samples its own load on a timer, which
// runs only while it has work or another poller is saturated.
package balance

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/poller"
)

// Config sets up a balancer.
type Config struct {
	Pollers []*poller.Poller
	// Shuffle is for tests. If it is set, each queue that has work moves on this often, whatever the load.
	Shuffle time.Duration
	// Busy is called on a poller, and returns how long that has worked. Default: its Stats.
	Busy func(*poller.Poller) time.Duration
}

// Balancer serves one set of pollers. Any goroutine may use it. A nil one places queues in rotation, and moves none.
type Balancer struct {
	config   Config
	samplers []*sampler

	mu sync.Mutex // guards each sampler's loads
}

// New returns a balancer, or nil if there is only one poller.
func New(config Config) *Balancer {
	if len(config.Pollers) < 2 {
		return nil
	}
	if config.Busy == nil {
		config.Busy = func(p *poller.Poller) time.Duration { return p.Stats().Busy }
	}
	b := &Balancer{config: config}
	for _, p := range config.Pollers {
		b.samplers = append(b.samplers, newSampler(b, p))
	}
	return b
}

// Place chooses among pollers for a new queue. Each of siblings, the pollers of the same host's other queues, counts
// as a quarter of a poller's time, so that queues which are made together are spread. Among pollers whose loads are
// alike, it takes the first from index turn on. The queue stays where it is if mover is nil.
func (b *Balancer) Place(pollers []*poller.Poller, turn int, siblings []*poller.Poller, mover Mover) *Placement {
	if b == nil {
		return Fixed(pollers[turn%len(pollers)])
	}
	var best *sampler
	var bestScore int
	b.mu.Lock()
	for i := range pollers {
		s := b.samplerOf(pollers[(turn+i)%len(pollers)])
		score := int(s.loads.peak() / siblingLoad)
		for _, p := range siblings {
			if p == s.poller {
				score++
			}
		}
		if best == nil || score < bestScore {
			best, bestScore = s, score
		}
	}
	b.mu.Unlock()
	q := Fixed(best.poller)
	q.sampler, q.mover = best, mover
	return q
}

func (b *Balancer) samplerOf(p *poller.Poller) *sampler {
	return b.samplers[slices.Index(b.config.Pollers, p)]
}

// Stats counts the moves of queues away from one poller.
type Stats struct {
	Moved     uint64
	Abandoned uint64 // because the queue's commands did not end in time
}

// Stats returns the counters of p.
func (b *Balancer) Stats(p *poller.Poller) Stats {
	if b == nil {
		return Stats{}
	}
	s := b.samplerOf(p)
	return Stats{Moved: s.moved.Load(), Abandoned: s.abandoned.Load()}
}

// sampler measures one poller, and the work of its queues. It belongs to that poller.
type sampler struct {
	balancer *Balancer
	poller   *poller.Poller
	timer    *poller.Timer
	start    func()

	since, busy time.Duration // when the sample began, and the poller's busy time then
	active      []*tally      // of the queues that have had work since

	loads            loads
	sampling         atomic.Bool
	moved, abandoned atomic.Uint64
	_                [64]byte // Its neighbour is another poller's.
}

func newSampler(b *Balancer, p *poller.Poller) *sampler {
	s := &sampler{balancer: b, poller: p}
	s.timer = p.NewTimer(s.sample)
	s.start = func() {
		if !s.timer.IsSet() {
			s.sampling.Store(true)
			s.since, s.busy = p.Now(), b.config.Busy(p)
			if b.config.Shuffle > 0 {
				s.timer.Reset(b.config.Shuffle)
			} else {
				s.timer.Reset(samplePeriod)
			}
		}
	}
	return s
}

func (s *sampler) sample() {
	b := s.balancer
	load := min(float64(b.config.Busy(s.poller)-s.busy)/float64(s.poller.Now()-s.since), 1)

	b.mu.Lock()
	s.loads.add(load)
	goesOn := len(s.active) > 0 || s.loads.peak() >= idleLoad
	if !goesOn {
		s.loads = loads{}
	}
	to, leaving := s.plan()
	b.mu.Unlock()

	for _, t := range leaving {
		t.queue.move(to)
	}
	for _, t := range s.active {
		t.work = 0
	}
	clear(s.active)
	s.active = s.active[:0]
	if goesOn {
		s.start()
	} else {
		s.sampling.Store(false)
	}
	if load >= saturatedLoad {
		for _, other := range b.samplers { // One may be busy with work that no queue counts, such as a rekey.
			if !other.sampling.Load() {
				other.poller.Post(other.start)
			}
		}
	}
}
