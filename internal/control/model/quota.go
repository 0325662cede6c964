package model

import "sync/atomic"

// quota counts devices or volumes against their limit, from before they are made.
type quota struct {
	what  string
	limit int
	used  atomic.Int64
}

func (q *quota) take() error {
	for {
		used := q.used.Load()
		if used >= int64(q.limit) {
			return Errorf(Exhausted, "the daemon has its limit of %d %s; remove one, or raise %[2]s.max", q.limit, q.what)
		}
		if q.used.CompareAndSwap(used, used+1) {
			return nil
		}
	}
}

func (q *quota) give() { q.used.Add(-1) }
