package poller

import (
	"slices"
	"sync/atomic"
	"time"
)

// lingerTime is how long a busy poller goes on polling an idle task. Waking a queue costs its host a trapped
// doorbell, which is worth hundreds of polls.
const lingerTime = 10 * time.Millisecond

// Task is work that is found by looking at memory, such as a queue with a
// shadow doorbell. It costs nothing while it is parked.
type Task struct {
	poller   *Poller
	poll     func() int
	park     func() bool
	unkick   func()
	lastWork time.Duration
	active   bool
	listed   bool
	removed  bool
	kicked   atomic.Bool
}

// NewTask returns a parked task. While it is active, each turn calls poll,
// which does a bounded amount of work and returns how much. When the whole
// poller has found none for the spin time, or the task none for 10 ms, the poller
// calls park. That arranges for Activate or Kick to be called when there is more,
// and returns false if some came meanwhile. A task with a nil park is cheap to
// wake, so it stops after the spin time even on a busy poller.
func (p *Poller) NewTask(poll func() int, park func() bool) *Task {
	t := &Task{poller: p, poll: poll, park: park}
	t.unkick = func() {
		t.kicked.Store(false)
		t.Activate()
	}
	return t
}

// Activate has the task polled, starting no later than the next turn.
func (t *Task) Activate() {
	if t.removed {
		return
	}
	t.active, t.lastWork = true, t.poller.now
	if !t.listed {
		t.listed = true
		t.poller.tasks = append(t.poller.tasks, t)
	}
}

// Kick is Activate for any goroutine. It does not allocate.
func (t *Task) Kick() {
	if !t.kicked.Swap(true) {
		t.poller.Post(t.unkick)
	}
}

// Remove ends the task for good.
func (t *Task) Remove() { t.active, t.removed = false, true }

func (p *Poller) pollTasks() (work int) {
	anyParked := false
	for i := 0; i < len(p.tasks); i++ { //nolint:intrange // A task may activate others.
		t := p.tasks[i]
		if t.active {
			work += t.step()
		}
		anyParked = anyParked || !t.active
	}
	if anyParked {
		p.tasks = slices.DeleteFunc(p.tasks, func(t *Task) bool {
			t.listed = t.active
			return !t.active
		})
	}
	return work
}

func (t *Task) step() int {
	now := t.poller.now
	work := t.poll()
	if work > 0 {
		t.lastWork = now
	} else if t.active && t.shouldPark() {
		t.active = false
		if t.park != nil && !t.park() {
			t.Activate()
		}
	}
	return work
}

func (t *Task) shouldPark() bool {
	p := t.poller
	idle := p.now - t.lastWork
	return idle >= p.config.Spin && (t.park == nil || idle >= lingerTime || p.hasSpun())
}

// Job is work put off to the end of a turn, so that one system call or interrupt serves a whole batch.
type Job struct {
	Run func()
	// BatchSignals marks a short job, such as one that posts completions. The signals of adjacent
	// such jobs share a system call, which is made before any other job runs. See FlushSignals.
	BatchSignals bool

	deferred bool
}

// Defer has job run once at the end of this turn, however often it is deferred.
func (p *Poller) Defer(job *Job) {
	if !job.deferred {
		job.deferred = true
		p.jobs = append(p.jobs, job)
	}
}

// jobRounds lets jobs defer further jobs, without letting a cycle hold up the turn.
const jobRounds = 4

func (p *Poller) runJobs() (ran int) {
	for round := 0; round < jobRounds && len(p.jobs) > 0; round++ {
		batch := len(p.jobs)
		for i := range batch {
			job := p.jobs[i]
			job.deferred = false
			if job.BatchSignals {
				p.signaller.batching = true
			} else {
				p.FlushSignals()
			}
			job.Run()
		}
		p.FlushSignals()
		p.jobs = slices.Delete(p.jobs, 0, batch)
		ran += batch
	}
	return ran
}
