package npi

import "testing"

func TestBudgetLeavesEachQueueAShare(t *testing.T) {
	const limit, queues, depth = 16384, 128, 1023
	b := NewBudget(limit)
	b.queues.Store(queues)
	for queue := range queues {
		got := min(b.allowance(0), depth)
		b.used.Add(int64(got))
		if got < leastCommands || queue == 0 && got != depth || queue == queues/2 && got != limit/queues {
			t.Errorf("queue %d may fetch %d commands", queue, got)
		}
	}
	if used := b.used.Load(); used > limit+queues*leastCommands {
		t.Errorf("%d commands were fetched", used)
	}
}
