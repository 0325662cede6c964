package remote

import (
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/invariants"
)

// These checks catch our own bugs. Without the build tag "invariants" they compile to nothing.

func (t *task) checkInUse() {
	if invariants.Enabled && t.channel == nil {
		panic("remote: task used after release")
	}
}

// checkPending requires a request that has not completed.
func (t *task) checkPending() {
	if invariants.Enabled {
		t.checkInUse()
		if t.request == nil {
			panic("remote: request completed twice")
		}
	}
}

// checkInFlight requires a command that has been submitted, and has not completed.
func (t *task) checkInFlight() {
	if invariants.Enabled {
		t.checkInUse()
		if t.route == nil {
			panic("remote: command completed twice")
		}
	}
}

// checkIdle runs before t is released.
func (t *task) checkIdle() {
	if invariants.Enabled {
		t.checkInUse()
		if t.request != nil || t.route != nil || t.node.Linked() {
			panic("remote: task released while its request or command is in flight")
		}
	}
}

// checkNotSubmitted runs before r gets a task. A second task would complete it a second time.
func (c *channel) checkNotSubmitted(r *bdev.Request) {
	if invariants.Enabled {
		for t := c.tasks.Front(); t != nil; t = t.node.Next() {
			if t.request == r {
				panic("remote: request submitted twice")
			}
		}
	}
}
