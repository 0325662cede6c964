package vfiouser

import (
	"sync/atomic"
	"unsafe"

	"github.com/npid-project/npid/npi"
)

// stateMagic is "vfu" and the version of the layout below.
const stateMagic = 'v' | 'f'<<8 | 'u'<<16 | 1<<24

const inboxBytes = 2 * maxMessageBytes

// How far a connection has come.
const (
	phaseNone uint32 = iota
	phaseAccepted
	phaseTrapped // the version is agreed, and doorbells come as messages
	phaseMapped  // the version is agreed, and the client has a doorbell page
)

// state is the link's section of the state block, and testdata/layout pins it. Positions count the bytes
// of one direction of the socket, and wrap.
type state struct {
	magic uint32
	phase uint32

	// progress holds the end of the last handled message in its low half, and
	// the end of its reply in the high half. So one store retires a message.
	progress atomic.Uint64

	passedCount    uint32 // descriptors in the store that came with a message
	passedPosition uint32 // of some byte of that message, which may still be in the socket
	replyHasPage   uint32 // the reply carries the doorbell page
	intxMasked     uint32

	in, out transfer

	inbox  [inboxBytes]byte // a ring
	outbox [maxMessageBytes]byte
}

const _ = npi.LinkStateBytes - unsafe.Sizeof(state{}) // It must fit.

// transfer is the argument of recvmmsg or sendmmsg, which unlike recvmsg and
// sendmsg store their byte count in memory. It lies in the state block,
// so one system call both moves the bytes and records how many.
//
// Only count means anything to a successor.
type transfer struct {
	_             [2]uint64 // no address
	vector        uintptr
	vectorLength  uint64
	control       uintptr
	controlLength uint64
	_             uint64 // flags

	// The kernel writes the low half. The high half, which is padding to it, is the position before the call.
	count atomic.Uint64

	data       uintptr
	dataLength uint64
	rights     [3]uint64 // a control message with one descriptor
}

func (t *transfer) position() uint32 {
	count := t.count.Load()
	return uint32(count>>32) + uint32(count)
}

func stateOf(f *npi.Function) *state {
	return (*state)(unsafe.Pointer(unsafe.SliceData(f.LinkState())))
}

func (s *state) handled() uint32  { return uint32(s.progress.Load()) }
func (s *state) replyEnd() uint32 { return uint32(s.progress.Load() >> 32) }

// unhandled is the number of bytes in the inbox.
func (s *state) unhandled() int { return int(s.in.position() - s.handled()) }

// unsent is the number of bytes in the outbox.
func (s *state) unsent() int { return int(s.replyEnd() - s.out.position()) }

// passedWithin reports whether the stored descriptors came with the next size bytes of the inbox.
func (s *state) passedWithin(size int) bool {
	return s.passedCount > 0 && s.passedPosition-s.handled() < uint32(size)
}

// passedAreUsed reports whether their message has been handled.
func (s *state) passedAreUsed() bool { return int32(s.passedPosition-s.handled()) < 0 }

// resumable reports whether a predecessor left a valid connection.
func (s *state) resumable() bool {
	if s.magic != stateMagic || s.phase == phaseNone || s.phase > phaseMapped {
		return false
	}
	replyBytes := int(parseHeader(s.outbox[:]).size)
	replyIsWhole := s.unsent() == 0 || s.unsent() <= replyBytes && replyBytes <= len(s.outbox)
	return replyIsWhole && s.unhandled() <= inboxBytes && s.passedCount <= maxMessageFDs
}
