package remote

import (
	"sync/atomic"

	"github.com/npid-project/npid/tcp"
)

// route is a volume's namespace on one session, whose identity has been checked there.
type route struct {
	session   *session
	serial    uint64 // later routes have higher ones
	nsid      uint32
	maxBlocks uint32 // in one read or write

	ana    atomic.Uint32 // an ANAState
	doubts atomic.Int32  // failed commands since the last check; no I/O goes here meanwhile
	cache  cacheMark
}

func (r *route) state() ANAState { return ANAState(r.ana.Load()) }

// held reports whether the route must be checked, or replaced, before it takes more I/O.
func (r *route) held() bool { return r.doubts.Load()|r.session.holds.Load() != 0 }

// doubt takes the route out of use until its namespace and ANA state have been read again.
func (r *route) doubt() {
	r.doubts.Add(1)
	r.session.work.raise()
}

// cacheMark tells whether a controller has acknowledged writes that no flush
// has covered. All pollers share it, so it is written only when that changes.
type cacheMark struct {
	epoch   atomic.Uint64 // odd if a write has completed since the last flush began
	flushed atomic.Uint64 // the latest epoch that a finished flush covered
}

// inheritedEpoch is where a mark starts, dirty: the cache behind a new controller may hold what an earlier one acknowledged.
const inheritedEpoch = 2

func (m *cacheMark) wrote() {
	if epoch := m.epoch.Load(); epoch&1 == 0 {
		m.epoch.CompareAndSwap(epoch, epoch+1) // If it fails, another has marked the epoch.
	}
}

func (m *cacheMark) dirty() bool { return m.epoch.Load() > m.flushed.Load() }

// holdsOwnWrites is dirty, but for what was inherited.
func (m *cacheMark) holdsOwnWrites() bool {
	return m.epoch.Load() > max(m.flushed.Load(), inheritedEpoch)
}

// beginFlush returns what to pass to endFlush if the flush succeeds.
func (m *cacheMark) beginFlush() (epoch uint64) {
	epoch = m.epoch.Load()
	if epoch&1 == 1 {
		m.epoch.CompareAndSwap(epoch, epoch+1) // If it fails, another flush has closed the epoch.
		epoch++
	}
	return epoch
}

func (m *cacheMark) endFlush(epoch uint64) {
	for {
		if old := m.flushed.Load(); old >= epoch || m.flushed.CompareAndSwap(old, epoch) {
			return
		}
	}
}

// choose returns the route for the next command, or nil if none takes I/O.
func (c *channel) choose(routes []*route) *route {
	policy, start := c.volume.spec.Policy, 0
	if policy != Failover && len(routes) > 1 {
		start = c.nextRoute % len(routes)
	}
	var best *route
	var bestState ANAState
	for i := range routes {
		at := start + i
		if at >= len(routes) {
			at -= len(routes)
		}
		r := routes[at]
		state := r.state()
		if !state.usable() || r.held() {
			continue
		}
		if best == nil || state < bestState ||
			state == bestState && policy == LeastQueueDepth && c.queueOf(r).Outstanding() < c.queueOf(best).Outstanding() {
			best, bestState, c.nextRoute = r, state, at+1
		}
	}
	return best
}

func (c *channel) queueOf(r *route) *tcp.Queue { return r.session.queues[c.worker.index] }
