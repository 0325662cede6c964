package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/poller"
)

const (
	// zeroCopyMinBytes is the smallest batch whose copy costs more than the second system call that avoids it.
	zeroCopyMinBytes = 32 << 10
	// zeroCopyBufferBytes takes three of the largest PDUs.
	zeroCopyBufferBytes = 3*maxTransferBytes + 4<<10
	// zeroCopyIdleTime is the least time for which a queue keeps its zero-copy buffers after a large batch.
	zeroCopyIdleTime = time.Second
)

// zeroCopy is a queue's state while it sends large batches without a copy.
//
// Bytes that are sent this way are pinned: the kernel may read them until the target has received them. So a
// buffer is reused only after every command in it has succeeded, and only by this queue, so that no target can see
// another's data. If a command fails, the buffer is poisoned: it is unmapped, and the kernel keeps the old pages.
type zeroCopy struct {
	pipe   *splicer // nil while the queue copies
	recent bool     // there was a large batch since the timer was set
	timer  *poller.Timer
	free   []*socketBuffer
}

// useZeroCopy reports whether a large batch can be sent without a copy. It makes the pipe if there is none.
func (q *Queue) useZeroCopy() bool {
	z := &q.zeroCopy
	z.recent = true
	if socket, ok := q.socket.(*kernelSocket); ok && !z.timer.IsSet() {
		z.pipe, _ = newSplicer(socket.fd) // On failure the queue copies, and tries again after the timer.
		z.timer.Reset(zeroCopyIdleTime)
	}
	return z.pipe != nil
}

// checkZeroCopyIdle frees the pipe and the buffers of a queue that has stopped sending large batches.
func (q *Queue) checkZeroCopyIdle() {
	if z := &q.zeroCopy; z.recent && z.pipe != nil {
		z.recent = false
		z.timer.Reset(zeroCopyIdleTime)
		return
	}
	q.stopZeroCopy()
	if q.out.pdus.Len() == 0 {
		q.releaseOutput()
	}
}

func (q *Queue) stopZeroCopy() {
	z := &q.zeroCopy
	if z.pipe != nil {
		z.pipe.close()
	}
	z.timer.Stop()
	for _, b := range z.free {
		q.unmap(b)
	}
	z.pipe, z.free = nil, nil
}

// takeZeroCopyBuffer returns a buffer with one user, or nil if the queue must copy.
func (q *Queue) takeZeroCopyBuffer() *socketBuffer {
	z := &q.zeroCopy
	if z.pipe == nil {
		return nil
	}
	if len(z.free) > 0 {
		b := reuse(&z.free)
		b.users = 1
		return b
	}
	if !q.pool.Reserve(zeroCopyBufferBytes) {
		return nil
	}
	bytes, err := unix.Mmap(-1, 0, zeroCopyBufferBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		q.pool.Unreserve(zeroCopyBufferBytes)
		return nil
	}
	return &socketBuffer{bytes: bytes, users: 1, pinnable: true}
}

func (q *Queue) putZeroCopyBuffer(b *socketBuffer) {
	if z := &q.zeroCopy; z.pipe != nil && !b.poisoned {
		z.free = append(z.free, b)
	} else {
		q.unmap(b)
	}
}

func (q *Queue) unmap(b *socketBuffer) {
	_ = unix.Munmap(b.bytes) // It cannot fail for a whole mapping.
	b.bytes = nil
	q.pool.Unreserve(zeroCopyBufferBytes)
}

// releasePinned frees a command's pinned PDUs. If it did not succeed, the target may not have read them yet, so
// their buffers are poisoned.
func (q *Queue) releasePinned(s *slot, succeeded bool) {
	for p := s.pinned.Pop(); p != nil; p = s.pinned.Pop() {
		p.buffer.poisoned = p.buffer.poisoned || !succeeded
		q.freePDU(p)
	}
}
