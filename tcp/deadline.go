package tcp

import "fmt"

// Only the oldest command is timed, from when it becomes the oldest. So a target that works slowly through a
// backlog keeps its connection, and one that never completes a command loses it.

func (q *Queue) startDeadline(s *slot) {
	if s.older = q.newest; s.older == nil {
		q.setOldest(s)
	} else {
		s.older.newer = s
	}
	q.newest = s
	if !q.timer.IsSet() {
		q.timer.Reset(q.timeout)
	}
}

func (q *Queue) stopDeadline(s *slot) {
	if s.older == nil {
		q.setOldest(s.newer)
	} else {
		s.older.newer = s.newer
	}
	if s.newer == nil {
		q.newest = s.older
	} else {
		s.newer.older = s.older
	}
}

func (q *Queue) setOldest(s *slot) { q.oldest, q.deadline = s, q.poller.Now()+q.timeout }

// checkDeadline ends the connection if a command is overdue. Nothing else can free its id, since the target may
// yet answer.
func (q *Queue) checkDeadline() {
	switch left := q.deadline - q.poller.Now(); {
	case q.oldest == nil:
	case left > 0:
		q.timer.Reset(left)
	default:
		q.fail(fmt.Errorf("%w: an I/O command took over %v", ErrTimeout, q.timeout))
	}
}
