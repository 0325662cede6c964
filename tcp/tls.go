package tcp

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/poller"
)

// recordLayer is a psktls.Stream.
type recordLayer interface {
	Read(p []byte, read func([]byte) (int, error)) (int, error)
	Writev(buffers [][]byte, write func([]byte) (int, error)) (int, error)
	Flush(write func([]byte) (int, error)) error
	Buffered() bool
	Unsent() bool
}

// tlsSocket is a Socket over TLS records. The record layer buffers in both directions, so tlsSocket flushes its
// output when the socket is writable, and reports its buffered input as Readable.
type tlsSocket struct {
	below  Socket
	stream recordLayer

	poller   *poller.Poller
	ready    func(poller.Ready)
	want     poller.Ready
	buffered poller.Job
	flushErr error
	closed   bool

	// Bound once, since a method value allocates.
	read, write func([]byte) (int, error)
}

func newTLSSocket(below Socket, stream recordLayer) *tlsSocket {
	s := &tlsSocket{below: below, stream: stream, want: poller.Readable, read: below.Read}
	vector := make([][]byte, 1)
	s.write = func(records []byte) (int, error) {
		vector[0] = records
		return below.Writev(vector)
	}
	s.buffered.Run = func() {
		if s.hasInput() {
			s.ready(poller.Readable)
		}
	}
	return s
}

func (s *tlsSocket) Watch(p *poller.Poller, ready func(poller.Ready)) error {
	s.poller, s.ready = p, ready
	if err := s.below.Watch(p, s.handle); err != nil {
		return err
	}
	s.update()
	return nil
}

func (s *tlsSocket) handle(events poller.Ready) {
	if events&poller.Writable != 0 {
		if err := s.stream.Flush(s.write); err != nil && !errors.Is(err, unix.EAGAIN) {
			s.flushErr = err
			events |= poller.Broken
		}
		s.update()
	}
	s.ready(events)
}

func (s *tlsSocket) hasInput() bool {
	return !s.closed && s.want&poller.Readable != 0 && s.stream.Buffered()
}

func (s *tlsSocket) update() {
	want := s.want
	if s.stream.Unsent() {
		want |= poller.Writable
	}
	s.below.Want(want)
	if s.hasInput() {
		s.poller.Defer(&s.buffered)
	}
}

func (s *tlsSocket) Want(want poller.Ready) {
	s.want = want
	s.update()
}

func (s *tlsSocket) Read(buffer []byte) (int, error) {
	if s.flushErr != nil {
		return 0, s.flushErr
	}
	defer s.update()
	return s.stream.Read(buffer, s.read)
}

func (s *tlsSocket) Writev(buffers [][]byte) (int, error) {
	defer s.update()
	taken, err := s.stream.Writev(buffers, s.write)
	if taken > 0 && errors.Is(err, unix.EAGAIN) {
		err = nil
	}
	return taken, err
}

func (s *tlsSocket) Close() {
	s.closed = true
	s.below.Close()
}
