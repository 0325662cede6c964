package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev/remote/linkwatch"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

const (
	firstBackOff   = 50 * time.Millisecond
	longestBackOff = 2 * time.Second
	// steadyTime is how long a connection must last to earn a reconnect with no delay.
	steadyTime = time.Second
)

// connKey says who connects to which subsystem, and where.
type connKey struct {
	hostNQN  string
	subNQN   string
	endpoint Endpoint
}

func (k connKey) target() Target { return Target{k.hostNQN, k.subNQN, k.endpoint.Address} }

// reconnector is the reconnect loop of a path or a discovery service.
type reconnector struct {
	fabric   *Fabric
	key      connKey
	settings Settings
	log      *zap.Logger
	stop     context.CancelFunc
	retry    signal      // cuts the back-off short
	err      error       // the last failure; the fabric's mutex guards it
	dialed   atomic.Bool // this attempt has reached the target, which may yet be slow

	// The loop's goroutine owns these.
	connectedAt time.Time // zero if this attempt has not got that far
	stopWatch   func()

	// linkMu guards the state of the local network link.
	linkMu   sync.Mutex
	watchID  int // tells a late report of an earlier watch from one of the present watch
	linkErr  error
	linkDown func(error) // ends the connection
	linkUp   func()      // ends the dial
}

// connUser is the path or discovery service that a reconnector keeps connected.
type connUser interface {
	// serve connects, and returns when the connection fails or ctx ends.
	serve(ctx context.Context) error
	// failed is called after each failure, with the fabric's mutex held and the reconnector's err set.
	failed()
}

func (rc *reconnector) start(f *Fabric, key connKey, settings Settings, user connUser) {
	rc.fabric, rc.key, rc.settings, rc.retry = f, key, settings, newSignal()
	rc.stopWatch, rc.linkDown, rc.linkUp = func() {}, func(error) {}, func() {}
	rc.log = f.config.Log.With(zap.String("subnqn", key.subNQN), zap.String("endpoint", key.endpoint.Name()))
	var ctx context.Context
	if ctx, rc.stop = context.WithCancel(f.ctx); ctx.Err() == nil {
		f.running.Go(func() { rc.run(ctx, user) })
	}
}

func (rc *reconnector) run(ctx context.Context, user connUser) {
	defer func() { rc.stopWatch() }()
	name := fnv.New64a()
	_, _ = fmt.Fprint(name, rc.key)
	jitter := rand.New(rand.NewPCG(rc.fabric.jitterSeed, name.Sum64()))
	if address, err := netip.ParseAddrPort(rc.key.endpoint.Address); err == nil {
		binding, _ := rc.binding() // connect reports the error.
		rc.watch(binding, address.Addr())
	}
	var backOff time.Duration
	for {
		rc.connectedAt = time.Time{}
		rc.dialed.Store(false)
		rc.retry.clear()
		err := user.serve(ctx)
		if ctx.Err() != nil {
			return
		}
		rc.recordFailure(err, user)
		if !rc.connectedAt.IsZero() && time.Since(rc.connectedAt) >= steadyTime {
			backOff = 0
		}
		select {
		case <-time.After(backOff/2 + time.Duration(jitter.Int64N(int64(backOff/2)+1))):
		case <-rc.retry:
		case <-ctx.Done():
			return
		}
		backOff = min(max(2*backOff, firstBackOff), longestBackOff)
	}
}

func (rc *reconnector) recordFailure(err error, user connUser) {
	rc.linkMu.Lock()
	if rc.linkErr != nil && !errors.Is(err, rc.linkErr) {
		err = fmt.Errorf("%w (%w)", rc.linkErr, err)
	}
	rc.linkMu.Unlock()
	err = rc.explain(err)
	rc.fabric.mu.Lock()
	earlier := rc.err
	rc.err = err
	user.failed()
	rc.fabric.mu.Unlock()
	if !rc.connectedAt.IsZero() {
		rc.log.Warn("connection lost", zap.Error(err))
	} else if kindOf(earlier) != kindOf(err) { //nolint:errorlint // These are the sentinels themselves.
		rc.log.Warn("cannot connect; will keep trying", zap.Error(err))
	}
}

// explain wraps err in one of this package's errors, and adds the endpoint.
func (rc *reconnector) explain(err error) error {
	if kindOf(err) != nil {
		return fmt.Errorf("%w, in %s at %v", err, rc.key.subNQN, rc.key.endpoint.Name())
	}
	kind := ErrUnreachable
	status, _ := errors.AsType[nvme.StatusError](err)
	switch code := status.Status.Code(); {
	case errors.Is(err, tcp.ErrAuthentication), code == nvme.ConnectInvalidHost, code == nvme.AuthenticationRequired:
		kind = ErrAuthentication
	case errors.Is(err, tcp.ErrNoSubsystem):
		kind = ErrNotFound
	}
	if strings.Contains(err.Error(), rc.key.endpoint.Address) {
		return fmt.Errorf("%w: %w", kind, err)
	}
	return fmt.Errorf("%w: %v: %w", kind, rc.key.endpoint.Name(), err)
}

func (rc *reconnector) binding() (binding linkwatch.Binding, err error) {
	local := rc.key.endpoint
	if local.Interface == "" && local.Source == "" {
		local.Interface, local.Source = rc.settings.Interface, rc.settings.Source
	}
	if binding.Interface = local.Interface; local.Source != "" {
		binding.Source, err = netip.ParseAddr(local.Source)
	}
	return binding, err
}

// connect creates a controller. Its I/O queues go to the same address as its admin queue, whatever a name resolves to by then.
func (rc *reconnector) connect(ctx context.Context, queues int, notices uint32) (*tcp.Controller, error) {
	return rc.connectAs(ctx, [16]byte{}, queues, notices)
}

// connectAs is connect with a host identifier in place of the usual one, unless it is zero.
func (rc *reconnector) connectAs(ctx context.Context, hostID [16]byte, queues int, notices uint32) (*tcp.Controller, error) {
	binding, err := rc.binding()
	if err != nil {
		return nil, fmt.Errorf("source address: %w", err)
	}
	dial := rc.fabric.dial
	if dial == nil {
		dial = binding.Dialer(rc.fabric.config.BeforeDial).DialContext
	}
	var local, remote *net.TCPAddr // set by the first dial, which the others follow
	s := rc.settings
	if rc.key.subNQN == nvme.DiscoveryNQN { // Digests are optional, and a discovery service carries no blocks.
		s.HeaderDigest, s.DataDigest = max(s.HeaderDigest, tcp.DigestPreferred), max(s.DataDigest, tcp.DigestPreferred)
	}
	controller, err := tcp.Connect(ctx, tcp.Options{
		Address: rc.key.endpoint.Address, SubNQN: rc.key.subNQN,
		HostNQN: rc.key.hostNQN, HostID: cmp.Or(hostID, s.HostID, hostIDOf(rc.key.hostNQN)),
		HeaderDigest: s.HeaderDigest, DataDigest: s.DataDigest,
		KeepAlive: s.KeepAlive, AdminTimeout: s.AdminTimeout, CommandTimeout: s.CommandTimeout,
		Queues: queues, QueueDepth: s.QueueDepth, Notices: notices, Auth: s.Auth, TLS: s.TLS,
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			if remote != nil {
				return dial(ctx, network, remote.String())
			}
			ctx, done := rc.untilLinkReturns(ctx)
			defer done()
			if err := rc.reach(binding); err != nil {
				return nil, err
			}
			conn, err := dial(ctx, network, address)
			if err == nil {
				rc.dialed.Store(true)
				local, _ = conn.LocalAddr().(*net.TCPAddr)
				remote, _ = conn.RemoteAddr().(*net.TCPAddr)
			}
			return conn, err
		},
	})
	if err != nil || !rc.connectedAt.IsZero() {
		return controller, err
	}
	rc.connectedAt = time.Now()
	info := controller.Info()
	rc.log.Info("connected", zap.Uint16("controller", info.ID), zap.Bool("tls", info.TLS), zap.Bool("authenticated", info.Authenticated),
		zap.Bool("header_digest", info.HeaderDigest), zap.Bool("data_digest", info.DataDigest), zap.Duration("keep_alive", info.KeepAlive))
	if local != nil && remote != nil {
		// Watch the source address too: a default route would otherwise hide that its link is down.
		binding.Source = local.AddrPort().Addr().Unmap()
		rc.watch(binding, remote.AddrPort().Addr().Unmap())
	}
	return controller, nil
}

// reach fails if the network link is down, so that no dial is tried. A dial would start an address resolution that
// the kernel repeats only once a second, which would delay the first dial after the link returns.
func (rc *reconnector) reach(from linkwatch.Binding) error {
	if address, err := netip.ParseAddrPort(rc.key.endpoint.Address); err == nil && rc.fabric.config.Links != nil {
		return from.Reach(address.Addr())
	}
	return nil
}

// hostIDOf returns the UUID in a host NQN of the UUID form (NVMe 2.1, 4.7), or else one derived from the NQN.
func hostIDOf(hostNQN string) [16]byte {
	if id, err := uuid.Parse(strings.TrimPrefix(hostNQN, "nqn.2014-08.org.nvmexpress:uuid:")); err == nil {
		return id
	}
	return uuid.NewSHA1(uuid.NameSpaceURL, []byte(hostNQN))
}

// watch follows the network link and route to target, in place of any earlier watch.
func (rc *reconnector) watch(from linkwatch.Binding, target netip.Addr) {
	rc.stopWatch()
	rc.linkMu.Lock()
	rc.watchID++
	rc.linkErr = nil
	watchID := rc.watchID
	rc.linkMu.Unlock()
	rc.stopWatch = rc.fabric.config.Links.Watch(from, target, func(err error) {
		rc.linkMu.Lock()
		defer rc.linkMu.Unlock()
		if watchID != rc.watchID {
			return
		}
		if rc.linkErr = err; err == nil {
			rc.retry.raise()
			rc.linkUp()
		} else {
			rc.linkDown(err)
		}
	})
}

// onLinkDown has abort called if the network link or route to the target is down, or goes down before stop is
// called.
func (rc *reconnector) onLinkDown(abort func(error)) (stop func()) {
	rc.linkMu.Lock()
	defer rc.linkMu.Unlock()
	if rc.linkDown = abort; rc.linkErr != nil {
		abort(rc.linkErr)
	}
	return func() {
		rc.linkMu.Lock()
		defer rc.linkMu.Unlock()
		rc.linkDown = func(error) {}
	}
}

// untilLinkReturns returns a context that ends when the network link comes back. That cancels a dial begun while
// it was down, which the kernel would retry only seconds later.
func (rc *reconnector) untilLinkReturns(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	rc.linkMu.Lock()
	defer rc.linkMu.Unlock()
	rc.linkUp = cancel
	return ctx, cancel
}
