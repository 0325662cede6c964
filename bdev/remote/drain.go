package remote

import (
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// drainCheckInterval is how often a draining route is asked whether its commands have ended.
const drainCheckInterval = 5 * time.Millisecond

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

func (v *Volume) drain(r *route) {
	for ctx := v.fabric.ctx; r.session.err() == nil; time.Sleep(drainCheckInterval) {
		var busy atomic.Bool
		if err := r.session.onPollers(ctx, func(i int) { busy.CompareAndSwap(false, r.inFlight[i].commands > 0) }); err != nil {
			return
		}
		if !busy.Load() {
			break
		}
	}
	if r.cache.hasOwnWrites() && r.state().usable() {
		if err := v.flushAndWait(); err != nil {
			r.session.path.log.Warn("cannot flush a path that is being removed", zap.Stringer("volume", v), zap.Error(err))
		}
	}
}

// flushAndWait flushes every controller that has unflushed writes of this volume.
func (v *Volume) flushAndWait() error {
	p, done := v.fabric.config.Pollers[0], make(chan nvme.Status, 1)
	p.Post(func() {
		c := v.Open(p)
		c.Submit(&bdev.Request{Op: bdev.OpFlush, Done: func(status nvme.Status) {
			p.Post(c.Close)
			done <- status
		}})
	})
	select {
	case status := <-done:
		return status.Err()
	case <-v.fabric.ctx.Done():
		return errClosed
	}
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
