package remote

import (
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp"
)

// pollGroup is what all volumes' channels on one poller share.
type pollGroup struct {
	poller   *poller.Poller
	index    int
	channels list.List[channel]
	parked   []*channel // channels with requests that wait for a route, or for a write fence to lift

	writerTimers list.List[fenceTimer] // those of exclusive volumes

	freeTasks    freeList[task]
	freeChildren freeList[childRequest]
	freeBatches  freeList[flushBatch]
	freeTours    freeList[flushTour]
	freeTimers   freeList[fenceTimer]
	freePairs    freeList[pair]

	resume func()
	woken  atomic.Bool

	recalling atomic.Bool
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

// freeList keeps what a poller has finished with, so that it allocates only until its load has peaked.
type freeList[T any] []*T

func (l *freeList[T]) take(create func() *T) *T {
	last := len(*l) - 1
	if last < 0 {
		return create()
	}
	item := (*l)[last]
	*l = (*l)[:last]
	return item
}

func (l *freeList[T]) put(item *T) { *l = append(*l, item) }

// channel is a volume's end on one poller.
type channel struct {
	volume    *Volume
	pollGroup *pollGroup
	nextRoute int

	node    list.Node[channel] // in the poll group's channels
	writing bool               // the volume's intents know that it sends writes
	closed  bool

	tasks     list.List[task] // those that have a request
	timer     *poller.Timer   // set whenever there are any
	expiresAt time.Duration   // when it fires
	expired   []*task

	batches    list.List[flushBatch]
	flushJob   poller.Job
	flushTimer *poller.Timer

	waiting      bdev.Queue
	waitingCount int
	parked       bool
}

func (g *pollGroup) open(v *Volume) *channel {
	c := &channel{volume: v, pollGroup: g}
	c.timer, c.flushTimer, c.flushJob.Run = g.poller.NewTimer(c.expire), g.poller.NewTimer(c.flushInBackground), c.sendBatches
	g.channels.Push(&c.node, c)
	return c
}

// Submit implements bdev.Channel.
func (c *channel) Submit(r *bdev.Request) {
	c.checkNotSubmitted(r)
	v := c.volume
	t := c.pollGroup.freeTasks.take(c.pollGroup.newTask)
	t.progress = progress{channel: c, request: r, deadline: r.Deadline, durable: (r.FUA || v.spec.WriteThrough) && r.Op.Modifies()}
	if t.deadline == 0 {
		t.deadline = c.now() + v.spec.IOTimeout
	}
	r.Holder = t
	c.tasks.Push(&t.node, t)
	c.expireBy(t.deadline)
	if r.Unbounded && r.Replayed {
		c.fenceReplay(reachOf(r))
	} else if r.Replayed && r.Op.Modifies() {
		c.fenceReplay(t.remaining())
		if r.Op == bdev.OpCompareAndWrite {
			t.finish(bdev.UnknownFate)
			return
		}
	}
	if r.Op == bdev.OpFlush {
		t.debtsReported = v.flushDebts.reported.Load()
	} else if r.Blocks == 0 && len(r.Extents) == 0 {
		t.finish(nvme.Success)
		return
	}
	t.advance()
}

// reachOf is the blocks that a predecessor may have changed for an unbounded request.
func reachOf(r *bdev.Request) span {
	if r.Reach.Blocks == 0 {
		return everyBlock
	}
	return span{r.Reach.LBA, r.Reach.End()}
}

// Cancel implements bdev.Channel.
func (c *channel) Cancel(r *bdev.Request) {
	if t, ok := r.Holder.(*task); ok && t.request == r {
		t.cancel(nvme.AbortRequested)
	}
}

// Close implements bdev.Channel. Cancelled commands may still be on the wire, and need only the volume.
func (c *channel) Close() {
	c.closed = true
	c.timer.Stop()
	c.flushTimer.Stop()
	c.pollGroup.channels.Remove(&c.node)
}

func (c *channel) now() time.Duration { return c.pollGroup.poller.Now() }

// notSent is a command's Sent while it waits for its connection.
const notSent = -1

func (c *channel) send(to *route, command *tcp.Command) {
	command.Sent = notSent
	to.inFlight[c.pollGroup.index].commands++
	if command.NVMe.Opcode == nvme.OpFlush {
		if points := to.session.flushPoints.Load(); points != nil && c.startTour(to, *points, command) {
			return
		}
	}
	c.queueOf(to).Submit(command)
}

// commandEnded undoes send, and returns how long the target had the command.
func (c *channel) commandEnded(from *route, command *tcp.Command) time.Duration {
	from.inFlight[c.pollGroup.index].commands--
	return c.timeAtTarget(command)
}

func (c *channel) timeAtTarget(command *tcp.Command) time.Duration {
	if command.Sent == notSent {
		return 0
	}
	return c.now() - command.Sent
}

// expiryInterval limits how often a channel looks through all its requests.
const expiryInterval = 10 * time.Millisecond

func (c *channel) expireBy(deadline time.Duration) {
	if !c.timer.IsSet() || deadline < c.expiresAt {
		c.expiresAt = deadline
		c.timer.Reset(deadline - c.now())
	}
}

// expire fails the requests that are past their deadline. It gives no path status, since the host sees a drive
// with one path.
func (c *channel) expire() {
	for t := c.tasks.Front(); t != nil; t = t.node.Next() {
		if t.deadline <= c.now() {
			c.expired = append(c.expired, t)
		} else {
			c.expireBy(max(t.deadline, c.now()+expiryInterval))
		}
	}
	for _, t := range c.expired {
		if t.channel != c || t.request == nil || t.deadline > c.now() { // It ended with an earlier one.
			continue
		}
		c.volume.counters.timeouts.Add(1)
		if t.retryTimer.IsSet() {
			t.cancel(t.failure)
		} else {
			t.cancel(nvme.NamespaceNotReady)
		}
	}
	c.expired = c.expired[:0]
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
