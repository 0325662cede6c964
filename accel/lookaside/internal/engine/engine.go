package engine

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"
)

const (
	// spin is how long a worker looks for more before it sleeps.
	spin = 50 * time.Microsecond
	// logsPerSecond bounds what a host can make us log by naming memory that it lacks.
	logsPerSecond = 10
)

// Engine is a set of workers, which serve all its rings in turn. While it has
// none, each ring's producer runs its own chains as it retires them.
type Engine struct {
	log       *zap.Logger
	rings     atomic.Pointer[[]*Ring]
	unstaffed atomic.Bool
	sleepers  atomic.Int32
	alarm     chan struct{}

	mu      sync.Mutex // held to replace rings, and to close
	closed  chan struct{}
	workers sync.WaitGroup
}

// New starts count workers. If there are cpus, each worker is pinned to one of them in turn.
func New(count int, cpus []int, log *zap.Logger) (*Engine, error) {
	log = log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, time.Second, logsPerSecond, 0)
	}))
	e := &Engine{log: log, alarm: make(chan struct{}, count), closed: make(chan struct{})}
	e.rings.Store(new([]*Ring))
	e.unstaffed.Store(count == 0)
	for i := range count {
		pinned := make(chan error)
		e.workers.Go(func() {
			err := pin(cpus, i)
			pinned <- err
			if err == nil {
				e.work()
			}
		})
		if err := <-pinned; err != nil {
			e.Close()
			return nil, err
		}
	}
	return e, nil
}

func pin(cpus []int, worker int) error {
	if len(cpus) == 0 {
		return nil
	}
	runtime.LockOSThread() // Never unlocked, so the thread ends with the worker.
	cpu := cpus[worker%len(cpus)]
	var set unix.CPUSet
	if cpu >= 0 {
		set.Set(cpu)
	}
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("pin lookaside worker to CPU %d: %w", cpu, err)
	}
	return nil
}

// Close ends the workers. Open rings lose nothing: their producers take over.
func (e *Engine) Close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	select {
	case <-e.closed:
		return
	default:
		close(e.closed)
	}
	e.workers.Wait()
	e.unstaffed.Store(true)
	for _, r := range *e.rings.Load() {
		r.interrupt()
	}
}

// NewRing returns a running ring. interrupt is called, from any goroutine, when the producer should call Retire.
func (e *Engine) NewRing(interrupt func()) *Ring {
	r := &Ring{engine: e, interrupt: interrupt, helper: newExecutor(e.log)}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.rings.Store(new(append(slices.Clone(*e.rings.Load()), r)))
	return r
}

func (e *Engine) remove(r *Ring) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.rings.Store(new(slices.DeleteFunc(slices.Clone(*e.rings.Load()), func(other *Ring) bool { return other == r })))
}

// rouse wakes a worker, if any sleeps.
func (e *Engine) rouse() {
	if e.sleepers.Load() > 0 {
		select {
		case e.alarm <- struct{}{}:
		default:
		}
	}
}

func (e *Engine) work() {
	x := newExecutor(e.log)
	for {
		select {
		case <-e.closed:
			return
		default:
		}
		if !e.serve(x) && !e.spin() {
			e.sleep()
		}
	}
}

// serve runs one chain of each ring, so that none starves.
func (e *Engine) serve(x *executor) (ran bool) {
	for _, r := range *e.rings.Load() {
		ran = r.ready() && r.runNext(x, false) || ran
	}
	return ran
}

func (e *Engine) anyReady() bool { return slices.ContainsFunc(*e.rings.Load(), (*Ring).ready) }

// spin reports whether work came soon.
func (e *Engine) spin() bool {
	for start := time.Now(); time.Since(start) < spin; {
		if e.anyReady() {
			return true
		}
	}
	return false
}

func (e *Engine) sleep() {
	// A producer moves its write index and then reads sleepers, so one of us sees the other.
	e.sleepers.Add(1)
	defer e.sleepers.Add(-1)
	if !e.anyReady() {
		select {
		case <-e.alarm:
		case <-e.closed:
		}
	}
}
