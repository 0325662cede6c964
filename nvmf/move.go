package nvmf

import "github.com/npid-project/npid/poller"

// MoveTo gives a queue that has no command to p. Any goroutine may call it, if no other is using the queue.
func (q *Queue) MoveTo(p *poller.Poller) { q.group = q.controller.subsystem.groupOn(p) }
