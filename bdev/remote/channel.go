package remote

import (
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// pollGroup is what all volumes' channels on one poller share.
type pollGroup struct {
	poller *poller.Poller
	index  int
	free   []*task
	parked []*channel // channels with requests that wait for a route, or for a write fence to lift

	resume func()
	woken  atomic.Bool
}

func newPollGroup(p *poller.Poller, index int) *pollGroup {
	g := &pollGroup{poller: p, index: index}
	g.resume = func() {
		g.woken.Store(false)
		count := len(g.parked) // Channels that park again are appended, and wait for the next wake.
		for i := range count {
			g.parked[i].resume()
		}
		left := copy(g.parked, g.parked[count:])
		clear(g.parked[left:])
		g.parked = g.parked[:left]
	}
	return g
}

// wake has every waiting request try again. Any goroutine may call it.
func (g *pollGroup) wake() {
	if !g.woken.Swap(true) {
		g.poller.Post(g.resume)
	}
}

func (g *pollGroup) newTask() *task {
	last := len(g.free) - 1
	if last < 0 {
		t := new(task)
		t.bind()
		return t
	}
	t := g.free[last]
	g.free = g.free[:last]
	return t
}

// channel is a volume's end on one poller.
type channel struct {
	volume    *Volume
	pollGroup *pollGroup
	nextRoute int

	tasks list.List[task] // those that have a request, in the order of their deadlines
	timer *poller.Timer   // set whenever there are any

	waiting      bdev.Queue
	waitingCount int
	parked       bool
}

// Submit implements bdev.Channel.
func (c *channel) Submit(r *bdev.Request) {
	c.checkNotSubmitted(r)
	t := c.pollGroup.newTask()
	t.progress = progress{channel: c, request: r, deadline: c.pollGroup.poller.Now() + c.volume.spec.IOTimeout}
	r.Holder = t
	c.tasks.Push(&t.node, t)
	if !c.timer.IsSet() {
		c.setTimer()
	}
	if r.Unbounded {
		c.volume.fenceReplay(everyBlock)
	} else if r.Replayed && r.Op.Modifies() {
		c.volume.fenceReplay(t.remaining())
	}
	t.advance()
}

// Cancel implements bdev.Channel.
func (c *channel) Cancel(r *bdev.Request) {
	if t, ok := r.Holder.(*task); ok && t.request == r {
		t.cancel(nvme.AbortRequested)
	}
}

// Close implements bdev.Channel. Cancelled commands may still be on the wire, and need only the volume.
func (c *channel) Close() { c.timer.Stop() }

func (c *channel) setTimer() { c.timer.Reset(c.tasks.Front().deadline - c.now()) }

func (c *channel) now() time.Duration { return c.pollGroup.poller.Now() }

// expire fails the requests that are past their deadline. It gives no path status, since the host sees a drive
// with one path.
func (c *channel) expire() {
	for t := c.tasks.Front(); t != nil && t.deadline <= c.now(); t = c.tasks.Front() {
		c.volume.counters.timeouts.Add(1)
		t.cancel(nvme.NamespaceNotReady)
	}
	if c.tasks.Len() > 0 {
		c.setTimer()
	}
}

func (c *channel) park(r *bdev.Request) {
	c.waiting.Push(r)
	c.waitingCount++
	if !c.parked {
		c.parked = true
		c.pollGroup.parked = append(c.pollGroup.parked, c)
	}
}

func (c *channel) unpark(r *bdev.Request) {
	if c.waiting.Remove(r) {
		c.waitingCount--
	}
}

func (c *channel) resume() {
	c.parked = false
	for left := c.waitingCount; left > 0 && c.waitingCount > 0; left-- {
		r := c.waiting.Front()
		c.unpark(r)
		t, _ := r.Holder.(*task)
		t.advance()
	}
}
