package hostmem

import (
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
)

// Table is a snapshot of a host's mappings. It changes only within Space.Change.
// What it resolves is valid for the rest of the poller's call, or until the poller's accel channel is drained.
type Table struct {
	// Blocked makes every address unreachable, and keeps the mappings.
	Blocked bool
	// Pages is other memory that the host shares, such as doorbells. A fault there is contained too.
	Pages [][]byte

	ranges  []*Range // in order, and without overlap
	removed []*Range // by the edit that is under way
}

// Ranges returns the ranges in order of address. The caller must not change the slice.
func (t *Table) Ranges() []*Range { return t.ranges }

// SharedBytes is the size of the ranges that have files.
func (t *Table) SharedBytes() (total uint64) {
	for _, r := range t.ranges {
		total += uint64(len(r.data))
	}
	return total
}

// Insert adds a range. An error wraps the errno that fits it.
func (t *Table) Insert(r *Range) error {
	i := t.search(r.Address)
	switch {
	case i < len(t.ranges) && t.ranges[i].Address <= r.last():
		return fmt.Errorf("it overlaps the mapping at %#x: %w", t.ranges[i].Address, unix.EEXIST)
	case r.Shared() && t.SharedBytes()+r.Size > maxSharedBytes:
		return fmt.Errorf("a host may share %d GiB: %w", maxSharedBytes>>30, unix.ENOSPC)
	}
	t.ranges = slices.Insert(t.ranges, i, r)
	return nil
}

// Remove removes and returns the ranges from address first to last. It refuses to cut one, with EINVAL.
func (t *Table) Remove(first, last uint64) ([]*Range, error) {
	if last < first {
		return nil, fmt.Errorf("it wraps round: %w", unix.EINVAL)
	}
	from := t.search(first)
	to := from
	for ; to < len(t.ranges) && t.ranges[to].Address <= last; to++ {
		if r := t.ranges[to]; r.Address < first || r.last() > last {
			return nil, fmt.Errorf("it cuts the mapping at %#x: %w", r.Address, unix.EINVAL)
		}
	}
	t.removed = append(t.removed, t.ranges[from:to]...)
	t.ranges = slices.Delete(t.ranges, from, to)
	return t.removed[len(t.removed)-(to-from):], nil
}

// search returns the index of the first range that ends at or after address.
func (t *Table) search(address uint64) int {
	low, high := 0, len(t.ranges)
	for low < high {
		if middle := int(uint(low+high) >> 1); t.ranges[middle].last() < address {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

// Find returns the range that has an address, or nil.
func (t *Table) Find(address uint64) *Range {
	if i := t.search(address); i < len(t.ranges) && t.ranges[i].Address <= address {
		return t.ranges[i]
	}
	return nil
}

// Resolve returns the memory at address, or nil. It returns less than length where a range ends.
func (t *Table) Resolve(address uint64, length int, write bool) []byte {
	r := t.Find(address)
	if r == nil || t.Blocked || !r.allows(write) {
		return nil
	}
	rest := r.data[address-r.Address:]
	return rest[:min(length, len(rest))]
}

// Word returns the 32 bits at an aligned address, or nil.
func (t *Table) Word(address uint64, write bool) *atomic.Uint32 {
	if b := t.Resolve(address, 4, write); b != nil {
		return (*atomic.Uint32)(unsafe.Pointer((*[4]byte)(b)))
	}
	return nil
}

// Read fills dst, and reports whether all of it was mapped. It may fault.
func (t *Table) Read(dst []byte, address uint64) bool {
	for len(dst) > 0 {
		n := copy(dst, t.Resolve(address, len(dst), false))
		dst, address = dst[n:], address+uint64(n)
		if n == 0 || address == 0 && len(dst) > 0 {
			return false
		}
	}
	return true
}

// Gap returns the first address of an extent that is not mapped for an access, if there is one. It ignores Blocked.
func (t *Table) Gap(e accel.Extent, write bool) (address uint64, found bool) {
	address = e.Address
	last := address + uint64(e.Length) - 1
	for last >= address {
		r := t.Find(address)
		if r == nil || !r.allows(write) {
			break
		}
		if r.last() >= last {
			return 0, false
		}
		address = r.last() + 1
	}
	return address, true
}

// Reaches reports whether all of the extents can be accessed now.
func (t *Table) Reaches(extents []accel.Extent, write bool) bool {
	for _, e := range extents {
		if _, found := t.Gap(e, write); found || t.Blocked {
			return false
		}
	}
	return true
}

func (t *Table) contains(pointer uintptr) bool {
	within := func(b []byte) bool { return pointer-uintptr(unsafe.Pointer(unsafe.SliceData(b))) < uintptr(len(b)) }
	return slices.ContainsFunc(t.Pages, within) || slices.ContainsFunc(t.ranges, func(r *Range) bool { return within(r.data) })
}
