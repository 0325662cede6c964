package balance

import (
	"cmp"
	"slices"
	"time"
)

// A load is the share of its time that a poller, or one of its queues, spends working.
const (
	saturatedLoad = 0.85
	spareLoad     = 0.5  // the most on a poller that is given queues
	idleLoad      = 0.02 // below this, a poller whose queues are silent stops sampling
	siblingLoad   = 0.25
	// leastGain is how much less loaded a queue's new poller must be, with the queue, than its old one was.
	leastGain = 0.2
)

const (
	samplePeriod = 250 * time.Millisecond
	// mostMoves bounds the queues that leave a poller together, and so the harm of a wrong estimate.
	mostMoves = 32
	// commandCost is about how many bytes take a poller as long as a command itself does.
	commandCost = 16 << 10
)

// loads is a poller's latest samples.
type loads [4]float64

func (l *loads) add(load float64) {
	copy(l[1:], l[:])
	l[0] = load
}

func (l *loads) peak() float64 { return slices.Max(l[:]) }

// plan chooses the queues that should leave. It needs the balancer's mutex.
func (s *sampler) plan() (to *sampler, leaving []*tally) {
	b := s.balancer
	if b.config.Shuffle > 0 {
		next := b.samplers[(slices.Index(b.samplers, s)+1)%len(b.samplers)]
		return next, slices.DeleteFunc(slices.Clone(s.active), func(t *tally) bool { return !t.mayMove() })
	}
	to = slices.MinFunc(b.samplers, func(a, b *sampler) int { return cmp.Compare(a.loads.peak(), b.loads.peak()) })
	if slices.Min(s.loads[:]) < saturatedLoad || to.loads.peak() > spareLoad {
		return nil, nil
	}
	var work uint64
	for _, t := range s.active {
		work += t.work
	}
	slices.SortFunc(s.active, func(a, b *tally) int { return cmp.Compare(b.work, a.work) })
	gap, shed := s.loads[0]-to.loads.peak(), 0.0
	for _, t := range s.active {
		load := s.loads[0] * float64(t.work) / float64(work)
		if len(leaving) < mostMoves && t.mayMove() && s.poller.Now() >= t.queue.restsUntil && load <= gap-2*shed-leastGain {
			leaving = append(leaving, t)
			shed += load
		}
	}
	// Until new samples show the outcome, neither this poller nor any other may act on the old ones.
	if len(leaving) > 0 {
		s.loads[0] = min(s.loads[0]-shed, spareLoad)
		to.loads[0] = to.loads.peak() + shed
	}
	return to, leaving
}
