package balance

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/poller"
)

const (
	// A move is given up once no command has ended for silenceLimit, or after holdLimit in all. A saturated
	// poller's own backlog can take longer than the first, and its turns too, so the silence must span silentTurns.
	silenceLimit = 20 * time.Millisecond
	silentTurns  = 4
	holdLimit    = 100 * time.Millisecond
	// A queue rests after each attempt to move it, and for twice as long after each further one that soon follows.
	firstRest   = 10 * time.Second
	longestRest = 32 * firstRest
)

// Mover is a queue that can change pollers. Each method is called on the queue's poller.
type Mover interface {
	// Hold stops fetching commands.
	Hold()
	// Quiet reports whether the queue has no command, job or waiting step.
	Quiet() bool
	// Leave makes a quiet queue to's. The old poller must not touch it afterwards.
	Leave(to *poller.Poller)
	// Resume fetches again, whether or not the queue has left.
	Resume()
}

// Placement is where a queue runs. Poller, Post and Call are for any goroutine, and the rest for that poller.
type Placement struct {
	mu     sync.Mutex // orders a move and a Post
	poller atomic.Pointer[poller.Poller]
	posted atomic.Int32 // messages that have yet to run; the queue cannot leave them behind

	sampler *sampler // nil if there is no balancer
	tally   *tally
	mover   Mover
	moving  *poller.Task
	counted bool // since the move last looked

	rest, restsUntil time.Duration
}

// tally is a queue's work in one poller's present sample. It stays with that poller when the queue leaves.
type tally struct {
	queue *Placement // nil once it has left, or closed
	work  uint64
	_     [48]byte // Its neighbour may be another poller's.
}

func (t *tally) mayMove() bool {
	return t.queue != nil && t.queue.mover != nil && t.queue.moving == nil
}

// Fixed returns the placement of a queue that stays on p, and whose work is not counted.
func Fixed(p *poller.Poller) *Placement {
	q := new(Placement)
	q.poller.Store(p)
	q.tally = &tally{queue: q}
	return q
}

// Poller is the queue's poller. Only on that poller does the answer stay true.
func (q *Placement) Poller() *poller.Poller { return q.poller.Load() }

// Post has the queue's poller run message, after those posted earlier.
func (q *Placement) Post(message func()) {
	q.mu.Lock()
	q.posted.Add(1)
	q.mu.Unlock()
	q.Poller().Post(func() {
		message()
		q.posted.Add(-1)
	})
}

// Call is Post that waits for message to return. No poller may use it.
func (q *Placement) Call(message func()) {
	done := make(chan struct{})
	q.Post(func() {
		message()
		close(done)
	})
	<-done
}

// Count notes a command that has ended, with so many bytes.
func (q *Placement) Count(bytes int) {
	if q.sampler != nil {
		q.count(bytes)
	}
}

func (q *Placement) count(bytes int) {
	if s := q.sampler; q.tally.work == 0 {
		s.active = append(s.active, q.tally)
		s.start()
	}
	q.counted = true
	q.tally.work += commandCost + uint64(bytes)
}

// Close ends any move. The queue stays where it is from now on, and its mover is not called again.
func (q *Placement) Close() {
	q.tally.queue = nil
	if q.moving != nil {
		q.endMove()
	}
}

// move holds the queue, and looks in each turn whether its commands have ended.
func (q *Placement) move(to *sampler) {
	from := q.sampler
	now := from.poller.Now()
	if now-q.restsUntil > longestRest {
		q.rest = 0
	}
	q.rest = min(max(2*q.rest, firstRest), longestRest)
	q.restsUntil = now + q.rest

	q.mover.Hold()
	silentSince, turns := now, 0
	q.moving = from.poller.NewTask(func() int {
		if turns++; q.counted {
			q.counted, silentSince, turns = false, from.poller.Now(), 0
		}
		if q.mover.Quiet() && q.leave(to) {
			from.moved.Add(1)
		} else if at := from.poller.Now(); at-now >= holdLimit || at-silentSince >= silenceLimit && turns >= silentTurns {
			q.endMove()
			q.mover.Resume()
			from.abandoned.Add(1)
		}
		return 0
	}, func() bool { return false })
	q.moving.Activate()
}

func (q *Placement) endMove() {
	q.moving.Remove()
	q.moving = nil
}

// leave reports false if a message is on its way to the old poller.
func (q *Placement) leave(to *sampler) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.posted.Load() != 0 {
		return false
	}
	q.endMove()
	q.tally.queue = nil
	q.sampler, q.tally = to, &tally{queue: q}
	q.mover.Leave(to.poller)
	q.poller.Store(to.poller)
	to.poller.Post(q.mover.Resume) // Under the lock, so that it comes before any other message.
	return true
}
