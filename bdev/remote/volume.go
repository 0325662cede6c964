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
	// predecessorGone is when the controllers of an earlier process must be dead.
	predecessorGone  time.Time
	predecessorFence time.Duration

	routes atomic.Pointer[[]*route] // oldest first
	info   atomic.Pointer[bdev.Info]
	fences fences
	// lostData is set once a write's memory has vanished after its command was
	// sent, which ends a connection that other volumes may share.
	lostData atomic.Bool

	counters struct{ retries, timeouts, digestErrors, fencedWrites, unflushedLosses atomic.Uint64 }

	// The fabric's mutex guards the rest.
	identity    Identity
	directories []*directory
	members     []*member
	updated     news
	unreported  bool // spec.Changed has yet to hear of a change
	reporting   bool
	closed      bool
}

// member ties a volume to one of its paths.
type member struct {
	volume    *Volume
	path      *path
	dismissed bool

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
	c := &channel{volume: v, worker: v.fabric.workers[at]}
	c.timer = p.NewTimer(c.expire)
	return c
}

// Close implements bdev.Device: it waits for the volume's fences. Until it has succeeded the id stays in use.
func (v *Volume) Close(ctx context.Context) error {
	f := v.fabric
	f.mu.Lock()
	v.leave()
	f.mu.Unlock()
	if err := v.fences.wait(ctx); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.volumes[v.spec.ID] == v {
		delete(f.volumes, v.spec.ID)
	}
	return nil
}

func (v *Volume) leave() {
	if v.closed {
		return
	}
	v.closed = true
	v.routes.Store(new([]*route))
	for _, m := range v.members {
		m.path.dismiss(m)
	}
	for _, d := range v.directories {
		d.volumes = without(d.volumes, v)
		d.release()
	}
	v.members, v.directories = nil, nil
	v.updated.announce()
}

// Identity returns what to store for Restore.
func (v *Volume) Identity() Identity {
	v.fabric.mu.Lock()
	defer v.fabric.mu.Unlock()
	identity := v.identity
	if identity.FenceTime == 0 || time.Now().Before(v.predecessorGone) {
		identity.FenceTime = max(identity.FenceTime, v.predecessorFence)
	}
	for _, m := range v.members {
		if m.discovered() {
			identity.Discovered = append(identity.Discovered, m.path.key.endpoint)
		}
	}
	return identity
}

func (m *member) discovered() bool { return !slices.Contains(m.volume.spec.Paths, m.path.key.endpoint) }

func (m *member) usable() bool { return m.route != nil && m.route.state().usable() }

// join adds the path at endpoint, unless the volume has it.
func (v *Volume) join(endpoint Endpoint) {
	if !slices.ContainsFunc(v.members, func(m *member) bool { return m.path.key.endpoint == endpoint }) {
		key := linkKey{v.spec.HostNQN, v.identity.SubNQN, endpoint}
		v.members = append(v.members, v.fabric.acquirePath(key, v.spec.Settings).admit(v))
	}
}

// choosePaths adds the paths that discovery lists. It drops one that is no
// longer listed only when another is ready to take its I/O.
func (v *Volume) choosePaths() {
	wanted, complete := slices.Clone(v.spec.Paths), true
	for _, d := range v.directories {
		complete = complete && d.complete
		for _, endpoint := range d.listings[v.identity.SubNQN] {
			if len(wanted) < maxPaths && !slices.Contains(wanted, endpoint) {
				wanted = append(wanted, endpoint)
			}
		}
	}
	for _, endpoint := range wanted {
		v.join(endpoint)
	}
	isWanted := func(m *member) bool { return slices.Contains(wanted, m.path.key.endpoint) }
	replaced := complete && slices.ContainsFunc(v.members, func(m *member) bool { return isWanted(m) && m.usable() })
	crowded := len(v.members) > maxPaths
	v.members = slices.DeleteFunc(v.members, func(m *member) bool {
		drop := !isWanted(m) && (replaced || crowded && !m.usable())
		if drop {
			m.withdraw()
			m.path.dismiss(m)
		}
		return drop
	})
	v.publish()
}

// withdraw takes the member's route, if it has one, out of use for good.
func (m *member) withdraw() {
	if m.route == nil {
		return
	}
	m.route.ana.Store(uint32(ANAPersistentLoss))
	if m.route.cache.holdsOwnWrites() {
		m.volume.counters.unflushedLosses.Add(1)
	}
	m.route, m.namespace = nil, nil
}

// publish shows the members' state to the pollers and the volume's owner.
func (v *Volume) publish() {
	id := &v.identity
	info := bdev.Info{
		BlockBytes: id.BlockBytes, Blocks: id.Blocks, ReadOnly: id.ReadOnly,
		WriteCache: id.WriteCache && !v.spec.WriteThrough, WriteZeroes: id.WriteZeroes, Deallocate: id.Deallocate,
	}
	var routes []*route
	for _, m := range v.members {
		if m.route != nil {
			routes = append(routes, m.route)
			info.CriticalWarning |= m.route.session.health.warning
			info.TemperatureKelvin = max(info.TemperatureKelvin, m.route.session.health.kelvin)
		}
	}
	slices.SortFunc(routes, func(a, b *route) int { return int(a.serial - b.serial) })
	v.info.Store(&info)
	v.routes.Store(&routes)
	v.fabric.wakePollers()
	v.updated.announce()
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

// learn records what a session says of the volume, apart from what is pinned.
func (id *Identity) learn(ns *namespace, s *session) {
	id.NSID, id.Blocks, id.ReadOnly = ns.nsid, ns.blocks, ns.readOnly
	id.WriteCache = id.WriteCache || s.writeCache
	id.FenceTime = max(id.FenceTime, s.fenceTime)
}

// Hold is for a restored volume whose predecessor's writes will not be replayed
// after all. It holds reads and writes as Restore does for a fenced one.
func (v *Volume) Hold() { v.fenceReplay(everyBlock) }

// fenceReplay holds s until no copy of a write that an earlier process sent can land.
func (v *Volume) fenceReplay(s span) {
	if left := time.Until(v.predecessorGone); left > 0 {
		v.fence(s)
		v.liftAfter(s, left)
	}
}

func (v *Volume) fence(s span) {
	v.counters.fencedWrites.Add(1)
	v.fences.raise(s)
}

func (v *Volume) liftAfter(s span, delay time.Duration) {
	time.AfterFunc(delay, func() { v.fences.lift(s) })
}

// String is the volume's id.
func (v *Volume) String() string { return uuid.UUID(v.spec.ID).String() }
