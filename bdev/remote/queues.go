package remote

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/tcp"
)

const (
	// queuesWanted is how many I/O queues a controller is asked for. Most are never connected.
	queuesWanted = 128
	// growRetryInterval is the wait after a target has refused a further queue. It doubles with each refusal in a row.
	growRetryInterval        = 5 * time.Second
	longestGrowRetryInterval = 5 * time.Minute

	// replacePause is how long I/O may be paused for the writes in flight to end, before a reconnect that can wait.
	replacePause         = 50 * time.Millisecond
	replaceRetryInterval = time.Second
	// urgentReplacePause replaces replacePause if the target takes no more commands. Writes are cut off after it.
	urgentReplacePause = 10 * time.Second
)

// queueSource hands out a session's queue ids. If the target allows a controller too few, the rest come from
// further controllers, which live and die with the first.
type queueSource struct {
	session *session
	place   queuePlace // the last that was given
}

type queuePlace struct {
	controller *tcp.Controller
	qid        uint16
}

func (qs *queueSource) next(ctx context.Context) (queuePlace, error) {
	last := qs.place.controller
	// A further controller that has no queue yet can end without ending the session.
	if int(qs.place.qid) == last.Info().Queues || qs.place.qid == 0 && last != qs.session.controller && last.Err() != nil {
		c, err := qs.session.connectExtra(ctx)
		if err != nil {
			return queuePlace{}, err
		}
		qs.place = queuePlace{controller: c}
	}
	qs.place.qid++
	return qs.place, nil
}

// giveBack has the last id given again, since its queue could not be connected.
func (qs *queueSource) giveBack() { qs.place.qid-- }

func (s *session) connectExtra(ctx context.Context) (*tcp.Controller, error) {
	c, err := s.path.connectForIO(ctx, s.hostID, queuesWanted, 0)
	if err != nil {
		return nil, err
	}
	// Routes and write fences rest on what the first controller said, and another target may have the address by now.
	if info := c.Info(); info.Identify.SN != s.controller.Info().Identify.SN || info.MaxTransferBytes < s.controller.Info().MaxTransferBytes ||
		info.QueueDepth != s.controller.Info().QueueDepth || s.path.settings.fenceTime(info) > s.fenceTime {
		shutDown(ctx, c)
		c.Close()
		return nil, errors.New("a further controller has another serial number or other limits than the first")
	}
	extras := append([]*tcp.Controller{c}, *s.extras.Load()...)
	s.extras.Store(&extras)
	if err := s.err(); err != nil { // fail may have missed it.
		c.Close()
		return nil, err
	}
	return c, nil
}

// connectQueues gives every poller its first queue.
func (s *session) connectQueues(ctx context.Context) (err error) {
	f := s.path.fabric
	source := &queueSource{s, queuePlace{controller: s.controller}}
	places := make([]queuePlace, len(f.pollGroups))
	for i := range places {
		if places[i], err = source.next(ctx); err != nil {
			return err
		}
		s.noteQueue(places[i].controller, i)
	}
	queues := make([]*tcp.Queue, len(places))
	err = inParallel(len(places), func(i int) (err error) {
		queues[i], err = places[i].controller.ConnectQueue(ctx, places[i].qid, f.pollGroups[i].poller)
		return err
	})
	if err != nil {
		return err
	}
	// A group has one request to grow at a time, so no poller blocks on this channel.
	groups, grow, replace := make([]*tcp.Group, len(queues)), make(chan int, len(queues)), &replacement{asked: newSignal()}
	// This also makes sure that each poller has started its queue before it can see a route.
	err = s.onPollers(ctx, func(i int) {
		groups[i] = tcp.NewGroup(queues[i], tcp.GroupEvents{Failed: s.queueFailed, Grow: func() { grow <- i }, Replace: replace.ask})
		if s.writeCache && s.controller.Info().Queues < fewQueues {
			groups[i].KeepSpareID()
		}
	})
	if err != nil {
		return err
	}
	s.queues = groups
	f.running.Go(func() { s.addQueues(ctx, source, grow) })
	f.running.Go(func() { s.replaceWhenAsked(f.ctx, replace) })
	return nil
}

// addQueues connects a queue for each poller that asks. If the target refuses, I/O goes on with those that it has.
func (s *session) addQueues(ctx context.Context, source *queueSource, asked chan int) {
	for warned, wait := false, growRetryInterval; ; {
		select {
		case <-s.controller.Done():
			return
		case i := <-asked:
			err := s.addQueue(ctx, source, i)
			if err == nil {
				wait = growRetryInterval
				continue
			}
			if !warned && s.err() == nil && ctx.Err() == nil {
				warned = true
				s.path.log.Warn("cannot open another I/O connection, so slow volumes may delay others", zap.Error(err))
			}
			if asked <- i; !s.sleep(wait) {
				return
			}
			wait = min(2*wait, longestGrowRetryInterval)
		}
	}
}

func (s *session) addQueue(ctx context.Context, source *queueSource, index int) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() { // The next session must not find this one still connecting.
		select {
		case <-s.controller.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	place, err := source.next(ctx)
	if err != nil {
		return err
	}
	p := s.path.fabric.pollGroups[index].poller
	q, err := place.controller.ConnectQueue(ctx, place.qid, p)
	if err != nil {
		source.giveBack()
		return err
	}
	s.noteQueue(place.controller, index)
	p.Post(func() { s.queues[index].Add(q) })
	return nil
}

// sleep reports false if the session ends first.
func (s *session) sleep(span time.Duration) bool {
	select {
	case <-time.After(span):
		return true
	case <-s.controller.Done():
		return false
	}
}

// replacement is the pollers' request for a new association.
type replacement struct {
	asked  signal
	reason atomic.Pointer[error]
}

func (r *replacement) ask(reason error) {
	if r.reason.Load() == nil || isUrgent(reason) {
		r.reason.Store(&reason)
	}
	r.asked.raise()
}

func isUrgent(reason error) bool { return errors.Is(reason, tcp.ErrAuthentication) }

// replaceWhenAsked ends the session at a moment when no write is in flight, so that no other volume gets a write
// fence. The path then reconnects, and authenticates anew.
func (s *session) replaceWhenAsked(ctx context.Context, r *replacement) {
	for {
		select {
		case <-s.controller.Done():
			return
		case <-r.asked:
		}
		switch reason := *r.reason.Load(); {
		case isUrgent(reason):
			s.suspensions.Add(1)
			s.pauseUntilNoWrites(ctx, urgentReplacePause)
			s.fail(reason)
		case !s.anyGroup(ctx, (*tcp.Group).Withholding):
		case !s.anyGroup(ctx, func(g *tcp.Group) bool { return g.Writing(replacePause) }) && s.pauseUntilNoWrites(ctx, replacePause):
			s.fail(reason)
		default:
			_ = s.onPollers(ctx, func(i int) { s.queues[i].Pause(false) }) // It fails only if the fabric is closing.
			s.sleep(replaceRetryInterval)
			r.asked.raise()
		}
	}
}

// pauseUntilNoWrites stops new commands, and reports whether the writes in flight ended within limit.
func (s *session) pauseUntilNoWrites(ctx context.Context, limit time.Duration) bool {
	writing := func(g *tcp.Group) bool {
		g.Pause(true)
		return g.Writing(0)
	}
	for end := time.Now().Add(limit); s.anyGroup(ctx, writing); {
		if time.Now().After(end) || !s.sleep(drainPollPeriod) {
			return false
		}
	}
	return true
}

// anyGroup asks each poller about its queues. It reports true if ctx ends first.
func (s *session) anyGroup(ctx context.Context, ask func(*tcp.Group) bool) bool {
	answers := make([]bool, len(s.queues))
	return s.onPollers(ctx, func(i int) { answers[i] = ask(s.queues[i]) }) != nil || slices.Contains(answers, true)
}
