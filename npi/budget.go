package npi

import "sync/atomic"

const (
	// CommandBytes is about the memory that one fetched command takes in all layers, apart from its data.
	CommandBytes = 2560
	// leastCommands is how many commands a completion queue may have in flight when its budget is spent.
	leastCommands = 8
)

// Budget bounds the commands that the I/O queues of many functions fetch at once. The rest stay in their hosts'
// queues. Half of it goes to whichever queues ask first, and the other half only to those below an equal share. A
// queue keeps what it has had until it is deleted.
type Budget struct {
	limit        int64
	used, queues atomic.Int64
}

// NewBudget returns a budget of so many commands.
func NewBudget(commands int) *Budget { return &Budget{limit: int64(commands)} }

// allowance is how many more requests a queue may make, if it has made so many.
func (b *Budget) allowance(made int) int {
	used, has := b.used.Load(), int64(made)
	return int(max(0, leastCommands-has, b.limit/2-used, min(b.limit/max(b.queues.Load(), 1)-has, b.limit-used)))
}

// charge counts a change in the number of queues, or of requests. Admin queues are small, and exempt.
func (cq *completionQueue) charge(queues, requests int) {
	if b := cq.function.config.Budget; b != nil && cq.id != 0 {
		b.queues.Add(int64(queues))
		b.used.Add(int64(requests))
	}
}

// withinBudget cuts room, a number of commands to fetch, to what the queue has or may make requests for.
func (cq *completionQueue) withinBudget(room int) int {
	if b := cq.function.config.Budget; b != nil && cq.id != 0 && room > len(cq.free) {
		return min(room, len(cq.free)+b.allowance(len(cq.requests)))
	}
	return room
}
