package accel

import (
	"bytes"
	"math/bits"

	"github.com/npid-project/npid/internal/invariants"
	"github.com/npid-project/npid/internal/list"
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
	waiters    list.List[Waiter]
	limitBytes int
	ownedBytes int

	allottedBytes     int
	allottedUsedBytes int

	returned bool // a buffer came back since the waiters last ran
	stats    PoolStats
	inUse    map[*byte]bool // of every buffer that the pool owns; only with invariants
}

// PoolStats describes the use of a Pool.
type PoolStats struct {
	LimitBytes int
	UsedBytes  int
	PeakBytes  int
	Waits      uint64
}

// Waiter is a place in the wait queue of a Pool. Resume should try Get again.
type Waiter struct {
	Resume func()
	node   list.Node[Waiter]
}

func classOf(size int) int { return bits.Len(uint(max(size, 1)-1) >> minBufferShift) }

// Get returns size bytes, or nil if the pool is exhausted. They hold whatever their last user left.
func (p *Pool) Get(size int) []byte {
	if !p.Has(size) {
		return nil
	}
	return p.take(size)
}

// Has reports whether Get would succeed.
func (p *Pool) Has(size int) bool {
	return p.commonUsed()+1<<(minBufferShift+classOf(size)) <= p.commonLimit()
}

func (p *Pool) take(size int) []byte {
	class := classOf(size)
	if len(p.free[class]) == 0 {
		p.grow(class)
	}
	buffer := p.pop(class)
	if invariants.Enabled {
		p.checkGet(buffer)
	}
	p.use(cap(buffer))
	return buffer[:size]
}

// Put takes back a buffer from Get, at any length but with its start unmoved.
func (p *Pool) Put(buffer []byte) {
	class := classOf(cap(buffer))
	if cap(buffer) != 1<<(minBufferShift+class) {
		panic("accel: buffer is not from a pool")
	}
	if invariants.Enabled {
		p.checkPut(buffer)
	}
	p.free[class] = append(p.free[class], buffer)
	p.stats.UsedBytes -= cap(buffer)
	p.returned = true
}

// poison fills free buffers, so that a late reader gets wrong data and a late writer is caught.
const poison = 0xdb

func (p *Pool) checkGet(buffer []byte) {
	buffer = buffer[:cap(buffer)]
	if _, reused := p.inUse[&buffer[0]]; reused && bytes.Count(buffer, []byte{poison}) != len(buffer) {
		panic("accel: buffer was written after Put")
	}
	if p.inUse == nil {
		p.inUse = make(map[*byte]bool)
	}
	p.inUse[&buffer[0]] = true
}

func (p *Pool) checkPut(buffer []byte) {
	buffer = buffer[:cap(buffer)]
	if !p.inUse[&buffer[0]] {
		panic("accel: buffer was put twice, or is another pool's")
	}
	p.inUse[&buffer[0]], buffer[0] = false, poison
	for filled := 1; filled < len(buffer); filled *= 2 {
		copy(buffer[filled:], buffer[:filled])
	}
}

func (p *Pool) pop(class int) []byte {
	last := len(p.free[class]) - 1
	buffer := p.free[class][last]
	p.free[class][last] = nil
	p.free[class] = p.free[class][:last]
	return buffer
}

// grow adds a free buffer to class, giving up free buffers of other sizes if it must.
func (p *Pool) grow(class int) {
	size := 1 << (minBufferShift + class)
	p.own(size)
	p.free[class] = append(p.free[class], make([]byte, size))
}

func (p *Pool) own(size int) {
	for class := range p.free {
		for p.ownedBytes+size > p.limitBytes && len(p.free[class]) > 0 {
			buffer := p.pop(class)
			p.ownedBytes -= cap(buffer)
			delete(p.inUse, &buffer[:1][0])
		}
	}
	p.ownedBytes += size
}

// Reserve counts memory of the caller's own against the limit, until Unreserve. It
// refuses to take the pool past half full, so that it never makes Get wait for long.
func (p *Pool) Reserve(size int) bool {
	if !p.HasPlenty(size) {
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
	if !w.node.Linked() {
		p.waiters.Push(&w.node, w)
		p.stats.Waits++
	}
}

// Leave takes w out of the wait queue, if it is there.
func (p *Pool) Leave(w *Waiter) { p.waiters.Remove(&w.node) }

func (p *Pool) resumeWaiters() (resumed int) {
	if !p.returned {
		return 0
	}
	p.returned = false
	// Those who wait again join behind this count.
	for count := p.waiters.Len(); resumed < count && p.waiters.Len() > 0; resumed++ {
		p.waiters.Pop().Resume()
	}
	return resumed
}

// Stats returns the pool's present figures.
func (p *Pool) Stats() PoolStats {
	stats := p.stats
	stats.LimitBytes = p.limitBytes
	return stats
}
