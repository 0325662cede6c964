package bdev

import (
	"math"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const ioBytes = 4096

// instant is a device that completes every request at once, and moves no data.
type instant struct{ Device }

func (instant) Open(*poller.Poller) Channel { return instantChannel{} }

type instantChannel struct{}

func (instantChannel) Submit(r *Request) { r.Done(nvme.Success) }
func (instantChannel) Cancel(*Request)   {}
func (instantChannel) Close()            {}

// stream keeps requests of one kind waiting on a channel. Each goes again in the turn after it completes.
type stream struct {
	all, idle []*Request
	completed int
}

func newStream(p *poller.Poller, op Op, depth int) *stream {
	s := new(stream)
	for range depth {
		r := &Request{Op: op}
		r.Data.Begin(p.Accel(), ioBytes)
		r.Done = func(nvme.Status) {
			s.completed++
			s.idle = append(s.idle, r)
		}
		s.all, s.idle = append(s.all, r), append(s.idle, r)
	}
	return s
}

func (s *stream) resubmit(channel Channel) {
	for range len(s.idle) {
		r := s.idle[0]
		s.idle = append(s.idle[:0], s.idle[1:]...)
		channel.Submit(r)
	}
}

// world is streams, each on a poller of its own, under one clock that the test moves.
type world struct {
	testing.TB
	now     time.Duration
	users   []*user
	streams []*stream
}

func (w *world) user(limiters ...*Limiter) *user {
	return newUser(w, NewLimited(instant{}, limiters...), poller.Config{Clock: func() time.Duration { return w.now }})
}

func (w *world) stream(op Op, depth int, limiters ...*Limiter) {
	u := w.user(limiters...)
	s := newStream(u.poller, op, depth)
	w.users, w.streams = append(w.users, u), append(w.streams, s)
	w.Cleanup(func() {
		for _, r := range s.all {
			u.channel.Cancel(r)
		}
	})
}

func (w *world) run(duration time.Duration) {
	for end := w.now + duration; w.now < end; w.now += time.Millisecond {
		for i, u := range w.users {
			u.poller.Turn()
			w.streams[i].resubmit(u.channel)
		}
	}
}

// expectRates holds each stream to within 1% of a rate per second.
func (w *world) expectRates(want ...float64) {
	w.Helper()
	const seconds = 5
	w.run(200 * time.Millisecond)
	for _, s := range w.streams {
		s.completed = 0
	}
	w.run(seconds * time.Second)
	for i, s := range w.streams {
		if got := float64(s.completed) / seconds; math.Abs(got-want[i]) > want[i]/100 {
			w.Errorf("stream %d ran at %v a second, want %v", i, got, want[i])
		}
	}
}

func limiterOf(limits Limits) *Limiter {
	l := NewLimiter()
	l.Set(limits)
	return l
}

// sixLimits each allow rate requests a second.
func sixLimits(rate uint64) map[string]Limits {
	return map[string]Limits{
		"ReadOps": {ReadOps: rate}, "WriteOps": {WriteOps: rate}, "TotalOps": {TotalOps: rate},
		"ReadBytes": {ReadBytes: rate * ioBytes}, "WriteBytes": {WriteBytes: rate * ioBytes}, "TotalBytes": {TotalBytes: rate * ioBytes},
	}
}

func TestEachLimitHoldsJustWhatItNames(t *testing.T) {
	const free = 4000 // four requests each millisecond
	for name, limits := range sixLimits(300) {
		t.Run(name, func(t *testing.T) {
			w, limiter := &world{TB: t}, limiterOf(limits)
			w.stream(OpRead, 4, limiter)
			w.stream(OpWrite, 4, limiter)
			w.stream(OpFlush, 4, limiter)
			w.expectRates(map[byte][]float64{'R': {300, free, free}, 'W': {free, 300, free}, 'T': {150, 150, free}}[name[0]]...)
		})
	}
}

func TestStrictestLimitWins(t *testing.T) {
	w := &world{TB: t}
	w.stream(OpRead, 8, limiterOf(Limits{ReadOps: 900, TotalBytes: 500 * ioBytes}), limiterOf(Limits{TotalOps: 600}))
	w.stream(OpDeallocate, 8, limiterOf(Limits{WriteOps: 700, WriteBytes: 1}))
	w.expectRates(500, 700)
}

func TestSharedLimitIsFairAndNoneOfItIsWasted(t *testing.T) {
	w, shared := &world{TB: t}, limiterOf(Limits{TotalOps: 420})
	w.stream(OpRead, 64, NewLimiter(), shared)
	w.stream(OpWrite, 2, NewLimiter(), shared)
	w.stream(OpRead, 64, limiterOf(Limits{ReadOps: 20}), shared)
	w.expectRates(200, 200, 20)
}

func TestLimitsChangeUnderLoad(t *testing.T) {
	w, limiter := &world{TB: t}, limiterOf(Limits{ReadBytes: 1}) // over an hour for each request
	w.stream(OpRead, 4, limiter)
	w.expectRates(0)
	limiter.Set(Limits{ReadOps: 500})
	w.expectRates(500)
	limiter.Set(Limits{})
	w.expectRates(4000)
	if stats := limiter.Stats(); stats.Delays < 2500 || stats.Delayed < 10*time.Second || stats.Delayed > 11*time.Second {
		t.Errorf("statistics are %+v after ten seconds of throttling", stats)
	}
}

func TestIdlenessEarnsOnlyAShortBurst(t *testing.T) {
	w := &world{TB: t, now: time.Hour}
	w.stream(OpRead, 100, limiterOf(Limits{ReadOps: 1000}))
	w.run(time.Millisecond)
	equal(t, "requests at once", w.streams[0].completed, 21)
}

func TestCancelledRequestGivesItsTurnBack(t *testing.T) {
	w := &world{TB: t}
	u := w.user(limiterOf(Limits{WriteOps: 1}))
	var calls [4]*call
	for i := range calls {
		calls[i] = u.submit(newCall(OpWrite, 0, nil))
	}
	equal(t, "a read behind waiting writes", u.do(OpRead, 0, nil), nvme.Success)
	for _, i := range []int{2, 1} {
		u.channel.Cancel(&calls[i].Request)
		equal(t, "status", u.wait(calls[i]), nvme.AbortRequested)
	}
	w.now = 900 * time.Millisecond
	u.poller.Turn()
	equal(t, "completions too early", calls[3].done, 0)
	w.now = time.Second
	equal(t, "status of the last", u.wait(calls[3]), nvme.Success)
}

func TestReplayedWriteIsNotDelayed(t *testing.T) {
	u := (&world{TB: t}).user(limiterOf(Limits{WriteOps: 1}))
	u.submit(newCall(OpWrite, 0, nil))
	replayed := newCall(OpWrite, 0, nil)
	replayed.Replayed = true
	equal(t, "status", u.wait(u.submit(replayed)), nvme.Success)
}

func TestThrottlingAllocatesNothing(t *testing.T) {
	w := &world{TB: t}
	w.stream(OpRead, 8, limiterOf(Limits{ReadOps: 2000, TotalBytes: 1 << 30}), NewLimiter())
	equal(t, "allocations", testing.AllocsPerRun(10, func() { w.run(100 * time.Millisecond) }), 0)
}

func BenchmarkUnlimited(b *testing.B) {
	u := newUser(b, NewLimited(instant{}, NewLimiter(), NewLimiter()), poller.Config{})
	r := &Request{Done: func(nvme.Status) {}}
	for b.Loop() {
		u.channel.Submit(r)
	}
}

// BenchmarkLimits shares each limit among reads and writes on two running
// pollers for a second, in real time, and fails if it is missed by over 5%.
func BenchmarkLimits(b *testing.B) {
	const rate = 50_000
	for name, limits := range sixLimits(rate) {
		b.Run(name, func(b *testing.B) {
			ops := map[byte][]Op{'R': {OpRead, OpRead}, 'W': {OpWrite, OpWrite}, 'T': {OpRead, OpWrite}}[name[0]]
			completed := startLoad(b, NewLimited(instant{}, limiterOf(limits)), ops)
			time.Sleep(5 * burst)
			before, start := completed(), time.Now()
			for b.Loop() {
				time.Sleep(time.Second)
			}
			share := 100 * float64(completed()-before) / time.Since(start).Seconds() / rate
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(share, "%-of-limit")
			if math.Abs(share-100) > 5 {
				b.Errorf("the rate was %.1f%% of the limit", share)
			}
		})
	}
}

// startLoad runs one stream on a poller for each op, and returns a count of their completions.
func startLoad(b *testing.B, device Device, ops []Op) (completed func() int) {
	pollers := pollertest.Start(b, len(ops))
	streams := make([]*stream, len(ops))
	for i, p := range pollers {
		p.Call(func() {
			streams[i] = newStream(p, ops[i], 128)
			channel := device.Open(p)
			var again *poller.Timer
			again = p.NewTimer(func() {
				streams[i].resubmit(channel)
				again.Reset(200 * time.Microsecond)
			})
			again.Reset(0)
		})
	}
	return func() (sum int) {
		for i, p := range pollers {
			p.Call(func() { sum += streams[i].completed })
		}
		return sum
	}
}
