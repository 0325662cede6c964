// Package npitest holds what the tests of a function and of its links share.
package npitest

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/poller"
)

// The geometry of a Device.
const (
	BlockBytes = 512
	Blocks     = 8 << 10
)

// Device is a memory device that can stall requests, as a silent network does.
type Device struct {
	*bdev.Memory
	// OnSubmit and OnCancel, if set, see each request on its poller. Set them before any I/O.
	OnSubmit, OnCancel func(*bdev.Request)

	mu       sync.Mutex
	stalling bool
	stalled  []stalledRequest
}

type stalledRequest struct {
	request *bdev.Request
	channel *channel
}

// NewDevice returns a device of zeroes that lasts as long as the test.
func NewDevice(t testing.TB) *Device {
	t.Helper()
	memory, err := bdev.NewMemory(BlockBytes, Blocks)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = memory.Close(context.Background()) })
	return &Device{Memory: memory}
}

// Subsystem returns a new subsystem with the device as namespace 1.
func (d *Device) Subsystem() (*nvmf.Subsystem, error) {
	s, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: "nqn.2026-01.io.npid:test", Serial: "TEST"})
	if err != nil {
		return nil, err
	}
	return s, s.AddDisk(1, [16]byte{1}, bdev.NewDisk(d, bdev.DiskOptions{SoleWriter: true}))
}

// Stall makes requests wait until Release.
func (d *Device) Stall() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stalling = true
}

// Stalled is the number of requests that wait.
func (d *Device) Stalled() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.stalled)
}

// Release runs the requests that wait, and stalls no more.
func (d *Device) Release() {
	d.mu.Lock()
	d.stalling = false
	stalled := slices.Clone(d.stalled)
	d.mu.Unlock()
	for _, h := range stalled {
		h.channel.poller.Post(func() {
			if d.take(h.request) {
				h.channel.Channel.Submit(h.request)
			}
		})
	}
}

// Forget drops the requests that wait, whose process has died.
func (d *Device) Forget() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stalled = nil
}

func (d *Device) take(r *bdev.Request) (wasStalled bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	before := len(d.stalled)
	d.stalled = slices.DeleteFunc(d.stalled, func(h stalledRequest) bool { return h.request == r })
	return len(d.stalled) < before
}

// Open implements bdev.Device.
func (d *Device) Open(p *poller.Poller) bdev.Channel {
	return &channel{Channel: d.Memory.Open(p), device: d, poller: p}
}

type channel struct {
	bdev.Channel
	device *Device
	poller *poller.Poller
}

func (c *channel) Submit(r *bdev.Request) {
	d := c.device
	if d.OnSubmit != nil {
		d.OnSubmit(r)
	}
	d.mu.Lock()
	stalling := d.stalling
	if stalling {
		d.stalled = append(d.stalled, stalledRequest{r, c})
	}
	d.mu.Unlock()
	if !stalling {
		c.Channel.Submit(r)
	}
}

func (c *channel) Cancel(r *bdev.Request) {
	if c.device.OnCancel != nil {
		c.device.OnCancel(r)
	}
	if c.device.take(r) {
		r.Done(nvme.AbortRequested)
	} else {
		c.Channel.Cancel(r)
	}
}

// Sites counts how often each crash point is reached, by each chain of callers.
type Sites struct {
	mu   sync.Mutex
	hits map[[4]uintptr]int
}

// Hit is for a crash hook to call. It returns how often its point has now been reached.
func (s *Sites) Hit() int {
	const ownFrames = 4 // Callers, Hit, the hook and crash.Point
	var site [4]uintptr
	runtime.Callers(ownFrames, site[:])
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hits == nil {
		s.hits = map[[4]uintptr]int{}
	}
	s.hits[site]++
	return s.hits[site]
}
