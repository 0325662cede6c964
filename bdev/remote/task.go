package remote

import (
	"encoding/binary"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

const (
	// maxDigestRetries is how often a request is sent again after a bad data digest.
	maxDigestRetries = 3
	// maxDeallocateBytes keeps one command well inside its deadline.
	maxDeallocateBytes = 1 << 30
)

// zeroes is the data of a Write Zeroes on a path that lacks the command.
var zeroes = accel.Region{Bytes: make([]byte, bdev.MaxTransferBytes)}

// task carries out one request. It splits the request into child I/Os that fit the path, sends them one at a time,
// and retries those that fail. If the request is cancelled, the task lives until its command in flight ends.
type task struct {
	progress
	command tcp.Command
	node    list.Node[task] // in the channel's tasks

	// The data of commands whose request has none.
	ownData  accel.Sequence
	dsm      accel.Region
	dsmRange [16]byte
}

// progress is the part of a task that each request starts afresh.
type progress struct {
	channel  *channel
	request  *bdev.Request // nil once it is complete
	deadline time.Duration

	route *route // set while a command is out
	child span   // the blocks that this command may change; empty for a read or flush

	doneBlocks    uint32
	sentBlocks    uint32
	digestRetries uint8
	revalidated   bool
	fenced        bool // child has a write fence until the command ends

	flushedUpTo uint64 // the serial of the last route flushed
	flushEpoch  uint64
}

func (t *task) bind() {
	t.command.Done = t.commandDone
	t.dsm.Bytes = t.dsmRange[:]
}

// remaining is the blocks that the request has yet to read or write.
func (t *task) remaining() span {
	r := t.request
	return span{r.LBA + uint64(t.doneBlocks), r.LBA + uint64(r.Blocks)}
}

// advance sends the request's next command, parks it until it can, or completes it.
func (t *task) advance() {
	t.checkPending()
	c, r := t.channel, t.request
	if r.Op == bdev.OpFlush {
		t.advanceFlush()
		return
	}
	if t.doneBlocks == r.Blocks {
		t.finish(nvme.Success)
		return
	}
	var to *route
	if !c.volume.fences.covers(t.remaining()) {
		to = c.choose(*c.volume.routes.Load())
	}
	switch {
	case to == nil:
		c.park(r)
	case r.Op == bdev.OpDeallocate && !to.session.deallocate:
		t.finish(nvme.Success) // Deallocation is advisory (NVMe 1.4, 6.7).
	default:
		t.prepare(to)
		t.send(to)
	}
}

// prepare builds the command for as much of the rest as the route takes.
func (t *task) prepare(to *route) {
	r, v, out := t.request, t.channel.volume, &t.command
	lba, blocks := r.LBA+uint64(t.doneBlocks), min(r.Blocks-t.doneBlocks, to.maxBlocks)
	out.NVMe = nvme.Command{Opcode: nvme.OpRead, NSID: to.nsid}
	out.Data, out.Offset, out.Size = &r.Data, int(t.doneBlocks)*v.blockBytes, int(blocks)*v.blockBytes
	if r.FUA || v.spec.WriteThrough && r.Op.Modifies() {
		out.NVMe.CDW12 = nvme.ForceUnitAccess
	}
	out.NVMe.SetRange(lba, blocks)

	switch {
	case r.Op == bdev.OpRead:
		t.sentBlocks = blocks
		return
	case r.Op == bdev.OpWrite:
		out.NVMe.Opcode = nvme.OpWrite
	case r.Op == bdev.OpDeallocate:
		blocks = min(r.Blocks-t.doneBlocks, uint32(maxDeallocateBytes/v.blockBytes))
		binary.LittleEndian.PutUint32(t.dsmRange[4:], blocks)
		binary.LittleEndian.PutUint64(t.dsmRange[8:], lba)
		out.NVMe = nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: to.nsid, CDW11: nvme.DSMDeallocate}
		t.useOwnData(&t.dsm, len(t.dsmRange))
	case to.session.writeZeroes:
		out.NVMe.Opcode, out.Data, out.Offset, out.Size = nvme.OpWriteZeroes, nil, 0, 0
	default:
		out.NVMe.Opcode = nvme.OpWrite
		t.useOwnData(&zeroes, out.Size)
	}
	out.TakeFirst = v.lostData.Load()
	t.sentBlocks, t.child = blocks, span{lba, lba + uint64(blocks)}
}

func (t *task) useOwnData(region *accel.Region, size int) {
	t.ownData.Begin(t.channel.pollGroup.poller.Accel(), size)
	t.ownData.AppendCopy(region)
	t.command.Data, t.command.Offset, t.command.Size = &t.ownData, 0, size
}

func (t *task) send(to *route) {
	t.route = to
	to.inFlight[t.channel.pollGroup.index].commands++
	t.channel.queueOf(to).Submit(&t.command)
}

// advanceFlush flushes, in turn, every controller that has unflushed writes of ours, since a Flush on one
// controller need not cover the writes of another (NVMe 1.4, 6.8). If there is none it flushes any one, because
// the target may still cache writes from controllers that have gone.
func (t *task) advanceFlush() {
	c := t.channel
	routes := *c.volume.routes.Load()
	var to *route
	for _, r := range routes {
		if r.serial > t.flushedUpTo && r.cache.dirty() && r.state().usable() {
			to = r
			break
		}
	}
	if to == nil && t.flushedUpTo != 0 {
		t.finish(nvme.Success)
		return
	}
	if to == nil {
		to = c.choose(routes)
	}
	if to == nil || to.suspended() {
		t.flushedUpTo = 0
		c.park(t.request)
		return
	}
	t.flushEpoch = to.cache.beginFlush()
	t.command.NVMe = nvme.Command{Opcode: nvme.OpFlush, NSID: to.nsid}
	t.command.Data, t.command.Offset, t.command.Size = nil, 0, 0
	t.send(to)
}

func (t *task) commandDone(result tcp.Result) {
	t.checkInFlight()
	from := t.route
	t.route = nil
	from.inFlight[t.channel.pollGroup.index].commands--
	if t.child.end != 0 {
		t.updateFence(from, result)
	}
	switch {
	case t.request == nil:
		t.release()
	case result.DataErr != nil:
		t.finish(bdev.StatusOf(result.DataErr))
	case result.Outcome == tcp.Answered && result.Status.Code() == nvme.Success:
		if t.request.Op == bdev.OpFlush {
			from.cache.endFlush(t.flushEpoch)
			t.flushedUpTo = from.serial
		}
		t.doneBlocks += t.sentBlocks
		t.advance()
	default:
		t.recover(from, result)
	}
}

// updateFence raises a write fence if the write may still land (NVMe 2.1, 9.6.3), and lifts its fence if it
// cannot.
func (t *task) updateFence(from *route, result tcp.Result) {
	v := t.channel.volume
	switch {
	case result.Outcome == tcp.Unknown:
		if result.DataErr != nil {
			v.lostData.Store(true)
		}
		if !t.fenced {
			v.fence(t.child)
		}
		// The queue has failed the session, so the target hears no more keep-alives.
		v.liftAfter(t.child, from.session.fenceTime)
	case t.fenced:
		v.fences.lift(t.child)
	case result.Outcome == tcp.Answered && from.session.writeCache && t.command.NVMe.CDW12&nvme.ForceUnitAccess == 0:
		from.cache.wrote()
	}
}

// recover deals with a command that did not succeed.
func (t *task) recover(from *route, result tcp.Result) {
	counters := &t.channel.volume.counters
	switch code := result.Status.Code(); {
	case result.Outcome == tcp.NotSent, result.Outcome == tcp.Unknown: // The session is suspended already.
	case code == nvme.TransientTransportError:
		counters.digestErrors.Add(1)
		if t.digestRetries++; t.digestRetries > maxDigestRetries {
			t.finish(nvme.TransientTransportError)
			return
		}
	case code == nvme.InvalidField && !t.revalidated: // This is also how a target says that the namespace has gone.
		t.revalidated = true
		from.requestRevalidation()
	case isRouteError(code):
		from.requestRevalidation()
	default:
		t.finish(code | result.Status&nvme.DoNotRetry) // The other flags refer to the target's own logs and delays.
		return
	}
	counters.retries.Add(1)
	t.flushedUpTo = 0
	t.advance()
}

// isRouteError reports whether a status points to the path or the namespace, and not to the command
// (NVMe 1.4, 4.6.1).
func isRouteError(code nvme.Status) bool {
	switch code {
	case nvme.InvalidNamespace, nvme.NamespaceNotReady, nvme.CommandInterrupted,
		nvme.AbortRequested, nvme.AbortedSQDeletion, nvme.KeepAliveExpired:
		return true
	default:
		return code.IsPathError()
	}
}

// cancel completes the request now. A write that has been sent gets a write fence first.
func (t *task) cancel(status nvme.Status) {
	t.checkPending()
	c := t.channel
	switch {
	case t.route == nil:
		c.unpark(t.request)
	case c.queueOf(t.route).Abandon(&t.command):
		t.route.inFlight[c.pollGroup.index].commands--
		t.route = nil
	case t.child.end != 0:
		t.fenced = true
		c.volume.fence(t.child)
	}
	t.finish(status)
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
	g := t.channel.pollGroup
	t.channel, t.command.Data = nil, nil
	g.free = append(g.free, t)
}
