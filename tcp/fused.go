package tcp

import "github.com/npid-project/npid/nvme"

// A fused pair passes through a Share as its second command, which is admitted only where there is room for both.
// The two then join a queue's backlog together. Capsules leave in the order of the backlog, so none comes between
// them (NVMe 1.4, Fused Operations).

// companions is how many command ids c needs besides its own.
func (c *Command) companions() int { return int(c.NVMe.Flags & nvme.FlagsFuseSecond >> 1) }

// abandonPair withdraws both commands or neither. The target would hold a first command until some other came.
func (q *Queue) abandonPair(second *Command) (withdrawn bool) {
	first := second.First
	if !q.backlog.Contains(&first.node) || !q.backlog.Contains(&second.node) {
		return false
	}
	q.Abandon(first)
	return q.Abandon(second)
}
