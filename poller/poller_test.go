package poller_test

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/poller"
)

const spin = time.Millisecond

// manual returns a poller that the test turns by hand, and its clock.
func manual(t *testing.T) (*poller.Poller, *time.Duration) {
	t.Helper()
	now := new(time.Duration)
	p, err := poller.New(poller.Config{Spin: spin, Clock: func() time.Duration { return *now }})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p, now
}

func readablePipe(t *testing.T) (readEnd int) {
	t.Helper()
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = unix.Close(ends[0]), unix.Close(ends[1]) })
	if _, err := unix.Write(ends[1], []byte{1}); err != nil {
		t.Fatal(err)
	}
	return ends[0]
}

func await(t *testing.T, what string, happened <-chan struct{}) {
	t.Helper()
	select {
	case <-happened:
	case <-time.After(time.Minute):
		t.Fatalf("%s did not happen", what)
	}
}

func TestTimersFireOnceInOrder(t *testing.T) {
	p, now := manual(t)
	var fired []int
	timers := make([]*poller.Timer, 4)
	for i := range timers {
		timers[i] = p.NewTimer(func() { fired = append(fired, i) })
		timers[i].Reset(time.Duration(i+1) * time.Second)
	}
	timers[0].Reset(3500 * time.Millisecond)
	timers[2].Stop()

	*now = 3600 * time.Millisecond
	p.Turn()
	p.Turn()
	if want := []int{1, 0}; !slices.Equal(fired, want) {
		t.Errorf("fired %v, want %v", fired, want)
	}
	if at, ok := p.NextTimer(); !ok || at != 4*time.Second {
		t.Errorf("next timer is at %v, %v", at, ok)
	}
}

func TestTimerThatResetsItselfWaitsForTheNextTurn(t *testing.T) {
	p, now := manual(t)
	fired := 0
	var timer *poller.Timer
	timer = p.NewTimer(func() { fired++; timer.Reset(0) })
	timer.Reset(0)
	*now += time.Second
	p.Turn()
	if fired != 1 {
		t.Errorf("fired %d times in one turn", fired)
	}
}

func TestTaskParksOnlyWhenIdleAndWilling(t *testing.T) {
	p, now := manual(t)
	polls, parks, willing := 0, 0, false
	task := p.NewTask(func() int { polls++; return 0 }, func() bool { parks++; return willing })
	check := func(when string, wantPolls, wantParks int) {
		t.Helper()
		p.Turn()
		if polls != wantPolls || parks != wantParks {
			t.Fatalf("%s: %d polls and %d parks, want %d and %d", when, polls, parks, wantPolls, wantParks)
		}
	}
	check("new", 0, 0)
	task.Activate()
	check("active", 1, 0)
	*now += spin
	check("idle but unwilling", 2, 1)
	willing = true
	*now += spin
	check("idle", 3, 2)
	check("parked", 3, 2)
	task.Kick()
	check("kicked", 4, 2)
	task.Remove()
	task.Kick()
	check("removed", 4, 2)
}

func TestTaskStaysActiveWhileItsPollerIsBusy(t *testing.T) {
	p, now := manual(t)
	parks := 0
	task := p.NewTask(func() int { return 0 }, func() bool { parks++; return true })
	pass := func(length time.Duration, busy bool, wantParks int) {
		t.Helper()
		for end := *now + length; *now < end; p.Turn() {
			if *now += spin / 2; busy {
				p.Post(func() {})
			}
		}
		if parks != wantParks {
			t.Fatalf("%d parks at %v, want %d", parks, *now, wantParks)
		}
	}
	task.Activate()
	pass(5*time.Millisecond, true, 0)
	pass(2*spin, false, 1) // It does not keep the poller up.
	task.Activate()
	pass(11*time.Millisecond, true, 2) // Nor does it burden a busy one for ever.
}

func TestJobRunsOnceAfterTheTurnsWork(t *testing.T) {
	p, _ := manual(t)
	var order []string
	second := &poller.Job{Run: func() { order = append(order, "second") }}
	first := &poller.Job{Run: func() { order = append(order, "first"); p.Defer(second) }}
	for range 2 {
		p.Post(func() { p.Defer(first); order = append(order, "message") })
	}
	p.Turn()
	if want := []string{"message", "message", "first", "second"}; !slices.Equal(order, want) {
		t.Errorf("ran %v, want %v", order, want)
	}
}

func TestStoppedWatchGetsNoEventFromTheSameBatch(t *testing.T) {
	p, _ := manual(t)
	handled := 0
	var watches [2]*poller.Watch
	for i := range watches {
		var err error
		watches[i], err = p.Watch(readablePipe(t), poller.Readable, func(poller.Ready) {
			handled++
			watches[0].Stop()
			watches[1].Stop()
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	p.Turn()
	if p.Turn() || handled != 1 {
		t.Errorf("handled %d events, want 1", handled)
	}
}

func TestTurnDoesNotAllocate(t *testing.T) {
	p, now := manual(t)
	job := &poller.Job{Run: func() {}}
	timer := p.NewTimer(func() { p.Defer(job) })
	task := p.NewTask(func() int { timer.Reset(0); return 1 }, nil)
	if _, err := p.Watch(readablePipe(t), poller.Readable, func(poller.Ready) { task.Kick() }); err != nil {
		t.Fatal(err)
	}
	if allocations := testing.AllocsPerRun(100, func() { *now += spin; p.Turn() }); allocations != 0 {
		t.Errorf("%v allocations per turn", allocations)
	}
}

func TestNoWakeUpIsLost(t *testing.T) {
	p, err := poller.Start(poller.Config{Spin: time.Nanosecond})
	if err != nil {
		t.Fatal(err)
	}
	const callers, calls = 3, 2000
	count := 0
	var group sync.WaitGroup
	for range callers {
		group.Go(func() {
			for range calls {
				p.Call(func() { count++ })
			}
		})
	}
	done := make(chan struct{})
	go func() { group.Wait(); close(done) }()
	await(t, "every call", done)
	p.Stop()
	if count != callers*calls {
		t.Errorf("ran %d calls", count)
	}
}

func TestSleepingPollerKeepsItsTimers(t *testing.T) {
	p := pollertest.Start(t, 1)[0]
	for _, delay := range []time.Duration{500 * time.Microsecond, 5 * time.Millisecond} {
		fired := make(chan struct{})
		p.Post(func() { p.NewTimer(func() { close(fired) }).Reset(delay) })
		await(t, "the timer", fired)
	}
}

func TestCallsStillRunAfterStop(t *testing.T) {
	p, err := poller.Start(poller.Config{})
	if err != nil {
		t.Fatal(err)
	}
	p.Stop()
	var ran atomic.Bool
	p.Call(func() { p.Post(func() { ran.Store(true) }) })
	if !ran.Load() {
		t.Error("a message posted after Stop did not run")
	}
}

func TestPinningToNoSuchCPUFails(t *testing.T) {
	if _, err := poller.Start(poller.Config{CPUs: []int{1023}}); err == nil {
		t.Error("no error")
	}
}
