package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

const (
	keeperRetryDelay = 50 * time.Millisecond
	// attachFailures is how many reservation commands in a row may fail before an attach does.
	attachFailures = 5
)

// keeper wins and keeps an exclusive volume's reservation, on a goroutine of its own.
//
// Each session is a host of its own, and the reservation lets any registrant write. So a registration proves
// nothing: a preempted card can register again. A session takes I/O only once it is confirmed, which is when it has
// preempted all others, or when one report shows it beside a session that was confirmed before.
type keeper struct {
	volume *Volume
	log    *zap.Logger
	work   signal
	stop   context.CancelFunc
	ended  chan struct{}

	lost, incoming, arrived, releasing atomic.Bool
	predecessor                        predecessor

	shown standing // the fabric's mutex guards it

	// The goroutine owns the rest.
	claimant
	standing
	claim     Claim
	held      bool
	hasty     bool // an incoming volume takes over at once if it cannot read
	members   []*member
	failures  int  // in a row
	displaced bool // a claim has preempted a holder that was not this card's own earlier process
	inDoubt   bool // a claim has preempted without knowing that the victim's writes have ended
}

// standing is what others may know of a keeper.
type standing struct {
	serving bool
	final   bool // the keeper has given up, for the reason in problem
	problem error
	quietAt time.Time // until then, only the reservation stops the writes of a preempted host
}

// member is a session's registration.
type member struct {
	writer
	session      *session
	key          uint64
	registeredAt time.Time
	chosen       bool // it was judged fit to preempt, and has been registered ever since
	confirmed    bool
}

func (m *member) in(state reservation.State) bool { return state.Find(m.session.hostID) != nil }

func (m *member) dead() bool { return m.session.err() != nil }

// startKeeper needs the fabric's mutex.
func (v *Volume) startKeeper() {
	f, wanted, claim := v.fabric, v.spec.Exclusive, v.identity.Claim
	k := &keeper{volume: v, log: f.config.Log.With(zap.Stringer("volume", v)), work: newSignal(), ended: make(chan struct{}), claim: claim}
	k.epoch, k.current, k.stored = claim.Epoch, prefixOf(wanted.Card, wanted.Generation), prefixOf(wanted.Card, claim.Generation)
	k.predecessor.shutOut.Store(true) // No route opens before it is.
	switch {
	case claim.Epoch != 0 && !claim.Incoming:
		k.kind = resuming
	case claim.Incoming || wanted.Incoming || wanted.TakeOver:
		k.kind, k.claim.Incoming = takingOver, claim.Incoming || wanted.Incoming
	}
	k.hasty = wanted.TakeOver
	k.incoming.Store(k.claim.Incoming)
	if claim.Lost != "" {
		k.final, k.problem = true, errors.New(claim.Lost)
		k.lost.Store(true)
	}
	var ctx context.Context
	ctx, k.stop = context.WithCancel(f.ctx)
	v.keeper, k.shown = k, k.standing
	if ctx.Err() == nil { // A fabric that is closing starts no goroutine.
		f.running.Go(func() { k.run(ctx) })
	}
}

func (k *keeper) run(ctx context.Context) {
	defer close(k.ended)
	for !k.final {
		wait, err := k.step(ctx)
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			k.failures, k.problem = 0, nil
		case errors.Is(err, ErrReserved):
			k.lose(ctx, err)
		default:
			k.failures++
			wait = min(time.Duration(k.failures-1)*keeperRetryDelay, reportInterval)
			if k.failures >= attachFailures || errors.Is(err, ErrUnsupported) {
				k.problem, k.final = err, k.claim.Epoch == 0 || k.kind == attaching
			}
		}
		k.show()
		if wait > 0 && !k.final {
			select {
			case <-k.work:
			case <-time.After(wait):
			case <-ctx.Done():
				return
			}
		}
	}
}

func (k *keeper) show() {
	v := k.volume
	v.fabric.mu.Lock()
	defer v.fabric.mu.Unlock()
	if k.lost.Store(k.claim.Lost != ""); !v.closed && (k.shown != k.standing || v.identity.Claim != k.claim) {
		k.shown, v.identity.Claim = k.standing, k.claim
		v.announce()
	}
}

// step reads the reservation and acts on it. It returns how long the next step can wait.
func (k *keeper) step(ctx context.Context) (wait time.Duration, err error) {
	routes := k.liveRoutes()
	if k.releasing.Load() && (len(routes) == 0 || !k.held) {
		k.final = true
	}
	if len(routes) == 0 || k.final {
		return reportInterval, nil
	}
	if k.incoming.Load() && k.arrived.Load() {
		k.suspendRoutes()
		k.incoming.Store(false)
	}
	via := routes[k.failures%len(routes)]
	state, err := via.report(ctx)
	if err != nil {
		return 0, err
	}
	if k.epoch == 0 {
		k.epoch = nextEpoch(state)
	}
	if k.incoming.Load() && k.cannotWait(via, state) {
		k.arrived.Store(true)
		return 0, nil
	}
	if k.incoming.Load() {
		k.claim.Epoch, k.serving = k.epoch, true
		k.open(routes...)
		return rescanInterval, nil
	}
	for _, m := range k.members {
		if !m.in(state) {
			m.chosen, m.confirmed = false, false
		}
	}
	if k.held && state.AllHold() && slices.ContainsFunc(k.members, func(m *member) bool { return m.confirmed }) {
		return k.maintain(ctx, routes, state)
	}
	if k.held {
		if k.suspendRoutes(); state.Type != 0 {
			return 0, k.reservedBy(k.others(state))
		}
		k.log.Warn("the target no longer has the volume's reservation")
	}
	return k.pursue(ctx, via, state)
}

// cannotWait reports whether an incoming volume must take over before any write: if its attach cannot read otherwise,
// or if an earlier process began to, and ended before that was stored.
func (k *keeper) cannotWait(via *route, state reservation.State) bool {
	return k.hasty && !state.Allows(via.session.hostID, true) ||
		slices.ContainsFunc(state.Registrants, func(r nvme.Registrant) bool { return k.current.has(r) && epochOf(r) == k.epoch })
}

func (k *keeper) liveRoutes() []*route {
	return slices.DeleteFunc(slices.Clone(*k.volume.routes.Load()), func(r *route) bool { return !r.state().usable() || r.session.err() != nil })
}

func (k *keeper) memberOf(r *route) *member {
	at := slices.IndexFunc(k.members, func(m *member) bool { return m.session == r.session })
	if at < 0 {
		at, k.members = len(k.members), append(k.members, &member{session: r.session, key: keyOf(k.epoch, r.session.hostID)})
	}
	r.writer.Store(&k.members[at].writer)
	return k.members[at]
}

// others returns the registrants that are not this keeper's.
func (k *keeper) others(state reservation.State) []nvme.Registrant {
	return slices.DeleteFunc(slices.Clone(state.Registrants), func(r nvme.Registrant) bool { return k.memberFor(r) != nil })
}

func (k *keeper) memberFor(r nvme.Registrant) *member {
	if at := slices.IndexFunc(k.members, func(m *member) bool { return m.session.hostID == r.HostID }); at >= 0 {
		return k.members[at]
	}
	return nil
}

func (k *keeper) open(routes ...*route) {
	for _, r := range routes {
		if r.unconfirmed.Swap(0) != 0 {
			k.volume.fabric.wakePollers()
		}
	}
}

func (k *keeper) suspendRoutes() {
	k.held, k.serving = false, false
	for _, r := range *k.volume.routes.Load() {
		r.unconfirmed.Store(1)
	}
	for _, m := range k.members {
		m.chosen, m.confirmed, m.registeredAt = false, false, time.Time{}
	}
}

// pursue takes the next step towards a reservation that the card does not hold.
func (k *keeper) pursue(ctx context.Context, via *route, state reservation.State) (wait time.Duration, err error) {
	m, others := k.memberOf(via), k.others(state)
	var challenge time.Duration
	if !slices.ContainsFunc(k.members, func(m *member) bool { return m.chosen }) {
		if challenge, err = k.judge(state, others); err != nil {
			return 0, err
		}
	}
	if !m.in(state) {
		if challenge > 0 && state.Type != 0 && !m.registeredAt.IsZero() { // The holder is alive, and has said so.
			return 0, k.reservedBy(others)
		}
		return 0, via.register(ctx, m)
	}
	if m.registeredAt.IsZero() { // Its Register went unanswered, or was of an earlier reservation.
		m.registeredAt = time.Now()
	}
	if left := challenge - time.Since(m.registeredAt); left > 0 {
		return min(left, reportInterval), nil
	}
	return 0, k.seize(ctx, via, state)
}

// seize preempts every other registrant. Of two cards that try, one succeeds, since it unregisters the other.
func (k *keeper) seize(ctx context.Context, via *route, state reservation.State) (err error) {
	m, others := k.memberOf(via), k.others(state)
	strangers := slices.ContainsFunc(others, func(r nvme.Registrant) bool { return !k.current.has(r) || epochOf(r) != k.epoch })
	m.chosen, k.displaced = true, k.displaced || strangers && state.Type != 0
	dead := slices.DeleteFunc(slices.Clone(k.members), func(m *member) bool { return !m.dead() || !m.in(state) })
	preempt := func(key uint64) error {
		aborted, err := via.preempt(ctx, m, key)
		k.inDoubt = k.inDoubt || !aborted && !hasStatus(err, nvme.ReservationConflict)
		return err
	}
	if holder := state.Holder(); state.Type == 0 {
		err = via.acquire(ctx, m, reservation.Acquire, 0)
	} else if !state.AllHold() && holder != nil {
		err = preempt(holder.Key)
	}
	if err == nil {
		err = preempt(0) // Zero stands for all others.
	}
	if errors.Is(err, errCannotPreempt) && !strangers {
		err = nil // The card's own earlier writes wait for their timers.
	}
	if err != nil {
		return err
	}
	fenceTime := k.volume.Identity().FenceTime
	switch {
	case k.inDoubt && k.displaced:
		k.volume.holdFor(fenceTime)
	case !k.inDoubt && state.Type != 0:
		k.predecessor.end(&k.volume.fences)
		k.stopped(dead...)
	}
	if len(state.Registrants) > 1 || k.displaced {
		k.quietAt = time.Now().Add(fenceTime)
	}
	k.log.Info("holding the volume's reservation", zap.Int("preempted", len(others)), zap.Bool("aborted", !k.inDoubt))
	m.confirmed, k.held, k.kind, k.stored, k.displaced, k.inDoubt = true, true, resuming, k.current, false, false
	k.claim, k.serving = Claim{Epoch: k.epoch, Generation: k.volume.spec.Exclusive.Generation}, true
	k.open(via)
	return nil
}

// maintain makes the card's live sessions the registrants of a reservation that it holds.
func (k *keeper) maintain(ctx context.Context, routes []*route, state reservation.State) (wait time.Duration, err error) {
	var confirmed, missing []*route
	for _, r := range routes {
		if m := k.memberOf(r); m.in(state) {
			m.confirmed, confirmed = true, append(confirmed, r)
		} else {
			r.unconfirmed.Store(1)
			missing = append(missing, r)
		}
	}
	k.open(confirmed...)
	k.members = slices.DeleteFunc(k.members, func(m *member) bool {
		gone := m.dead() && !m.in(state)
		if gone {
			m.shutOut.Store(true)
		}
		return gone
	})
	if len(confirmed) > 0 {
		via := confirmed[k.failures%len(confirmed)]
		if k.releasing.Load() {
			k.final = true
			return 0, via.resign(ctx, k.memberOf(via))
		}
		err = k.evict(ctx, via, state)
	}
	for _, r := range missing {
		err = cmp.Or(err, r.register(ctx, k.memberOf(r)))
	}
	if len(missing) > 0 {
		return 0, err
	}
	return reportInterval, err
}

// evict preempts the card's dead sessions, and every stranger.
func (k *keeper) evict(ctx context.Context, via *route, state reservation.State) error {
	for _, r := range state.Registrants {
		victim := k.memberFor(r)
		if victim != nil && (!victim.dead() || victim.shutOut.Load()) {
			continue
		}
		aborted, err := via.preempt(ctx, k.memberOf(via), r.Key)
		if err != nil && !errors.Is(err, errCannotPreempt) {
			return err
		}
		if victim != nil {
			victim.shutOut.Store(true) // If the target cannot preempt, the timer is all that there is.
			k.quietAt = time.Now().Add(victim.session.fenceTime)
			if aborted {
				k.stopped(victim)
			}
		}
	}
	return nil
}

// stopped lifts the write fences of sessions whose writes the target has ended.
func (k *keeper) stopped(members ...*member) {
	for _, m := range members {
		m.aborted.Store(true)
	}
	for _, g := range k.volume.fabric.pollGroups {
		g.poller.Post(g.liftAborted)
	}
}

// lose ends the claim for good.
func (k *keeper) lose(ctx context.Context, cause error) {
	k.suspendRoutes()
	if k.claim.Epoch != 0 {
		k.log.Error("the volume is lost, and its I/O fails until it is detached", zap.Error(cause))
		cause = fmt.Errorf("%w; detach it here", cause)
		k.claim.Lost, k.problem = cause.Error(), cause
		k.volume.fences.timersSuffice.Store(true)
		k.show()
	}
	for _, r := range k.liveRoutes() {
		if r.writer.Load() != nil {
			_ = r.unregister(ctx, k.memberOf(r)) // Most are not registered, and the holder preempts any that stays.
		}
	}
	k.final, k.problem = true, cause
}
