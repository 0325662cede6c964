package remote

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/nvme"
)

const (
	// roundInterval is how often health, ANA states and refused namespaces are read with no event to say so.
	roundInterval = 30 * time.Second
	// firstRoundInterval follows a refusal, which may be a passing one. It doubles back up to roundInterval.
	firstRoundInterval = time.Second
	// doubtInterval paces checks, in case a target keeps failing commands on a route that it calls good.
	doubtInterval = 100 * time.Millisecond
	// changeInterval is how often the ANA log is read while a state is changing.
	changeInterval = time.Second
	// defaultANATransition stands in for an ANATT of zero.
	defaultANATransition = 10 * time.Second
)

// warden decides which volumes may use a session. It runs on the path's goroutine.
type warden struct {
	path    *path
	session *session

	ana           *anaLog
	changingSince time.Time // when a route's ANA state became "change"; zero if none is
	nextRound     time.Time
	interval      time.Duration // between the last round and the next
	nextDoubt     time.Time
	doubted       bool // some doubts wait for nextDoubt
}

// inspection is the check of one member's namespace.
type inspection struct {
	member *member
	pinned Identity
	route  *route // at the start, with its doubts
	doubts int32

	namespace *namespace
	refusal   error
}

func newWarden(p *path, s *session) *warden {
	return &warden{path: p, session: s, interval: roundInterval}
}

// run returns when the session fails or ctx ends.
func (w *warden) run(ctx context.Context) error {
	timer := time.NewTimer(roundInterval)
	defer timer.Stop()
	for {
		if err := w.tend(ctx); err != nil {
			return cmp.Or(w.session.err(), err)
		}
		timer.Reset(w.rest())
		select {
		case <-w.path.work:
		case <-timer.C:
		case <-w.session.controller.Done():
			return w.session.err()
		case <-ctx.Done():
			return nil
		}
	}
}

func (w *warden) rest() time.Duration {
	rest := roundInterval
	if w.session.queues != nil {
		rest = time.Until(w.nextRound)
	}
	if w.doubted {
		rest = min(rest, time.Until(w.nextDoubt))
	}
	if !w.changingSince.IsZero() {
		rest = min(rest, changeInterval)
	}
	return rest
}

// tend deals with all that has happened since it last ran.
func (w *warden) tend(ctx context.Context) (err error) {
	s := w.session
	changes := s.namespaceEvents.Swap(0)
	var changed []uint32
	var all bool
	if changes > 0 {
		if changed, all, err = changedNamespaces(ctx, s.controller); err != nil {
			return err
		}
		s.catalog.forget(changed, all)
		w.forgetANA(changed, all)
	}
	round := !time.Now().Before(w.nextRound)
	all = all || round && !s.announcesChanges()
	due := w.due(func(m *member) bool {
		if m.route == nil {
			return round || changes > 0
		}
		return all || slices.Contains(changed, m.route.nsid)
	})
	if len(due) > 0 && s.queues == nil {
		if err := s.connectQueues(ctx); err != nil {
			return err
		}
	}
	if s.queues != nil { // Otherwise the session only serves searches.
		if err := w.review(ctx, due, round); err != nil {
			return err
		}
	}
	if changes > 0 {
		s.holds.Add(-changes)
		w.path.fabric.wakePollers()
	}
	return nil
}

// due lists the members that are new, doubted, or affected by an event.
func (w *warden) due(affected func(*member) bool) (due []*inspection) {
	now := time.Now()
	takeDoubts := !now.Before(w.nextDoubt)
	w.doubted = false
	w.path.fabric.mu.Lock()
	defer w.path.fabric.mu.Unlock()
	for _, m := range w.path.members {
		var doubts int32
		if m.route != nil {
			doubts = m.route.doubts.Load()
		}
		if doubts > 0 && takeDoubts {
			w.nextDoubt = now.Add(doubtInterval)
		} else if doubts > 0 {
			w.doubted, doubts = true, 0
		}
		if !m.checked || doubts > 0 || affected(m) {
			next := &inspection{member: m, pinned: m.volume.identity, route: m.route, doubts: doubts}
			if m.route != nil {
				next.pinned.NSID = m.route.nsid
			}
			due = append(due, next)
		}
	}
	return due
}

func (w *warden) review(ctx context.Context, due []*inspection, round bool) (err error) {
	s := w.session
	if round {
		w.scheduleRound(min(2*w.interval, roundInterval))
	}
	if err := inParallel(len(due), func(i int) error { return w.inspect(ctx, due[i]) }); err != nil {
		return err
	}
	newANA := s.anaEvent.Swap(false) || round || !w.changingSince.IsZero() || slices.ContainsFunc(due, w.needsANALog)
	if newANA = newANA && s.reportsANA(); newANA {
		if w.ana, err = readANALog(ctx, s.controller); err != nil {
			return err
		}
	}
	health := s.health
	if s.healthEvent.Swap(false) || round {
		if health, err = s.readHealth(ctx); err != nil {
			return err
		}
	}

	w.path.fabric.mu.Lock()
	defer w.path.fabric.mu.Unlock()
	newHealth := health != s.health
	s.health = health
	for _, done := range due {
		w.apply(done)
	}
	if newANA || newHealth {
		return w.updateAll(newHealth)
	}
	return nil
}

func (w *warden) scheduleRound(interval time.Duration) {
	w.interval, w.nextRound = interval, time.Now().Add(interval)
}

func (w *warden) inspect(ctx context.Context, i *inspection) (err error) {
	i.namespace, err = w.session.catalog.find(ctx, i.member.volume.spec.ID, i.pinned.NSID, false)
	if err == nil {
		err = i.namespace.check(&i.pinned)
	}
	if isRefusal(err) {
		i.namespace, i.refusal = nil, w.path.explain(err)
		return nil
	}
	return err
}

// needsANALog spares an attach the log if it can: that grows with the subsystem.
func (w *warden) needsANALog(i *inspection) bool {
	return i.doubts > 0 || i.namespace != nil && (w.ana == nil || w.ana.groups[i.namespace.anaGroup] == 0)
}

// forgetANA allows for an NSID that has come back in another group.
func (w *warden) forgetANA(changed []uint32, all bool) {
	if all {
		w.session.anaEvent.Store(true)
	} else if w.ana != nil {
		for _, nsid := range changed {
			delete(w.ana.namespaces, nsid)
		}
	}
}

func (w *warden) stateOf(ns *namespace) ANAState {
	if w.ana == nil {
		return ANAOptimized
	}
	return w.ana.stateOf(ns)
}

// apply gives the member a route, keeps the one that it has, or takes it away.
func (w *warden) apply(i *inspection) {
	m, v := i.member, i.member.volume
	if m.dismissed {
		return
	}
	if i.refusal != nil && m.refusal == nil {
		w.path.log.Warn("namespace refused", zap.Stringer("volume", v), zap.Error(i.refusal))
		w.scheduleRound(firstRoundInterval)
	}
	if i.namespace == nil || m.route != nil && m.route.nsid != i.namespace.nsid {
		m.withdraw()
	}
	m.checked, m.refusal, m.namespace = true, i.refusal, i.namespace
	if i.namespace != nil {
		if m.route == nil {
			m.route = w.session.newRoute(i.namespace.nsid, v.blockBytes)
		}
		m.route.ana.Store(uint32(w.stateOf(i.namespace)))
		v.identity.learn(i.namespace, w.session)
	}
	if i.doubts > 0 {
		i.route.doubts.Add(-i.doubts)
	}
	v.choosePaths()
}

// updateAll brings every route's ANA state up to date. It fails if a change has taken too long.
func (w *warden) updateAll(newHealth bool) error {
	changing := false
	for _, m := range slices.Clone(w.path.members) { // choosePaths may dismiss some.
		if m.route == nil {
			continue
		}
		state := w.stateOf(m.namespace)
		changing = changing || state == ANAChange
		if ANAState(m.route.ana.Swap(uint32(state))) != state || newHealth {
			m.volume.choosePaths()
		}
	}
	limit := cmp.Or(time.Duration(w.session.controller.Info().Identify.ANATT)*time.Second, defaultANATransition)
	switch {
	case !changing:
		w.changingSince = time.Time{}
	case w.changingSince.IsZero():
		w.changingSince = time.Now()
	case time.Since(w.changingSince) > limit:
		return fmt.Errorf("an ANA transition has taken more than the %v that the target allows itself", limit)
	}
	return nil
}

// health is what a controller's SMART log adds to a volume's Info.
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
