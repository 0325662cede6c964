package tcp

import (
	"errors"
	"math/bits"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp/pdu"
)

// Queue is one I/O queue and its connection. Only its poller calls it.
//
// Callbacks never come from inside Submit or Abandon, and may call any method.
type Queue struct {
	queueConfig
	pool *accel.Pool
	err  error

	slots       []slot
	freeSlots   []*slot
	indexMask   uint16             // the bits of a command id that are not its generation
	backlog     list.List[Command] // waiting for a slot or for the socket
	finished    list.List[Command] // waiting for Done
	outstanding int

	inUse list.List[slot] // oldest first

	out      output
	in       input
	zeroCopy zeroCopy
	reserve  reserve

	// These serve the queue's Group, if it has one.
	slowCommands    int
	paused          bool
	unauthenticated bool
	replace         func(reason error)

	freePDUs    []*pduBuffer
	freeBuffers []*socketBuffer

	job       poller.Job
	timer     *poller.Timer
	onFailure func(error)
}

// queueConfig is what connecting has settled.
type queueConfig struct {
	poller         *poller.Poller
	socket         Socket
	tx, rx         pdu.Framing
	controllerID   uint16
	depth          int
	inCapsuleBytes int
	maxH2CBytes    int
	timeout        time.Duration
	ended          func(error)  // tells the controller
	shuttingDown   *atomic.Bool // the controller's
}

func newQueue(config queueConfig) *Queue {
	q := &Queue{queueConfig: config, pool: config.poller.Accel().Pool()}
	q.slots = make([]slot, q.depth)
	q.indexMask = 1<<bits.Len(uint(q.depth)) - 1 // No index is all ones, so no id is 0xffff.
	for i := q.depth - 1; i >= 0; i-- {
		q.slots[i].cid = uint16(i)
		q.freeSlots = append(q.freeSlots, &q.slots[i])
	}
	q.job.Run = q.run
	q.timer = q.poller.NewTimer(q.checkLiveness)
	q.zeroCopy.timer = q.poller.NewTimer(q.checkZeroCopyIdle)
	q.out.waiter.Resume = q.run
	q.in.waiter.Resume = q.resumeInput
	q.in.origin = -q.rx.Layout(pdu.TypeC2HData, 1).DataOffset & (cacheLineBytes - 1)
	return q
}

func (q *Queue) start() {
	if q.err != nil {
		return
	}
	q.openReserve()
	if err := q.socket.Watch(q.poller, q.ready); err != nil {
		q.fail(err)
	}
}

// OnFailure has report called once if the queue fails, or has failed, before
// the Done of the commands that it held. Close is no failure.
func (q *Queue) OnFailure(report func(error)) {
	q.onFailure = report
	if q.err != nil {
		q.poller.Defer(&q.job)
	}
}

// Err returns why the queue has ended, or nil while it works.
func (q *Queue) Err() error { return q.err }

// Outstanding is the number of commands that await Done.
func (q *Queue) Outstanding() int { return q.outstanding }

// Submit has c sent at the end of this turn, or in its order once there is room.
func (q *Queue) Submit(c *Command) {
	if c.node.Linked() || c.slot != nil || c.Data != nil && c.Size > maxTransferBytes {
		panic("tcp: command submitted twice, or with too much data")
	}
	c.markSubmitted()
	q.outstanding++
	if q.err == nil {
		q.backlog.Push(&c.node, c)
		q.prefetch(c)
	} else {
		q.finish(c, Result{Outcome: NotSent, Status: nvme.HostPathError})
	}
	q.poller.Defer(&q.job)
}

// Abandon cancels a submitted command. Once it returns, neither the queue nor the accel driver will touch c.Data
// or the memory behind it.
//
// If nothing of c was sent, Abandon withdraws it and returns true; Done is not called. Otherwise c runs to its end
// and Done tells how it went. A read's data is discarded. A write's data is copied to a bounce buffer now, so that
// the target gets the right bytes. If the pool has no room, the data is never sent, and the connection has to end:
// at once, or for a queue in a [Group] when its owner chooses.
func (q *Queue) Abandon(c *Command) (withdrawn bool) {
	switch s := c.slot; {
	case q.backlog.Remove(&c.node):
		c.markCompleted()
	case c.result.Outcome == NotSent && q.finished.Remove(&c.node):
	case s == nil:
		return false
	case !s.sent:
		c.markCompleted()
		q.quiesce(s)
		s.command, c.slot = nil, nil
		q.dropCapsule(s)
		q.poller.Defer(&q.job)
	default:
		s.abandoned = true
		if s.direction == toController && !s.answered && !s.withheld && s.needsBounce() {
			if !q.pool.HasSpare(s.size) || !q.bounce(s) {
				q.withhold(s)
			}
		}
		q.quiesce(s)
		return false
	}
	q.outstanding--
	return true
}

// quiesce returns once the driver is done with the memory of the slot's command.
func (q *Queue) quiesce(s *slot) {
	if s.running > 0 {
		q.poller.Accel().Drain()
	}
}

// Close resets the connection and ends its controller. Every command is Done before it returns.
func (q *Queue) Close() {
	q.onFailure = nil
	q.fail(ErrClosed)
	q.deliver()
}

func (q *Queue) finish(c *Command, result Result) {
	c.markCompleted()
	c.slot, c.result = nil, result
	q.finished.Push(&c.node, c)
}

// deliver makes the callbacks. They may call the queue, so it must not run inside any of the queue's loops.
func (q *Queue) deliver() {
	// The budget ends the loop even if each Done submits its command to a dead queue again.
	for budget := q.outstanding; ; budget-- {
		if report := q.onFailure; q.err != nil && report != nil {
			q.onFailure = nil
			report(q.err)
		}
		c := q.finished.Front()
		if c == nil || budget == 0 {
			return
		}
		q.finished.Remove(&c.node)
		q.outstanding--
		if c.share != nil {
			c.share.completed(c)
		}
		c.Done(c.result)
	}
}

// run is the work at the end of a turn.
func (q *Queue) run() {
	if q.err == nil && !q.out.blocked {
		q.send()
	}
	q.resumeInput() // The driver may have freed a buffer.
	q.deliver()
}

func (q *Queue) ready(events poller.Ready) {
	if q.err != nil {
		return
	}
	if events&poller.Writable != 0 && q.out.blocked {
		q.out.blocked = false
		q.poller.Defer(&q.job)
	}
	switch broken := events&poller.Broken != 0; {
	case broken && q.in.stalled: // Nothing can be read, and epoll would repeat the event in every turn.
		q.fail(errors.New("the connection broke"))
	case broken || events&poller.Readable != 0:
		q.receive()
	}
}

func (q *Queue) updateWatch() {
	if q.err != nil {
		return
	}
	var want poller.Ready
	if !q.in.stalled {
		want |= poller.Readable
	}
	if q.out.blocked {
		want |= poller.Writable
	}
	q.socket.Want(want)
}

// fail ends the connection and resolves every command. Callbacks follow later.
func (q *Queue) fail(err error) {
	if q.err != nil {
		return
	}
	q.err = err
	q.closeSocket()
	q.ended(err)
	q.timer.Stop()
	q.pool.Leave(&q.out.waiter)
	q.pool.Leave(&q.in.waiter)
	q.stopZeroCopy()
	for i := range q.slots {
		s := &q.slots[i]
		q.releasePinned(s, false)
		if s.command != nil {
			q.quiesce(s)
			q.finish(s.command, s.result())
			s.command = nil
		}
		q.freeSlotMemory(s)
	}
	for c := q.backlog.Pop(); c != nil; c = q.backlog.Pop() {
		q.finish(c, Result{Outcome: NotSent, Status: nvme.HostPathError})
	}
	q.discardOutput()
	q.releaseInput()
	q.closeReserve()
	q.poller.Defer(&q.job)
}
