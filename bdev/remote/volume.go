package remote

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/poller"
)

// Volume is a remote namespace, as a block device.
type Volume struct {
	fabric     *Fabric
	spec       Spec
	blockBytes int
	// predecessorGone is when the target must have ended the controllers of an earlier process.
	predecessorGone  time.Time
	predecessorFence time.Duration
	replaysWaitUntil time.Time // predecessorGone, unless the volume's intents know better

	keeper  *keeper  // nil unless the volume is exclusive
	sharing *sharing // nil unless it is shared

	routes     atomic.Pointer[[]*route] // oldest first
	info       atomic.Pointer[bdev.Info]
	policy     atomic.Uint32 // spec.Policy, for the pollers
	fences     writeFences
	flushDebts flushDebts
	// lostData is set once a write's memory was unmapped after its command was sent. That ends a connection which
	// other volumes may share, so later writes go through a bounce buffer.
	lostData atomic.Bool

	counters struct{ retries, timeouts, digestErrors, fencedWrites, unflushedLosses atomic.Uint64 }

	// The fabric's mutex guards the rest.
	identity         Identity
	discoveryClients []*discoveryClient
	volumePaths      []*volumePath
	retired          []*volumePath // those that Update or discovery took away, until they are drained
	updated          notifier
	unreported       bool // spec.Changed has yet to hear of a change
	reporting        bool
	closed           bool
	provisional      bool // the identity is from Attach's search, which may have asked a standby
}

// volumePath is one volume's state on one of its paths.
type volumePath struct {
	volume  *Volume
	path    *path
	removed bool
	// rescansAsked counts calls of Rescan. rescansDone is its value when the last finished validation began.
	rescansAsked, rescansDone uint64
	agreedBlocks              uint64 // the volume's size when this path last gave the same
	deferred                  bool   // see waitsForAdmitted

	// For the path's present session:
	checked   bool
	namespace *namespace // nil unless there is a route
	route     *route
	refusal   error
}

// Info implements bdev.Device. Until a path is live it is as last seen.
func (v *Volume) Info() bdev.Info { return *v.info.Load() }

// Open implements bdev.Device. p must be one of the fabric's pollers.
func (v *Volume) Open(p *poller.Poller) bdev.Channel {
	at := slices.Index(v.fabric.config.Pollers, p)
	return v.fabric.pollGroups[at].open(v)
}

// Close implements bdev.Device: it waits for the volume's write fences, and releases its reservation. Until it has
// succeeded the id stays in use.
func (v *Volume) Close(ctx context.Context) error {
	if v.keeper != nil {
		if err := v.keeper.release(ctx); err != nil {
			return err
		}
	}
	f := v.fabric
	f.mu.Lock()
	v.detach()
	f.mu.Unlock()
	if err := v.fences.wait(ctx); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	v.fences.leave()
	if f.volumes[v.spec.name()] == v {
		delete(f.volumes, v.spec.name())
	}
	return nil
}

func (v *Volume) detach() {
	if v.closed {
		return
	}
	if v.closed = true; v.keeper != nil {
		v.keeper.stop()
	}
	v.routes.Store(new([]*route))
	for _, vp := range slices.Concat(v.volumePaths, v.retired) {
		vp.path.removeVolume(vp)
	}
	for _, d := range v.discoveryClients {
		d.volumes = without(d.volumes, v)
		d.release()
	}
	v.volumePaths, v.retired, v.discoveryClients = nil, nil, nil
	v.updated.broadcast()
}

// Identity returns what to store for Restore.
func (v *Volume) Identity() Identity {
	v.fabric.mu.Lock()
	defer v.fabric.mu.Unlock()
	identity := v.identity
	// Empty lists come back from JSON as nil.
	identity.Admitted, identity.Excluded = append([]Endpoint(nil), identity.Admitted...), append([]Endpoint(nil), identity.Excluded...)
	if identity.FenceTime == 0 || time.Now().Before(v.predecessorGone) {
		identity.FenceTime = max(identity.FenceTime, v.predecessorFence)
	}
	for _, vp := range v.volumePaths {
		if vp.discovered() {
			identity.Discovered = append(identity.Discovered, vp.path.key.endpoint)
		}
	}
	return identity
}

func (vp *volumePath) discovered() bool {
	return !slices.Contains(vp.volume.spec.Paths, vp.path.key.endpoint)
}

func (vp *volumePath) usable() bool { return vp.route != nil && vp.route.state().usable() }

// addPath adds the path at endpoint, unless the volume has it or it is disabled.
func (v *Volume) addPath(endpoint Endpoint) {
	if slices.Contains(v.spec.Disabled, endpoint) {
		return
	}
	if !slices.ContainsFunc(v.volumePaths, func(vp *volumePath) bool { return vp.path.key.endpoint == endpoint }) {
		key := connKey{v.spec.HostNQN, v.identity.SubNQN, endpoint}
		v.volumePaths = append(v.volumePaths, v.fabric.acquirePath(key, v.spec.Settings).addVolume(v))
	}
}

// wantedEndpoints returns the paths that the spec and discovery give, and whether every service has given a log.
func (v *Volume) wantedEndpoints() (wanted []Endpoint, complete bool) {
	wanted, complete = slices.Clone(v.spec.Paths), true
	for _, d := range v.discoveryClients {
		complete = complete && d.complete
		for _, endpoint := range d.endpointsOf(v.identity.SubNQN, v.spec.Settings) {
			if len(wanted) < maxPaths && !slices.Contains(wanted, endpoint) {
				wanted = append(wanted, endpoint)
			}
		}
	}
	return wanted, complete
}

// choosePaths adds the paths that discovery lists. It drops one that is no
// longer listed only when another is ready to take its I/O.
func (v *Volume) choosePaths() {
	wanted, complete := v.wantedEndpoints()
	for _, endpoint := range wanted {
		v.addPath(endpoint)
	}
	isWanted := func(vp *volumePath) bool { return slices.Contains(wanted, vp.path.key.endpoint) }
	replaced := complete && slices.ContainsFunc(v.volumePaths, func(vp *volumePath) bool { return isWanted(vp) && vp.usable() })
	crowded := len(v.volumePaths) > maxPaths
	v.volumePaths = slices.DeleteFunc(v.volumePaths, func(vp *volumePath) bool {
		drop := !isWanted(vp) && (replaced || crowded && !vp.usable())
		if drop && vp.usable() {
			v.retired = append(v.retired, vp)
			v.fabric.running.Go(func() { v.retire(vp) })
		} else if drop {
			vp.dropRoute()
			vp.path.removeVolume(vp)
		}
		return drop
	})
	v.publish()
}

// dropRoute takes the route, if there is one, out of use for good.
func (vp *volumePath) dropRoute() {
	if vp.route == nil {
		return
	}
	vp.route.ana.Store(uint32(ANAPersistentLoss))
	vp.volume.noteLoss(vp.route)
	vp.volume.fabric.recallCommands()
	vp.route, vp.namespace = nil, nil
}

// publish shows the state of the volume's paths to the pollers and to the volume's owner.
func (v *Volume) publish() {
	v.reviewAdmitted()
	v.describe()
	id := &v.identity
	info := bdev.Info{
		BlockBytes: id.BlockBytes, Blocks: id.Blocks, Geometry: id.Geometry, ReadOnly: id.ReadOnly,
		WriteCache: id.WriteCache && !v.spec.WriteThrough, WriteZeroes: id.WriteZeroes, Deallocate: id.Deallocate,
		DeallocateExtents: id.Deallocate, CompareAndWrite: id.CompareAndWrite,
	}
	var routes []*route
	for _, vp := range slices.Concat(v.volumePaths, v.retired) {
		if vp.route != nil {
			routes = append(routes, vp.route)
		}
		if vp.usable() {
			info.CriticalWarning |= vp.route.session.health.warning
			info.TemperatureKelvin = max(info.TemperatureKelvin, vp.route.session.health.kelvin)
		}
	}
	slices.SortFunc(routes, func(a, b *route) int { return int(a.serial - b.serial) })
	v.info.Store(&info)
	v.policy.Store(uint32(v.spec.Policy))
	v.routes.Store(&routes)
	if v.keeper != nil {
		v.keeper.work.raise()
	}
	v.announce()
}

// announce wakes whoever waits for a change in the volume.
func (v *Volume) announce() {
	v.fabric.wakePollers()
	v.updated.broadcast()
	if v.unreported = v.spec.Changed != nil; v.unreported && !v.reporting {
		v.reporting = true
		go v.report()
	}
}

func (v *Volume) report() {
	for {
		v.fabric.mu.Lock()
		due := v.unreported && !v.closed
		v.unreported, v.reporting = false, due
		v.fabric.mu.Unlock()
		if !due {
			return
		}
		v.spec.Changed(v)
	}
}

// String is the volume's id.
func (v *Volume) String() string { return uuid.UUID(v.spec.ID).String() }
