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

// linkKey names one controller's worth of connection.
type linkKey struct {
	hostNQN  string
	subNQN   string
	endpoint Endpoint
}

func (k linkKey) target() Target { return Target{k.hostNQN, k.subNQN, k.endpoint.Address} }

// link keeps a path or a discovery service connected.
type link struct {
	fabric   *Fabric
	key      linkKey
	settings Settings
	log      *zap.Logger
	stop     context.CancelFunc
	retry    signal // cuts the back-off short
	err      error  // the last failure; the fabric's mutex guards it

	// The link's goroutine owns these.
	connectedAt time.Time // zero if this attempt has not got that far
	stopWatch   func()

	wayMu   sync.Mutex
	way     int // counts watches, to tell a late report from one of the present watch
	wayErr  error
	wayDown func(error) // ends the connection
	wayUp   func()      // ends the dial
}

// linkUser is what a link is for.
type linkUser interface {
	// serve connects, and returns when the connection fails or ctx ends.
	serve(ctx context.Context) error
	// failed follows each failure, with the fabric's mutex held and the link's err set.
	failed()
}

func (l *link) start(f *Fabric, key linkKey, settings Settings, user linkUser) {
	l.fabric, l.key, l.settings, l.retry = f, key, settings, newSignal()
	l.stopWatch, l.wayDown, l.wayUp = func() {}, func(error) {}, func() {}
	l.log = f.config.Log.With(zap.String("subnqn", key.subNQN), zap.String("endpoint", key.endpoint.Name()))
	var ctx context.Context
	if ctx, l.stop = context.WithCancel(f.ctx); ctx.Err() == nil {
		f.running.Go(func() { l.run(ctx, user) })
	}
}

func (l *link) run(ctx context.Context, user linkUser) {
	defer func() { l.stopWatch() }()
	name := fnv.New64a()
	_, _ = fmt.Fprint(name, l.key)
	jitter := rand.New(rand.NewPCG(l.fabric.jitterSeed, name.Sum64()))
	if address, err := netip.ParseAddrPort(l.key.endpoint.Address); err == nil {
		binding, _ := l.binding() // connect reports the error.
		l.watch(binding, address.Addr())
	}
	var backOff time.Duration
	for {
		l.connectedAt = time.Time{}
		l.retry.clear()
		err := user.serve(ctx)
		if ctx.Err() != nil {
			return
		}
		l.recordFailure(err, user)
		if !l.connectedAt.IsZero() && time.Since(l.connectedAt) >= steadyTime {
			backOff = 0
		}
		select {
		case <-time.After(backOff/2 + time.Duration(jitter.Int64N(int64(backOff/2)+1))):
		case <-l.retry:
		case <-ctx.Done():
			return
		}
		backOff = min(max(2*backOff, firstBackOff), longestBackOff)
	}
}

func (l *link) recordFailure(err error, user linkUser) {
	l.wayMu.Lock()
	if l.wayErr != nil && !errors.Is(err, l.wayErr) {
		err = fmt.Errorf("%w (%w)", l.wayErr, err)
	}
	l.wayMu.Unlock()
	err = l.explain(err)
	l.fabric.mu.Lock()
	earlier := l.err
	l.err = err
	user.failed()
	l.fabric.mu.Unlock()
	if !l.connectedAt.IsZero() {
		l.log.Warn("connection lost", zap.Error(err))
	} else if kindOf(earlier) != kindOf(err) { //nolint:errorlint // These are the sentinels themselves.
		l.log.Warn("cannot connect; will keep trying", zap.Error(err))
	}
}

// explain gives err one of this package's kinds, and says where it arose.
func (l *link) explain(err error) error {
	if kindOf(err) != nil {
		return fmt.Errorf("%w, in %s at %v", err, l.key.subNQN, l.key.endpoint.Name())
	}
	kind := ErrUnreachable
	status, _ := errors.AsType[nvme.StatusError](err)
	switch code := status.Status.Code(); {
	case errors.Is(err, tcp.ErrAuthentication), code == nvme.ConnectInvalidHost, code == nvme.AuthenticationRequired:
		kind = ErrAuthentication
	case errors.Is(err, tcp.ErrNoSubsystem):
		kind = ErrNotFound
	}
	if strings.Contains(err.Error(), l.key.endpoint.Address) {
		return fmt.Errorf("%w: %w", kind, err)
	}
	return fmt.Errorf("%w: %v: %w", kind, l.key.endpoint.Name(), err)
}

func (l *link) binding() (binding linkwatch.Binding, err error) {
	way := l.key.endpoint
	if way.Interface == "" && way.Source == "" {
		way.Interface, way.Source = l.settings.Interface, l.settings.Source
	}
	if binding.Interface = way.Interface; way.Source != "" {
		binding.Source, err = netip.ParseAddr(way.Source)
	}
	return binding, err
}

// connect creates a controller. Its I/O queues go to the same address as its admin queue, whatever a name resolves to by then.
func (l *link) connect(ctx context.Context, queues int, notices uint32) (*tcp.Controller, error) {
	binding, err := l.binding()
	if err != nil {
		return nil, fmt.Errorf("source address: %w", err)
	}
	dial := l.fabric.dial
	if dial == nil {
		dial = binding.DialContext
	}
	var local, remote *net.TCPAddr // set by the first dial, which the others follow
	s := &l.settings
	controller, err := tcp.Connect(ctx, tcp.Options{
		Address: l.key.endpoint.Address, SubNQN: l.key.subNQN,
		HostNQN: l.key.hostNQN, HostID: cmp.Or(s.HostID, hostIDOf(l.key.hostNQN)),
		HeaderDigest: s.HeaderDigest, DataDigest: s.DataDigest,
		KeepAlive: s.KeepAlive, AdminTimeout: s.AdminTimeout, CommandTimeout: s.CommandTimeout,
		Queues: queues, QueueDepth: s.QueueDepth, Notices: notices, Auth: s.Auth, TLS: s.TLS,
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			if remote != nil {
				return dial(ctx, network, remote.String())
			}
			ctx, done := l.untilLinkReturns(ctx)
			defer done()
			if err := l.reach(binding); err != nil {
				return nil, err
			}
			conn, err := dial(ctx, network, address)
			if err == nil {
				local, _ = conn.LocalAddr().(*net.TCPAddr)
				remote, _ = conn.RemoteAddr().(*net.TCPAddr)
			}
			return conn, err
		},
	})
	if err != nil || !l.connectedAt.IsZero() {
		return controller, err
	}
	l.connectedAt = time.Now()
	info := controller.Info()
	l.log.Info("connected", zap.Uint16("controller", info.ID), zap.Bool("tls", info.TLS), zap.Bool("authenticated", info.Authenticated),
		zap.Bool("header_digest", info.HeaderDigest), zap.Bool("data_digest", info.DataDigest), zap.Duration("keep_alive", info.KeepAlive))
	if local != nil && remote != nil {
		// With the source fixed, a default route cannot hide that this link is dead.
		binding.Source = local.AddrPort().Addr().Unmap()
		l.watch(binding, remote.AddrPort().Addr().Unmap())
	}
	return controller, nil
}

// reach spares a dead link the dial. That would start an address resolution, which
// the kernel repeats only once a second, and the first dial on the mended link would wait for it.
func (l *link) reach(from linkwatch.Binding) error {
	if address, err := netip.ParseAddrPort(l.key.endpoint.Address); err == nil && l.fabric.config.Links != nil {
		return from.Reach(address.Addr())
	}
	return nil
}

// hostIDOf follows the custom that a host named by a UUID has that as its id.
func hostIDOf(hostNQN string) [16]byte {
	if id, err := uuid.Parse(strings.TrimPrefix(hostNQN, "nqn.2014-08.org.nvmexpress:uuid:")); err == nil {
		return id
	}
	return uuid.NewSHA1(uuid.NameSpaceURL, []byte(hostNQN))
}

// watch follows the way to target, in place of any that was watched before.
func (l *link) watch(from linkwatch.Binding, target netip.Addr) {
	l.stopWatch()
	l.wayMu.Lock()
	l.way++
	l.wayErr = nil
	way := l.way
	l.wayMu.Unlock()
	l.stopWatch = l.fabric.config.Links.Watch(from, target, func(err error) {
		l.wayMu.Lock()
		defer l.wayMu.Unlock()
		if way != l.way {
			return
		}
		if l.wayErr = err; err == nil {
			l.retry.raise()
			l.wayUp()
		} else {
			l.wayDown(err)
		}
	})
}

// onLinkDown has abort called if the way to the target is down, or goes down before stop is called.
func (l *link) onLinkDown(abort func(error)) (stop func()) {
	l.wayMu.Lock()
	defer l.wayMu.Unlock()
	if l.wayDown = abort; l.wayErr != nil {
		abort(l.wayErr)
	}
	return func() {
		l.wayMu.Lock()
		defer l.wayMu.Unlock()
		l.wayDown = func(error) {}
	}
}

// untilLinkReturns gives up a dial that began on a dead link, which the kernel would retry only seconds later.
func (l *link) untilLinkReturns(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	l.wayMu.Lock()
	defer l.wayMu.Unlock()
	l.wayUp = cancel
	return ctx, cancel
}
