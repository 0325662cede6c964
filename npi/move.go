package npi

import (
	"slices"
	"sync/atomic"

	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// place chooses a new queue's poller. Loads being alike, I/O queues are dealt out
// from the home poller on, so that a host with few needs no other.
func (f *Function) place(cq *completionQueue) {
	if config := &f.config; cq.id == 0 {
		cq.placement = balance.Fixed(config.Home)
	} else {
		var siblings []*poller.Poller
		for _, other := range f.cqs[1:] {
			if other != nil {
				siblings = append(siblings, other.placement.Poller())
			}
		}
		turn := max(slices.Index(config.Pollers, config.Home), 0) + int(cq.id) - 1
		cq.placement = config.Balancer.Place(config.Pollers, turn, siblings, (*mover)(cq))
	}
	cq.bind(cq.placement.Poller())
}

func (cq *completionQueue) bind(p *poller.Poller) {
	cq.poller, cq.timer = p, p.NewTimer(cq.pollAsleep)
	cq.task.Store(p.NewTask(cq.pollAwake, cq.parkUnlessPosting))
}

// movableTask is a queue's task on its present poller. Other pollers kick it while a move replaces it.
type movableTask struct{ atomic.Pointer[poller.Task] }

func (t *movableTask) Activate() { t.Load().Activate() }
func (t *movableTask) Kick()     { t.Load().Kick() }
func (t *movableTask) Remove()   { t.Load().Remove() }

// countWork tells the balancer of commands that were posted.
func (cq *completionQueue) countWork(posted []*request) {
	if cq.function.config.Balancer == nil {
		return
	}
	for _, r := range posted {
		bytes := 0
		for _, e := range r.extents {
			bytes += e.Length
		}
		cq.placement.Count(bytes)
	}
}

// mover moves a completion queue, with its submission queues. The state block
// does not say where a queue runs, so a successor sees nothing of a move.
type mover completionQueue

func (m *mover) Hold() { m.adminBusy = true }

func (m *mover) Quiet() bool {
	cq := (*completionQueue)(m)
	return cq.mode == modeServing && cq.inFlight() == 0 && len(cq.waiters) == 0 && !cq.flushJob.IsDeferred()
}

// Leave may lose a wake-up to the old task, but Resume looks at the doorbells after that.
func (m *mover) Leave(to *poller.Poller) {
	m.task.Remove()
	m.timer.Stop()
	(*completionQueue)(m).bind(to)
	for _, sq := range m.sqs {
		sq.queue.MoveTo(to)
	}
}

func (m *mover) Resume() {
	m.adminBusy = false
	m.task.Activate()
}
