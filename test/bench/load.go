package main

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	// warmUpShare divides a run's duration to give the time before it that is not measured.
	warmUpShare = 8
	// patience bounds each step that should take no time.
	patience = time.Minute
	// loadSpin keeps the load awake throughout a run.
	loadSpin = 20 * time.Millisecond
)

// load is the host and the target, on one thread.
type load struct {
	poller    *poller.Poller
	target    *target
	latencies []time.Duration // reused, so that a run does not grow it
}

func startLoad(cpu int) (l *load, err error) {
	l = &load{latencies: make([]time.Duration, 4<<20)}
	clear(l.latencies)
	if l.poller, err = poller.Start(poller.Config{CPUs: []int{cpu}, Spin: loadSpin}); err != nil {
		return nil, err
	}
	if l.poller.Call(func() { l.target, err = newTarget(l.poller) }); err != nil {
		l.poller.Stop()
	}
	return l, err
}

func (l *load) stop() {
	l.poller.Call(l.target.close)
	l.poller.Stop()
}

func (l *load) busy() (busy time.Duration) {
	l.poller.Call(func() { busy = l.poller.Stats().Busy })
	return busy
}

// measure formats the volume, calls run, and checks what that has left there.
func (l *load) measure(w *workload, tweaks layout, run func() error) (s sample, err error) {
	l.poller.Call(func() {
		l.target.volume.format(tweaks, w.ioBytes)
		l.target.zeroCopyReads = w.writePercent == 0
	})
	runtime.GC()
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // Our own collector would stall the load, and that would count against the subject.
	busy, start := l.busy(), time.Now()
	if err := run(); err != nil {
		return s, err
	}
	s.elapsed, s.loadBusy = time.Since(start), l.busy()-busy
	l.poller.Call(func() { err = errors.Join(w.err, l.target.err, l.target.volume.check(tweaks, &w.written)) })
	s.score(w)
	return s, err
}

// drive is a host with its queues, ready to run.
type drive struct {
	*workload
	controller *host.Controller
	queues     []*host.Queue
	memory     host.Buffer
}

func (l *load) attach(ctx context.Context, path string, options host.Options, s shape, queues int) (d *drive, err error) {
	d = new(drive)
	options.MemoryBytes, options.Timeout = s.memoryBytes()+2<<20, patience
	if d.controller, err = host.Open(ctx, path, options); err != nil {
		return nil, err
	}
	d.memory, err = d.controller.Alloc(s.memoryBytes())
	for err == nil && len(d.queues) < queues {
		var q *host.Queue
		q, err = d.controller.NewQueue(ctx, queueEntries-1)
		d.queues = append(d.queues, q)
	}
	if err != nil {
		d.controller.Abandon()
		return nil, err
	}
	d.workload = newWorkload(s, d.memory.Bytes, l.latencies)
	return d, nil
}

// run keeps the drive's queues full for the duration, as a task beside the target.
func (l *load) run(ctx context.Context, d *drive, duration time.Duration) error {
	var (
		now      time.Duration
		command  nvme.Command
		task     *poller.Task
		finished = make(chan struct{})
	)
	submit := func(index int) {
		offset := d.issue(index, now, &command)
		d.queues[index%len(d.queues)].Submit(&command, d.memory.Slice(offset, d.ioBytes), index)
	}
	done := func(index int, completion nvme.Completion) {
		if d.complete(index, completion.Status(), now) {
			submit(index)
		}
	}
	poll := func() (work int) {
		for _, q := range d.queues {
			if q.CQ.Ready() {
				now = l.poller.Clock()
				n, err := q.Poll(done)
				if work += n; err != nil {
					d.err, d.outstanding = err, 0
				}
			}
			q.Ring()
		}
		if d.outstanding <= 0 {
			task.Remove()
			close(finished)
		}
		return work
	}
	l.poller.Call(func() {
		now = l.poller.Clock()
		d.begin(now, duration)
		for index := range d.depth {
			submit(index)
		}
		task = l.poller.NewTask(poll, func() bool { return false })
		task.Activate()
	})
	defer l.poller.Call(task.Remove)
	select {
	case <-finished:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(2*duration + patience):
		return errors.New("commands were never completed")
	}
}
