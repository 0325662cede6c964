package bdev

// Queue is a line of waiting requests. It never allocates, and a request is in at most one.
type Queue struct{ head, tail *Request }

// Front returns the request that has waited longest, or nil.
func (q *Queue) Front() *Request { return q.head }

// Push adds r at the back.
func (q *Queue) Push(r *Request) {
	if r.queue != nil {
		panic("bdev: request is already waiting")
	}
	r.queue, r.prev = q, q.tail
	if q.tail == nil {
		q.head = r
	} else {
		q.tail.next = r
	}
	q.tail = r
}

// Remove takes r out, and reports whether it was in this queue.
func (q *Queue) Remove(r *Request) bool {
	if r.queue != q {
		return false
	}
	if r.prev == nil {
		q.head = r.next
	} else {
		r.prev.next = r.next
	}
	if r.next == nil {
		q.tail = r.prev
	} else {
		r.next.prev = r.prev
	}
	r.queue, r.next, r.prev = nil, nil, nil
	return true
}
