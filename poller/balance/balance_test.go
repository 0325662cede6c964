package balance

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/poller"
)

const tick = 5 * time.Millisecond

// world is pollers in simulated time, each as busy as its queues ask.
type world struct {
	*testing.T
	now      time.Duration
	pollers  []*poller.Poller
	busy     []time.Duration
	other    []float64 // load that no queue counts
	balancer *Balancer
	queues   []*queue
}

type queue struct {
	*Placement
	demand      float64
	stuck, held bool
	holds       int
	heldFor     time.Duration
}

func (q *queue) Hold()                { q.held = true; q.holds++ }
func (q *queue) Quiet() bool          { return !q.stuck }
func (q *queue) Leave(*poller.Poller) {}
func (q *queue) Resume()              { q.held = false }

func newWorld(t *testing.T, pollers int) *world {
	w := &world{T: t, busy: make([]time.Duration, pollers), other: make([]float64, pollers)}
	for i := range pollers {
		p, err := poller.New(poller.Config{Index: i, Clock: func() time.Duration { return w.now }})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(p.Close)
		w.pollers = append(w.pollers, p)
	}
	w.balancer = New(Config{Pollers: w.pollers, Busy: func(p *poller.Poller) time.Duration { return w.busy[p.Index()] }})
	return w
}

func (w *world) add(index int, demands ...float64) (last *queue) {
	for _, demand := range demands {
		last = &queue{demand: demand}
		last.Placement = w.balancer.Place(w.pollers[index:index+1], 0, nil, last)
		w.queues = append(w.queues, last)
	}
	return last
}

func (w *world) demands() []float64 {
	sums := slices.Clone(w.other)
	for _, q := range w.queues {
		sums[q.Poller().Index()] += q.demand
	}
	return sums
}

func (w *world) run(span time.Duration) {
	for end := w.now + span; w.now < end; {
		for _, q := range w.queues {
			if q.held {
				q.heldFor += tick
			} else if q.demand > 0 {
				q.Count(int(q.demand*1000*commandCost) - commandCost)
			}
		}
		w.now += tick
		for i, demand := range w.demands() {
			w.busy[i] += time.Duration(min(demand, 1) * float64(tick))
			w.pollers[i].Turn()
		}
	}
}

func (w *world) moves() (sum uint64) {
	for _, p := range w.pollers {
		sum += w.balancer.Stats(p).Moved
	}
	return sum
}

func TestLoadsSettleAndStaySettled(t *testing.T) {
	for name, c := range map[string]struct {
		demands [][]float64
		moves   uint64
		busiest float64
	}{
		"two busy queues part":                      {[][]float64{{1, 1}, {}}, 1, 1},
		"a queue that fills its poller stays":       {[][]float64{{1}, {}}, 0, 1},
		"its small neighbour leaves":                {[][]float64{{1, 0.05}, {}}, 1, 1},
		"a poller with time to spare keeps all":     {[][]float64{{0.4, 0.4}, {}}, 0, 0.8},
		"a fairly busy poller gets nothing":         {[][]float64{{0.5, 0.5}, {0.6}}, 0, 1},
		"a move that gains too little is not made":  {[][]float64{{0.5, 0.5}, {0.4}}, 0, 1},
		"two pollers do not swamp the same one":     {[][]float64{{0.5, 0.5}, {0.5, 0.5}, {}}, 1, 1},
		"three busy queues on two pollers settle":   {[][]float64{{1, 1, 1}, {}}, 1, 2},
		"four busy queues spread over four pollers": {[][]float64{{1, 1, 1, 1}, {}, {}, {}}, 4, 1},
		"many small queues move together":           {[][]float64{slices.Repeat([]float64{0.01}, 100), {}}, mostMoves, 0.68},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, len(c.demands))
			for i, demands := range c.demands {
				w.add(i, demands...)
			}
			w.run(time.Minute)
			if w.moves() != c.moves || slices.Max(w.demands()) > c.busiest+1e-6 {
				t.Errorf("%d moves left demands of %v, want %d and at most %v", w.moves(), w.demands(), c.moves, c.busiest)
			}
		})
	}
}

func TestBurstsMoveNothing(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.add(0, 1), w.add(0, 1)
	for range 20 {
		a.demand, b.demand = 1, 1
		w.run(700 * time.Millisecond)
		a.demand, b.demand = 0.1, 0.1
		w.run(400 * time.Millisecond)
	}
	if w.moves() != 0 {
		t.Errorf("there were %d moves", w.moves())
	}
}

func TestWorkThatNoQueueCountsKeepsQueuesAway(t *testing.T) {
	w := newWorld(t, 2)
	w.add(0, 0.5, 0.5)
	w.other[1] = 0.9
	w.run(10 * time.Second)
	before := w.moves()
	w.other[1] = 0
	if w.run(3 * time.Second); before != 0 || w.moves() != 1 {
		t.Errorf("there were %d moves during that work and %d after it, want 0 and 1", before, w.moves())
	}
}

func TestAStuckQueueIsHeldBrieflyAndEverMoreRarely(t *testing.T) {
	w := newWorld(t, 2)
	q := w.add(0, 0.3)
	w.add(0, 3)
	q.stuck = true
	w.run(3 * time.Minute)
	const attempts = 5 // after 1, 11, 31, 71 and 151 s
	if stats := w.balancer.Stats(w.pollers[0]); q.holds != attempts || q.heldFor > attempts*(silenceLimit+tick) || stats != (Stats{Abandoned: attempts}) {
		t.Errorf("it was held %d times, for %v in all; the counters are %+v", q.holds, q.heldFor, stats)
	}
}

func TestAMoveWaitsLongerWhileCommandsEnd(t *testing.T) {
	for backlog, want := range map[time.Duration]Stats{holdLimit / 2: {Moved: 1}, 2 * holdLimit: {Abandoned: 1}} {
		w := newWorld(t, 2)
		q := w.add(0, 0.3)
		q.stuck = true
		for q.move(w.balancer.samplers[1]); q.held; q.stuck = w.now < backlog {
			if q.Poller() == w.pollers[0] {
				q.Count(0)
			}
			w.run(tick)
		}
		if got := w.balancer.Stats(w.pollers[0]); got != want || q.heldFor > holdLimit {
			t.Errorf("with a backlog of %v, it was held for %v and the counters are %+v", backlog, q.heldFor, got)
		}
	}
}

func TestAClosedQueueIsLeftAlone(t *testing.T) {
	w := newWorld(t, 2)
	q := w.add(0, 0.3)
	q.stuck = true
	q.move(w.balancer.samplers[1])
	q.Close()
	q.stuck = false
	if w.run(time.Second); !q.held || q.Poller() != w.pollers[0] {
		t.Error("it was resumed or moved")
	}
}

func TestIdlePollersSetNoTimer(t *testing.T) {
	w := newWorld(t, 2)
	q := w.add(0, 1)
	w.run(2 * time.Second)
	q.demand = 0
	w.run(2 * time.Second)
	for i, p := range w.pollers {
		if _, set := p.NextTimer(); set || w.balancer.samplers[i].loads.peak() != 0 {
			t.Errorf("poller %d still samples, or counts as loaded", i)
		}
	}
	if New(Config{Pollers: w.pollers[:1]}) != nil {
		t.Error("one poller has a balancer")
	}
}

func TestPlacement(t *testing.T) {
	w := newWorld(t, 3)
	expect := func(b *Balancer, want ...int) {
		t.Helper()
		var siblings []*poller.Poller
		var got []int
		for i := range want {
			siblings = append(siblings, b.Place(w.pollers, 1+i, siblings, nil).Poller())
			got = append(got, siblings[i].Index())
		}
		if !slices.Equal(got, want) {
			t.Errorf("a host's queues went to pollers %v, want %v", got, want)
		}
	}
	expect(w.balancer, 1, 2, 0, 1, 2, 0)
	w.add(1, 0.8)
	w.add(2, 0.3)
	w.run(time.Second)
	expect(w.balancer, 0, 2, 0, 2, 0, 0)
	expect(nil, 1, 2, 0, 1)
}

func TestMessagesFollowAMovingQueueInOrder(t *testing.T) {
	pollers := pollertest.Start(t, 2)
	b, q := New(Config{Pollers: pollers, Shuffle: time.Microsecond}), new(queue)
	q.Placement = b.Place(pollers, 0, nil, q)
	var senders sync.WaitGroup
	for range 2 {
		senders.Go(func() {
			sent, received := 0, 0
			for ; b.Stats(pollers[1]).Moved < 20; time.Sleep(20 * time.Microsecond) {
				for range 3 {
					number := sent
					sent++
					q.Post(func() {
						if q.Count(0); number != received {
							t.Errorf("message %d came in place of %d", number, received)
						}
						received++
					})
				}
			}
		})
	}
	senders.Wait()
	q.Call(q.Close)
}
