package bdev

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/npid-project/npid/nvme"
)

// quiesce is a range of blocks whose requests wait.
type quiesce struct {
	lba, blocks uint64
	total       bool // every request waits: flushes, and the control plane's too
	owner       *IO  // the Compare and Write that passes, if it is for one
}

func (q *quiesce) covers(r *Request) bool {
	first, end := r.Bounds()
	overlaps := first < q.lba+q.blocks && q.lba < end && q.blocks > 0
	return q.total || overlaps && !r.parent.control && r.parent != q.owner
}

// Quiesce makes new requests for a range of blocks wait, and returns once those
// in flight have ended, on every poller. They wait until resume is called, which
// does not wait itself. If ctx ends first, nothing stays quiesced.
//
// Flushes pass, and so do the disk's own Read and Write. Ranges may overlap, and do not
// exclude each other. An IO that takes several requests may be stopped between two of them.
func (d *Disk) Quiesce(ctx context.Context, lba, blocks uint64) (resume func(), err error) {
	return d.quiesce(ctx, &quiesce{lba: lba, blocks: min(blocks, ^lba)})
}

func (d *Disk) quiesce(ctx context.Context, q *quiesce) (resume func(), err error) {
	d.mu.Lock()
	if d.closed {
		d.mu.Unlock()
		return nil, ErrClosed
	}
	d.quiesces = append(d.quiesces, q)
	channels := d.channels // A later one starts with d.quiesces.
	d.mu.Unlock()

	resume = sync.OnceFunc(func() {
		d.mu.Lock()
		d.quiesces = without(d.quiesces, q)
		channels := d.channels
		d.mu.Unlock()
		for _, c := range channels {
			c.poller.Post(func() { c.unquiesce(q) })
		}
	})
	err = onEach(ctx, channels, func(c *DiskChannel, done func()) {
		c.quiesces = append(c.quiesces, q)
		c.drain(q, done)
	})
	if err != nil {
		resume()
		return nil, fmt.Errorf("wait for requests in flight: %w", err)
	}
	return resume, nil
}

func without(all []*quiesce, q *quiesce) []*quiesce {
	return slices.DeleteFunc(all, func(other *quiesce) bool { return other == q })
}

// Swap puts the disk on another stack, with the same block size and at least as
// many blocks. No request is in both at once, and after an error the old one stays.
//
// The old stack is left with no channel of the disk's, and is neither flushed nor
// closed. To do something at the moment of the change, quiesce every block around
// the call. Tell the front end afterwards, since Info may have changed.
func (d *Disk) Swap(ctx context.Context, below Device) error {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	if was, next := d.Info(), below.Info(); next.BlockBytes != was.BlockBytes || next.Blocks < was.Blocks {
		return fmt.Errorf("%d blocks of %d bytes cannot replace %d of %d", next.Blocks, next.BlockBytes, was.Blocks, was.BlockBytes)
	}
	q := &quiesce{total: true}
	resume, err := d.quiesce(ctx, q)
	if err != nil {
		return err
	}
	defer resume()
	d.mu.Lock()
	d.below = below
	channels := d.channels
	d.mu.Unlock()
	d.Refresh()
	return onEach(context.WithoutCancel(ctx), channels, func(c *DiskChannel, done func()) {
		c.drain(q, func() { // Only the fence of a replay can have gone down meanwhile.
			if c.below != nil {
				c.below.Close()
				c.below = below.Open(c.poller)
			}
			done()
		})
	})
}

func (c *DiskChannel) unquiesce(q *quiesce) {
	c.quiesces = without(c.quiesces, q)
	c.drains = slices.DeleteFunc(c.drains, func(d drain) bool { return d.quiesce == q })
	// Those that must still wait join behind this count.
	for left := c.blocked.requests.Len(); left > 0 && c.blocked.Front() != nil; left-- {
		(*gate)(c).Submit(c.blocked.requests.Pop())
	}
}

// drain waits for the end of the requests in flight that a quiesce covers or, with none, of every IO.
type drain struct {
	quiesce *quiesce
	done    func()
}

func (c *DiskChannel) drain(q *quiesce, done func()) {
	c.drains = append(c.drains, drain{q, done})
	c.finishDrains()
}

// noteProgress has the drains looked at, but not from inside the device's own callback.
func (c *DiskChannel) noteProgress() {
	if len(c.drains) > 0 && !c.posted {
		c.posted = true
		c.poller.Post(c.recheck)
	}
}

func (c *DiskChannel) finishDrains() {
	c.posted = false
	c.drains = slices.DeleteFunc(c.drains, func(d drain) bool {
		for io := c.ios.Front(); io != nil; io = io.node.Next() {
			if d.quiesce == nil || io.inFlight && d.quiesce.covers(&io.request) {
				return false
			}
		}
		d.done()
		return true
	})
}

// gate is the part of a DiskChannel below its limiters, so that a quiesce never waits for a throttled request.
type gate DiskChannel

func (g *gate) Submit(r *Request) {
	io := r.parent
	if r.Deadline == 0 {
		r.Deadline = io.deadline()
	}
	switch {
	case len(g.quiesces) > 0 && g.blocks(r):
		if r.Replayed && r.Op.Modifies() && !io.fenced {
			io.fence() // It may be cancelled while it waits, and the predecessor's copy may land in the range.
		} else {
			(*DiskChannel)(g).block(r)
		}
	case r.Op == OpWriteZeroes && !g.disk.info.Load().WriteZeroes: // The stack changed while r waited.
		io.issue()
	case r.Op == OpCompareAndWrite && r.Blocks > g.disk.info.Load().CompareAndWrite:
		r.Done(nvme.InvalidField | nvme.DoNotRetry)
	case r.Op == OpDeallocate && !g.disk.info.Load().Deallocate:
		r.Done(nvme.Success)
	case r.Extents != nil && !g.disk.info.Load().DeallocateExtents:
		io.dropExtents()
		io.advance()
	default:
		io.inFlight = true
		g.below.Submit(r)
	}
}

func (g *gate) blocks(r *Request) bool {
	return slices.ContainsFunc(g.quiesces, func(q *quiesce) bool { return q.covers(r) })
}

func (g *gate) Cancel(r *Request) {
	if g.blocked.Remove(r) || g.compares.waiting.Remove(r) || g.fused.waiting.Remove(r) {
		r.Done(nvme.AbortRequested)
	} else {
		g.below.Cancel(r)
	}
}

func (g *gate) Close() { g.below.Close() }
