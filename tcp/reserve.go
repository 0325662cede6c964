package tcp

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/tcp/internal/psktls"
)

// Each connection has a reserve in its poller's pool. With it alone, the connection still sends and receives, in
// small pieces. So connections to slow targets can fill the pool and stop no other.
const (
	reserveSendBytes    = 16 << 10
	reserveReceiveBytes = 8 << 10
	reserveBlocks       = 2
	reserveBytes        = reserveSendBytes + reserveReceiveBytes + reserveBlocks*accel.MaxBlockBytes

	// reserveDataBytes is the most data in a PDU that is sent from the reserve. It is whole cipher blocks.
	reserveDataBytes = reserveSendBytes - accel.MaxBlockBytes
)

type reserve struct {
	allotment     *accel.Allotment
	send, receive socketBuffer
	blocks        int // in use
}

func (q *Queue) openReserve() {
	tlsBytes := 0
	if _, ok := q.socket.(*tlsSocket); ok {
		tlsBytes = psktls.StreamBytes
	}
	q.reserve.allotment = q.pool.Allot(reserveBytes, tlsBytes)
}

func (q *Queue) closeReserve() {
	if q.reserve.allotment != nil {
		q.reserve.allotment.Close()
	}
}

// takeReserved gives b, one of the reserve's two buffers, a user. It returns nil if b has any.
func (q *Queue) takeReserved(b *socketBuffer, size int) *socketBuffer {
	if b.users > 0 {
		return nil
	}
	*b = socketBuffer{bytes: q.reserve.allotment.Get(size), users: 1, input: b == &q.reserve.receive, reserved: true}
	return b
}

// block holds a cipher block that arrives in parts.
type block struct {
	bytes    []byte
	reserved bool
}

// takeBlock returns a block with no bytes if there is no room.
func (q *Queue) takeBlock() block {
	if bytes := q.pool.Get(accel.MaxBlockBytes); bytes != nil || q.reserve.blocks == reserveBlocks {
		return block{bytes: bytes}
	}
	q.reserve.blocks++
	return block{q.reserve.allotment.Get(accel.MaxBlockBytes), true}
}

func (q *Queue) freeBlock(b *block) {
	switch {
	case b.bytes == nil:
		return
	case b.reserved:
		q.reserve.blocks--
		q.reserve.allotment.Put(b.bytes)
	default:
		q.pool.Put(b.bytes)
	}
	*b = block{}
}

// freeSlotMemory gives back what a command holds, once the driver is done with it.
func (q *Queue) freeSlotMemory(s *slot) {
	if s.bounceBuffer != nil {
		q.pool.Put(s.bounceBuffer)
		s.bounceBuffer = nil
	}
	q.freeBlock(&s.partialBlock)
}
