package vhost

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/hostmem"
)

// The layout of a ring (virtio, Split Virtqueues).
const (
	descriptorBytes    = 16
	descriptorNext     = 1 << 0
	descriptorWrite    = 1 << 1
	descriptorIndirect = 1 << 2

	availableNoInterrupt = 1
	usedNoNotify         = 1

	ringHeaderBytes = 4 // flags and an index
	usedEntryBytes  = 8

	// maxChain bounds a walk, and the memory of a request. It is about twice what a driver is told it may use.
	maxChain = 256
)

func availableBytes(size int) int { return ringHeaderBytes + 2*size + 2 }
func usedBytes(size int) int      { return ringHeaderBytes + usedEntryBytes*size + 2 }

// ring is a split virtqueue in the guest's memory. Any access may fault. The zero value is one that is not mapped.
type ring struct {
	descriptors, available, used []byte
	mask                         uint16
}

func misalignment(b []byte, unit uintptr) uintptr {
	return uintptr(unsafe.Pointer(unsafe.SliceData(b))) % unit
}

func newRing(descriptors, available, used []byte) ring {
	if descriptors == nil || available == nil || used == nil || misalignment(available, 2) != 0 || misalignment(used, 4) != 0 {
		return ring{}
	}
	return ring{descriptors, available, used, uint16(len(descriptors)/descriptorBytes - 1)}
}

func (r *ring) mapped() bool { return r.used != nil }

// load16 is an atomic load. Go has none of 16 bits, and the word around them is in the same page.
//
//go:nocheckptr
func load16(b []byte) uint16 {
	skew := misalignment(b, 4)
	return uint16(atomic.LoadUint32((*uint32)(unsafe.Add(unsafe.Pointer(&b[0]), -int(skew)))) >> (8 * skew))
}

func (r *ring) availableFlags() uint16 { return load16(r.available) }
func (r *ring) availableIndex() uint16 { return load16(r.available[2:]) }
func (r *ring) usedEvent() uint16      { return load16(r.available[len(r.available)-2:]) }
func (r *ring) usedIndex() uint16      { return load16(r.used[2:]) }

func (r *ring) head(index uint16) uint16 {
	return le.Uint16(r.available[ringHeaderBytes+2*int(index&r.mask):])
}

// putUsed returns the entry's offset.
func (r *ring) putUsed(index, head uint16, written uint32) int {
	offset := ringHeaderBytes + usedEntryBytes*int(index&r.mask)
	le.PutUint64(r.used[offset:], uint64(head)|uint64(written)<<32)
	return offset
}

// publish is also a barrier between earlier stores and later atomic loads.
func (r *ring) publish(flags, index uint16) {
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&r.used[0])), uint32(flags)|uint32(index)<<16)
}

func (r *ring) setAvailableEvent(index uint16) { le.PutUint16(r.used[len(r.used)-2:], index) }

// The ways in which a chain stops its queue.
var (
	errChainIndex    = errors.New("a descriptor's index is past the end of its table")
	errChainLength   = errors.New("a descriptor chain loops, or is too long")
	errChainOrder    = errors.New("a readable descriptor follows a writable one")
	errChainAddress  = errors.New("a descriptor or a status byte is outside the guest's shared memory")
	errChainIndirect = errors.New("an indirect descriptor is nested, chained or of a bad length")
	errChainShort    = errors.New("a request has no room for its header or its status")
)

// chain is the buffers of one request: first those that the device reads, and then those that it writes.
type chain struct {
	extents               []accel.Extent
	readable              int // extents
	readBytes, writeBytes int
}

// walk reads each descriptor once (virtio, The Virtqueue Descriptor Table).
func (c *chain) walk(t *hostmem.Table, r *ring, head uint16) error {
	*c = chain{extents: c.extents[:0]}
	var table uint64
	index, entries, indirect := int(head), int(r.mask)+1, false
	for range maxChain {
		var d [descriptorBytes]byte
		switch {
		case index >= entries:
			return errChainIndex
		case !indirect:
			d = [descriptorBytes]byte(r.descriptors[index*descriptorBytes:])
		case !t.Read(d[:], table+uint64(index)*descriptorBytes):
			return errChainAddress
		}
		address, length, flags := le.Uint64(d[:]), int(le.Uint32(d[8:])), le.Uint16(d[12:])
		if address+uint64(length) < address {
			return errChainAddress
		}
		if flags&descriptorIndirect != 0 {
			if indirect || flags&descriptorNext != 0 || length%descriptorBytes != 0 {
				return errChainIndirect
			}
			table, index, entries, indirect = address, 0, length/descriptorBytes, true
			continue
		}
		if err := c.add(accel.Extent{Address: address, Length: length}, flags&descriptorWrite != 0); err != nil || flags&descriptorNext == 0 {
			return err
		}
		index = int(le.Uint16(d[14:]))
	}
	return errChainLength
}

func (c *chain) add(e accel.Extent, writable bool) error {
	switch {
	case e.Length == 0:
		return nil
	case writable:
		c.writeBytes += e.Length
	case c.writeBytes > 0:
		return errChainOrder
	default:
		c.readBytes += e.Length
		c.readable++
	}
	c.extents = append(c.extents, e)
	return nil
}
