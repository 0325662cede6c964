package hostmem

import (
	"fmt"
	"iter"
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

	root        *node
	count       int
	sharedBytes uint64
	removed     []*Range // by the edit that is under way
}

// Ranges yields the ranges in order of address.
func (t *Table) Ranges() iter.Seq[*Range] {
	return func(yield func(*Range) bool) { t.root.walk(yield) }
}

// Len is the number of ranges.
func (t *Table) Len() int { return t.count }

// SharedBytes is the size of the ranges that have files.
func (t *Table) SharedBytes() uint64 { return t.sharedBytes }

// Insert adds a range. An error wraps the errno that fits it.
func (t *Table) Insert(r *Range) error {
	below, within, above := t.root.around(r.Address, r.last())
	if within != nil {
		return fmt.Errorf("it overlaps the mapping at %#x: %w", within.first, unix.EEXIST)
	}
	t.root = join(t.appendTo(below, r), above)
	return nil
}

func (t *Table) appendTo(tree *node, r *Range) *node {
	t.count++
	t.sharedBytes += uint64(len(r.data))
	return join(tree, leaf(r))
}

// Remove removes and returns the ranges that have an address from first to last. What is left of
// one that it cuts becomes a new range, with the same ID. An error wraps the errno that fits it.
func (t *Table) Remove(first, last uint64) (removed, left []*Range, err error) {
	if last < first {
		return nil, nil, fmt.Errorf("it wraps round: %w", unix.EINVAL)
	}
	low, high := t.Find(first), t.Find(last)
	cutsLow, cutsHigh := low != nil && low.Address < first, high != nil && high.last() > last
	if cutsLow && low.Shared() && first%alignment != 0 || cutsHigh && high.Shared() && (last+1)%alignment != 0 {
		return nil, nil, fmt.Errorf("it cuts a mapping within a page of %d bytes: %w", alignment, unix.EINVAL)
	}
	if cutsLow {
		left = append(left, low.part(low.Address, first-1))
	}
	if cutsHigh {
		left = append(left, high.part(last+1, high.last()))
	}
	below, within, above := t.root.around(first, last)
	within.walk(func(r *Range) bool {
		t.count--
		t.sharedBytes -= uint64(len(r.data))
		removed = append(removed, r)
		return true
	})
	for _, r := range left {
		below = t.appendTo(below, r)
	}
	t.root, t.removed = join(below, above), append(t.removed, removed...)
	return removed, left, nil
}

// Find returns the range that has an address, or nil.
func (t *Table) Find(address uint64) *Range {
	for n := t.root; n != nil; {
		switch {
		case address < n.first:
			n = n.left
		case address > n.last:
			n = n.right
		default:
			return n.value
		}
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
	return slices.ContainsFunc(t.Pages, within) || !t.root.walk(func(r *Range) bool { return !within(r.data) })
}
