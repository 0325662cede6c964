package bdev

import (
	"sync/atomic"
	"time"
)

// burst is how much of an unused allowance is kept. It makes up for a poller that wakes late.
const burst = 20 * time.Millisecond

// Limits are rates per second. Zero is no limit. Write Zeroes and
// deallocation count as writes of no bytes, and flushes do not count.
type Limits struct {
	ReadOps, WriteOps, TotalOps       uint64
	ReadBytes, WriteBytes, TotalBytes uint64
}

// Limiter holds the requests of any number of devices, on any pollers, to one
// set of limits. Any goroutine may use it. The zero value limits nothing.
type Limiter struct {
	buckets atomic.Pointer[buckets] // nil while there is no limit
	delays  atomic.Uint64
	delayed atomic.Int64
}

// LimiterStats counts throttling.
type LimiterStats struct {
	Delays  uint64        // how often the first request in a queue had to wait
	Delayed time.Duration // the sum of those waits
}

// NewLimiter returns a limiter with no limits.
func NewLimiter() *Limiter { return new(Limiter) }

// Set replaces the limits. Requests that are waiting come under the new ones.
func (l *Limiter) Set(limits Limits) {
	switch limits {
	case l.Limits():
	case Limits{}:
		l.buckets.Store(nil)
	default:
		l.buckets.Store(newBuckets(limits))
	}
}

// Limits returns what was last set.
func (l *Limiter) Limits() Limits {
	if b := l.buckets.Load(); b != nil {
		return b.limits
	}
	return Limits{}
}

// Stats returns the limiter's counters.
func (l *Limiter) Stats() LimiterStats {
	return LimiterStats{Delays: l.delays.Load(), Delayed: time.Duration(l.delayed.Load())}
}

// buckets enforces one Limits.
type buckets struct {
	limits Limits
	// byDirection lists what reads, and then writes, must pass: their own limits before the shared.
	byDirection [2][]*tokenBucket
}

func newBuckets(limits Limits) *buckets {
	b := &buckets{limits: limits}
	add := func(rate uint64, countsBytes bool, directions ...int) {
		if rate == 0 {
			return
		}
		shared := &tokenBucket{nanosecondsEach: float64(time.Second) / float64(rate), countsBytes: countsBytes}
		shared.free.Store(int64(-burst))
		for _, d := range directions {
			b.byDirection[d] = append(b.byDirection[d], shared)
		}
	}
	add(limits.ReadOps, false, reading)
	add(limits.ReadBytes, true, reading)
	add(limits.WriteOps, false, writing)
	add(limits.WriteBytes, true, writing)
	add(limits.TotalOps, false, reading, writing)
	add(limits.TotalBytes, true, reading, writing)
	return b
}

// tokenBucket enforces one rate by handing out consecutive spans of time, so those who share it take turns.
type tokenBucket struct {
	nanosecondsEach float64
	countsBytes     bool
	free            atomic.Int64 // where the spans handed out so far end
}

func (b *tokenBucket) cost(r *Request) time.Duration {
	units := 1
	if b.countsBytes {
		units = 0
		if r.Op == OpRead || r.Op == OpWrite || r.Op == OpCompareAndWrite {
			units = r.Data.Size()
		}
	}
	return time.Duration(float64(units)*b.nanosecondsEach + 0.5)
}

// reserve takes the next span, and returns its start.
func (b *tokenBucket) reserve(now, cost time.Duration) time.Duration {
	for {
		free := b.free.Load()
		start := max(time.Duration(free), now-burst)
		if b.free.CompareAndSwap(free, int64(start+cost)) {
			return start
		}
	}
}
