package remote

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

const (
	// rescanInterval is how often health, ANA states and refused namespaces are read when no event asks for it.
	rescanInterval = 30 * time.Second
	// sizePollInterval is how often namespaces are identified again on a target that promises events. Linux's
	// target, for one, sends none when the device behind a namespace grows.
	sizePollInterval = time.Minute
	// firstRescanInterval is used after a namespace is refused, which may be temporary. It doubles back up to
	// rescanInterval.
	firstRescanInterval = time.Second
	// revalidateInterval limits the rate of revalidation, in case a target keeps failing commands on a route that
	// it reports as good.
	revalidateInterval = 100 * time.Millisecond
	// changeInterval is how often the ANA log is read while a state is changing.
	changeInterval = time.Second
	// defaultANATransition stands in for an ANATT of zero (NVMe 1.4, 5.15.2.2).
	defaultANATransition = 10 * time.Second
)

// scanner is a session's namespace scanner. It validates each volume's namespace, and gives or takes away its
// route. It runs on the path's goroutine.
type scanner struct {
	path    *path
	session *session
	limits  tcp.CommandLimits

	ana              *anaLog
	changingSince    time.Time // when a route's ANA state became "change"; zero if none is
	nextRescan       time.Time
	nextSizePoll     time.Time
	interval         time.Duration // between the last periodic rescan and the next
	nextRevalidation time.Time
	postponed        bool // some routes wait for nextRevalidation
}

// validation is the check of one volume's namespace on this session.
type validation struct {
	volumePath      *volumePath
	expected        Identity
	route           *route // the route and its count of failures when the check began
	suspectFailures int32
	rescansAsked    uint64
	thorough        bool // Rescan asked for it, so no cache is trusted

	namespace     *namespace
	refusal       error
	rival         *session // see confirmRival
	rivalAnswered bool
}

func newScanner(p *path, s *session) *scanner {
	return &scanner{path: p, session: s, interval: rescanInterval}
}

// run returns when the session fails or ctx ends.
func (sc *scanner) run(ctx context.Context) error {
	timer := time.NewTimer(rescanInterval)
	defer timer.Stop()
	for {
		if err := sc.rescan(ctx); err != nil {
			return cmp.Or(sc.session.err(), err)
		}
		timer.Reset(sc.sleepTime())
		select {
		case <-sc.path.work:
		case <-timer.C:
		case <-sc.session.controller.Done():
			return sc.session.err()
		case <-ctx.Done():
			return nil
		}
	}
}

func (sc *scanner) sleepTime() time.Duration {
	sleepTime := rescanInterval
	if sc.session.queues != nil {
		sleepTime = time.Until(sc.nextRescan)
	}
	if sc.postponed {
		sleepTime = min(sleepTime, time.Until(sc.nextRevalidation))
	}
	if !sc.changingSince.IsZero() {
		sleepTime = min(sleepTime, changeInterval)
	}
	return sleepTime
}

// rescan handles the events, new volumes and failed commands since it last ran, and does the periodic checks if
// they are due.
func (sc *scanner) rescan(ctx context.Context) (err error) {
	s := sc.session
	changes := s.namespaceEvents.Swap(0)
	var changed []uint32
	var all bool
	if changes > 0 {
		if changed, all, err = changedNamespaces(ctx, s.controller); err != nil {
			return err
		}
		s.namespaceCache.invalidate(changed, all)
		sc.invalidateANA(changed, all)
	}
	periodic := !time.Now().Before(sc.nextRescan)
	if periodic && (!s.announcesChanges() || !time.Now().Before(sc.nextSizePoll)) {
		all, sc.nextSizePoll = true, time.Now().Add(sizePollInterval)
	}
	due := sc.due(func(vp *volumePath) bool {
		if vp.route == nil {
			return periodic || changes > 0
		}
		return all || slices.Contains(changed, vp.route.nsid)
	})
	if len(due) > 0 && s.queues == nil {
		if sc.limits, err = s.controller.CommandLimits(ctx); err != nil {
			return err
		}
		if err := s.connectQueues(ctx); err != nil {
			return err
		}
	}
	if s.queues != nil { // Otherwise the session only serves searches.
		if err := sc.revalidate(ctx, due, periodic); err != nil {
			return err
		}
	}
	if changes > 0 {
		s.suspensions.Add(-changes)
		sc.path.fabric.wakePollers()
	}
	if s.reservationEvent.Swap(false) {
		return sc.readNotifications(ctx)
	}
	return nil
}

// due lists the volumes that are new on this path, need revalidation, or are affected by an event.
func (sc *scanner) due(affected func(*volumePath) bool) (due []*validation) {
	now := time.Now()
	mayRevalidate := !now.Before(sc.nextRevalidation)
	sc.postponed = false
	sc.path.fabric.mu.Lock()
	defer sc.path.fabric.mu.Unlock()
	for _, vp := range sc.path.volumePaths {
		var suspectFailures int32
		if vp.route != nil {
			suspectFailures = vp.route.suspectFailures.Load()
		}
		if suspectFailures > 0 && mayRevalidate {
			sc.nextRevalidation = now.Add(revalidateInterval)
		} else if suspectFailures > 0 {
			sc.postponed, suspectFailures = true, 0
		}
		asked := vp.rescansDone < vp.rescansAsked
		if !vp.checked || asked || suspectFailures > 0 || affected(vp) {
			next := &validation{volumePath: vp, expected: vp.volume.identity, route: vp.route, suspectFailures: suspectFailures}
			next.rescansAsked, next.thorough = vp.rescansAsked, asked
			if vp.route != nil {
				next.expected.NSID = vp.route.nsid
			}
			due = append(due, next)
		}
	}
	return due
}

func (sc *scanner) revalidate(ctx context.Context, due []*validation, periodic bool) (err error) {
	s := sc.session
	if periodic {
		sc.scheduleRescan(min(2*sc.interval, rescanInterval))
	}
	if err := inParallel(len(due), func(i int) error { return sc.validate(ctx, due[i]) }); err != nil {
		return err
	}
	newANA := s.anaEvent.Swap(false) || periodic || !sc.changingSince.IsZero() || slices.ContainsFunc(due, sc.needsANALog)
	if newANA = newANA && s.reportsANA(); newANA {
		if sc.ana, err = readANALog(ctx, s.controller); err != nil {
			return err
		}
	}
	health := s.health
	if s.healthEvent.Swap(false) || periodic {
		if health, err = s.readHealth(ctx); err != nil {
			return err
		}
	}

	sc.path.fabric.mu.Lock()
	defer sc.path.fabric.mu.Unlock()
	newHealth := health != s.health
	s.health = health
	for _, done := range due {
		sc.apply(done)
	}
	if newANA || newHealth {
		return sc.updateAll(newHealth)
	}
	return nil
}

func (sc *scanner) scheduleRescan(interval time.Duration) {
	sc.interval, sc.nextRescan = interval, time.Now().Add(interval)
}

func (sc *scanner) validate(ctx context.Context, i *validation) (err error) {
	i.namespace, err = sc.session.namespaceCache.find(ctx, i.volumePath.volume.spec.ID, i.expected.NSID, i.thorough)
	if err == nil {
		err = i.namespace.check(&i.expected)
	}
	if isRefusal(err) {
		i.namespace, i.refusal = nil, sc.path.explain(err)
		return nil
	}
	if err == nil && i.route == nil {
		sc.confirmRival(ctx, i)
	}
	return err
}

// needsANALog reports whether the cached ANA log is not enough. Reading it is slow in a large subsystem, so an
// attach avoids that if it can.
func (sc *scanner) needsANALog(i *validation) bool {
	return i.suspectFailures > 0 || i.thorough || i.namespace != nil && (sc.ana == nil || sc.ana.groups[i.namespace.anaGroup] == 0)
}

// invalidateANA drops the cached states of changed namespaces, since an NSID may come back in another group.
func (sc *scanner) invalidateANA(changed []uint32, all bool) {
	if all {
		sc.session.anaEvent.Store(true)
	} else if sc.ana != nil {
		for _, nsid := range changed {
			delete(sc.ana.namespaces, nsid)
		}
	}
}

func (sc *scanner) stateOf(ns *namespace) ANAState {
	if sc.ana == nil {
		return ANAOptimized
	}
	return sc.ana.stateOf(ns)
}

// apply acts on a validation: it gives the volume a route, keeps the one that it has, or takes it away.
func (sc *scanner) apply(i *validation) {
	vp, v := i.volumePath, i.volumePath.volume
	if vp.removed {
		return
	}
	if i.namespace != nil && vp.route == nil {
		decided, refusal := sc.admit(i)
		if !decided {
			vp.checked, vp.refusal = false, nil
			return
		}
		if refusal != nil {
			i.namespace, i.refusal = nil, sc.path.explain(refusal)
		}
	}
	if i.refusal != nil && vp.refusal == nil {
		sc.path.log.Warn("namespace refused", zap.Stringer("volume", v), zap.Error(i.refusal))
		sc.scheduleRescan(firstRescanInterval)
	}
	if i.namespace == nil || vp.route != nil && vp.route.nsid != i.namespace.nsid {
		vp.dropRoute()
	}
	vp.checked, vp.refusal, vp.namespace, vp.rescansDone = true, i.refusal, i.namespace, i.rescansAsked
	if i.namespace != nil {
		if vp.route == nil {
			vp.route = sc.session.newRoute(i.namespace.nsid, v.blockBytes)
			vp.route.limits = newCommandLimits(sc.limits, v.blockBytes)
			if vp.route.rescap = i.namespace.rescap; v.keeper != nil {
				vp.route.unconfirmed.Store(1)
			}
		}
		vp.route.fusedBlocks.Store(i.namespace.fusedBlocks)
		vp.setANA(sc.stateOf(i.namespace))
		v.identity.FenceTime = max(v.identity.FenceTime, sc.session.fenceTime)
	}
	if i.suspectFailures > 0 {
		i.route.suspectFailures.Add(-i.suspectFailures)
	}
	v.choosePaths()
}

// updateAll brings every route's ANA state up to date. It fails if a change has taken longer than ANATT
// (NVMe 1.4, 8.20).
func (sc *scanner) updateAll(newHealth bool) error {
	changing := false
	for _, vp := range slices.Clone(sc.path.volumePaths) { // choosePaths may remove some.
		if vp.route == nil {
			continue
		}
		state := sc.stateOf(vp.namespace)
		changing = changing || state == ANAChange
		if vp.setANA(state) || newHealth {
			vp.volume.choosePaths()
		}
	}
	limit := cmp.Or(time.Duration(sc.session.controller.Info().Identify.ANATT)*time.Second, defaultANATransition)
	switch {
	case !changing:
		sc.changingSince = time.Time{}
	case sc.changingSince.IsZero():
		sc.changingSince = time.Now()
	case time.Since(sc.changingSince) > limit:
		return fmt.Errorf("an ANA transition has taken more than the %v that the target allows itself", limit)
	}
	return nil
}

// health is what a controller's SMART log adds to a volume's Info (NVMe 1.4, 5.14.1.2).
type health struct {
	warning uint8
	kelvin  uint16
}

// readHealth returns no warning and no temperature if the target keeps no such log.
func (s *session) readHealth(ctx context.Context) (health, error) {
	var log nvme.SMARTLog
	data := make([]byte, nvme.SMARTLogBytes)
	err := s.controller.ReadLog(ctx, nvme.LogSMART, nvme.AllNamespaces, data)
	if refused(err) {
		return health{}, nil
	}
	if err == nil {
		err = nvme.Unmarshal(data, &log)
	}
	return health{log.CriticalWarning, log.TemperatureKelvin}, err
}
