package virtio

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// SectorBytes is the unit of a request's position.
const SectorBytes = 512

// The types of a block request.
const (
	TypeRead    = 0
	TypeWrite   = 1
	TypeFlush   = 4
	TypeGetID   = 8
	TypeDiscard = 11
	TypeZeroes  = 13
)

// The flags of a descriptor.
const (
	FlagNext     = 1
	FlagWrite    = 2
	FlagIndirect = 4
)

// Descriptor is one buffer of a request.
type Descriptor struct {
	Address     uint64
	Length      uint32
	Flags, Next uint16
}

// Ring is a split virtqueue. One goroutine may call Ready and Await while another does the rest.
type Ring struct {
	Index          uint32
	Size           int
	Address        uint64
	KickFD, CallFD int
	Descriptors    []Descriptor
	Kicks          uint64
	// Polled asks for no interrupts. Set it before the first Kick.
	Polled bool

	available, used []byte
	eventIndex      bool
	offered, shown  uint16
	taken           atomic.Uint32
}

func availableAt(size int) int { return 16 * size }

// UsedAt is the offset of the used ring, which starts a page.
func UsedAt(size int) int { return (availableAt(size) + 8 + 2*size + 4095) &^ 4095 }

// RingBytes is the memory that a ring needs.
func RingBytes(size int) int { return UsedAt(size) + 8 + 8*size }

// NewRing lays a ring of at least 2 descriptors over zeroed memory, which starts a page.
func NewRing(index, size int, address uint64, memory []byte, features uint64) (*Ring, error) {
	kick, kickErr := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	call, callErr := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	r := &Ring{
		Index: uint32(index), Size: size, Address: address, KickFD: kick, CallFD: call, eventIndex: features&EventIndex != 0,
		Descriptors: unsafe.Slice((*Descriptor)(unsafe.Pointer(&memory[0])), size),
		available:   memory[availableAt(size):], used: memory[UsedAt(size):],
	}
	if err := errors.Join(kickErr, callErr); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

// Close releases the ring's eventfds.
func (r *Ring) Close() {
	_, _ = unix.Close(r.KickFD), unix.Close(r.CallFD)
}

func word(memory []byte, offset int) *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&memory[offset]))
}

// Offer adds a chain, which the device sees after Kick.
func (r *Ring) Offer(head uint16) {
	le.PutUint16(r.available[4+2*(int(r.offered)&(r.Size-1)):], head)
	r.offered++
}

// Kick shows what was offered, and signals the device if that has asked for it.
func (r *Ring) Kick() {
	count := r.offered - r.shown
	if count == 0 {
		return
	}
	var noInterrupt uint32
	if r.Polled && !r.eventIndex {
		noInterrupt = 1
	}
	r.shown = r.offered
	word(r.available, 0).Store(noInterrupt | uint32(r.shown)<<16)
	if r.WantsKick(count) {
		one := uint64(1)
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(r.KickFD), uintptr(unsafe.Pointer(&one)), 8) // A full counter is signalled already.
		r.Kicks++
	}
}

// WantsKick reports whether the device asks to hear of the last count chains that were shown.
func (r *Ring) WantsKick(count uint16) bool {
	if r.eventIndex {
		return r.shown-uint16(word(r.used, 4+8*r.Size).Load())-1 < count
	}
	return word(r.used, 0).Load()&1 == 0
}

// Ready reports whether Pop has something.
func (r *Ring) Ready() bool { return word(r.used, 0).Load()>>16 != r.taken.Load() }

// Pop takes the next used chain. When there is none, an interrupt will follow the next.
func (r *Ring) Pop() (head, written uint32, ok bool) {
	taken := r.taken.Load()
	if !r.Ready() {
		if r.Polled {
			return 0, 0, false
		}
		if word(r.available, 4+2*r.Size).Store(taken); !r.Ready() {
			return 0, 0, false
		}
	}
	entry := r.used[4+8*(int(taken)&(r.Size-1)):]
	r.taken.Store((taken + 1) & 0xffff)
	return le.Uint32(entry), le.Uint32(entry[4:]), true
}

// Await reports whether there was an interrupt, within timeout or since the last call.
func (r *Ring) Await(timeout time.Duration) bool {
	polled := [1]unix.PollFd{{Fd: int32(r.CallFD), Events: unix.POLLIN}}
	if n, _ := unix.Poll(polled[:], int(timeout.Milliseconds())); n <= 0 {
		return false
	}
	var count [8]byte
	_, err := unix.Read(r.CallFD, count[:])
	return err == nil
}
