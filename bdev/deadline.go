package bdev

import (
	"time"

	"github.com/npid-project/npid/nvme"
)

// graceShare is the part of the timeout that a request still has when it leaves the limiters, however late that is.
const graceShare = 4

// deadline is when a request of io that leaves the limiters now must end, or zero. It counts from the fetch. The grace
// spares an IO that was merely throttled, or whose earlier requests were slow and succeeded.
func (io *IO) deadline() time.Duration {
	timeout := io.channel.disk.options.Timeout
	if timeout == 0 {
		return 0
	}
	return max(io.Fetched+timeout, io.channel.poller.Now()+timeout/graceShare)
}

// block keeps r waiting for the end of a quiesce, or for its deadline.
func (c *DiskChannel) block(r *Request) {
	c.blocked.Push(r)
	if r.Deadline != 0 && (!c.expiry.IsSet() || r.Deadline < c.expiresAt) {
		c.expiresAt = r.Deadline
		c.expiry.Reset(r.Deadline - c.poller.Now())
	}
}

// expireBlocked fails the blocked requests that are past their deadline, with a status that a host may retry.
func (c *DiskChannel) expireBlocked() {
	for left := c.blocked.requests.Len(); left > 0 && c.blocked.Front() != nil; left-- {
		if r := c.blocked.requests.Pop(); r.Deadline != 0 && r.Deadline <= c.poller.Now() {
			r.Done(nvme.NamespaceNotReady)
		} else {
			c.block(r)
		}
	}
}

// failOverdue follows the failure of io, which had a turn that the requests in waiting need too. If it timed out, so
// do those that are as old. Otherwise each would get its grace in turn, as if a limiter had delayed it.
func (io *IO) failOverdue(waiting *Queue) {
	now, timeout := io.channel.poller.Now(), io.channel.disk.options.Timeout
	if io.request.Deadline == 0 || io.request.Deadline > now {
		return
	}
	for r := waiting.Front(); r != nil && r.parent.Fetched+timeout <= now; r = waiting.Front() {
		waiting.Remove(r)
		r.Done(nvme.NamespaceNotReady)
	}
}
