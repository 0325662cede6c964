package remote

import (
	"slices"

	"github.com/npid-project/npid/tcp"
)

// A Flush covers only the commands that its own controller has completed (NVMe 1.4, 6.8). So if a session has
// further controllers, a flush of a route becomes one for each controller that has the volume's unflushed writes.

// fewQueues is a grant below which a session may well need further controllers.
const fewQueues = queuesWanted / 2

// flushPoint is a controller, and a poller that has a queue on it.
type flushPoint struct {
	controllerID uint16
	poller       int
}

// noteQueue must come before the queue takes I/O. One goroutine at a time calls it.
func (s *session) noteQueue(on *tcp.Controller, poller int) {
	points := []flushPoint{{s.controller.Info().ID, 0}}
	if known := s.flushPoints.Load(); known != nil {
		points = *known
	}
	if id := on.Info().ID; indexOfController(points, id) < 0 {
		s.flushPoints.Store(new(append(slices.Clip(points), flushPoint{id, poller})))
	}
}

func indexOfController(points []flushPoint, id uint16) int {
	return slices.IndexFunc(points, func(p flushPoint) bool { return p.controllerID == id })
}

// cacheAt tracks the route's writes on one of its session's flush points. Each is allocated once.
func (r *route) cacheAt(index int) *dirtyTracker {
	for {
		known := r.controllerCaches.Load()
		if known != nil && index < len(*known) {
			return (*known)[index]
		}
		next := new(dirtyTracker)
		if known == nil {
			next.epoch.Store(inheritedEpoch) // Nothing was tracked while the first controller was alone.
			r.controllerCaches.CompareAndSwap(nil, &[]*dirtyTracker{next})
		} else {
			r.controllerCaches.CompareAndSwap(known, new(append(slices.Clip(*known), next)))
		}
	}
}

// noteWrite must come before the write completes.
func (r *route) noteWrite(command *tcp.Command) {
	if points := r.session.flushPoints.Load(); points != nil && r.session.writeCache {
		r.cacheAt(indexOfController(*points, command.ControllerID)).wrote()
	}
}

// flushTour stands in for one Flush. It visits the controllers in turn, each on a poller that has a queue there.
type flushTour struct {
	home    *pollGroup
	route   *route
	asked   *tcp.Command
	points  []flushPoint
	at      int
	epoch   uint64
	command tcp.Command
	result  tcp.Result

	submit, comeHome func()
}

func newFlushTour() *flushTour {
	t := new(flushTour)
	t.command.Done, t.command.Pinned = t.commandDone, true
	t.submit = func() { t.route.shares[t.points[t.at].poller].Submit(&t.command) }
	t.comeHome = func() {
		asked, result := t.asked, t.result
		t.route, t.asked = nil, nil
		t.home.freeTours.put(t)
		asked.Done(result)
	}
	return t
}

// startTour reports false if the flush can go to any controller, since none has unflushed writes.
func (c *channel) startTour(to *route, points []flushPoint, flush *tcp.Command) bool {
	t := c.pollGroup.freeTours.take(newFlushTour)
	t.home, t.route, t.asked, t.points, t.at = c.pollGroup, to, flush, points, -1
	if !t.findNext() {
		t.route, t.asked = nil, nil
		c.pollGroup.freeTours.put(t)
		return false
	}
	flush.Sent, t.command.NVMe = c.now(), flush.NVMe
	t.visit()
	return true
}

func (t *flushTour) findNext() bool {
	for t.at++; t.at < len(t.points); t.at++ {
		if t.route.cacheAt(t.at).dirty() {
			return true
		}
	}
	return false
}

func (t *flushTour) visit() {
	point := t.points[t.at]
	t.epoch, t.command.ControllerID = t.route.cacheAt(t.at).beginFlush(), point.controllerID
	t.route.session.path.fabric.pollGroups[point.poller].poller.Post(t.submit)
}

func (t *flushTour) commandDone(result tcp.Result) {
	if t.result = result; succeeded(result) {
		if t.route.cacheAt(t.at).endFlush(t.epoch); t.findNext() {
			t.visit()
			return
		}
	}
	t.home.poller.Post(t.comeHome)
}
