// Package convert rewrites a volume while its host uses it: under a new key in place, or onto another volume.
//
// One engine, [Job], drives both. Each step quiesces a zone of the host's disk, converts it durably, moves a
// boundary past it, and resumes. The devices that the host's I/O goes through look only at that boundary.
package convert

import (
	"context"
	"sync"
	"time"
)

const (
	maxZoneBytes   = 4 << 20
	minZoneBytes   = 64 << 10
	stepsPerSecond = 8 // under a rate limit, so that no step holds the host up for long
	retryDelay     = time.Second
	// streamTime is how long a step with no rate limit takes on further zones. A pause or a stop waits for that.
	streamTime = 250 * time.Millisecond
	// stopGrace lets a step end by itself. One that is cut short leaves writes in doubt, which the host must wait out.
	stopGrace = 3 * time.Second
)

// Task is a [Rekey] or a [Move].
type Task interface {
	// Step converts up to zoneBytes, a multiple of 4096, and returns how many it went through. It may be called after an error.
	Step(ctx context.Context, zoneBytes int) (bytes int, complete bool, err error)
	// Holding reports whether the host waits for the next step, which must then run even in a pause.
	Holding() bool
	// Progress is in bytes. Any goroutine may call it.
	Progress() (done, total uint64)
}

// streamer is a task that is faster if it can work on the next zone before one is finished.
type streamer interface {
	// stream is Step that goes on to further zones while more, which any goroutine may call, says so.
	stream(ctx context.Context, zoneBytes int, more func() bool) (bytes int, complete bool, err error)
}

// Settings say how fast a job goes.
type Settings struct {
	BytesPerSecond uint64 // zero is no limit
	Paused         bool
}

// Job runs a task at a rate. Any goroutine may use it.
type Job struct {
	Task
	changed chan struct{}

	mu       sync.Mutex
	settings Settings
	err      error
}

// NewJob returns a job that has yet to be run.
func NewJob(task Task, settings Settings) *Job {
	return &Job{Task: task, settings: settings, changed: make(chan struct{}, 1)}
}

// Set takes effect after the present step.
func (j *Job) Set(settings Settings) {
	j.mu.Lock()
	j.settings = settings
	j.mu.Unlock()
	select {
	case j.changed <- struct{}{}:
	default:
	}
}

// Err is why the last step failed, or nil.
func (j *Job) Err() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.err
}

// Run steps until ctx ends, or until the task is complete and finish says that the job has ended.
// What fails is tried again. failed hears of the first error in a row.
func (j *Job) Run(ctx context.Context, finish func(context.Context) (ended bool, err error), failed func(error)) {
	steps, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(stopGrace, cancel) })()

	var began time.Time
	var bytes int
	for {
		settings, ok := j.awaitTurn(ctx, began, bytes)
		if !ok {
			return
		}
		var complete, ended bool
		var err error
		began = time.Now()
		if bytes, complete, err = j.step(steps, settings.BytesPerSecond); complete && err == nil {
			ended, err = finish(ctx)
		}
		if ended || ctx.Err() != nil {
			return
		}
		if err != nil && j.Err() == nil {
			failed(err)
		}
		j.mu.Lock()
		j.err = err
		j.mu.Unlock()
	}
}

func (j *Job) step(ctx context.Context, rate uint64) (bytes int, complete bool, err error) {
	if rate > 0 {
		return j.Step(ctx, int(min(max(rate/stepsPerSecond, minZoneBytes), maxZoneBytes)&^(minZoneBytes-1)))
	}
	if task, ok := j.Task.(streamer); ok {
		began := time.Now()
		return task.stream(ctx, maxZoneBytes, func() bool { return time.Since(began) < streamTime })
	}
	return j.Step(ctx, maxZoneBytes)
}

// awaitTurn waits out a pause, and the time that the last step's bytes cost. It returns false if ctx ends.
func (j *Job) awaitTurn(ctx context.Context, began time.Time, bytes int) (Settings, bool) {
	for ctx.Err() == nil {
		j.mu.Lock()
		settings, err := j.settings, j.err
		j.mu.Unlock()
		var cost time.Duration
		if err != nil {
			cost = retryDelay
		} else if settings.BytesPerSecond > 0 {
			cost = time.Duration(float64(bytes) / float64(settings.BytesPerSecond) * float64(time.Second))
		}
		var due <-chan time.Time
		if !settings.Paused || j.Holding() {
			left := cost - time.Since(began)
			if left <= 0 {
				return settings, true
			}
			due = time.After(left)
		}
		select {
		case <-due:
		case <-j.changed:
		case <-ctx.Done():
		}
	}
	return Settings{}, false
}
