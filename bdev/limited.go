package bdev

import (
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// The directions, which wait apart so that a limit on one does not hold up the other.
const (
	reading = iota
	writing
)

// recheck is the longest that a waiting request can overlook new limits.
const recheck = 50 * time.Millisecond

// NewLimited returns a device whose requests pass each limiter in turn. Put a
// device's own limiter before one that it shares.
func NewLimited(below Device, limiters ...*Limiter) Device { return &limited{below, limiters} }

type limited struct {
	Device
	limiters []*Limiter
}

func (d *limited) Open(p *poller.Poller) Channel {
	c := new(limitedChannel)
	c.open(d.Device.Open(p), p, d.limiters)
	return c
}

type limitedChannel struct {
	below    Channel
	poller   *poller.Poller
	limiters []*Limiter
	queues   [2]waitQueue

	throttling LimiterStats // this channel's part of all its limiters' counts
}

func (c *limitedChannel) open(below Channel, p *poller.Poller, limiters []*Limiter) {
	c.below, c.poller, c.limiters = below, p, limiters
	for direction := range c.queues {
		q := &c.queues[direction]
		q.channel, q.direction, q.timer = c, direction, p.NewTimer(q.run)
	}
}

func (c *limitedChannel) queueOf(r *Request) *waitQueue {
	if r.Op == OpRead {
		return &c.queues[reading]
	}
	return &c.queues[writing]
}

func (c *limitedChannel) unlimited() bool {
	for _, limiter := range c.limiters {
		if limiter.buckets.Load() != nil {
			return false
		}
	}
	return true
}

// exempts reports whether r may pass at once. A replayed request must reach the
// device below even if it is then cancelled, or nothing would fence it.
func (c *limitedChannel) exempts(r *Request) bool {
	return c.unlimited() && c.queueOf(r).waiting.Front() == nil || r.Op == OpFlush || r.Replayed
}

func (c *limitedChannel) Submit(r *Request) {
	if c.exempts(r) {
		c.below.Submit(r)
	} else {
		c.enqueue(r)
	}
}

func (c *limitedChannel) enqueue(r *Request) {
	q := c.queueOf(r)
	q.waiting.Push(r)
	if !q.running && !q.timer.IsSet() {
		q.run()
	}
}

func (c *limitedChannel) Cancel(r *Request) {
	q := c.queueOf(r)
	first := q.waiting.Front() == r
	if !q.waiting.Remove(r) {
		c.below.Cancel(r)
		return
	}
	if first {
		if q.waitsFor != nil {
			q.waitsFor.free.Add(-int64(q.waitsFor.cost(r)))
		}
		q.admission = admission{}
		q.timer.Reset(0)
	}
	r.Done(nvme.AbortRequested)
}

func (c *limitedChannel) Close() {
	for i := range c.queues {
		c.queues[i].waiting.mustBeEmpty()
		c.queues[i].timer.Stop()
	}
	c.below.Close()
}

// waitQueue holds the requests of one direction. Only the first holds a reservation, and on one
// bucket at a time: so a deep queue gets no more of a shared limit than a
// shallow one, and a request delayed by its own limit takes nothing from others.
type waitQueue struct {
	channel   *limitedChannel
	direction int
	waiting   Queue
	timer     *poller.Timer
	running   bool
	admission
}

// admission is how far the first request has come.
type admission struct {
	limiter  int
	buckets  *buckets     // that limiter's, when the request reached it
	passed   int          // of those buckets
	waitsFor *tokenBucket // where it waits, if anywhere
	since    time.Duration
	until    time.Duration
}

func (q *waitQueue) run() {
	q.running = true
	for r := q.waiting.Front(); r != nil && q.admit(r); r = q.waiting.Front() {
		q.admission = admission{}
		q.waiting.Remove(r)
		q.channel.below.Submit(r)
	}
	q.running = false
}

// admit takes r as far as it can go. If that is not all the way it sets the timer.
func (q *waitQueue) admit(r *Request) bool {
	now := q.channel.poller.Now()
	for ; q.limiter < len(q.channel.limiters); q.limiter++ {
		limiter := q.channel.limiters[q.limiter]
		current := limiter.buckets.Load()
		if q.waitsFor != nil && (now >= q.until || current != q.buckets) {
			limiter.delayed.Add(int64(now - q.since))
			q.channel.throttling.Delayed += now - q.since
			q.waitsFor = nil
		}
		if current != q.buckets {
			q.buckets, q.passed = current, 0
		}
		for current != nil && q.waitsFor == nil && q.passed < len(current.byDirection[q.direction]) {
			q.reserve(limiter, current.byDirection[q.direction][q.passed], r, now)
			q.passed++
		}
		if q.waitsFor != nil {
			q.timer.Reset(min(q.until-now, recheck))
			return false
		}
		q.buckets, q.passed = nil, 0
	}
	return true
}

func (q *waitQueue) reserve(limiter *Limiter, b *tokenBucket, r *Request, now time.Duration) {
	cost := b.cost(r)
	if cost == 0 {
		return
	}
	if start := b.reserve(now, cost); start > now {
		q.waitsFor, q.since, q.until = b, now, start
		limiter.delays.Add(1)
		q.channel.throttling.Delays++
	}
}
