package remote

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

const (
	// Bits of CMIC and VWC (NVMe 1.4, 5.15.2.2).
	cmicReportsANA  = 1 << 3
	vwcPresent      = 1 << 0
	healthNotices   = 0x1f // the critical warnings of the SMART log (NVMe 1.4, 5.21.1.11)
	drainPollPeriod = 5 * time.Millisecond
	shutdownTimeout = 2 * time.Second
)

// session is a path's association with a controller, from connect to failure.
type session struct {
	path           *path
	hostID         [16]byte // zero unless its volumes are exclusive
	controller     *tcp.Controller
	namespaceCache *namespaceCache
	work           signal

	fenceTime   time.Duration
	maxBytes    int
	writeCache  bool
	writeZeroes bool
	deallocate  bool

	queues []*tcp.Group // by poller; set once, before the first route
	health health       // the scanner writes it with the fabric's mutex held

	// suspensions counts the reasons to send no I/O: namespace events not yet checked, and failure.
	suspensions      atomic.Int32
	namespaceEvents  atomic.Int32
	anaEvent         atomic.Bool
	healthEvent      atomic.Bool
	reservationEvent atomic.Bool

	closing atomic.Bool // no command is in flight, and the controllers are being shut down
	cause   atomic.Pointer[error]
	extras  atomic.Pointer[[]*tcp.Controller] // see connectQueues

	flushPoints atomic.Pointer[[]flushPoint] // nil while every queue is the first controller's
}

func openSession(ctx context.Context, p *path) (*session, error) {
	f := p.fabric
	hostID := p.newHostID()
	c, err := p.connectForIO(ctx, hostID, max(len(f.pollGroups), queuesWanted), nvme.NoticeNamespaceChanged|nvme.NoticeANAChanged|healthNotices)
	if err != nil {
		return nil, err
	}
	info := c.Info()
	s := &session{
		path: p, hostID: hostID, controller: c, work: p.work,
		namespaceCache: newNamespaceCache(c, func(id [16]byte) { f.recordHint(id, p.key.subNQN) }),
		fenceTime:      p.settings.fenceTime(info), maxBytes: info.MaxTransferBytes,
		writeCache:  info.Identify.VWC&vwcPresent != 0,
		writeZeroes: info.Identify.ONCS&nvme.ONCSWriteZeroes != 0,
		deallocate:  info.Identify.ONCS&nvme.ONCSDatasetManagement != 0,
	}
	s.extras.Store(new([]*tcp.Controller))
	f.running.Go(s.relayEvents)
	return s, nil
}

func (p *path) connectForIO(ctx context.Context, hostID [16]byte, queues int, notices uint32) (*tcp.Controller, error) {
	c, err := p.connectAs(ctx, hostID, queues, notices)
	if err == nil && c.Info().Queues == 0 {
		c.Close()
		return nil, fmt.Errorf("%w: a discovery controller answered", ErrNotFound)
	}
	return c, err
}

func (s *session) reportsANA() bool { return s.controller.Info().Identify.CMIC&cmicReportsANA != 0 }

func (s *session) announcesChanges() bool {
	return s.controller.Info().Identify.OAES&nvme.NoticeNamespaceChanged != 0
}

// relayEvents passes events to the scanner. It suspends I/O at once after a namespace event, even while the
// scanner is busy.
func (s *session) relayEvents() {
	for {
		select {
		case event := <-s.controller.Events():
			switch event.LogPage() {
			case nvme.LogChangedNamespaces:
				s.suspensions.Add(1)
				s.namespaceEvents.Add(1)
				s.path.fabric.recallCommands()
			case nvme.LogANA:
				s.anaEvent.Store(true)
			case nvme.LogSMART:
				s.healthEvent.Store(true)
			case reservation.Log:
				s.reservationEvent.Store(s.path.settings.shared)
			}
			s.work.raise()
		case <-s.controller.Done():
			s.fail(s.controller.Err())
			return
		}
	}
}

// fail ends the session. Any goroutine may call it, and when it returns no keep-alive is sent any more.
func (s *session) fail(err error) {
	s.suspensions.Add(1)
	s.cause.CompareAndSwap(nil, &err)
	s.controller.Close()
	for _, extra := range *s.extras.Load() {
		extra.Close()
	}
}

// err returns why the session has ended, or nil.
func (s *session) err() error {
	if cause := s.cause.Load(); cause != nil {
		return *cause
	}
	return s.controller.Err()
}

// onPollers runs do on every poller, and waits for that.
func (s *session) onPollers(ctx context.Context, do func(index int)) error {
	pollGroups := s.path.fabric.pollGroups
	done := make(chan struct{}, len(pollGroups))
	for _, g := range pollGroups {
		g.poller.Post(func() {
			do(g.index)
			done <- struct{}{}
		})
	}
	for range pollGroups {
		select {
		case <-done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// drainAndShutDown waits for the commands in flight, since cutting off a write would need a write fence, and then
// shuts the controller down. The session must have no routes left.
func (s *session) drainAndShutDown(ctx context.Context) {
	for s.queues != nil && s.err() == nil {
		var busy atomic.Bool
		err := s.onPollers(ctx, func(i int) {
			if s.queues[i].Outstanding() > 0 {
				busy.Store(true)
			}
		})
		if err != nil || !busy.Load() {
			break
		}
		time.Sleep(drainPollPeriod)
	}
	s.closing.Store(true)
	extras := *s.extras.Load()
	_ = inParallel(len(extras), func(i int) error {
		shutDown(ctx, extras[i])
		return nil
	})
	shutDown(ctx, s.controller) // Last, because its end closes the others.
}

// shutDown ends a controller in order, unless ctx has ended.
func shutDown(ctx context.Context, c *tcp.Controller) {
	if ctx.Err() == nil {
		ctx, cancel := context.WithTimeout(ctx, shutdownTimeout)
		defer cancel()
		_ = c.Shutdown(ctx) // The controller is closed even if this fails.
	}
}

// queueFailed ends the session, unless it is being shut down. A target may close the I/O queues as its first step.
func (s *session) queueFailed(err error) {
	if !s.closing.Load() {
		s.fail(err)
	}
}

// newRoute needs the fabric's mutex.
func (s *session) newRoute(nsid uint32, blockBytes int) *route {
	f := s.path.fabric
	f.routesMade++
	r := &route{session: s, serial: f.routesMade, nsid: nsid, maxBlocks: uint32(s.maxBytes / blockBytes)}
	r.inFlight, r.meters = make([]commandCount, len(f.pollGroups)), newMeters(f.pollGroups)
	for _, group := range s.queues {
		r.shares = append(r.shares, group.NewShare())
	}
	r.cache.epoch.Store(inheritedEpoch)
	return r
}
