package bdev

import (
	"github.com/npid-project/npid/internal/invariants"
	"github.com/npid-project/npid/internal/list"
)

// Queue holds waiting requests. It never allocates, and a request is in at most one.
type Queue struct{ requests list.List[Request] }

// Front returns the request that has waited longest, or nil.
func (q *Queue) Front() *Request { return q.requests.Front() }

// Push adds r at the back.
func (q *Queue) Push(r *Request) { q.requests.Push(&r.queued, r) }

// Remove takes r out, and reports whether it was in this queue.
func (q *Queue) Remove(r *Request) bool { return q.requests.Remove(&r.queued) }

func (q *Queue) mustBeEmpty() {
	if invariants.Enabled && q.Front() != nil {
		panic("bdev: channel closed with requests in it")
	}
}
