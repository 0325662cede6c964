package tcptarget

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
)

// bufferBytes bounds one connection's data in flight outside capsules.
const bufferBytes = 4 << 20

// buffers is a connection's use of its poller's pool. It takes only what the pool can spare, since a device may
// need the rest to finish our commands. One buffer is set aside for it, so it never waits for another connection.
type buffers struct {
	reserve      *accel.Allotment // nil until the first command with data
	reserveInUse bool
	usedBytes    int
}

func (m *command) takeBuffer() bool {
	b, pool, size := &m.connection.buffers, m.connection.poller.Accel().Pool(), int(m.Command.SGL().Length)
	if b.reserve == nil {
		b.reserve = pool.Allot(bdev.MaxTransferBytes, 0)
	}
	switch {
	case b.usedBytes+size > bufferBytes:
		return false
	case !b.reserveInUse:
		m.buffer, m.allotted, b.reserveInUse = b.reserve.Get(size), true, true
	case pool.HasSpare(size) && pool.Has(size):
		m.buffer, m.allotted = pool.Get(size), false
	default:
		return false
	}
	b.usedBytes += cap(m.buffer)
	m.data = m.buffer
	return true
}

func (m *command) freeBuffer() {
	b := &m.connection.buffers
	switch {
	case m.buffer == nil:
		return
	case m.allotted:
		b.reserve.Put(m.buffer)
		b.reserveInUse = false
	default:
		m.connection.poller.Accel().Pool().Put(m.buffer)
	}
	b.usedBytes -= cap(m.buffer)
	m.buffer = nil
}

// closeBuffers gives everything back, once the connection is closed and none of its commands is executing.
func (c *connection) closeBuffers() {
	for _, m := range c.commands {
		m.freeBuffer()
	}
	if c.buffers.reserve != nil {
		c.buffers.reserve.Close()
	}
}
