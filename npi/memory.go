package npi

import (
	"errors"
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"github.com/npid-project/npid/accel"
)

var errHostFault = errors.New("a fault in the host's memory: its file was truncated, or has no room")

// memory is a host's address space. Any goroutine may use it.
type memory struct {
	// table is what queues and new commands see.
	table atomic.Pointer[table]
	// lagging is what running commands see. It loses memory only once they are
	// cancelled, since a transport may need the rest of a write to stay in step with its peer.
	lagging atomic.Pointer[table]
	faulted func()
}

// Resolve implements accel.Space.
func (m *memory) Resolve(address uint64, length int, write bool) []byte {
	return m.lagging.Load().resolve(address, length, write)
}

// Fault implements accel.Space.
func (m *memory) Fault(pointer uintptr) bool {
	if !m.table.Load().holds(pointer) && !m.lagging.Load().holds(pointer) {
		return false
	}
	m.faulted()
	return true
}

// panicOnFault is the argument of contain.
func panicOnFault() (before bool) { return debug.SetPanicOnFault(true) }

// contain, when deferred, turns a fault in the host's memory into a failure of its controller.
func (m *memory) contain(before bool) {
	debug.SetPanicOnFault(before)
	p := recover()
	if p == nil {
		return
	}
	if fault, ok := p.(interface{ Addr() uintptr }); !ok || !m.Fault(fault.Addr()) {
		panic(p)
	}
}

// table is a snapshot of a host's mappings. Once published it never changes.
// What it resolves is good for the rest of the poller's call, or until its accel channel is drained.
type table struct {
	ranges  []*hostRange // in order, and apart
	blocked bool         // the function is no bus master
	pages   [2][]byte    // of the link, in which a fault is the host's doing too
}

// search returns the index of the first range that ends at or after address.
func (t *table) search(address uint64) int {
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

func (t *table) find(address uint64) *hostRange {
	if i := t.search(address); i < len(t.ranges) && t.ranges[i].address <= address {
		return t.ranges[i]
	}
	return nil
}

func (t *table) resolve(address uint64, length int, write bool) []byte {
	r := t.find(address)
	if r == nil || t.blocked || !r.allows(write) {
		return nil
	}
	rest := r.data[address-r.address:]
	return rest[:min(length, len(rest))]
}

// word returns the dword at an aligned address, or nil.
func (t *table) word(address uint64, write bool) *atomic.Uint32 {
	if b := t.resolve(address, 4, write); b != nil {
		return wordAt(b)
	}
	return nil
}

// read fills dst, if it can. It may fault.
func (t *table) read(dst []byte, address uint64) bool {
	for len(dst) > 0 {
		n := copy(dst, t.resolve(address, len(dst), false))
		dst, address = dst[n:], address+uint64(n)
		if n == 0 || address == 0 && len(dst) > 0 {
			return false
		}
	}
	return true
}

// gap returns the first address of an extent that is not mapped for an access, if there is one.
func (t *table) gap(e accel.Extent, write bool) (address uint64, found bool) {
	address = e.Address
	last := address + uint64(e.Length) - 1
	for last >= address {
		r := t.find(address)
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

// reaches reports whether all of the extents can be accessed now.
func (t *table) reaches(extents []accel.Extent, write bool) bool {
	for _, e := range extents {
		if _, found := t.gap(e, write); found || t.blocked {
			return false
		}
	}
	return true
}

func (t *table) holds(pointer uintptr) bool {
	within := func(b []byte) bool { return pointer-uintptr(unsafe.Pointer(unsafe.SliceData(b))) < uintptr(len(b)) }
	for _, r := range t.ranges {
		if within(r.data) {
			return true
		}
	}
	return within(t.pages[0]) || within(t.pages[1])
}

func (t *table) sharedBytes() (total uint64) {
	for _, r := range t.ranges {
		total += uint64(len(r.data))
	}
	return total
}
