package hosttest

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Gate is a device that a test can stall, fail and reshape. It claims a write cache. Any goroutine may work it.
type Gate struct {
	bdev.Device
	// Requests that have arrived.
	Flushes, FUAWrites, Deallocations, Replays atomic.Int64

	held    atomic.Int64
	closed  atomic.Bool
	failure atomic.Uint32

	mu       sync.Mutex
	info     bdev.Info
	channels []*gateChannel
}

func newGate(below bdev.Device) *Gate {
	g := &Gate{Device: below, info: below.Info()}
	g.info.WriteCache = true
	return g
}

// Hold keeps new requests waiting until Release.
func (g *Gate) Hold() { g.closed.Store(true) }

// Held is the number of requests that are waiting.
func (g *Gate) Held() int { return int(g.held.Load()) }

// Release lets requests through again. Those that were waiting have gone on when it returns.
func (g *Gate) Release() {
	g.closed.Store(false)
	g.mu.Lock()
	channels := slices.Clone(g.channels)
	g.mu.Unlock()
	for _, c := range channels {
		c.poller.Call(c.release)
	}
}

// Fail completes all requests with status, until that is nvme.Success.
func (g *Gate) Fail(status nvme.Status) { g.failure.Store(uint32(status)) }

// Info implements bdev.Device.
func (g *Gate) Info() bdev.Info {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.info
}

// Open implements bdev.Device.
func (g *Gate) Open(p *poller.Poller) bdev.Channel {
	c := &gateChannel{Channel: g.Device.Open(p), gate: g, poller: p}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.channels = append(g.channels, c)
	return c
}

type gateChannel struct {
	bdev.Channel
	gate    *Gate
	poller  *poller.Poller
	waiting bdev.Queue
}

func (c *gateChannel) Submit(r *bdev.Request) {
	g := c.gate
	switch {
	case r.Op == bdev.OpFlush:
		g.Flushes.Add(1)
	case r.Op == bdev.OpDeallocate:
		g.Deallocations.Add(1)
	case r.Op == bdev.OpWrite && r.FUA:
		g.FUAWrites.Add(1)
	}
	if r.Replayed {
		g.Replays.Add(1)
	}
	if status := nvme.Status(g.failure.Load()); status != nvme.Success {
		r.Done(status)
	} else if g.closed.Load() {
		c.waiting.Push(r)
		g.held.Add(1)
	} else {
		c.Channel.Submit(r)
	}
}

func (c *gateChannel) release() {
	for r := c.waiting.Front(); r != nil; r = c.waiting.Front() {
		c.waiting.Remove(r)
		c.gate.held.Add(-1)
		c.Channel.Submit(r)
	}
}

func (c *gateChannel) Cancel(r *bdev.Request) {
	if !c.waiting.Remove(r) {
		c.Channel.Cancel(r)
		return
	}
	c.gate.held.Add(-1)
	r.Done(nvme.AbortRequested)
}
