package ublk

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/uring"
	"github.com/npid-project/npid/nvme"
)

const (
	maxRetries = 5 // of a command that fails for another reason than an outage
	retryDelay = 100 * time.Millisecond
	// pollInterval is how often a queue that has no eventfd looks for its completions.
	pollInterval = 50 * time.Microsecond
)

// Orders, which other goroutines give a queue.
const (
	orderPause   = 1 << iota // submit nothing
	orderNoRetry             // pass on every error, so that an outage cannot hold up a removal
	orderFail                // fail every request, and leave the controller alone
	orderQuit                // leave the requests to a successor
)

// slot is a tag's request.
type slot struct {
	request
	open      bool // the kernel waits for its answer
	retries   int
	notBefore time.Time
}

// queue turns one disk's requests into NVMe commands.
type queue struct {
	ns       *host.Namespace
	commands *host.Queue
	buffers  host.Buffer
	wakeFD   int

	orders  atomic.Uint32
	drained atomic.Pointer[chan struct{}] // closed once a paused queue has no command outstanding

	// Only the queue's thread uses these.
	port    port
	slots   [depth]slot
	waiting []int // tags to submit, in order
}

func newQueue(ctx context.Context, c *host.Controller, ns *host.Namespace) (q *queue, err error) {
	q = &queue{ns: ns, waiting: make([]int, 0, depth)}
	if q.wakeFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return nil, fmt.Errorf("create eventfd: %w", err)
	}
	if q.buffers, err = c.Alloc(depth * bufferBytes); err == nil {
		q.commands, err = c.NewQueue(ctx, depth)
	}
	if err != nil {
		c.Free(q.buffers)
		_ = unix.Close(q.wakeFD)
		return nil, err
	}
	return q, nil
}

func (q *queue) give(order uint32) {
	q.orders.Or(order)
	q.wake()
}

func (q *queue) withdraw(order uint32) {
	q.orders.And(^order)
	q.wake()
}

func (q *queue) wake() { _, _ = unix.Write(q.wakeFD, []byte{1, 7: 0}) }

// pause returns a channel that is closed once the controller has none of the queue's commands.
func (q *queue) pause() <-chan struct{} {
	drained := make(chan struct{})
	q.orders.Or(orderPause)
	q.drained.Store(&drained)
	q.wake()
	return drained
}

// run serves a device on the calling thread, until it is stopped or told to quit. It calls fetched once the device can start.
func (q *queue) run(k kernel, id uint32, fetched func()) (err error) {
	eventFDs := []int{q.wakeFD}
	interruptFD, interrupts := q.commands.CQ.EventFD()
	if interrupts {
		eventFDs = append(eventFDs, interruptFD)
	}
	if q.port, err = k.open(id, q.buffers.Bytes, eventFDs); err != nil {
		return err
	}
	defer q.port.close()
	fetched()
	arrived := q.arrived // A method value that is passed to an interface is allocated, so make it once.
	for err == nil && q.orders.Load()&orderQuit == 0 {
		err = q.turn(interrupts, arrived)
	}
	return err
}

func (q *queue) turn(interrupts bool, arrived func(int, request)) error {
	if q.orders.Load()&orderFail != 0 {
		q.failAll()
		return q.port.wait(uring.Forever, arrived)
	}
	if _, err := q.commands.Poll(q.completed); err != nil {
		return err
	}
	timeout := uring.Forever
	if q.orders.Load()&orderPause == 0 {
		if q.submitWaiting(); len(q.waiting) > 0 {
			timeout = retryDelay
		}
	} else if q.commands.Outstanding() == 0 {
		if drained := q.drained.Swap(nil); drained != nil {
			close(*drained)
		}
	}
	if !interrupts && q.commands.Outstanding() > 0 {
		timeout = pollInterval
	}
	return q.port.wait(timeout, arrived)
}

func (q *queue) arrived(tag int, r request) {
	q.slots[tag] = slot{request: r, open: true}
	q.waiting = append(q.waiting, tag)
}

func (q *queue) submitWaiting() {
	later := q.waiting[:0]
	for _, tag := range q.waiting {
		s := &q.slots[tag]
		if !s.notBefore.IsZero() && time.Now().Before(s.notBefore) {
			later = append(later, tag)
		} else if command, data, errno := translate(q.ns, s.request, q.buffers.Slice(tag*bufferBytes, bufferBytes)); errno != 0 {
			q.answer(tag, -int32(errno))
		} else {
			q.commands.Submit(&command, data, tag)
		}
	}
	q.waiting = later
	q.commands.Ring()
}

func (q *queue) completed(tag int, completion nvme.Completion) {
	s, status := &q.slots[tag], completion.Status()
	if status.Code() == nvme.Success {
		q.answer(tag, s.transferred())
		return
	}
	if !isOutage(status) {
		s.retries++
	}
	if status&nvme.DoNotRetry != 0 || s.retries > maxRetries || q.orders.Load()&orderNoRetry != 0 {
		q.answer(tag, -int32(errnoOf(status)))
		return
	}
	s.notBefore = time.Now().Add(retryDelay)
	q.waiting = append(q.waiting, tag)
}

func (q *queue) answer(tag int, result int32) {
	q.slots[tag].open = false
	q.port.commit(tag, result)
}

func (q *queue) failAll() {
	q.waiting = q.waiting[:0]
	for tag := range q.slots {
		if q.slots[tag].open {
			q.answer(tag, -int32(unix.EIO))
		}
	}
}
