package remote

import (
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// worker is what the channels of one poller share.
type worker struct {
	poller *poller.Poller
	index  int
	free   []*task
	parked []*channel // those with requests that wait for a route or a fence

	resume func()
	woken  atomic.Bool
}

func newWorker(p *poller.Poller, index int) *worker {
	w := &worker{poller: p, index: index}
	w.resume = func() {
		w.woken.Store(false)
		count := len(w.parked) // Those that park again join behind this mark.
		for i := range count {
			w.parked[i].resume()
		}
		left := copy(w.parked, w.parked[count:])
		clear(w.parked[left:])
		w.parked = w.parked[:left]
	}
	return w
}

// wake has every waiting request try again. Any goroutine may call it.
func (w *worker) wake() {
	if !w.woken.Swap(true) {
		w.poller.Post(w.resume)
	}
}

func (w *worker) newTask() *task {
	last := len(w.free) - 1
	if last < 0 {
		t := new(task)
		t.bind()
		return t
	}
	t := w.free[last]
	w.free = w.free[:last]
	return t
}

// channel is a volume's end on one poller.
type channel struct {
	volume    *Volume
	worker    *worker
	nextRoute int

	oldest, newest *task         // of those with a request, which is also the order of their deadlines
	timer          *poller.Timer // set whenever there are any

	waiting      bdev.Queue
	waitingCount int
	parked       bool
}

// Submit implements bdev.Channel.
func (c *channel) Submit(r *bdev.Request) {
	t := c.worker.newTask()
	t.progress = progress{channel: c, request: r, deadline: c.worker.poller.Now() + c.volume.spec.IOTimeout}
	r.Holder = t
	c.enlist(t)
	if r.Unbounded {
		c.volume.fenceReplay(everyBlock)
	} else if r.Replayed && r.Op.Modifies() {
		c.volume.fenceReplay(t.rest())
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

func (c *channel) enlist(t *task) {
	t.older = c.newest
	if c.newest == nil {
		c.oldest = t
	} else {
		c.newest.newer = t
	}
	c.newest = t
	if !c.timer.IsSet() {
		c.setTimer()
	}
}

func (c *channel) delist(t *task) {
	if t.older == nil {
		c.oldest = t.newer
	} else {
		t.older.newer = t.newer
	}
	if t.newer == nil {
		c.newest = t.older
	} else {
		t.newer.older = t.older
	}
}

func (c *channel) setTimer() { c.timer.Reset(c.oldest.deadline - c.now()) }

func (c *channel) now() time.Duration { return c.worker.poller.Now() }

// expire fails the requests that have had their time. Path statuses would mean
// nothing to a host that sees a plain drive.
func (c *channel) expire() {
	for c.oldest != nil && c.oldest.deadline <= c.now() {
		c.volume.counters.timeouts.Add(1)
		c.oldest.cancel(nvme.NamespaceNotReady)
	}
	if c.oldest != nil {
		c.setTimer()
	}
}

func (c *channel) park(r *bdev.Request) {
	c.waiting.Push(r)
	c.waitingCount++
	if !c.parked {
		c.parked = true
		c.worker.parked = append(c.worker.parked, c)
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
