package bdev

import "github.com/npid-project/npid/accel"

// smallBufferBytes is whole blocks of any size.
const smallBufferBytes = 4 * accel.MaxBlockBytes

// buffers gives a channel's Compares, or its offloads, the memory that they read into.
//
// A slow target or a limiter can hold such a buffer for long, so they come only from the pool's first half. Beyond
// that a channel works in small steps, in one buffer of its own. So no number of stalled disks stops another.
type buffers struct {
	inUse int
	small []byte // made at the first need
}

// first is for when none is in use. It may give fewer blocks than were asked for, except that what the disk keeps
// atomic is not split. That may use the pool's third quarter too, and is all that can get nil.
func (b *buffers) first(c *DiskChannel, blocks uint32, atomic bool) []byte {
	pool, size := c.poller.Accel().Pool(), int(blocks)<<c.disk.blockShift
	whole := atomic && size > smallBufferBytes
	// This also leaves the device below enough to fill the buffer.
	if pool.Has(2*MaxTransferBytes) && (pool.HasPlenty(size) || whole && pool.HasSpare(size)) {
		b.inUse++
		return pool.Get(size)
	}
	if whole {
		return nil
	}
	if b.small == nil {
		b.small = make([]byte, smallBufferBytes)
	}
	b.inUse++
	return b.small[:min(size, smallBufferBytes)]
}

// further only adds speed, so it is for a pool that is about three quarters free. Otherwise it returns nil.
func (b *buffers) further(c *DiskChannel, blocks uint32) []byte {
	pool, size := c.poller.Accel().Pool(), int(blocks)<<c.disk.blockShift
	if !pool.Has(2*MaxTransferBytes) || !pool.HasSpare(size+pool.Stats().LimitBytes/2) {
		return nil
	}
	b.inUse++
	return pool.Get(size)
}

func (b *buffers) put(c *DiskChannel, buffer []byte) {
	if b.inUse--; b.small == nil || &buffer[0] != &b.small[0] {
		c.poller.Accel().Pool().Put(buffer)
	}
}

func (c *DiskChannel) isAtomic(blocks uint32) bool {
	return blocks <= c.disk.info.Load().Geometry.AtomicWrite
}
