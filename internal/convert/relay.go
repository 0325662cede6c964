package convert

import (
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// relay carries out a request as children, one after another. The request itself cannot be changed or sent down
// twice, because its Disk reads its range while it is in flight.
type relay struct {
	parent     *bdev.Request // nil while the relay is free
	child      bdev.Request
	below      bdev.Channel // that has the child
	doneBlocks uint32
	cancelled  bool
}

// relays is one channel's free list.
type relays struct {
	free      []*relay
	childDone func(*relay, nvme.Status)
}

func (s *relays) take(r *bdev.Request) *relay {
	if len(s.free) == 0 {
		t := new(relay)
		t.child.Done = func(status nvme.Status) {
			t.parent.AtTarget += t.child.AtTarget
			s.childDone(t, status)
		}
		s.free = append(s.free, t)
	}
	t := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	t.parent, t.doneBlocks, t.cancelled, r.Holder = r, 0, false, t
	return t
}

func (s *relays) finish(t *relay, status nvme.Status) {
	r := t.parent
	t.parent, r.Holder = nil, nil
	s.free = append(s.free, t)
	r.Done(status)
}

// Cancel implements bdev.Channel.
func (*relays) Cancel(r *bdev.Request) {
	if t, ok := r.Holder.(*relay); ok && t.parent == r {
		t.cancelled = true
		t.below.Cancel(&t.child)
	}
}

// prepare makes the child like the parent, with the data of its next blocks.
func (t *relay) prepare(below bdev.Channel, blocks uint32, blockBytes int) *bdev.Request {
	r, c := t.parent, &t.child
	c.Op, c.FUA, c.Replayed, c.Unbounded, c.Deadline = r.Op, r.FUA, r.Replayed, r.Unbounded, r.Deadline
	c.LBA, c.Blocks, c.Reach, c.AtTarget, t.below = r.LBA+uint64(t.doneBlocks), blocks, r.Reach, 0, below
	if r.Op == bdev.OpRead || r.Op == bdev.OpWrite || r.Op == bdev.OpCompareAndWrite {
		c.Comparison = r.Comparison
		c.Data.BeginSlice(&r.Data, int(t.doneBlocks)*blockBytes, int(blocks)*blockBytes)
	}
	return c
}
