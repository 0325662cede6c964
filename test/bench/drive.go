package main

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/poller"
)

// onEachSignal reports each write to an eventfd without a read of it, as KVM's irqfd does.
const onEachSignal = poller.Readable | unix.EPOLLET

// drive is some guests, with the workload that they run together on the load's poller.
type drive struct {
	*workload
	poller *poller.Poller
	guests []guest

	done     func(int, error) // requestEnded, bound once
	pacer    *poller.Timer
	task     *poller.Task
	watches  []*poller.Watch
	finished chan struct{}
}

func (l *load) newDrive(s shape, tweaks layout, guests ...guest) *drive {
	var memories [][]byte
	for _, g := range guests {
		memories = append(memories, g.memory())
	}
	d := &drive{workload: newWorkload(s, tweaks, l.latencies, memories...), poller: l.poller, guests: guests}
	d.done = d.requestEnded
	d.pacer = l.poller.NewTimer(func() {
		d.submit(0)
		guests[0].ring()
	})
	return d
}

// run keeps the guests' queues full for the duration, and waits until they are empty.
func (d *drive) run(ctx context.Context, duration time.Duration) error {
	defer d.poller.Call(d.stop)
	finished, err := d.start(duration)
	if err != nil {
		return err
	}
	select {
	case <-finished:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(2*duration + patience):
		return errors.New("commands were never completed")
	}
}

func (d *drive) start(duration time.Duration) (finished chan struct{}, err error) {
	finished = make(chan struct{})
	d.poller.Call(func() {
		d.finished = finished
		if err = d.listen(); err != nil {
			return
		}
		d.begin(d.poller.Clock(), duration)
		for index := range d.slots {
			d.submit(index)
		}
		for _, g := range d.guests {
			g.ring()
		}
	})
	return finished, err
}

// listen has each guest served when it is interrupted or, if it takes no interrupts, in every turn.
func (d *drive) listen() error {
	var polled []guest
	for _, g := range d.guests {
		if len(g.interrupts()) == 0 {
			polled = append(polled, g)
		}
		for _, fd := range g.interrupts() {
			watch, err := d.poller.Watch(fd, onEachSignal, func(poller.Ready) { d.serve(g) })
			if err != nil {
				return err
			}
			d.watches = append(d.watches, watch)
		}
	}
	d.task = d.poller.NewTask(func() (work int) {
		for _, g := range polled {
			work += d.serve(g)
		}
		return work
	}, func() bool { return false })
	d.task.Activate()
	return nil
}

func (d *drive) stop() {
	for _, watch := range d.watches {
		watch.Stop()
	}
	d.watches = nil
	d.pacer.Stop()
	if d.task != nil {
		d.task.Remove()
	}
}

func (d *drive) submit(index int) {
	d.guests[index/d.depth].submit(d.issue(index, d.poller.Clock()), index)
}

func (d *drive) requestEnded(index int, err error) {
	now := d.poller.Clock()
	switch {
	case !d.complete(index, err, now):
	case d.interval > 0:
		d.pacer.Reset(d.slots[index].started + d.interval - now)
	default:
		d.guests[index/d.depth].submit(d.issue(index, now), index)
	}
}

func (d *drive) serve(g guest) (work int) {
	work, err := g.poll(d.done)
	g.ring()
	if err != nil {
		d.err = err
	}
	if d.finished != nil && (err != nil || d.outstanding == 0 && !d.pacer.IsSet()) {
		close(d.finished)
		d.finished = nil
	}
	return work
}

// traps counts the doorbells that have trapped so far.
func (d *drive) traps() (count uint64) {
	for _, g := range d.guests {
		count += g.traps()
	}
	return count
}

// takeInterrupts counts the interrupts since it was last called.
func (d *drive) takeInterrupts() (count uint64) {
	var counter [8]byte
	for _, g := range d.guests {
		for _, fd := range g.interrupts() {
			if !readable(fd) {
				continue
			}
			if _, err := unix.Read(fd, counter[:]); err == nil {
				count += binary.NativeEndian.Uint64(counter[:])
			}
		}
	}
	return count
}
