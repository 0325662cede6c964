package remote

import (
	"sync/atomic"

	"github.com/npid-project/npid/tcp"
)

// route is a volume's namespace on one session, whose identity has been checked there.
type route struct {
	session   *session
	shares    []*tcp.Share // by poller
	serial    uint64       // later routes have higher ones
	nsid      uint32
	maxBlocks uint32 // in one read or write
	limits    commandLimits

	ana              atomic.Uint32 // an ANAState
	fusedBlocks      atomic.Uint32 // in one Compare and Write
	suspectFailures  atomic.Int32  // failed commands that call for revalidation; no I/O goes here until it is done
	cache            dirtyTracker
	controllerCaches atomic.Pointer[[]*dirtyTracker] // see cacheAt

	// These are for an exclusive volume's keeper.
	rescap      uint8
	unconfirmed atomic.Int32 // 1 until the session is known to share the reservation
	writer      atomic.Pointer[writer]

	draining atomic.Bool    // it takes only the flushes that its own writes need
	inFlight []commandCount // by poller
	meters   []*meter       // likewise
}

// commandCount belongs to one poller, and fills a cache line.
type commandCount struct {
	commands int64
	_        [56]byte
}

func (r *route) state() ANAState { return ANAState(r.ana.Load()) }

// suspended reports whether the route must be revalidated, or replaced, before it takes more I/O.
func (r *route) suspended() bool {
	return r.suspectFailures.Load()|r.unconfirmed.Load()|r.session.suspensions.Load() != 0
}

func (r *route) takesIO() bool { return r.state().usable() && !r.suspended() && !r.draining.Load() }

// requestRevalidation takes the route out of use until its namespace and ANA state have been read again.
func (r *route) requestRevalidation() {
	r.suspectFailures.Add(1)
	r.session.work.raise()
}

// dirtyTracker tells whether a controller has acknowledged writes that no flush
// has covered. All pollers share it, so it is written only when that changes.
type dirtyTracker struct {
	epoch   atomic.Uint64 // odd if a write has completed since the last flush began
	flushed atomic.Uint64 // the latest epoch that a finished flush covered
	lost    atomic.Uint64 // the latest epoch that was counted as a possible loss
}

// inheritedEpoch is a tracker's first epoch. It counts as dirty, because the target's cache may still have writes
// that an earlier controller acknowledged.
const inheritedEpoch = 2

// wrote reports whether this is the first write since the last flush began.
func (d *dirtyTracker) wrote() (first bool) {
	epoch := d.epoch.Load()
	return epoch&1 == 0 && d.epoch.CompareAndSwap(epoch, epoch+1) // If it fails, another write has done the same.
}

func (d *dirtyTracker) dirty() bool { return d.epoch.Load() > d.flushed.Load() }

// hasOwnWrites is like dirty, but counts only the writes that this controller acknowledged.
func (d *dirtyTracker) hasOwnWrites() bool {
	return d.epoch.Load() > max(d.flushed.Load(), inheritedEpoch)
}

// beginFlush returns what to pass to endFlush if the flush succeeds.
func (d *dirtyTracker) beginFlush() (epoch uint64) {
	epoch = d.epoch.Load()
	if epoch&1 == 1 {
		d.epoch.CompareAndSwap(epoch, epoch+1) // If it fails, another flush has closed the epoch.
		epoch++
	}
	return epoch
}

func (d *dirtyTracker) endFlush(epoch uint64) { raiseTo(&d.flushed, epoch) }

// raiseTo reports whether value was lower.
func raiseTo(value *atomic.Uint64, least uint64) bool {
	for {
		if old := value.Load(); old >= least || value.CompareAndSwap(old, least) {
			return old < least
		}
	}
}

// choose returns the route for the next command, or nil if none takes I/O. It prefers ANA optimized ones
// (NVMe 1.4, 8.20).
func (c *channel) choose(routes []*route, forRead bool) *route {
	policy, start := Policy(c.volume.policy.Load()), 0
	if policy == LeastLatency {
		return c.fastest(routes, forRead)
	}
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
		if !state.usable() || r.suspended() || r.draining.Load() {
			continue
		}
		if best == nil || state < bestState ||
			state == bestState && policy == LeastQueueDepth && c.queueOf(r).Outstanding() < c.queueOf(best).Outstanding() {
			best, bestState, c.nextRoute = r, state, at+1
		}
	}
	return best
}

func (c *channel) queueOf(r *route) *tcp.Share { return r.shares[c.pollGroup.index] }
