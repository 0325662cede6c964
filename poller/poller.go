// Package poller is the event loop that the data path runs on.
//
// A poller is one goroutine. It owns its queues, buffers and connections, and
// only it may touch them. Each turn it runs posted messages, due timers, ready
// descriptors, active tasks, accel completions and, last, deferred jobs: those
// send what the turn has gathered. After work it spins briefly, then sleeps.
//
// Post, Call, Stop and Task.Kick are for any goroutine. Everything else is for
// the poller's own, and must not block.
package poller

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
)

const (
	defaultSpin      = 100 * time.Microsecond
	defaultPoolBytes = 64 << 20
)

// Config sets up a poller. The zero value is usable.
type Config struct {
	Index     int                  // its place among the process's pollers
	Driver    accel.Driver         // default: accel.Inline
	PoolBytes int                  // limit of its buffer pool
	Spin      time.Duration        // how long it looks for more work before it sleeps
	CPUs      []int                // if any, the only CPUs that it runs on
	Clock     func() time.Duration // default: the monotonic clock
}

// Stats counts what a poller has done.
type Stats struct {
	Busy   time.Duration // spent in turns that found work
	Turns  uint64
	Sleeps uint64
}

// Poller is one event loop.
type Poller struct {
	config Config
	accel  *accel.Channel
	now    time.Duration
	stats  Stats

	lastWork time.Duration

	events events
	tasks  []*Task
	jobs   []*Job
	timers timerHeap

	signaller signaller

	stopping bool
	stopped  chan struct{}

	_       [64]byte // Other goroutines write what follows.
	asleep  atomic.Bool
	woken   atomic.Bool
	mailbox mailbox
}

var epoch = time.Now()

// New returns a poller that is not running. Call Start, or drive it with Turn and end it with Close.
func New(config Config) (*Poller, error) {
	config.Spin = cmp.Or(config.Spin, defaultSpin)
	if config.Driver == nil {
		config.Driver = accel.Inline()
	}
	if config.Clock == nil {
		config.Clock = func() time.Duration { return time.Since(epoch) }
	}
	p := &Poller{config: config, now: config.Clock(), stopped: make(chan struct{})}
	if err := p.events.open(); err != nil {
		return nil, err
	}
	channel, err := accel.NewChannel(config.Driver, cmp.Or(config.PoolBytes, defaultPoolBytes), p.wake)
	if err != nil {
		p.events.close()
		return nil, err
	}
	p.accel = channel
	return p, nil
}

// Start returns a running poller.
func Start(config Config) (*Poller, error) {
	p, err := New(config)
	if err != nil {
		return nil, err
	}
	_ = p.PrepareSignals() // Whoever needs signals asks again, and reports the error.
	pinned := make(chan error)
	go func() {
		defer p.Close()
		err := pin(config.CPUs)
		pinned <- err
		if err == nil {
			p.run()
		}
	}()
	if err := <-pinned; err != nil {
		return nil, err
	}
	return p, nil
}

func pin(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	var set, process unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	// A process that was started on just these CPUs needs no lock, which has a price: Go preempts
	// a busy goroutine every 10 ms, and a locked one then waits for another thread to hand it back.
	if unix.SchedGetaffinity(os.Getpid(), &process) == nil && process == set && runtime.NumCPU() == set.Count() {
		return nil
	}
	runtime.LockOSThread() // Never unlocked, so the thread ends with the poller.
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("pin poller to CPUs %v: %w", cpus, err)
	}
	return nil
}

// Stop ends a started poller, and waits for it.
func (p *Poller) Stop() {
	p.Post(func() { p.stopping = true })
	<-p.stopped
}

// Close releases a poller that was driven with Turn.
func (p *Poller) Close() {
	p.accel.Close()
	p.signaller.close()
	p.events.close()
	p.mailbox.close() // last, since other goroutines run the messages from here on
	close(p.stopped)
}

// Index is the poller's place among the process's pollers.
func (p *Poller) Index() int { return p.config.Index }

// Accel is the poller's accel channel, with its buffer pool.
func (p *Poller) Accel() *accel.Channel { return p.accel }

// Now is the time at which this turn began. All pollers share its origin.
func (p *Poller) Now() time.Duration { return p.now }

// Clock reads the clock behind Now. Any goroutine may call it.
func (p *Poller) Clock() time.Duration { return p.config.Clock() }

// Stats returns the poller's counters.
func (p *Poller) Stats() Stats { return p.stats }

func (p *Poller) run() {
	busy := false
	p.lastWork = p.now
	for !p.stopping {
		previous := p.now
		p.now = p.config.Clock()
		if busy {
			p.stats.Busy += p.now - previous
			p.lastWork = p.now
		}
		busy = p.turn()
		if !busy && len(p.tasks) == 0 && p.hasSpun() {
			p.sleep()
		}
	}
}

// hasSpun reports whether the poller has looked for work in vain for the spin time.
func (p *Poller) hasSpun() bool { return p.now-p.lastWork >= p.config.Spin }

// Turn runs one turn without sleeping, and reports whether it found work.
func (p *Poller) Turn() bool {
	p.now = p.config.Clock()
	worked := p.turn()
	if worked {
		p.lastWork = p.now
	}
	return worked
}

func (p *Poller) turn() bool {
	p.stats.Turns++
	if p.woken.Load() {
		p.woken.Store(false)
	}
	work := p.mailbox.deliver()
	work += p.events.dispatch()
	expired := p.fireTimers()
	work += p.pollTasks()
	work += p.accel.Poll()
	work += p.runJobs()
	if expired > 0 {
		p.woken.Store(true) // A timer alone earns one more turn, not a whole spin.
	}
	return work > 0
}

func (p *Poller) sleep() {
	timeout := time.Duration(-1)
	if at, ok := p.NextTimer(); ok {
		timeout = max(at-p.now, 0)
	}
	// A waker sets woken and then reads asleep, so one of us sees the other.
	p.asleep.Store(true)
	if !p.woken.Load() && timeout != 0 {
		p.stats.Sleeps++
		p.events.wait(timeout)
	}
	p.asleep.Store(false)
}

// wake makes the poller take another turn.
func (p *Poller) wake() {
	p.woken.Store(true)
	if p.asleep.Load() && p.asleep.CompareAndSwap(true, false) {
		p.events.interrupt()
	}
}
