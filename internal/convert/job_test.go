package convert

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

type endlessTask struct {
	bytes            atomic.Uint64
	failing, holding atomic.Bool
}

func (e *endlessTask) Holding() bool                  { return e.holding.Load() }
func (e *endlessTask) Progress() (done, total uint64) { return e.bytes.Load(), 0 }

func (e *endlessTask) Step(_ context.Context, zoneBytes int) (int, bool, error) {
	if e.failing.Load() {
		e.holding.Store(true)
		return 0, false, errors.New("no path")
	}
	e.holding.Store(false)
	e.bytes.Add(uint64(zoneBytes))
	return zoneBytes, false, nil
}

func TestRatePauseAndRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		task, failures := new(endlessTask), 0
		job := NewJob(task, Settings{BytesPerSecond: 8 << 20})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go job.Run(ctx, nil, func(error) { failures++ })
		expect := func(what string, wantMiB uint64) {
			t.Helper()
			time.Sleep(10*time.Second - time.Millisecond)
			synctest.Wait()
			if got := task.bytes.Swap(0) >> 20; got != wantMiB {
				t.Errorf("%s: %d MiB in ten seconds, want %d", what, got, wantMiB)
			}
		}
		expect("running", 80)
		job.Set(Settings{BytesPerSecond: 8 << 20, Paused: true})
		expect("paused", 0)
		task.failing.Store(true)
		job.Set(Settings{BytesPerSecond: 8 << 20})
		expect("failing", 0)
		if job.Err() == nil || failures != 1 {
			t.Errorf("the error is %v, after %d reports", job.Err(), failures)
		}
		job.Set(Settings{BytesPerSecond: 8 << 20, Paused: true})
		task.failing.Store(false)
		expect("paused while the host waits", 1)
	})
}
