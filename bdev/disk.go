package bdev

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/poller"
)

// ErrClosed is the error of a Disk's methods after Close.
var ErrClosed = errors.New("disk is closed")

// DiskOptions say what a Disk's users may do. The zero value allows everything.
type DiskOptions struct {
	ReadOnly bool
	// NoDeallocate keeps the device from learning which blocks are unused.
	NoDeallocate bool
	// Limiters are passed in turn. Put a disk's own before one that it shares.
	Limiters []*Limiter
	// Timeout, if set, gives each request a Deadline that counts from its IO's fetch. The limiters fail nothing:
	// a request always has a quarter of this time after them.
	Timeout time.Duration
	// Reservations, if set, lets a front end pass its host's reservation commands on.
	Reservations Reservations
	// SoleWriter says that nothing else changes the device. The disk then does a Compare and Write itself.
	SoleWriter bool
}

// Disk is what a front end holds: the top of a stack of devices. It checks and
// counts each [IO], and turns it into requests that the stack can take. Each
// request waits for the limiters, then for quiesced ranges, and then goes down.
//
// Any goroutine may use a Disk, but no poller may call a method that waits.
type Disk struct {
	options    DiskOptions
	blockShift uint8
	info       atomic.Pointer[Info] // spares each I/O a call down the stack

	failures    atomic.Uint64
	lastFailure atomic.Uint32

	swapping, isolating sync.Mutex

	mu       sync.Mutex // never held across a wait
	below    Device
	channels []*DiskChannel // only ever appended to
	quiesces []*quiesce
	closed   bool
}

// NewDisk returns a disk on below, which stays the caller's to close.
func NewDisk(below Device, options DiskOptions) *Disk {
	d := &Disk{options: options, below: below}
	d.blockShift = uint8(bits.TrailingZeros(uint(d.Refresh().BlockBytes)))
	return d
}

// Info describes the disk as of the last Refresh. It does not wait.
func (d *Disk) Info() Info { return *d.info.Load() }

// Refresh rereads the device's Info, so that a new size takes effect. It does not wait.
func (d *Disk) Refresh() Info {
	d.mu.Lock()
	defer d.mu.Unlock()
	info := Restrictions{ReadOnly: d.options.ReadOnly, NoDeallocate: d.options.NoDeallocate}.apply(d.below.Info())
	if d.options.SoleWriter {
		info.CompareAndWrite, info.IsolateCompareAndWrite = uint32(MaxFusedBytes/info.BlockBytes), true
	}
	d.info.Store(&info)
	return info
}

// Close cancels every IO, waits until they are done and closes the device's
// channels, without waiting for the network. The caller then closes the device.
func (d *Disk) Close() {
	d.mu.Lock()
	d.closed = true
	channels := d.channels
	d.mu.Unlock()
	_ = onEach(context.Background(), channels, (*DiskChannel).close) // Only a context can fail it.
}

// onEach runs work on each channel's poller, and waits until each has called done.
func onEach(ctx context.Context, channels []*DiskChannel, work func(c *DiskChannel, done func())) error {
	finished := make(chan struct{}, len(channels))
	for _, c := range channels {
		c.poller.Post(func() { work(c, func() { finished <- struct{}{} }) })
	}
	for range channels {
		select {
		case <-finished:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// DiskChannel is a disk's end on one poller. Only that poller may use it.
type DiskChannel struct {
	disk   *Disk
	poller *poller.Poller
	below  Channel // nil once it is closed
	ios    list.List[IO]
	closed bool

	quiesces  []*quiesce
	drains    []drain
	blocked   Queue         // requests for quiesced blocks
	expiry    *poller.Timer // for the earliest deadline in blocked
	expiresAt time.Duration
	recheck   func()
	posted    bool // recheck is in the poller's mailbox

	limits        limitedChannel
	compares      compareBuffers
	offloads      *offloader // nil until the first
	extents       extentLists
	spareChildren list.List[IO]
	stats         Stats
	summaryTimer  *poller.Timer
	summary       sharedSummary
	fused         fusedQueue
}

// Channel returns the disk's one channel for p, and is called on p. It takes a
// lock, so keep the result, which lasts until the disk is closed.
func (d *Disk) Channel(p *poller.Poller) *DiskChannel {
	d.mu.Lock()
	if at := slices.IndexFunc(d.channels, func(c *DiskChannel) bool { return c.poller == p }); at >= 0 {
		defer d.mu.Unlock()
		return d.channels[at]
	}
	c, below := &DiskChannel{disk: d, poller: p, closed: d.closed, quiesces: slices.Clone(d.quiesces)}, d.below
	d.channels = append(d.channels, c)
	d.mu.Unlock()

	c.recheck, c.expiry = c.finishDrains, p.NewTimer(c.expireBlocked)
	c.summaryTimer = p.NewTimer(c.shareSummary)
	c.limits.open((*gate)(c), p, d.options.Limiters)
	if !c.closed {
		c.below = below.Open(p)
	}
	return c
}

// Closed reports whether the disk is closed or closing, which is then why an IO was aborted.
func (c *DiskChannel) Closed() bool { return c.closed }

func (c *DiskChannel) close(done func()) {
	c.closed = true
	// Ending one IO may end others, so the list is not safe to walk meanwhile.
	var ios []*IO
	for io := c.ios.Front(); io != nil; io = io.node.Next() {
		ios = append(ios, io)
	}
	for _, io := range ios {
		if io.channel == c {
			io.Cancel()
		}
	}
	c.drain(nil, func() {
		if c.below != nil {
			c.expiry.Stop()
			c.summaryTimer.Stop()
			c.limits.Close()
			c.below, c.compares = nil, compareBuffers{}
		}
		done()
	})
}
