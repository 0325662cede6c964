// Package hostmem is a host's memory as a device sees it: ranges of the host's
// addresses, each backed by a file that is mapped into this process.
//
// One goroutine owns a [Space] and changes it. Any goroutine may read its [Table].
// To remove memory, the owner calls Change, has every poller cancel the I/O that
// the new table does not reach, calls Settle, and closes the ranges that it returns.
//
// The host can truncate a file at any time, so any access may fault. A function
// that touches the memory starts with
//
//	defer space.Contain(hostmem.PanicOnFault())
package hostmem

import (
	"runtime/debug"
	"sync/atomic"
)

// Space is a host's address space. It implements accel.Space.
type Space struct {
	current atomic.Pointer[Table] // for queues and new I/O
	// inFlight is for I/O that has started. It keeps removed memory until that I/O
	// is cancelled, because a transport may have to send the rest of a write to stay in step with its peer.
	inFlight atomic.Pointer[Table]
	onFault  func()

	unsettled int      // changes
	removed   []*Range // by those
}

// NewSpace returns an empty space. A contained fault calls onFault, on the goroutine that faulted.
func NewSpace(onFault func()) *Space {
	s := &Space{onFault: onFault}
	s.current.Store(&Table{})
	s.inFlight.Store(&Table{})
	return s
}

// Table returns the present mappings.
func (s *Space) Table() *Table { return s.current.Load() }

// Change publishes an edited copy of the table, which shares most of its memory with the old one. Call Settle once for each Change.
func (s *Space) Change(edit func(*Table)) {
	old := s.Table()
	t := new(*old)
	edit(t)
	if s.unsettled == 0 && len(t.removed) == 0 && (old.Blocked || !t.Blocked) { // Nothing is taken away.
		s.inFlight.Store(t)
	}
	s.removed, t.removed = append(s.removed, t.removed...), nil
	s.current.Store(t)
	s.unsettled++
}

// Settle says that no I/O uses what a Change took away. Once every change has
// settled, it returns the ranges that were removed, for the caller to close.
func (s *Space) Settle() (removed []*Range) {
	if s.unsettled--; s.unsettled == 0 {
		s.inFlight.Store(s.Table())
		removed, s.removed = s.removed, nil
	}
	return removed
}

// Resolve implements accel.Space.
func (s *Space) Resolve(address uint64, length int, write bool) []byte {
	return s.inFlight.Load().Resolve(address, length, write)
}

// Fault implements accel.Space.
func (s *Space) Fault(pointer uintptr) bool {
	if !s.Table().contains(pointer) && !s.inFlight.Load().contains(pointer) {
		return false
	}
	s.onFault()
	return true
}

// PanicOnFault is the argument of Contain.
func PanicOnFault() (before bool) { return debug.SetPanicOnFault(true) }

// Contain must be deferred. It recovers from a fault in the host's memory and reports it. Any other panic goes on.
func (s *Space) Contain(before bool) {
	debug.SetPanicOnFault(before)
	p := recover()
	if p == nil {
		return
	}
	if fault, ok := p.(interface{ Addr() uintptr }); !ok || !s.Fault(fault.Addr()) {
		panic(p)
	}
}
