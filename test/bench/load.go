package main

import (
	"errors"
	"runtime"
	"runtime/debug"
	"time"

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
func (l *load) measure(w *workload, run func() error) (s sample, err error) {
	l.poller.Call(func() {
		l.target.volume.format(w.layout, w.ioBytes)
		l.target.zeroCopyReads, l.target.network.delay = w.writePercent == 0, w.delay
		clear(w.written[:])
	})
	runtime.GC()
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // Our own collector would stall the load, and that would count against the subject.
	busy, start := l.busy(), time.Now()
	if err := run(); err != nil {
		return s, err
	}
	s.elapsed, s.loadBusy = time.Since(start), l.busy()-busy
	l.poller.Call(func() { err = errors.Join(w.err, l.target.err, l.target.volume.check(w.layout, &w.written)) })
	s.score(w)
	return s, err
}
