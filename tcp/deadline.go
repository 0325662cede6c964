package tcp

import "fmt"

// Only the oldest command is timed, from when it becomes the oldest. So a target that works slowly through a
// backlog keeps its connection, and one that never completes a command loses it.

func (q *Queue) startDeadline(s *slot) {
	if q.inUse.Len() == 0 {
		q.deadline = q.poller.Now() + q.timeout
	}
	q.inUse.Push(&s.node, s)
	if !q.timer.IsSet() {
		q.timer.Reset(q.timeout)
	}
}

func (q *Queue) stopDeadline(s *slot) {
	if q.inUse.Front() == s {
		q.deadline = q.poller.Now() + q.timeout
	}
	q.inUse.Remove(&s.node)
}

// checkDeadline ends the connection if a command is overdue. Nothing else can free its id, since the target may
// yet answer.
func (q *Queue) checkDeadline() {
	switch left := q.deadline - q.poller.Now(); {
	case q.inUse.Len() == 0:
	case left > 0:
		q.timer.Reset(left)
	default:
		q.fail(fmt.Errorf("%w: an I/O command took over %v", ErrTimeout, q.timeout))
	}
}
