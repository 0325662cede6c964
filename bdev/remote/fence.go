package remote

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/poller"
)

// Intents keeps a volume's write fences for the next process. Pollers call all but Inherited, so those must not block.
type Intents interface {
	// Inherited calls fence for the blocks, from first up to end, on which an earlier process's write may still land.
	// It returns for how long a replayed write may still be overtaken by its first copy.
	Inherited(fence func(first, end uint64, left time.Duration)) (inFlight time.Duration)
	// Writing is called before a poller sends its first write.
	Writing()
	// Raise records a fence, before the write in question completes. The fence has no deadline yet.
	Raise(first, end uint64) (id int)
	// Settle is called once for each Raise, with the time for which the write may still land.
	Settle(id int, left time.Duration)
	// SetFlushOwed records whether the host's next flush must fail, and FlushOwed returns that.
	SetFlushOwed(owed bool)
	FlushOwed() bool
}

// writeFences is the spans of one volume in which an old write may still land. Any goroutine may use it.
type writeFences struct {
	count  atomic.Int32
	pauses atomic.Int32 // see Volume.Pause
	table  spanTable
	peers  atomic.Pointer[[]*writeFences] // those of the other volumes on its namespace, or nil

	// timersSuffice is set once an exclusive volume will write no more, so that no fence waits for a preempt.
	timersSuffice atomic.Bool

	intents Intents // may be nil
	lifted  func()
	gone    signal // raised when count comes to zero

	// Spec.Fenced must hear of changes in order, which takes a lock. A volume without it takes none.
	changed  func(fenced bool)
	mu       sync.Mutex
	reported bool
}

// fence is one write's fence. The zero value is none.
type fence struct {
	spanEntry
	intent int
}

// covers reports whether I/O to s must wait.
func (f *writeFences) covers(s span) bool {
	if peers := f.peers.Load(); peers != nil {
		for _, peer := range *peers {
			if peer.count.Load() != 0 && peer.table.overlaps(s) {
				return true
			}
		}
	}
	return f.pauses.Load() != 0 || f.count.Load() != 0 && f.table.overlaps(s)
}

func (f *writeFences) allPeers() []*writeFences {
	if peers := f.peers.Load(); peers != nil {
		return slices.Clone(*peers)
	}
	return nil
}

// join makes two volumes wait for each other's fences. It needs the fabric's mutex.
func (f *writeFences) join(peer *writeFences) {
	f.peers.Store(new(append(f.allPeers(), peer)))
	peer.peers.Store(new(append(peer.allPeers(), f)))
}

// leave undoes every join, for a volume that has no fence left. It needs the fabric's mutex.
func (f *writeFences) leave() {
	for _, peer := range f.allPeers() {
		peer.peers.Store(new(without(peer.allPeers(), f)))
	}
	f.peers.Store(nil)
}

func (f *writeFences) add(s span) spanEntry {
	f.count.Add(1)
	entry := f.table.add(s)
	f.report()
	return entry
}

func (f *writeFences) lift(entry spanEntry) {
	entry.remove()
	if f.count.Add(-1) == 0 {
		f.report()
		f.gone.raise()
	}
	f.lifted()
}

// liftAfter is for any goroutine but a poller.
func (f *writeFences) liftAfter(entry spanEntry, delay time.Duration) *time.Timer {
	return time.AfterFunc(delay, func() { f.lift(entry) })
}

func (f *writeFences) report() {
	if f.changed == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if fenced := f.count.Load() != 0; fenced != f.reported {
		f.reported = fenced
		f.changed(fenced)
	}
}

// wait returns once no write fence is left.
func (f *writeFences) wait(ctx context.Context) error {
	for f.count.Load() != 0 {
		select {
		case <-f.gone:
		case <-ctx.Done():
			return fmt.Errorf("writes may still land on the target: %w", ctx.Err())
		}
	}
	f.report()
	f.gone.raise() // for any other waiter
	return nil
}

// raiseFence puts a write fence with no deadline on s.
func (v *Volume) raiseFence(s span) fence {
	v.counters.fencedWrites.Add(1)
	raised := fence{spanEntry: v.fences.add(s)}
	if v.fences.intents != nil {
		raised.intent = v.fences.intents.Raise(s.first, s.end)
	}
	return raised
}

func (f *writeFences) settle(raised fence, left time.Duration) {
	if f.intents != nil {
		f.intents.Settle(raised.intent, left)
	}
}

// inheritFences takes over what an earlier process left.
func (v *Volume) inheritFences(everywhere bool) {
	f := &v.fences
	if f.intents != nil {
		inFlight := f.intents.Inherited(func(first, end uint64, left time.Duration) { v.liftInherited(f.add(span{first, end}), left) })
		v.replaysWaitUntil = time.Now().Add(inFlight)
		if f.intents.FlushOwed() {
			v.oweFlushFailure()
		}
	}
	if everywhere {
		v.holdUntil(v.predecessorGone)
	}
}

// Hold puts a write fence on the whole volume, for as long as a replayed write would have one. Call it on a restored
// volume if the earlier process's unfinished writes will not be replayed after all.
func (v *Volume) Hold() { v.holdUntil(v.replaysWaitUntil) }

func (v *Volume) holdUntil(deadline time.Time) {
	if left := time.Until(deadline); left > 0 {
		raised := v.raiseFence(everyBlock)
		v.fences.settle(raised, left)
		v.liftInherited(raised.spanEntry, left)
	}
}

// holdFor puts a write fence on the whole volume that only time lifts.
func (v *Volume) holdFor(left time.Duration) {
	raised := v.raiseFence(everyBlock)
	v.fences.settle(raised, left)
	v.fences.liftAfter(raised.spanEntry, left)
}

// Pause makes everything but flushes wait until resume is called. Commands that have been sent go on.
func (v *Volume) Pause() (resume func()) {
	v.fences.pauses.Add(1)
	return sync.OnceFunc(func() {
		v.fences.pauses.Add(-1)
		v.fences.lifted()
	})
}

// fenceReplay puts a write fence on s until no write from an earlier process can land.
func (c *channel) fenceReplay(s span) {
	if left := time.Until(c.volume.replaysWaitUntil); left > 0 {
		var from *writer
		if k := c.volume.keeper; k != nil {
			from = &k.predecessor.writer
		}
		c.pollGroup.endFence(&c.volume.fences, c.volume.raiseFence(s), from, left)
	}
}

// fenceTimer lifts a fence from the poller that raised it. It may outlive the channel.
type fenceTimer struct {
	*poller.Timer
	fences *writeFences
	entry  spanEntry
	writer *writer // nil unless the volume is exclusive
	node   list.Node[fenceTimer]
}

// endFence gives a fence its deadline. With no time left, it is lifted now.
func (g *pollGroup) endFence(fences *writeFences, raised fence, from *writer, left time.Duration) {
	if from != nil && from.aborted.Load() {
		left = 0
	}
	fences.settle(raised, left)
	if left == 0 {
		fences.lift(raised.spanEntry)
		return
	}
	t := g.freeTimers.take(g.newFenceTimer)
	if t.fences, t.entry, t.writer = fences, raised.spanEntry, from; from != nil {
		g.writerTimers.Push(&t.node, t)
	}
	t.Reset(left + g.poller.Clock() - g.poller.Now()) // A timer counts from the start of the turn.
}

func (g *pollGroup) newFenceTimer() *fenceTimer {
	t := new(fenceTimer)
	t.Timer = g.poller.NewTimer(func() {
		if t.writer != nil && !t.writer.shutOut.Load() && !t.fences.timersSuffice.Load() {
			t.Reset(shutOutCheckInterval)
		} else {
			g.lift(t)
		}
	})
	return t
}

func (g *pollGroup) lift(t *fenceTimer) {
	g.writerTimers.Remove(&t.node)
	t.fences.lift(t.entry)
	t.fences, t.writer = nil, nil
	g.freeTimers.put(t)
}
