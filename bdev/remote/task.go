package remote

import (
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp"
)

// zeroes is the data of a Write Zeroes on a path that lacks the command.
var zeroes = accel.Region{Bytes: make([]byte, bdev.MaxTransferBytes)}

// task carries out one request, with one command at a time, and retries those that fail. A read or write takes as
// many as the path needs. If the request is cancelled, the task lives until its command in flight ends.
type task struct {
	progress
	pair       *pair // set for a Compare and Write
	command    tcp.Command
	node       list.Node[task] // in the channel's tasks
	batchNode  list.Node[task]
	retryTimer *poller.Timer
	children   list.List[childRequest]

	// The data of commands whose request has none.
	ownData    accel.Sequence
	dsm        accel.Region
	onlyExtent [1]bdev.Extent
}

// progress is the part of a task that each request starts afresh.
type progress struct {
	channel  *channel
	request  *bdev.Request // nil once it is complete
	deadline time.Duration

	route *route // set while a command is out
	child span   // the blocks that this command may change; empty for a read or flush
	fence fence  // on child, if the request was cancelled

	doneBlocks    uint32
	sentBlocks    uint32
	digestRetries uint8
	revalidated   bool
	failure       nvme.Status // what is being retried after a delay, or the first failure of a child request
	backedOff     time.Duration

	durable  bool   // the request changes blocks, and must not complete while they are in a cache
	cachedOn *route // whose cache has the durable request's blocks so far
	batch    *flushBatch

	splitter    splitter
	inChildLoop bool

	flushedUpTo   uint64 // the serial of the last route flushed
	flushEpoch    uint64
	debtsReported uint64 // when the flush began
}

func (g *pollGroup) newTask() *task {
	t := new(task)
	t.command.Done, t.retryTimer = t.commandDone, g.poller.NewTimer(t.advance)
	return t
}

// remaining covers the blocks that the request has yet to read or write.
func (t *task) remaining() span {
	first, end := t.request.Bounds()
	return span{first + uint64(t.doneBlocks), end}
}

// advance sends the request's next command, or parks it until it can.
func (t *task) advance() {
	t.checkPending()
	c, r := t.channel, t.request
	if k := c.volume.keeper; k != nil && k.holdsBack(t, r.Op == bdev.OpRead) {
		return
	}
	if r.Op == bdev.OpFlush {
		t.advanceFlush()
		return
	}
	to := t.cachedOn // One flush must cover the whole request.
	if to != nil && !to.takesIO() {
		t.startOver()
		to = nil
	}
	if c.volume.fences.covers(t.remaining()) {
		to = nil
	} else if to == nil {
		to = c.choose(*c.volume.routes.Load(), r.Op == bdev.OpRead)
	}
	switch {
	case to == nil:
		c.park(r)
	case r.Op == bdev.OpCompareAndWrite:
		t.advancePair(to)
	case r.Op == bdev.OpDeallocate && !to.session.deallocate:
		t.finish(nvme.Success) // Deallocation is advisory (NVMe 1.4, 6.7).
	case r.Op > bdev.OpFlush && !to.limitsFor(r.Op).allow(t.extents()):
		t.splitter, t.failure = splitter{limits: to.limitsFor(r.Op), rest: t.extents()}, nvme.Success
		t.advanceChildren()
	default:
		t.prepare(to)
		t.send(to)
	}
}

// startOver forgets the writes that were answered, because they cannot be flushed.
func (t *task) startOver() { t.doneBlocks, t.cachedOn = 0, nil }

// prepare builds the command for as much of the rest as the route takes.
func (t *task) prepare(to *route) {
	r, v, out := t.request, t.channel.volume, &t.command
	t.sentBlocks = r.Blocks - t.doneBlocks
	if r.Op == bdev.OpDeallocate {
		ranges := t.encodeRanges()
		out.NVMe = nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: to.nsid, CDW10: uint32(ranges - 1), CDW11: nvme.DSMDeallocate}
		t.useOwnData(&t.dsm, len(t.dsm.Bytes))
		t.willChange(t.remaining())
		return
	}
	if r.Op != bdev.OpWriteZeroes {
		t.sentBlocks = min(t.sentBlocks, to.maxBlocks)
	}
	lba := r.LBA + uint64(t.doneBlocks)
	out.NVMe = nvme.Command{Opcode: nvme.OpWrite, NSID: to.nsid}
	out.Data, out.Offset, out.Size = &r.Data, int(t.doneBlocks)*v.blockBytes, int(t.sentBlocks)*v.blockBytes
	if r.FUA || t.durable {
		out.NVMe.CDW12 = nvme.ForceUnitAccess
	}
	out.NVMe.SetRange(lba, t.sentBlocks)
	switch {
	case r.Op == bdev.OpRead:
		out.NVMe.Opcode = nvme.OpRead
		return
	case r.Op == bdev.OpWrite:
	case to.session.writeZeroes:
		out.NVMe.Opcode, out.Data, out.Offset, out.Size = nvme.OpWriteZeroes, nil, 0, 0
	default:
		t.useOwnData(&zeroes, out.Size)
	}
	t.willChange(span{lba, lba + uint64(t.sentBlocks)})
}

func (t *task) willChange(blocks span) {
	c := t.channel
	t.child, t.command.TakeFirst = blocks, c.volume.lostData.Load()
	if intents := c.volume.fences.intents; !c.writing && intents != nil {
		intents.Writing()
		c.writing = true
	}
}

func (t *task) useOwnData(region *accel.Region, size int) {
	t.ownData.Begin(t.channel.pollGroup.poller.Accel(), size)
	t.ownData.AppendCopy(region)
	t.command.Data, t.command.Offset, t.command.Size = &t.ownData, 0, size
}

func (t *task) send(to *route) {
	t.route = to
	t.channel.meterOf(to).sent(&t.command)
	t.channel.send(to, &t.command)
}

func succeeded(result tcp.Result) bool {
	return result.Outcome == tcp.Answered && result.Status.Code() == nvme.Success
}

func (t *task) commandDone(result tcp.Result) {
	t.checkInFlight()
	c, from, r := t.channel, t.route, t.request
	t.route = nil
	atTarget := c.commandEnded(from, &t.command)
	c.meterOf(from).ended(&t.command, succeeded(result))
	if t.child.end != 0 {
		t.updateFence(from, result)
	} else if t.command.NVMe.Opcode == nvme.OpFlush {
		c.volume.noteFlush(from, t.flushEpoch, result)
	}
	if r == nil {
		t.release()
		return
	}
	r.AtTarget += atTarget
	switch {
	case result.DataErr != nil:
		t.finish(bdev.StatusOf(result.DataErr))
	case !succeeded(result):
		t.recover(from, result)
	case r.Op == bdev.OpFlush:
		t.flushedUpTo = from.serial
		t.advance()
	default:
		t.blocksDone(from)
	}
}

func (t *task) blocksDone(on *route) {
	if t.child.end != 0 {
		on.noteWrite(&t.command)
	}
	switch {
	case t.child.end == 0 || !on.session.writeCache:
	case t.durable:
		t.cachedOn = on
	default:
		t.channel.noteCached(on)
	}
	switch t.doneBlocks += t.sentBlocks; {
	case t.doneBlocks < t.request.Blocks:
		t.advance()
	case t.cachedOn != nil:
		t.awaitFlush()
	default:
		t.finish(nvme.Success)
	}
}

// updateFence raises a write fence if the write may still land (NVMe 2.1, 9.6.3), and lifts its fence if it
// cannot.
func (t *task) updateFence(from *route, result tcp.Result) {
	v := t.channel.volume
	var left time.Duration
	if result.Outcome == tcp.Unknown {
		if result.DataErr != nil {
			v.lostData.Store(true)
		}
		if t.fence.chunk == nil {
			t.fence = v.raiseFence(t.child)
		}
		left = from.session.fenceTime // The queue has failed the session, so the target hears no more keep-alives.
	}
	if t.fence.chunk != nil {
		t.channel.pollGroup.endFence(&v.fences, t.fence, from.writer.Load(), left)
		t.fence = fence{}
	}
}

// cancel completes the request now. A write that has been sent gets a write fence first, which has no deadline
// while the connection lasts.
func (t *task) cancel(status nvme.Status) {
	t.checkPending()
	c := t.channel
	switch {
	case t.batch != nil:
		t.leaveBatch()
	case t.children.Len() > 0:
		t.cancelChildren()
	case t.route == nil:
		t.retryTimer.Stop()
		c.unpark(t.request)
	case c.queueOf(t.route).Abandon(&t.command):
		t.withdrawn()
	default:
		t.request.AtTarget += c.timeAtTarget(&t.command)
		if t.child.end != 0 {
			t.fence = c.volume.raiseFence(t.child)
		}
	}
	if t.pair != nil {
		status = t.cancelPair(status)
	}
	t.finish(status)
}

// withdrawn undoes send, for a command that the queue has given back.
func (t *task) withdrawn() {
	t.channel.commandEnded(t.route, &t.command)
	t.channel.meterOf(t.route).ended(&t.command, false)
	t.route = nil
}

func (t *task) finish(status nvme.Status) {
	t.checkPending()
	r := t.request
	t.request, r.Holder = nil, nil
	t.channel.tasks.Remove(&t.node)
	if t.route == nil {
		t.release()
	}
	r.Done(status)
}

func (t *task) release() {
	t.checkIdle()
	if t.pair != nil {
		t.releasePair()
	}
	g := t.channel.pollGroup
	t.channel, t.command.Data, t.cachedOn = nil, nil, nil
	g.freeTasks.put(t)
}
