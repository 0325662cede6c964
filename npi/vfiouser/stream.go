package vfiouser

import (
	"errors"
	"fmt"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/npi/internal/crash"
)

const (
	// readBytes bounds what one turn takes from a client.
	readBytes = 4 << 10
	// maxBacklogBytes is how far into the socket descriptors are looked for. A socket holds far less by default.
	maxBacklogBytes = 1 << 20
)

var (
	errTooManyFDs = fmt.Errorf("a message came with more than %d descriptors", maxMessageFDs)
	errBacklog    = fmt.Errorf("descriptors came behind more than %d unread bytes", maxBacklogBytes)
)

// stream moves bytes between a socket and the state block.
type stream struct {
	*state
	socket  int
	surplus []int // descriptors for the owner to close, off the poller

	message [maxMessageBytes]byte
	control [(unix.SizeofCmsghdr+4*maxMessageFDs)/8 + 1]uint64 // with room to see one too many
	vector  unix.Iovec
	peeked  unix.Msghdr
}

// next returns a copy of the first message of the inbox. If it is not all there
// yet, next returns how many more bytes are sure to be part of it.
func (s *stream) next() (message []byte, missing int, err error) {
	have := s.unhandled()
	if have < headerBytes {
		return nil, headerBytes - have, nil
	}
	h := parseHeader(s.copyOut(headerBytes))
	switch {
	case h.size < headerBytes || h.size > maxMessageBytes:
		return nil, 0, fmt.Errorf("a message of %d bytes is not between %d and %d", h.size, headerBytes, maxMessageBytes)
	case h.flags&flagTypeMask != 0:
		return nil, 0, errors.New("a message is not a request")
	case have < int(h.size):
		return nil, int(h.size) - have, nil
	}
	return s.copyOut(int(h.size)), 0, nil
}

func (s *stream) copyOut(size int) []byte {
	message := s.message[:size]
	n := copy(message, s.inbox[s.handled()%inboxBytes:])
	copy(message[n:], s.inbox[:])
	return message
}

// peekAll returns how many bytes wait in the socket, or at least some of them.
// Any descriptors came with the last of those bytes, and are the caller's to close.
func (s *stream) peekAll() (n int, fds []int, err error) {
	// The kernel stops after the bytes that descriptors came with. But if the
	// buffer is full before that, it hands the descriptors over all the same.
	for buffer := s.message[:readBytes]; len(buffer) <= maxBacklogBytes; buffer = make([]byte, 4*len(buffer)) {
		if n, fds, err = s.peek(buffer); len(fds) == 0 || n < len(buffer) {
			return n, fds, err
		}
		s.surplus = append(s.surplus, fds...)
	}
	return 0, nil, errBacklog
}

// peek reads the socket and leaves it as it was.
func (s *stream) peek(buffer []byte) (n int, fds []int, err error) {
	s.vector = unix.Iovec{Base: &buffer[0], Len: uint64(len(buffer))}
	s.peeked = unix.Msghdr{
		Iov: &s.vector, Iovlen: 1,
		Control: (*byte)(unsafe.Pointer(&s.control)), Controllen: uint64(unsafe.Sizeof(s.control)),
	}
	count, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(s.socket), uintptr(unsafe.Pointer(&s.peeked)),
		unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return 0, nil, nil
	case errno != 0:
		return 0, nil, errno
	case count == 0:
		return 0, nil, io.EOF
	}
	if s.peeked.Controllen > 0 {
		fds = parseRights(unsafe.Slice(s.peeked.Control, s.peeked.Controllen))
	}
	if s.peeked.Flags&unix.MSG_CTRUNC != 0 || len(fds) > maxMessageFDs {
		s.surplus = append(s.surplus, fds...)
		return 0, nil, errTooManyFDs
	}
	return int(count), fds, nil
}

func parseRights(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // The kernel wrote it.
	for i := range messages {
		if rights, err := unix.ParseUnixRights(&messages[i]); err == nil {
			fds = append(fds, rights...)
		}
	}
	return fds
}

// consume moves up to n peeked bytes to the inbox. The kernel drops its copies of their descriptors.
func (s *stream) consume(n int) error {
	room := s.inbox[s.in.position()%inboxBytes:]
	return s.in.move(unix.SYS_RECVMMSG, s.socket, room[:min(n, readBytes, len(room))], -1)
}

// replyBody is empty memory to append a reply's body to. The outbox must be empty.
func (s *stream) replyBody() []byte { return s.outbox[headerBytes:headerBytes] }

// retire takes a handled message out of the inbox and, in the same step, queues its reply.
func (s *stream) retire(request header, r reply) {
	reply := header{id: request.id, command: request.command, flags: flagReply}
	if request.flags&flagNoReply == 0 {
		if r.errno != 0 {
			reply.flags, reply.errno, r.body = flagReply|flagError, uint32(r.errno), nil
		}
		reply.size = uint32(headerBytes + copy(s.outbox[headerBytes:], r.body))
		reply.put(s.outbox[:])
		s.replyHasPage = 0
		if r.withPage {
			s.replyHasPage = 1
		}
	}
	crash.Point()
	s.progress.Store(uint64(s.replyEnd()+reply.size)<<32 | uint64(s.handled()+request.size))
	crash.Point()
}

// flush sends what the socket takes of the outbox.
func (s *stream) flush(pageFD int) error {
	size := int(parseHeader(s.outbox[:]).size)
	if s.replyHasPage == 0 || s.unsent() < size {
		pageFD = -1
	}
	return s.out.move(unix.SYS_SENDMMSG, s.socket, s.outbox[size-s.unsent():size], pageFD)
}

// move sends or receives data, which lies in the state block, and sends fd unless it is negative.
func (t *transfer) move(call uintptr, socket int, data []byte, fd int) error {
	t.count.Store(uint64(t.position()) << 32)
	t.data, t.dataLength = uintptr(unsafe.Pointer(&data[0])), uint64(len(data))
	t.vector, t.vectorLength = uintptr(unsafe.Pointer(&t.data)), 1
	t.control, t.controlLength = 0, 0
	if fd >= 0 {
		rights := unsafe.Slice((*byte)(unsafe.Pointer(&t.rights)), unsafe.Sizeof(t.rights))
		t.control, t.controlLength = uintptr(unsafe.Pointer(&t.rights)), uint64(copy(rights, unix.UnixRights(fd)))
	}
	crash.Point()
	_, _, errno := unix.RawSyscall6(call, uintptr(socket), uintptr(unsafe.Pointer(t)), 1,
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	crash.Point()
	if errno != 0 && errno != unix.EAGAIN && errno != unix.EINTR {
		return errno
	}
	return nil
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
