package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev/remote/linkwatch"
	"github.com/npid-project/npid/poller"
)

var (
	errClosed = fmt.Errorf("%w: the fabric is closed", ErrUnreachable)
	errNoPath = fmt.Errorf("%w: no path is known", ErrUnreachable)
)

const (
	// unknownFenceTime is used for an Identity with no FenceTime. It covers a keep-alive timeout of 10 s.
	unknownFenceTime = 30 * time.Second
)

// Config sets up a Fabric.
type Config struct {
	Pollers []*poller.Poller
	Log     *zap.Logger
	// Links, if set, ends a connection as soon as its link or route goes, and
	// retries as soon as that returns.
	Links *linkwatch.Watcher
	// BeforeDial, if set, is told each address just before a connection to it is tried.
	BeforeDial func(netip.AddrPort)
	// Settings must not block or call the fabric. nil gives the defaults.
	Settings func(Target) Settings
}

// Fabric is a process's connections to remote targets. Any goroutine but a poller may call it.
type Fabric struct {
	config     Config
	pollGroups []*pollGroup
	ctx        context.Context // ends with Close
	cancel     context.CancelFunc
	running    sync.WaitGroup

	// A simulation replaces these.
	dial          func(ctx context.Context, network, address string) (net.Conn, error)
	jitterSeed    uint64
	sessionNumber atomic.Uint32 // see newHostID

	mu               sync.Mutex
	volumes          map[[16]byte]*Volume // nil while Attach searches
	paths            map[connKey][]*path  // those of one key differ in their settings
	discoveryClients map[connKey][]*discoveryClient
	discovered       notifier // a discovery service answered or failed
	hints            hints
	routesMade       uint64
}

// NewFabric returns a fabric with no connections.
func NewFabric(config Config) *Fabric {
	if config.Log == nil {
		config.Log = zap.NewNop()
	}
	if config.Settings == nil {
		config.Settings = func(Target) Settings { return Settings{} }
	}
	f := &Fabric{
		config: config, jitterSeed: rand.Uint64(),
		volumes: map[[16]byte]*Volume{},
		paths:   map[connKey][]*path{}, discoveryClients: map[connKey][]*discoveryClient{},
	}
	f.sessionNumber.Store(rand.Uint32())
	f.ctx, f.cancel = context.WithCancel(context.Background())
	for index, p := range config.Pollers {
		f.pollGroups = append(f.pollGroups, newPollGroup(p, index))
	}
	return f
}

// Close ends every connection, without waiting for write fences or for commands in flight.
func (f *Fabric) Close() {
	f.mu.Lock() // Nothing starts a goroutine from here on.
	f.cancel()
	f.discovered.broadcast()
	f.mu.Unlock()
	f.running.Wait()
}

// Attach finds a volume, and returns once a path to it is live. Other paths may still be connecting.
func (f *Fabric) Attach(ctx context.Context, spec Spec) (*Volume, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.claim(&spec); err != nil {
		return nil, err
	}
	search := f.newSearch(&spec)
	f.mu.Unlock()
	found, err := search.run(ctx)
	f.mu.Lock()
	var v *Volume
	if err == nil {
		v, err = f.openFound(spec, found)
	}
	search.release()
	if err == nil {
		if err = v.awaitRoute(ctx); err == nil && v.keeper != nil {
			err = v.keeper.awaitClaim(ctx)
		}
		if err != nil {
			v.detach()
			v.fences.leave()
		}
	}
	if err != nil {
		delete(f.volumes, spec.name())
		return nil, err
	}
	return v, nil
}

// Restore opens a volume that was attached before, without waiting for the network: I/O waits instead. Set fenced
// if writes from the earlier process may still land anywhere. The whole volume then gets a write fence, and reads
// and writes wait for the fence time.
func (f *Fabric) Restore(spec Spec, identity Identity, fenced bool) (*Volume, error) {
	if err := identity.check(&spec); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.claim(&spec); err != nil {
		return nil, err
	}
	v := f.open(spec, identity)
	v.inheritFences(fenced)
	v.joinTwin()
	return v, nil
}

func (id *Identity) check(spec *Spec) error {
	switch {
	case id.NGUID != spec.ID && id.UUID != spec.ID:
		return errors.New("the stored identity is of another volume")
	case id.SubNQN == "" || spec.SubNQN != "" && spec.SubNQN != id.SubNQN:
		return fmt.Errorf("the stored identity has the subsystem %q", id.SubNQN)
	case spec.Exclusive != nil && id.Claim.Epoch == 0:
		return errors.New("the stored identity has no reservation")
	case id.BlockBytes != 512 && id.BlockBytes != 4096, id.Blocks == 0, id.Blocks > maxBlocks:
		return fmt.Errorf("the stored identity has %d blocks of %d bytes", id.Blocks, id.BlockBytes)
	}
	for _, endpoint := range id.Discovered {
		if err := endpoint.check(); err != nil {
			return err
		}
	}
	return nil
}

// claim validates spec, fills in its defaults, and reserves its id.
func (f *Fabric) claim(spec *Spec) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	if f.ctx.Err() != nil {
		return errClosed
	}
	if _, taken := f.volumes[spec.name()]; taken {
		return fmt.Errorf("%w: %s", ErrInUse, uuid.UUID(spec.ID))
	}
	f.volumes[spec.name()] = nil
	f.complete(spec)
	return nil
}

// complete fills in spec's defaults, and gives each endpoint one spelling.
func (f *Fabric) complete(spec *Spec) {
	spec.Discovery, spec.Paths, spec.Disabled = canonicalSet(spec.Discovery), canonicalSet(spec.Paths), canonicalSet(spec.Disabled)
	spec.IOTimeout = cmp.Or(spec.IOTimeout, DefaultIOTimeout)
	if spec.Settings == nil {
		spec.Settings = f.config.Settings
	}
	if spec.Exclusive != nil {
		spec.Settings = spec.Exclusive.apart(spec.Settings)
	} else if spec.isShared() {
		spec.Settings = asHost(spec.SharedAs, spec.Settings)
	}
}

func canonicalSet(endpoints []Endpoint) (set []Endpoint) {
	for _, endpoint := range endpoints {
		if endpoint = endpoint.canonical(); !slices.Contains(set, endpoint) {
			set = append(set, endpoint)
		}
	}
	return set
}

func (f *Fabric) acquireDiscoveryClients(spec *Spec) (discoveryClients []*discoveryClient) {
	for _, endpoint := range spec.Discovery {
		discoveryClients = append(discoveryClients, f.acquireDiscoveryClient(spec.HostNQN, endpoint, spec.Settings))
	}
	return discoveryClients
}

func (f *Fabric) open(spec Spec, identity Identity) *Volume {
	v := f.newVolume(spec, identity)
	if f.volumes[spec.name()] = v; spec.Exclusive != nil {
		v.startKeeper()
	} else if spec.isShared() {
		v.startSharing()
	}
	return v
}

// newVolume starts to connect a volume's paths. It does not claim the id, so a probe can use it too.
func (f *Fabric) newVolume(spec Spec, identity Identity) *Volume {
	v := &Volume{fabric: f, spec: spec, blockBytes: identity.BlockBytes, identity: identity}
	v.identity.Discovered, v.identity.FenceTime = nil, 0
	v.fences.intents, v.fences.changed, v.fences.lifted, v.fences.gone = spec.Intents, spec.Fenced, f.wakePollers, newSignal()
	v.predecessorFence = cmp.Or(identity.FenceTime, unknownFenceTime)
	v.predecessorGone = time.Now().Add(v.predecessorFence)
	v.replaysWaitUntil = v.predecessorGone
	v.discoveryClients = f.acquireDiscoveryClients(&spec)
	for _, d := range v.discoveryClients {
		d.volumes = append(d.volumes, v)
	}
	for _, endpoint := range spec.Paths {
		v.addPath(endpoint)
	}
	if len(spec.Discovery) > 0 {
		for _, endpoint := range identity.Discovered {
			if v.keysCover(endpoint) {
				v.addPath(endpoint.canonical())
			}
		}
	}
	if identity.Serial == "" && len(identity.Admitted) == 0 && len(spec.Paths) > 0 {
		v.identity.Admitted = spec.Paths[:1] // The first release stored neither, so go by the operator's order.
	}
	v.choosePaths()
	return v
}

// openFound opens the namespace that a search has found, unless it is open under its other id.
func (f *Fabric) openFound(spec Spec, found lookupResult) (*Volume, error) {
	identity := found.identity()
	if other := f.openAs(&identity, spec.ID); other != nil {
		return nil, fmt.Errorf("%w: %s is another id of volume %s", ErrInUse, uuid.UUID(spec.ID), other)
	}
	if spec.isShared() {
		if err := found.checkShareable(); err != nil {
			return nil, err
		}
		identity.ReservationCapabilities = found.namespace.rescap
	}
	v := f.open(spec, identity)
	v.provisional = true
	return v, nil
}

func (found lookupResult) identity() Identity {
	ns, s, key := found.namespace, found.session, found.path.key
	return Identity{
		SubNQN: key.subNQN, NGUID: ns.nguid, UUID: ns.uuid, EUI64: ns.eui64, BlockBytes: 1 << ns.format.LBADS,
		WriteZeroes: s.writeZeroes, Deallocate: s.deallocate, Discovered: []Endpoint{key.endpoint},
		Serial: s.serial(), Admitted: []Endpoint{key.endpoint}, FenceTime: s.fenceTime,
		NSID: ns.nsid, Blocks: ns.blocks, Geometry: ns.geometry, ReadOnly: ns.readOnly, WriteCache: s.writeCache,
	}
}

// awaitRoute waits until a path speaks for the volume, or none is connecting. It fails if none is live.
func (v *Volume) awaitRoute(ctx context.Context) error {
	for !slices.ContainsFunc(v.volumePaths, (*volumePath).speaks) {
		var failures []error
		var live, settled int
		for _, vp := range v.volumePaths {
			switch status := vp.status(); {
			case status.State == PathDown, status.State == PathRefused:
				failures = append(failures, status.Err)
			case status.State == PathLive && vp.checked:
				live++
			default:
				continue
			}
			settled++
		}
		if settled == len(v.volumePaths) && live == 0 {
			return cmp.Or(mostRelevant(failures), errNoPath)
		}
		if settled == len(v.volumePaths) {
			break
		}
		if err := v.fabric.await(ctx, &v.updated); err != nil && live > 0 {
			break
		} else if err != nil {
			return fmt.Errorf("%w: no path to volume %s is ready: %w", ErrUnreachable, v, err)
		}
	}
	return nil
}

// await releases the mutex until n is broadcast.
func (f *Fabric) await(ctx context.Context, n *notifier) error {
	next := n.next()
	f.mu.Unlock()
	defer f.mu.Lock()
	select {
	case <-next:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-f.ctx.Done():
		return errClosed
	}
}

func (f *Fabric) wakePollers() {
	for _, g := range f.pollGroups {
		g.wake()
	}
}
