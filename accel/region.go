package accel

import (
	"errors"
	"runtime/debug"
)

// Ways in which memory can fail a sequence.
var (
	ErrUnmapped = errors.New("address is not mapped for this access")
	ErrFault    = errors.New("memory fault")
)

// Space is an address space, such as one host's memory. A driver may call it from its own threads.
type Space interface {
	// Resolve returns the longest contiguous start of the length bytes at
	// address, or nothing if the first byte does not allow the access.
	Resolve(address uint64, length int, write bool) []byte
	// Fault reports a memory fault at an address of this process. It returns
	// whether the address lies in the space; any other fault is a bug.
	Fault(pointer uintptr) bool
}

// Extent is a range of addresses in a Space.
type Extent struct {
	Address uint64
	Length  int
}

// Region is the far end of a copy: Extents of a Space or, with no Space, Bytes
// of our own. Addresses are resolved only while a sequence runs. The zero
// Region refuses every access, so clearing one revokes it.
type Region struct {
	Space   Space
	Extents []Extent
	Bytes   []byte
}

// Read fills dst from the region, starting at offset.
func (r *Region) Read(dst []byte, offset int) (err error) {
	defer r.contain(&err, debug.SetPanicOnFault(true))
	at := r.seek(offset)
	return at.read(dst)
}

// Write stores src in the region, starting at offset.
func (r *Region) Write(src []byte, offset int) (err error) {
	defer r.contain(&err, debug.SetPanicOnFault(true))
	at := r.seek(offset)
	return at.write(src)
}

// contain, when deferred, turns a fault in the region's space into ErrFault.
// A host can cause one by truncating the file behind its memory.
func (r *Region) contain(err *error, panicOnFault bool) {
	debug.SetPanicOnFault(panicOnFault)
	p := recover()
	if p == nil {
		return
	}
	fault, ok := p.(interface{ Addr() uintptr })
	if !ok || r.Space == nil || !r.Space.Fault(fault.Addr()) {
		panic(p)
	}
	*err = ErrFault
}

// cursor is a position in a region.
type cursor struct {
	region *Region
	extent int
	offset int // within that extent, or within Bytes
}

func (r *Region) seek(offset int) cursor { return cursor{region: r, offset: offset} }

// peek returns up to limit contiguous bytes at the cursor, or none if it is unmapped.
func (c *cursor) peek(limit int, write bool) []byte {
	r := c.region
	if r.Space == nil {
		if c.offset >= len(r.Bytes) {
			return nil
		}
		return r.Bytes[c.offset:min(c.offset+limit, len(r.Bytes))]
	}
	for ; c.extent < len(r.Extents); c.extent++ {
		e := r.Extents[c.extent]
		if c.offset < e.Length {
			return r.Space.Resolve(e.Address+uint64(c.offset), min(limit, e.Length-c.offset), write)
		}
		c.offset -= e.Length
	}
	return nil
}

func (c *cursor) skip(n int) { c.offset += n }

func (c *cursor) read(dst []byte) error {
	for len(dst) > 0 {
		n := copy(dst, c.peek(len(dst), false))
		if n == 0 {
			return ErrUnmapped
		}
		c.skip(n)
		dst = dst[n:]
	}
	return nil
}

func (c *cursor) write(src []byte) error {
	for len(src) > 0 {
		n := copy(c.peek(len(src), true), src)
		if n == 0 {
			return ErrUnmapped
		}
		c.skip(n)
		src = src[n:]
	}
	return nil
}
