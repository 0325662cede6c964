package poller

import (
	"container/heap"
	"time"
)

// Timer calls a function on its poller at a set time. Setting it does not allocate.
type Timer struct {
	poller *Poller
	fire   func()
	at     time.Duration
	index  int // in the heap, or -1
}

// NewTimer returns a timer that is not set.
func (p *Poller) NewTimer(fire func()) *Timer {
	return &Timer{poller: p, fire: fire, index: -1}
}

// Reset makes the timer fire once, in the first later turn that begins at least delay after this one.
func (t *Timer) Reset(delay time.Duration) {
	t.at = t.poller.now + max(delay, 1)
	if t.IsSet() {
		heap.Fix(&t.poller.timers, t.index)
	} else {
		heap.Push(&t.poller.timers, t)
	}
}

// Stop unsets the timer.
func (t *Timer) Stop() {
	if t.IsSet() {
		heap.Remove(&t.poller.timers, t.index)
	}
}

// IsSet reports whether the timer is yet to fire.
func (t *Timer) IsSet() bool { return t.index >= 0 }

// NextTimer returns when the earliest timer is due, on the scale of Now.
func (p *Poller) NextTimer() (at time.Duration, ok bool) {
	if len(p.timers) == 0 {
		return 0, false
	}
	return p.timers[0].at, true
}

func (p *Poller) fireTimers() (fired int) {
	for len(p.timers) > 0 && p.timers[0].at <= p.now {
		t := p.timers[0]
		t.Stop()
		t.fire()
		fired++
	}
	return fired
}

type timerHeap []*Timer

func (h *timerHeap) Len() int           { return len(*h) }
func (h *timerHeap) Less(i, j int) bool { return (*h)[i].at < (*h)[j].at }

func (h *timerHeap) Swap(i, j int) {
	timers := *h
	timers[i], timers[j] = timers[j], timers[i]
	timers[i].index, timers[j].index = i, j
}

func (h *timerHeap) Push(x any) {
	t, _ := x.(*Timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.index = nil, -1
	*h = (*h)[:last]
	return t
}
