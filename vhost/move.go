package vhost

import "github.com/npid-project/npid/poller"

// place chooses a new queue's poller.
func (s *session) place(q *queue) {
	var siblings []*poller.Poller
	for _, other := range s.queues() {
		siblings = append(siblings, other.placement.Poller())
	}
	config := &s.device.config
	q.placement = config.Balancer.Place(config.Pollers, q.index, siblings, (*mover)(q))
	q.bind(q.placement.Poller())
}

func (q *queue) bind(p *poller.Poller) {
	q.poller, q.task, q.retry = p, p.NewTask(q.poll, q.park), p.NewTimer(q.retryWaiting)
}

// mover moves a queue between pollers. Nothing that is stored says where a queue runs.
type mover queue

func (m *mover) Hold() { m.held = true }

func (m *mover) Quiet() bool {
	return m.shownInFlight.Load() == 0 && len(m.waiters) == 0 && !m.flushJob.IsDeferred()
}

func (m *mover) Leave(to *poller.Poller) {
	q := (*queue)(m)
	q.task.Remove()
	q.retry.Stop()
	q.stopWatching()
	q.bind(to)
	q.arriving = true
}

// Resume looks at the ring, since a kick may have come while no poller watched for it.
func (m *mover) Resume() {
	q := (*queue)(m)
	if q.arriving {
		q.openChannel()
		if err := q.watchKicks(); err != nil && q.kick >= 0 {
			q.fail(err)
		}
	}
	q.held, q.arriving = false, false
	q.task.Activate()
}
