package remote

import (
	"sync"
	"sync/atomic"
	"time"
)

// shutOutCheckInterval is how often a fence that is past its time looks whether its writer has been preempted.
const shutOutCheckInterval = 100 * time.Millisecond

// writer is the source of an exclusive volume's write fences: a session, or the earlier processes.
type writer struct {
	shutOut atomic.Bool // the target admits no more of its writes; until then, its fences outlast their time
	aborted atomic.Bool // those that were admitted have ended too, so its fences need not wait for their time
}

// predecessor is the earlier processes as a writer, with the fences that no poller times.
type predecessor struct {
	writer
	mu     sync.Mutex
	fences map[spanEntry]*time.Timer
}

// liftInherited lifts a fence on an earlier process's writes after left, or once the target has ended them.
func (v *Volume) liftInherited(entry spanEntry, left time.Duration) {
	if v.keeper == nil {
		v.fences.liftAfter(entry, left)
		return
	}
	p := &v.keeper.predecessor
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.aborted.Load() {
		left = 0
	}
	if p.fences == nil {
		p.fences = map[spanEntry]*time.Timer{}
	}
	p.fences[entry] = v.fences.liftAfter(entry, left)
}

func (p *predecessor) end(fences *writeFences) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.aborted.Store(true)
	for entry, timer := range p.fences {
		if timer.Stop() {
			fences.lift(entry)
		}
	}
	p.fences = nil
}

// liftAborted lifts the poller's fences whose writers have been aborted.
func (g *pollGroup) liftAborted() {
	for t := g.writerTimers.Front(); t != nil; {
		next := t.node.Next()
		if t.writer.aborted.Load() {
			t.Stop()
			g.lift(t)
		}
		t = next
	}
}
