// Package devicetest is a block device in memory that a test can watch, stall and break.
package devicetest

import (
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Call is a request that the device got.
type Call struct {
	Op        bdev.Op
	LBA       uint64
	Blocks    uint32
	FUA       bool
	Replayed  bool
	Unbounded bool
	Reach     bdev.Extent
}

// Device is for any goroutine.
type Device struct {
	*bdev.Memory

	mu       sync.Mutex
	info     bdev.Info
	calls    []Call
	channels []*channel
	stalled  bool
	waiting  int
	failure  nvme.Status
}

// New returns a device of zeroes. The test fails if it ends with a channel open.
func New(t testing.TB, blockBytes int, blocks uint64) *Device {
	t.Helper()
	memory, err := bdev.NewMemory(blockBytes, blocks)
	if err != nil {
		t.Fatal(err)
	}
	d := &Device{Memory: memory, info: memory.Info()}
	t.Cleanup(func() {
		if open := d.Channels(); open != 0 {
			t.Errorf("%d channels were left open", open)
		}
		if err := memory.Close(context.Background()); err != nil {
			t.Error(err)
		}
	})
	return d
}

// Info implements bdev.Device.
func (d *Device) Info() bdev.Info {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.info
}

// Change edits what Info returns.
func (d *Device) Change(edit func(*bdev.Info)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	edit(&d.info)
}

// Calls returns the requests since it was last called.
func (d *Device) Calls() []Call {
	d.mu.Lock()
	defer d.mu.Unlock()
	calls := d.calls
	d.calls = nil
	return calls
}

// Fail ends every later request with status, unless that is Success.
func (d *Device) Fail(status nvme.Status) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failure = status
}

// Stall holds requests until Resume. A stalled request that is cancelled ends in a later turn.
func (d *Device) Stall() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stalled = true
}

// Resume has each poller run the requests that it holds.
func (d *Device) Resume() {
	d.mu.Lock()
	d.stalled = false
	channels := slices.Clone(d.channels)
	d.mu.Unlock()
	for _, c := range channels {
		c.poller.Post(func() {
			for r := c.waiting.Front(); r != nil && c.release(r); r = c.waiting.Front() {
				c.Channel.Submit(r)
			}
		})
	}
}

// Stalled is the number of requests that are stalled.
func (d *Device) Stalled() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.waiting
}

// Channels is the number that are open.
func (d *Device) Channels() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.channels)
}

// Open implements bdev.Device.
func (d *Device) Open(p *poller.Poller) bdev.Channel {
	d.mu.Lock()
	defer d.mu.Unlock()
	c := &channel{Channel: d.Memory.Open(p), device: d, poller: p}
	d.channels = append(d.channels, c)
	return c
}

type channel struct {
	bdev.Channel
	device    *Device
	poller    *poller.Poller
	waiting   bdev.Queue
	cancelled int
}

func (c *channel) Submit(r *bdev.Request) {
	d := c.device
	d.mu.Lock()
	d.calls = append(d.calls, Call{r.Op, r.LBA, r.Blocks, r.FUA, r.Replayed, r.Unbounded, r.Reach})
	stalled, failure := d.stalled, d.failure
	if stalled {
		d.waiting++
	}
	d.mu.Unlock()
	switch {
	case stalled:
		c.waiting.Push(r)
	case failure != nvme.Success:
		r.Done(failure)
	default:
		c.Channel.Submit(r)
	}
}

func (c *channel) release(r *bdev.Request) bool {
	if !c.waiting.Remove(r) {
		return false
	}
	c.device.mu.Lock()
	defer c.device.mu.Unlock()
	c.device.waiting--
	return true
}

func (c *channel) Cancel(r *bdev.Request) {
	if !c.release(r) {
		c.Channel.Cancel(r)
		return
	}
	c.cancelled++
	c.poller.Post(func() {
		c.cancelled--
		r.Done(nvme.AbortRequested)
	})
}

func (c *channel) Close() {
	if c.waiting.Front() != nil || c.cancelled != 0 {
		panic("devicetest: channel closed while it holds a request")
	}
	d := c.device
	d.mu.Lock()
	defer d.mu.Unlock()
	at := slices.Index(d.channels, c)
	d.channels = slices.Delete(d.channels, at, at+1)
}
