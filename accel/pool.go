package accel

import (
	"math/bits"
	"slices"
)

const (
	minBufferShift = 12
	bufferClasses  = 7

	// MaxBufferBytes is the largest buffer that a Pool gives.
	MaxBufferBytes = 1 << (minBufferShift + bufferClasses - 1)
)

// Pool is a bounded store of buffers, whose sizes are powers of two. It grows
// on demand, and gives out the most recently used buffer, which is the likeliest to be in the cache.
type Pool struct {
	free       [bufferClasses][][]byte
	waiters    []*Waiter
	limitBytes int
	ownedBytes int
	returned   bool // a buffer came back since the waiters last ran
	stats      PoolStats
}

// PoolStats describes the use of a Pool.
type PoolStats struct {
	LimitBytes int
	UsedBytes  int
	PeakBytes  int
	Waits      uint64
}

// Waiter is a place in the line for a Pool. Resume should try Get again.
type Waiter struct {
	Resume  func()
	waiting bool
}

func classOf(size int) int { return bits.Len(uint(max(size, 1)-1) >> minBufferShift) }

// Get returns size bytes, or nil if the pool is exhausted. They hold whatever their last user left.
func (p *Pool) Get(size int) []byte {
	class := classOf(size)
	if len(p.free[class]) == 0 && !p.grow(class) {
		return nil
	}
	buffer := p.pop(class)
	p.use(cap(buffer))
	return buffer[:size]
}

// Put takes back a buffer from Get, at any length but with its start unmoved.
func (p *Pool) Put(buffer []byte) {
	class := classOf(cap(buffer))
	if cap(buffer) != 1<<(minBufferShift+class) {
		panic("accel: buffer is not from a pool")
	}
	p.free[class] = append(p.free[class], buffer)
	p.stats.UsedBytes -= cap(buffer)
	p.returned = true
}

func (p *Pool) pop(class int) []byte {
	last := len(p.free[class]) - 1
	buffer := p.free[class][last]
	p.free[class][last] = nil
	p.free[class] = p.free[class][:last]
	return buffer
}

// grow adds a free buffer to class, giving up free buffers of other sizes if it must.
func (p *Pool) grow(class int) bool {
	size := 1 << (minBufferShift + class)
	if p.stats.UsedBytes+size > p.limitBytes {
		return false
	}
	p.own(size)
	p.free[class] = append(p.free[class], make([]byte, size))
	return true
}

func (p *Pool) own(size int) {
	for class := range p.free {
		for p.ownedBytes+size > p.limitBytes && len(p.free[class]) > 0 {
			p.ownedBytes -= cap(p.pop(class))
		}
	}
	p.ownedBytes += size
}

// Reserve counts memory of the caller's own against the limit, until Unreserve. It
// refuses to take the pool past half full, so that it never makes Get wait for long.
func (p *Pool) Reserve(size int) bool {
	if p.stats.UsedBytes+size > p.limitBytes/2 {
		return false
	}
	p.own(size)
	p.use(size)
	return true
}

// Unreserve undoes a Reserve.
func (p *Pool) Unreserve(size int) {
	p.ownedBytes -= size
	p.stats.UsedBytes -= size
	p.returned = true
}

func (p *Pool) use(size int) {
	p.stats.UsedBytes += size
	p.stats.PeakBytes = max(p.stats.PeakBytes, p.stats.UsedBytes)
}

// Wait has w resumed, once, from a Poll after the next Put.
func (p *Pool) Wait(w *Waiter) {
	if !w.waiting {
		w.waiting = true
		p.waiters = append(p.waiters, w)
		p.stats.Waits++
	}
}

// Leave takes w out of the line, if it is there.
func (p *Pool) Leave(w *Waiter) {
	if w.waiting {
		w.waiting = false
		at := slices.Index(p.waiters, w)
		p.waiters[at] = nil
	}
}

func (p *Pool) resumeWaiters() (resumed int) {
	if !p.returned {
		return 0
	}
	p.returned = false
	line := len(p.waiters) // Those who wait again join behind this mark.
	for i := range line {
		if w := p.waiters[i]; w != nil {
			p.waiters[i], w.waiting = nil, false
			w.Resume()
			resumed++
		}
	}
	p.waiters = slices.Delete(p.waiters, 0, line)
	return resumed
}

// Stats returns the pool's present figures.
func (p *Pool) Stats() PoolStats {
	stats := p.stats
	stats.LimitBytes = p.limitBytes
	return stats
}
