package convert

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Mirror is a volume in a move. All I/O goes to the source, which alone decides its outcome. A change to blocks that
// have been copied then goes to the destination too. If the two may differ, the copy goes back to that block.
type Mirror struct {
	source, destination bdev.Device
	copied              *atomic.Uint64
}

// NewMirror joins two devices with one block size. copied is how many blocks at their start are the same. It may be
// in memory that outlives the process, provided that the next one replays the writes in flight or calls Rewind.
func NewMirror(source, destination bdev.Device, copied *atomic.Uint64) *Mirror {
	return &Mirror{source, destination, copied}
}

// Rewind has the blocks from lba on copied again. It does not wait.
func (m *Mirror) Rewind(lba uint64) {
	for old := m.copied.Load(); lba < old && !m.copied.CompareAndSwap(old, lba); {
		old = m.copied.Load()
	}
}

// Info offers only what both devices can do. A Compare and Write is the source's to decide, and is isolated, or the
// destination could get its write before the one whose data it found.
func (m *Mirror) Info() bdev.Info {
	info, other := m.source.Info(), m.destination.Info()
	info.WriteZeroes, info.Deallocate, info.DeallocateExtents = info.WriteZeroes && other.WriteZeroes, info.Deallocate && other.Deallocate, false
	info.IsolateCompareAndWrite = true
	return info
}

// Open implements bdev.Device.
func (m *Mirror) Open(p *poller.Poller) bdev.Channel {
	c := &mirrorChannel{mirror: m, poller: p, source: m.source.Open(p), destination: m.destination.Open(p), blockBytes: m.source.Info().BlockBytes}
	c.childDone = c.sideDone
	return c
}

// Close leaves both devices open, since one of them outlasts the move.
func (*Mirror) Close(context.Context) error { return nil }

type mirrorChannel struct {
	relays
	mirror              *Mirror
	poller              *poller.Poller
	source, destination bdev.Channel
	blockBytes          int
}

// carriesFence is true of a flush that stands for writes which the last process may have sent to either side.
func carriesFence(r *bdev.Request) bool { return r.Op == bdev.OpFlush && r.Replayed && r.Unbounded }

func (c *mirrorChannel) Submit(r *bdev.Request) {
	if carriesFence(r) { // A write of the last process's may never be replayed.
		c.mirror.Rewind(r.Reach.LBA)
	}
	c.source.Submit(c.take(r).prepare(c.source, r.Blocks, c.blockBytes))
}

func (c *mirrorChannel) sideDone(t *relay, status nvme.Status) {
	m, r := c.mirror, t.parent
	switch {
	case t.below == c.destination:
		if status != nvme.Success && t.cancelled {
			m.Rewind(r.LBA)
		} else if status != nvme.Success { // No later write is to wait for a destination that fails.
			m.Rewind(0)
		}
		c.finish(t, nvme.Success)
	case !carriesFence(r) && (!r.Op.Modifies() || r.LBA >= m.copied.Load()), status.Code() == nvme.CompareFailure:
		c.finish(t, status)
	case status != nvme.Success || t.cancelled || r.LBA+uint64(r.Blocks) > m.destination.Info().Blocks,
		r.Op == bdev.OpCompareAndWrite && !r.Comparison.Isolated: // It was on its way when the move began.
		m.Rewind(r.LBA)
		c.finish(t, status)
	default:
		// The host's flushes go to the source alone, so the copy is made durable now. It gets half of the time left.
		child := t.prepare(c.destination, r.Blocks, c.blockBytes)
		if child.FUA = true; child.Op == bdev.OpCompareAndWrite {
			child.Op = bdev.OpWrite
		}
		if now := c.poller.Now(); r.Deadline != 0 {
			child.Deadline = now + max((r.Deadline-now)/2, time.Millisecond)
		}
		c.destination.Submit(child)
	}
}

func (c *mirrorChannel) Close() {
	c.source.Close()
	c.destination.Close()
}
