package conformance

import (
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
)

func TestAFullCompletionQueuePausesAllItsSubmissionQueues(t *testing.T) {
	everywhere(t, func(r *rig) {
		const entries, each = 4, 15
		cq := r.newCQ(1, entries)
		flushes(r.newSQ(1, 1, 16), each)
		flushes(r.newSQ(2, 1, 16), each)
		seen := map[[2]uint16]bool{}
		for len(seen) < 2*each {
			for range entries - 1 {
				c := r.pop(cq)
				r.expect("flush", c, nvme.Success)
				id := [2]uint16{c.SQID, c.CID}
				if seen[id] || c.SQID < 1 || c.SQID > 2 || c.SQHead <= c.CID {
					r.Fatalf("repeated or malformed completion %+v", c)
				}
				seen[id] = true
			}
			if r.idle(); cq.Ready() {
				r.Fatal("the controller wrote to a full completion queue")
			}
			cq.Ring() // This alone must restart the queues.
		}
	})
}

func TestALongQueueDoesNotStarveAShortOne(t *testing.T) {
	everywhere(t, func(r *rig) {
		const backlog = 600
		cq := r.newCQ(1, 8)
		long, short := r.newSQ(1, 1, backlog+1), r.newSQ(2, 1, 2)
		flushes(long, backlog)
		r.must(cq.Wait(r.ctx))
		flushes(short, 1)
		for ahead := 0; r.pop(cq).SQID != 2; ahead++ {
			if cq.Ring(); ahead > backlog/2 {
				r.Fatalf("%d commands of the long queue went first", ahead)
			}
		}
	})
}

func TestNoDoorbellIsMissedAsThePollerFallsAsleep(t *testing.T) {
	everywhere(t, func(r *rig) {
		for pause := time.Duration(0); pause < 250*time.Microsecond; pause += 2 * time.Microsecond {
			r.run("flush", nvme.Command{Opcode: nvme.OpFlush, NSID: 1}, host.Buffer{}, nvme.Success)
			for start := time.Now(); time.Since(start) < pause; { //nolint:revive // A sleep is too coarse.
			}
		}
	})
}

func TestShadowDoorbellsAreForgottenOnReset(t *testing.T) {
	over(t, []hosttest.Way{hosttest.Trapped}, func(r *rig) {
		pages := r.alloc(2 * page)
		configure := nvme.Command{Opcode: nvme.AdminDoorbellBufferConfig, PRP1: pages.Address + 4, PRP2: pages.Address + page}
		r.admin("unaligned shadow page", configure, nvme.InvalidField)
		configure.PRP1 = nowhere
		r.admin("unmapped shadow page", configure, nvme.InvalidField)
		configure.PRP1 = pages.Address
		r.admin("shadow pages", configure, nvme.Success)
		r.queue() // The admin queue goes on with its real doorbells.
		r.must(r.c.Disable(r.ctx))
		paint(pages)
		r.reset()
		r.works()
		if r.idle(); !painted(pages) {
			r.Error("the controller still writes to the pages")
		}
	})
}

func TestBadQueueCommands(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.newCQ(1, 4)
		r.newSQ(1, 1, 4)
		at := r.alloc(page).Address
		tooHigh, tooLong := uint32(r.c.MaxQueues()+1), uint32(r.c.MaxDepth()+1)<<16
		const cq, sq, four, onCQ1 = nvme.AdminCreateCQ, nvme.AdminCreateSQ, 3 << 16, 1<<16 | 1
		for what, c := range map[string]struct {
			opcode       uint8
			cdw10, cdw11 uint32
			address      uint64
			want         nvme.Status
		}{
			"CQ 0":                  {cq, four, 1, at, nvme.InvalidQueueID},
			"CQ in use":             {cq, four | 1, 1, at, nvme.InvalidQueueID},
			"CQ beyond the last":    {cq, four | tooHigh, 1, at, nvme.InvalidQueueID},
			"CQ of one entry":       {cq, 2, 1, at, nvme.InvalidQueueSize},
			"CQ too long":           {cq, tooLong | 2, 1, at, nvme.InvalidQueueSize},
			"CQ of 65536":           {cq, 0xffff<<16 | 2, 1, at, nvme.InvalidQueueSize},
			"CQ in pieces":          {cq, four | 2, 0, at, nvme.InvalidField},
			"CQ with no vector":     {cq, four | 2, 0x7ff<<16 | 3, at, nvme.InvalidInterruptVector},
			"CQ off a page":         {cq, four | 2, 1, at + 16, nvme.InvalidPRPOffset},
			"CQ nowhere":            {cq, four | 2, 1, nowhere, nvme.InvalidField},
			"SQ 0":                  {sq, four, onCQ1, at, nvme.InvalidQueueID},
			"SQ in use":             {sq, four | 1, onCQ1, at, nvme.InvalidQueueID},
			"SQ beyond the last":    {sq, four | tooHigh, onCQ1, at, nvme.InvalidQueueID},
			"SQ of one entry":       {sq, 2, onCQ1, at, nvme.InvalidQueueSize},
			"SQ of 65536":           {sq, 0xffff<<16 | 2, onCQ1, at, nvme.InvalidQueueSize},
			"SQ on the admin CQ":    {sq, four | 2, 1, at, nvme.InvalidQueueID},
			"SQ on a CQ too high":   {sq, four | 2, 0xffff<<16 | 1, at, nvme.InvalidQueueID},
			"SQ on a missing CQ":    {sq, four | 2, 2<<16 | 1, at, nvme.InvalidCQ},
			"SQ that wraps":         {sq, 127<<16 | 2, onCQ1, 1<<64 - page, nvme.InvalidField},
			"delete SQ 0":           {nvme.AdminDeleteSQ, 0, 0, 0, nvme.InvalidQueueID},
			"delete CQ 0":           {nvme.AdminDeleteCQ, 0, 0, 0, nvme.InvalidQueueID},
			"delete a missing SQ":   {nvme.AdminDeleteSQ, 2, 0, 0, nvme.InvalidQueueID},
			"delete CQ 65535":       {nvme.AdminDeleteCQ, 0xffff, 0, 0, nvme.InvalidQueueID},
			"delete a CQ in use":    {nvme.AdminDeleteCQ, 1, 0, 0, nvme.InvalidQueueDeletion},
			"count queues too late": {nvme.AdminSetFeatures, uint32(nvme.FeatureNumberOfQueues), 0, 0, nvme.CommandSequenceError},
		} {
			r.admin(what, nvme.Command{Opcode: c.opcode, CDW10: c.cdw10, CDW11: c.cdw11, PRP1: c.address}, c.want)
		}
	})
}

func TestDeletingAQueueEndsItsCommands(t *testing.T) {
	everywhere(t, func(r *rig) {
		buffer := r.alloc(8 * page)
		paint(buffer)
		r.stall(8, buffer)
		r.admin("delete", nvme.Command{Opcode: nvme.AdminDeleteSQ, CDW10: 1}, nvme.Success)
		// Commands may end with a completion, but only before the deletion's own.
		_, err := r.io.Poll(func(_ int, c nvme.Completion) { r.expect("read", c, nvme.AbortedSQDeletion) })
		r.must(err)
		r.drive.Gate.Release()
		if r.idle(); !painted(buffer) || r.io.CQ.Ready() {
			r.Fatal("a command of the deleted queue went on")
		}
		flushes(r.newSQ(1, 1, 4), 1)
		r.expect("flush on the new queue 1", r.pop(r.io.CQ), nvme.Success)
	})
}

func TestQueuesComeAndGo(t *testing.T) {
	everywhere(t, func(r *rig) {
		for range 5 {
			r.works()
			r.must(r.io.Close(r.ctx))
			r.io = nil
		}
	})
}

func TestAllQueuesWork(t *testing.T) {
	over(t, []hosttest.Way{hosttest.Shadow, hosttest.Window}, func(r *rig) {
		if r.c.MaxQueues() != 64 {
			r.Fatalf("got %d queues, want 64", r.c.MaxQueues())
		}
		for range r.c.MaxQueues() {
			r.io = nil
			r.run("flush", nvme.Command{Opcode: nvme.OpFlush, NSID: 1}, host.Buffer{}, nvme.Success)
		}
	})
}

func TestTheLongestQueueCanBeFilled(t *testing.T) {
	everywhere(t, func(r *rig) {
		var err error
		r.io, err = r.c.NewQueue(r.ctx, r.c.MaxDepth())
		r.must(err)
		for range 2 {
			for !r.io.Full() {
				r.io.Submit(&nvme.Command{Opcode: nvme.OpFlush, NSID: 1}, host.Buffer{}, r.io.Outstanding())
			}
			r.io.Ring()
			for _, c := range r.collect() {
				r.expect("flush", c, nvme.Success)
			}
		}
	})
}

func TestCommandIdentifiersAreOpaque(t *testing.T) {
	everywhere(t, func(r *rig) {
		cq := r.newCQ(7, 8)
		sq := r.newSQ(3, 7, 8)
		for i, cid := range []uint16{0, 0xffff, 0x8000, 0x8000} {
			sq.Push(&nvme.Command{Opcode: nvme.OpFlush, NSID: 1, CID: cid})
			sq.Ring()
			want := nvme.Completion{SQHead: uint16(i + 1), SQID: 3, CID: cid, StatusPhase: 1}
			if got := r.pop(cq); got != want {
				r.Errorf("got %+v, want %+v", got, want)
			}
		}
	})
}

func TestAbort(t *testing.T) {
	everywhere(t, func(r *rig) {
		abort := func(sqid, cid uint16) (aborted bool) {
			return r.admin("abort", nvme.Command{Opcode: nvme.AdminAbort, CDW10: uint32(cid)<<16 | uint32(sqid)}, nvme.Success)&1 == 0
		}
		buffer := r.alloc(2 * page)
		paint(buffer)
		cids := r.stall(2, buffer)
		if abort(1, 0x7777) || abort(9, cids[0]) || abort(0xffff, cids[0]) {
			r.Error("aborted a command that does not exist")
		}
		if !abort(1, cids[0]) {
			r.Error("did not abort a stalled read")
		}
		r.drive.Gate.Release()
		completions := r.collect()
		r.expect("aborted read", completions[0], nvme.AbortRequested)
		r.expect("other read", completions[1], nvme.Success)
		if !painted(buffer.Slice(0, page)) {
			r.Error("the aborted read wrote to its buffer")
		}
	})
}
