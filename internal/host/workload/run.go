// Package workload loads a controller through package host: to check its data, or to time it.
//
// A workload creates its own queues, runs a goroutine for each, and deletes
// them when it ends. Cancelling its context is the normal way to stop it early:
// it waits for the commands in flight and returns its results without an error.
package workload

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

// worker is the part of a workload that runs on one queue.
type worker interface {
	// next fills in a command for a slot, or returns false if it has none for now.
	next(slot int, command *nvme.Command, now time.Duration) (data host.Buffer, ok bool)
	// done receives the outcome of a slot's command. An error ends the workload.
	done(slot int, status nvme.Status, now time.Duration) error
}

// load is the shape of a workload.
type load struct {
	queues, depth int
	slotBytes     int
	duration      time.Duration // zero for as long as the workers have commands
	spin          bool
	// newWorker receives depth times slotBytes of memory.
	newWorker func(queue int, memory host.Buffer) worker
}

// runner drives one worker.
type runner struct {
	queue  *host.Queue
	memory host.Buffer
	worker worker
	idle   []int // slots
	now    time.Duration
	err    error
}

func (l load) run(ctx context.Context, c *host.Controller) (elapsed time.Duration, err error) {
	// Stopping must not cut short what the controller has been asked to do.
	patient := context.WithoutCancel(ctx)
	runners, err := l.openRunners(patient, c)
	start := time.Now()
	if err == nil {
		var stop atomic.Bool
		stop.Store(ctx.Err() != nil)
		defer context.AfterFunc(ctx, func() { stop.Store(true) })()
		var running sync.WaitGroup
		for _, n := range runners {
			running.Go(func() { n.drive(patient, l, start, &stop) })
		}
		running.Wait()
	}
	elapsed = time.Since(start)
	for _, n := range runners {
		if err == nil {
			err = n.err
		}
	}
	return elapsed, closeRunners(patient, c, runners, err)
}

func (l load) openRunners(ctx context.Context, c *host.Controller) (runners []*runner, err error) {
	if l.queues < 1 {
		return nil, fmt.Errorf("the number of queues must be at least 1, not %d", l.queues)
	}
	for i := range l.queues {
		n := &runner{}
		if n.queue, err = c.NewQueue(ctx, l.depth); err != nil {
			return runners, err
		}
		runners = append(runners, n)
		if n.memory, err = c.Alloc(l.depth * l.slotBytes); err != nil {
			return runners, err
		}
		n.worker = l.newWorker(i, n.memory)
		for slot := range l.depth {
			n.idle = append(n.idle, slot)
		}
	}
	return runners, nil
}

// closeRunners returns the workload's error, or else its own.
func closeRunners(ctx context.Context, c *host.Controller, runners []*runner, cause error) error {
	if errors.Is(cause, host.ErrTimeout) || errors.Is(cause, host.ErrFatal) {
		return cause // Only a reset will free them.
	}
	for _, n := range runners {
		if err := n.queue.Close(ctx); err != nil {
			if cause == nil {
				cause = err
			}
			break
		}
		c.Free(n.memory)
	}
	return cause
}

func (n *runner) drive(ctx context.Context, l load, start time.Time, stop *atomic.Bool) {
	var command nvme.Command
	complete := n.complete
	for {
		n.now = time.Since(start)
		if _, err := n.queue.Poll(complete); err != nil {
			n.fail(err, stop)
			return
		}
		if n.err != nil {
			stop.Store(true)
		}
		if !stop.Load() && (l.duration == 0 || n.now < l.duration) {
			n.fill(&command)
		}
		if n.queue.Outstanding() == 0 {
			return
		}
		if err := n.wait(ctx, l.spin); err != nil {
			n.fail(err, stop)
			return
		}
	}
}

func (n *runner) fill(command *nvme.Command) {
	for len(n.idle) > 0 {
		slot := n.idle[len(n.idle)-1]
		data, ok := n.worker.next(slot, command, n.now)
		if !ok {
			break
		}
		n.idle = n.idle[:len(n.idle)-1]
		n.queue.Submit(command, data, slot)
	}
	n.queue.Ring()
}

func (n *runner) wait(ctx context.Context, spin bool) error {
	const spins = 1 << 16 // After this many, Wait checks the controller.
	for i := 0; spin && i < spins && !n.queue.CQ.Ready(); i++ {
		host.Yield()
	}
	return n.queue.Wait(ctx)
}

func (n *runner) complete(slot int, completion nvme.Completion) {
	n.idle = append(n.idle, slot)
	if err := n.worker.done(slot, completion.Status(), n.now); err != nil && n.err == nil {
		n.err = err
	}
}

func (n *runner) fail(err error, stop *atomic.Bool) {
	n.err = errors.Join(n.err, err)
	stop.Store(true)
}

// Range is the part of a namespace that a workload uses, in bytes. Length 0 means all the rest.
type Range struct{ Offset, Length int64 }

func (r Range) blocks(ns *host.Namespace) (first, count uint64, err error) {
	blockBytes := int64(ns.BlockBytes)
	if r.Length == 0 {
		r.Length = ns.Bytes() - r.Offset
	}
	if r.Offset < 0 || r.Length <= 0 || r.Length > ns.Bytes()-r.Offset {
		return 0, 0, fmt.Errorf("%d bytes at %d do not lie within the namespace's %d", r.Length, r.Offset, ns.Bytes())
	}
	if r.Offset%blockBytes != 0 || r.Length%blockBytes != 0 {
		return 0, 0, fmt.Errorf("%d bytes at %d are not whole blocks of %d bytes", r.Length, r.Offset, blockBytes)
	}
	return uint64(r.Offset / blockBytes), uint64(r.Length / blockBytes), nil
}

func checkIOBytes(c *host.Controller, ns *host.Namespace, ioBytes int) error {
	if ioBytes <= 0 || ioBytes%ns.BlockBytes != 0 || ioBytes > c.MaxTransferBytes() {
		return fmt.Errorf("the I/O size must be a multiple of %d up to %d, not %d", ns.BlockBytes, c.MaxTransferBytes(), ioBytes)
	}
	return nil
}
