package remote

import (
	"slices"
	"sync/atomic"
	"time"
)

const (
	// drainCheckInterval is how often a draining route is asked whether its commands have ended.
	drainCheckInterval = 5 * time.Millisecond
	// drainFlushes is how often its flush is tried. After that, its writes count as an unflushed loss.
	drainFlushes = 3
)

// retire removes one of v.retired. The path serves I/O until another can. Then its commands end and its writes are
// flushed before it goes, so it leaves no write fence and nothing in its controller's cache.
func (v *Volume) retire(vp *volumePath) {
	f := v.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	for !v.closed && vp.usable() && !slices.ContainsFunc(v.volumePaths, (*volumePath).usable) {
		if f.await(f.ctx, &v.updated) != nil {
			return
		}
	}
	// A path that reconnects meanwhile has a new route, which needs the same.
	for r := vp.route; r != nil && !v.closed && !r.draining.Swap(true); r = vp.route {
		f.mu.Unlock()
		f.recallCommands()
		v.drain(r)
		f.mu.Lock()
	}
	if !v.closed {
		vp.dropRoute()
		vp.path.removeVolume(vp)
		v.retired = without(v.retired, vp)
		v.publish()
	}
}

// drain flushes as the background flush does. A flush request would use up a failure that the host has yet to hear of.
func (v *Volume) drain(r *route) {
	p := v.fabric.config.Pollers[0]
	for flushes := 0; r.awaitIdle() && flushes < drainFlushes && r.cache.hasOwnWrites() && r.state().usable(); flushes++ {
		p.Post(func() {
			c, _ := v.Open(p).(*channel)
			c.newBatch(r).send()
			c.Close()
		})
	}
}

// awaitIdle waits until no poller has a command in flight on the route. It returns false if the session ends first.
func (r *route) awaitIdle() bool {
	for ; r.session.err() == nil; time.Sleep(drainCheckInterval) {
		var busy atomic.Bool
		if r.session.onPollers(r.session.path.fabric.ctx, func(i int) { busy.CompareAndSwap(false, r.inFlight[i].commands > 0) }) != nil {
			break
		}
		if !busy.Load() {
			return true
		}
	}
	return false
}

// drainingPaths describes the retired paths. It leaves out one whose endpoint is listed already.
func (v *Volume) drainingPaths() (paths []PathStatus) {
	for i, vp := range v.retired {
		same := func(other *volumePath) bool { return other.path.key.endpoint == vp.path.key.endpoint }
		if !slices.ContainsFunc(v.volumePaths, same) && !slices.ContainsFunc(v.retired[:i], same) {
			status := vp.status()
			status.Draining = true
			paths = append(paths, status)
		}
	}
	return paths
}
