// Package windowfile is the layout of the doorbell window, which both of its
// sides need. docs/reference/window.md describes the protocol.
//
// Both sides can write all of it at any time. The daemon therefore reads each
// field once, and never reads back a size or an offset.
package windowfile

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

// What a window starts with. Version changes with the layout or the protocol.
const (
	Magic   = "NPIDWNDW"
	Version = 1
)

// ControlBytes is the length of the part before the DMA area. It suits pages of up to 64 KiB.
const ControlBytes = 64 << 10

// MaxVectors is the room for interrupts.
const MaxVectors = 256

// BellSuffix makes the path of the FIFO, through which the host wakes the daemon, from that of the window.
const BellSuffix = ".bell"

// BellRequest on the bell announces a Request. Any other byte is the index of a doorbell.
const BellRequest = 0xff

// Values of Header.State.
const (
	StateOffered = 1 // no host has used the window
	StateTaken   = 2
	StateRevoked = 3 // the daemon has let go of it
)

// Values of Request.Operation.
const (
	OpNone  = 0
	OpWrite = 1 // writes a register
	OpReset = 2 // resets the function
)

// Header starts the file. Only State changes.
type Header struct {
	Magic       [8]byte
	Version     uint32
	State       atomic.Uint32
	MemoryBytes uint64 // of the DMA area, whose addresses are offsets in the file
	BellInode   uint64 // of the FIFO that belongs to this window
	Vectors     uint32
	_           [28]byte
}

// Request stands in for a bus transaction, which plain memory cannot trap. The host advances Sequence last.
type Request struct {
	Sequence  atomic.Uint32
	Operation atomic.Uint32
	Offset    atomic.Uint32
	Size      atomic.Uint32
	Value     atomic.Uint64
	_         [40]byte
}

// Signal is a counter that the daemon advances, and on which the host can sleep.
type Signal struct {
	Count   atomic.Uint32
	Waiting atomic.Uint32
	_       [56]byte
}

// Control is the start of the file. Registers and Doorbells together are laid out as BAR0.
type Control struct {
	Header  Header
	Request Request
	Done    Signal // counts up to Request.Sequence
	_       [nvme.PageBytes - 3*64]byte

	Registers    [nvme.PageBytes / 4]atomic.Uint32
	Doorbells    [nvme.PageBytes]byte
	EventIndexes [nvme.PageBytes]byte
	Interrupts   [MaxVectors]Signal
}

// At returns the layout over a mapping of the file.
func At(mapping []byte) *Control { return (*Control)(unsafe.Pointer(&mapping[:ControlBytes][0])) }

// The futex operations that work between processes.
const (
	futexWait = 0
	futexWake = 1
)

// Wake follows a change of Count. It makes a system call only if the host sleeps.
func (s *Signal) Wake() {
	if s.Waiting.Load() != 0 && s.Waiting.Swap(0) != 0 {
		s.ForceWake()
	}
}

// ForceWake wakes the host whatever Waiting says, for when another Wake may have been cut short.
func (s *Signal) ForceWake() {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&s.Count)), futexWake, 1)
}

// Await returns Count, once it differs from seen or after timeout. It may return sooner. One thread at a time calls it.
func (s *Signal) Await(seen uint32, timeout time.Duration) uint32 {
	if count := s.Count.Load(); count != seen {
		return count
	}
	s.Waiting.Store(1)
	limit := unix.NsecToTimespec(int64(timeout))
	// The kernel compares Count again, so a change since the look above is not missed.
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&s.Count)), futexWait, uintptr(seen), uintptr(unsafe.Pointer(&limit)), 0, 0)
	s.Waiting.Store(0)
	return s.Count.Load()
}
