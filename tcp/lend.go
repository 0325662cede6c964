package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/poller"
)

const (
	// lendBytes is the smallest batch for which the copy costs more than a second system call.
	lendBytes = 32 << 10
	// lendableBytes takes three of the largest PDUs.
	lendableBytes = 3*maxTransferBytes + 4<<10
	// lendingLingers is how long a queue keeps its lendable buffers after its last large batch, at least.
	lendingLingers = time.Second
)

// lending is a queue's state while it sends large batches without a copy.
//
// The kernel reads lent bytes whenever it likes, until the target has them. So
// a buffer is written again only after every command in it has succeeded, and
// only by this queue, whose target could see nothing there that is not meant
// for it. In any other case it is unmapped, and the kernel keeps the old pages.
type lending struct {
	pipe   *splicer // nil unless the queue lends
	recent bool     // there was a large batch since the timer was set
	timer  *poller.Timer
	free   []*buffer
}

// lendsNext reports whether a large batch can be lent, and prepares to if that is new.
func (q *Queue) lendsNext() bool {
	l := &q.lending
	l.recent = true
	if socket, ok := q.socket.(*kernelSocket); ok && !l.timer.IsSet() {
		l.pipe, _ = newSplicer(socket.fd) // Copying always works. The timer paces the attempts.
		l.timer.Reset(lendingLingers)
	}
	return l.pipe != nil
}

// reviewLending lets an idle queue hold no memory.
func (q *Queue) reviewLending() {
	if l := &q.lending; l.recent && l.pipe != nil {
		l.recent = false
		l.timer.Reset(lendingLingers)
		return
	}
	q.stopLending()
	if q.out.head == nil {
		q.releaseOutput()
	}
}

func (q *Queue) stopLending() {
	l := &q.lending
	if l.pipe != nil {
		l.pipe.close()
	}
	l.timer.Stop()
	for _, b := range l.free {
		q.unmap(b)
	}
	l.pipe, l.free = nil, nil
}

// takeLendable returns a buffer with one user, or nil if the queue must copy.
func (q *Queue) takeLendable() *buffer {
	l := &q.lending
	if l.pipe == nil {
		return nil
	}
	if len(l.free) > 0 {
		b := reuse(&l.free)
		b.users = 1
		return b
	}
	if !q.pool.Reserve(lendableBytes) {
		return nil
	}
	bytes, err := unix.Mmap(-1, 0, lendableBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		q.pool.Unreserve(lendableBytes)
		return nil
	}
	return &buffer{bytes: bytes, users: 1, lendable: true}
}

func (q *Queue) putLendable(b *buffer) {
	if l := &q.lending; l.pipe != nil && !b.spoiled {
		l.free = append(l.free, b)
	} else {
		q.unmap(b)
	}
}

func (q *Queue) unmap(b *buffer) {
	_ = unix.Munmap(b.bytes) // It cannot fail for a whole mapping.
	b.bytes = nil
	q.pool.Unreserve(lendableBytes)
}

// recall frees the PDUs that a command has lent. Unless it succeeded, the target may have yet to read them.
func (q *Queue) recall(s *slot, succeeded bool) {
	for p := s.lent; p != nil; p = p.next {
		p.buffer.spoiled = p.buffer.spoiled || !succeeded
		q.freePiece(p)
	}
	s.lent = nil
}
