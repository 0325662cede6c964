package remote

import (
	"sync/atomic"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// advanceFlush flushes, in turn, every controller that has unflushed writes of ours, since a Flush on one
// controller need not cover the writes of another (NVMe 1.4, 6.8). If there is none it flushes any one, because
// the target may still cache writes from controllers that have gone.
func (t *task) advanceFlush() {
	c, v := t.channel, t.channel.volume
	routes := *v.routes.Load()
	var to *route
	for _, r := range routes {
		if !r.state().usable() {
			v.suspectLoss(r)
		} else if to == nil && r.serial > t.flushedUpTo && r.cache.dirty() && (r.unconfirmed.Load() == 0 || r.cache.hasOwnWrites()) {
			to = r
		}
	}
	if to == nil && t.flushedUpTo != 0 {
		t.finish(t.flushOutcome())
		return
	}
	if to == nil {
		to = c.choose(routes, false)
	}
	if to == nil || to.suspended() {
		t.flushedUpTo = 0
		c.park(t.request)
		return
	}
	t.flushEpoch = prepareFlush(&t.command, to)
	t.send(to)
}

func prepareFlush(command *tcp.Command, to *route) (epoch uint64) {
	command.NVMe = nvme.Command{Opcode: nvme.OpFlush, NSID: to.nsid}
	command.Data, command.Offset, command.Size = nil, 0, 0
	return to.cache.beginFlush()
}

// flushDebts counts the failures that the host has yet to hear of. Each fails every flush that is under way when
// it is first reported, and no later one.
type flushDebts struct{ incurred, reported atomic.Uint64 }

func (d *flushDebts) owed() bool { return d.reported.Load() < d.incurred.Load() }

func (v *Volume) oweFlushFailure() {
	v.flushDebts.incurred.Add(1)
	v.recordFlushDebts()
}

// recordFlushDebts tells the next process. It looks again, since another poller may have recorded a later state first.
func (v *Volume) recordFlushDebts() {
	for intents := v.fences.intents; intents != nil; {
		owed := v.flushDebts.owed()
		if intents.SetFlushOwed(owed); v.flushDebts.owed() == owed {
			return
		}
	}
}

func (t *task) flushOutcome() nvme.Status {
	debts := &t.channel.volume.flushDebts
	incurred := debts.incurred.Load()
	if incurred == t.debtsReported || t.request.Unbounded { // No host sees the outcome of a flush that only carries a fence.
		return nvme.Success
	}
	raiseTo(&debts.reported, incurred)
	t.channel.volume.recordFlushDebts()
	return nvme.WriteFault | nvme.DoNotRetry
}

// InheritFlushFailure makes the host's next flush of v fail if its next flush of from would. It is for a copy that
// takes from's place, and so lacks whatever from has lost.
func (v *Volume) InheritFlushFailure(from *Volume) {
	if from.flushDebts.owed() {
		v.oweFlushFailure()
	}
}

// noteLoss counts it if r has acknowledged writes that may now never be flushed.
func (v *Volume) noteLoss(r *route) {
	epoch := r.cache.beginFlush()
	if epoch <= max(r.cache.flushed.Load(), r.cache.lost.Load(), inheritedEpoch) {
		return
	}
	if v.spec.FailFlushAfterLoss {
		v.oweFlushFailure() // First, so that a flush which finds lost raised finds this too.
	}
	if raiseTo(&r.cache.lost, epoch) {
		v.counters.unflushedLosses.Add(1)
	}
}

// suspectLoss is noteLoss for a controller that is still there, but cannot be flushed now.
func (v *Volume) suspectLoss(r *route) {
	if v.spec.FailFlushAfterLoss {
		v.noteLoss(r)
	}
}

// noteFlush records the result of any flush.
func (v *Volume) noteFlush(from *route, epoch uint64, result tcp.Result) {
	switch code := result.Status.Code(); {
	case result.Outcome != tcp.Answered || isRouteError(code):
	case code == nvme.Success:
		from.cache.endFlush(epoch)
	default: // Like fsync, a target may drop what it could not store, and then succeed the next time.
		v.suspectLoss(from)
	}
}

// noteCached records a write that is in a controller's cache, and that nothing is about to flush.
func (c *channel) noteCached(on *route) {
	if on.cache.wrote() {
		c.scheduleBackgroundFlush()
	}
	if on.state() == ANAPersistentLoss { // The route was dropped while the answer was on its way.
		c.volume.noteLoss(on)
	}
}

func (c *channel) scheduleBackgroundFlush() {
	if interval := c.volume.spec.FlushInterval; interval > 0 && !c.closed && !c.flushTimer.IsSet() {
		c.flushTimer.Reset(interval)
	}
}

// flushInBackground flushes what the host has not. It sets no timer when all is clean, so an idle volume costs nothing.
func (c *channel) flushInBackground() {
	for _, r := range *c.volume.routes.Load() {
		switch {
		case !r.cache.hasOwnWrites():
		case !r.state().usable() || r.suspended() || c.findBatch(r, func(*flushBatch) bool { return true }) != nil:
			c.scheduleBackgroundFlush()
		default:
			c.newBatch(r).send()
		}
	}
}

// flushBatch is a flush of npid's own, with the writes that complete when it does. A target may ignore FUA, as SPDK
// does, so only a flush that was sent after a write's answer shows that the write is durable.
type flushBatch struct {
	channel *channel
	route   *route
	node    list.Node[flushBatch]
	writes  list.List[task]
	command tcp.Command
	epoch   uint64
	sent    bool
}

func newFlushBatch() *flushBatch {
	b := new(flushBatch)
	b.command.Done = b.commandDone
	return b
}

func (c *channel) newBatch(r *route) *flushBatch {
	b := c.pollGroup.freeBatches.take(newFlushBatch)
	b.channel, b.route, b.sent = c, r, false
	c.batches.Push(&b.node, b)
	return b
}

func (c *channel) findBatch(r *route, match func(*flushBatch) bool) *flushBatch {
	b := c.batches.Front()
	for b != nil && (b.route != r || !match(b)) {
		b = b.node.Next()
	}
	return b
}

// awaitFlush completes the task after the next flush of the controller that has its data.
func (t *task) awaitFlush() {
	c := t.channel
	if t.batch = c.findBatch(t.cachedOn, func(b *flushBatch) bool { return !b.sent }); t.batch == nil {
		t.batch = c.newBatch(t.cachedOn)
	}
	t.batch.writes.Push(&t.batchNode, t)
	c.pollGroup.poller.Defer(&c.flushJob)
}

func (t *task) leaveBatch() {
	t.batch.writes.Remove(&t.batchNode)
	t.batch = nil
	t.channel.pollGroup.poller.Defer(&t.channel.flushJob)
}

// sendBatches runs at the end of a turn. A batch goes on gathering while an earlier one is in flight on its route,
// unless nobody waits for that one, which may never be answered.
func (c *channel) sendBatches() {
	for b := c.batches.Front(); b != nil; {
		next := b.node.Next()
		switch {
		case b.sent:
		case b.writes.Len() == 0 || !b.route.state().usable() || b.route.suspended():
			b.end(tcp.Result{Outcome: tcp.NotSent})
		case c.findBatch(b.route, func(b *flushBatch) bool { return b.sent && b.writes.Len() > 0 }) == nil:
			b.send()
		}
		b = next
	}
}

func (b *flushBatch) send() {
	b.sent, b.epoch = true, prepareFlush(&b.command, b.route)
	b.channel.send(b.route, &b.command)
}

func (b *flushBatch) commandDone(result tcp.Result) {
	c, from := b.channel, b.route
	atTarget := c.commandEnded(from, &b.command)
	for t := b.writes.Front(); t != nil; t = t.batchNode.Next() {
		t.request.AtTarget += atTarget
	}
	c.volume.noteFlush(from, b.epoch, result)
	switch {
	case succeeded(result) || !from.cache.hasOwnWrites():
	case result.Status&nvme.DoNotRetry != 0 && !isRouteError(result.Status.Code()):
		c.volume.oweFlushFailure() // The target may report this only once, and it was the host's to hear.
	default:
		c.scheduleBackgroundFlush()
	}
	b.end(result)
	c.pollGroup.poller.Defer(&c.flushJob)
}

// end completes the batch's writes. If the flush failed they are sent again, since the controller may have lost them.
func (b *flushBatch) end(result tcp.Result) {
	c := b.channel
	c.batches.Remove(&b.node)
	for t := b.writes.Pop(); t != nil; t = b.writes.Pop() {
		t.batch = nil
		switch {
		case succeeded(result):
			t.finish(nvme.Success)
		case t.pair != nil: // It has run, and the controller may or may not have kept it.
			t.finish(bdev.UnknownFate)
		default:
			t.startOver()
			t.recover(b.route, result)
		}
	}
	b.channel, b.route = nil, nil
	c.pollGroup.freeBatches.put(b)
}
