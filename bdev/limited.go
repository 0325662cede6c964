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
	c := &limitedChannel{below: d.Device.Open(p), poller: p, limiters: d.limiters}
	for direction := range c.lanes {
		l := &c.lanes[direction]
		l.channel, l.direction, l.timer = c, direction, p.NewTimer(l.run)
	}
	return c
}

type limitedChannel struct {
	below    Channel
	poller   *poller.Poller
	limiters []*Limiter
	lanes    [2]lane
}

func (c *limitedChannel) laneOf(r *Request) *lane {
	if r.Op == OpRead {
		return &c.lanes[reading]
	}
	return &c.lanes[writing]
}

func (c *limitedChannel) unlimited() bool {
	for _, limiter := range c.limiters {
		if limiter.meters.Load() != nil {
			return false
		}
	}
	return true
}

func (c *limitedChannel) Submit(r *Request) {
	l := c.laneOf(r)
	// A replayed request must reach the device below even if it is then cancelled, or nothing would fence it.
	if r.Op == OpFlush || r.Replayed || l.waiting.Front() == nil && c.unlimited() {
		c.below.Submit(r)
		return
	}
	l.waiting.Push(r)
	if !l.running && !l.timer.IsSet() {
		l.run()
	}
}

func (c *limitedChannel) Cancel(r *Request) {
	l := c.laneOf(r)
	first := l.waiting.Front() == r
	if !l.waiting.Remove(r) {
		c.below.Cancel(r)
		return
	}
	if first {
		if l.held != nil {
			l.held.free.Add(-int64(l.held.cost(r)))
		}
		l.progress = progress{}
		l.timer.Reset(0)
	}
	r.Done(nvme.AbortRequested)
}

func (c *limitedChannel) Close() {
	for i := range c.lanes {
		c.lanes[i].timer.Stop()
	}
	c.below.Close()
}

// lane is a line of requests. Only the first holds a reservation, and on one
// meter at a time: so a deep queue gets no more of a shared limit than a
// shallow one, and a request held by its own limit takes nothing from others.
type lane struct {
	channel   *limitedChannel
	direction int
	waiting   Queue
	timer     *poller.Timer
	running   bool
	progress
}

// progress is how far the first request has come.
type progress struct {
	limiter int
	meters  *meters // that limiter's, when the request reached it
	passed  int     // of those meters
	held    *meter  // where it waits, if anywhere
	since   time.Duration
	until   time.Duration
}

func (l *lane) run() {
	l.running = true
	for r := l.waiting.Front(); r != nil && l.admit(r); r = l.waiting.Front() {
		l.progress = progress{}
		l.waiting.Remove(r)
		l.channel.below.Submit(r)
	}
	l.running = false
}

// admit takes r as far as it can go. If that is not all the way it sets the timer.
func (l *lane) admit(r *Request) bool {
	now := l.channel.poller.Now()
	for ; l.limiter < len(l.channel.limiters); l.limiter++ {
		limiter := l.channel.limiters[l.limiter]
		current := limiter.meters.Load()
		if l.held != nil && (now >= l.until || current != l.meters) {
			limiter.delayed.Add(int64(now - l.since))
			l.held = nil
		}
		if current != l.meters {
			l.meters, l.passed = current, 0
		}
		for current != nil && l.held == nil && l.passed < len(current.byDirection[l.direction]) {
			l.reserve(limiter, current.byDirection[l.direction][l.passed], r, now)
			l.passed++
		}
		if l.held != nil {
			l.timer.Reset(min(l.until-now, recheck))
			return false
		}
		l.meters, l.passed = nil, 0
	}
	return true
}

func (l *lane) reserve(limiter *Limiter, m *meter, r *Request, now time.Duration) {
	cost := m.cost(r)
	if cost == 0 {
		return
	}
	if start := m.reserve(now, cost); start > now {
		l.held, l.since, l.until = m, now, start
		limiter.delays.Add(1)
	}
}
