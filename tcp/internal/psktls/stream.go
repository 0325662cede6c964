package psktls

import (
	"encoding/binary"
	"errors"
	"io"
	"sync/atomic"
)

const (
	// bufferBytes lets one system call move several full records.
	bufferBytes = 4 * (headerBytes + maxCiphertext)
	// StreamBytes is the memory that a Stream keeps for records.
	StreamBytes = 2 * bufferBytes
	// maxMessageBytes bounds a handshake message; a ticket alone can take 64 KiB.
	maxMessageBytes = 1 << 17
	// maxIdleRecords bounds the records without data that one call works through.
	maxIdleRecords = 256
)

// Stream is the record layer with no socket of its own. Each call takes the
// function that moves ciphertext and returns that function's errors as they
// are, so it can go on after EAGAIN or a timeout. Its own errors are final.
//
// Reading and writing share one atomic flag and nothing else.
type Stream struct {
	in       keys
	received []byte // ciphertext not yet opened, within inBuffer
	plain    []byte // data not yet delivered, within inBuffer
	messages []byte // handshake bytes short of a whole message
	readErr  error
	inBuffer []byte

	updateAsked atomic.Bool

	out       keys
	unsent    []byte // sealed records, within outBuffer
	outBuffer []byte
}

func newStream() *Stream {
	return &Stream{inBuffer: make([]byte, bufferBytes), outBuffer: make([]byte, bufferBytes)}
}

// Buffered reports whether Read has work that needs nothing from the socket.
func (s *Stream) Buffered() bool {
	return len(s.plain) > 0 || s.readErr != nil || len(s.received) >= headerBytes && len(s.received) >= s.recordBytes()
}

// Read fills p with data, calling read only while it has none to give. A read of
// no bytes is the end of the stream. All of p is scratch space, so it must not
// be memory that a host can see.
func (s *Stream) Read(p []byte, read func([]byte) (int, error)) (int, error) {
	n, idle := 0, 0
	for n < len(p) {
		if len(s.plain) > 0 {
			copied := copy(p[n:], s.plain)
			s.plain = s.plain[copied:]
			n += copied
			continue
		}
		if s.readErr != nil {
			break
		}
		record, err := s.nextRecord()
		switch {
		case err != nil:
			s.readErr = err
		case record != nil:
			var got int
			got, s.readErr = s.deliver(record, p[n:])
			n += got
			if idle++; n == 0 && idle > maxIdleRecords {
				s.readErr = errTooManyIdle
			}
		case n > 0:
			return n, nil
		default:
			if err := s.fill(read); err != nil {
				return 0, err
			}
		}
	}
	if n > 0 {
		return n, nil
	}
	return 0, s.readErr
}

var errTooManyIdle = &violation{unexpectedMessage, "sent too many records without data"}

func (s *Stream) recordBytes() int {
	return headerBytes + int(binary.BigEndian.Uint16(s.received[3:]))
}

// nextRecord takes a whole record from what was received, if there is one.
func (s *Stream) nextRecord() ([]byte, error) {
	if len(s.received) < headerBytes {
		return nil, nil
	}
	if kind := contentType(s.received[0]); kind < changeCipherSpec || kind > applicationData {
		return nil, &violation{unexpectedMessage, "answered with something other than TLS; is TLS on at that port?"}
	}
	size := s.recordBytes()
	if size > headerBytes+maxCiphertext {
		return nil, errRecordTooLong
	}
	if len(s.received) < size {
		return nil, nil
	}
	record := s.received[:size]
	s.received = s.received[size:]
	return record, nil
}

// fill reads once. It moves what it has, so no plain data may be waiting.
func (s *Stream) fill(read func([]byte) (int, error)) error {
	have := copy(s.inBuffer, s.received)
	n, err := read(s.inBuffer[have:])
	s.received = s.inBuffer[:have+max(n, 0)]
	switch {
	case n > 0:
		return nil
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case have > 0:
		return io.ErrUnexpectedEOF
	}
	return io.EOF
}

// deliver opens one record after the handshake, and returns how much of its data is in p.
func (s *Stream) deliver(record, p []byte) (int, error) {
	kind, content, err := s.in.open(record, p)
	switch {
	case err != nil:
		return 0, err
	case kind == handshakeContent && len(content) > 0:
		s.messages = append(s.messages, content...)
		return 0, s.handleLateMessages()
	case kind == alertContent:
		return 0, handleAlert(content)
	case kind != applicationData || len(s.messages) > 0:
		return 0, errUnexpectedRecord
	case len(content) > 0 && &content[0] == &p[0]:
		return len(content), nil
	}
	n := copy(p, content)
	s.plain = content[n:]
	return n, nil
}

var errUnexpectedRecord = &violation{unexpectedMessage, "sent a record of an unexpected type"}

func handleAlert(content []byte) error {
	if len(content) != 2 {
		return &violation{decodeError, "sent a malformed alert"}
	}
	switch a := alert(content[1]); a {
	case closeNotify:
		return io.EOF
	case userCanceled: // a close_notify follows
		return nil
	default:
		return a
	}
}

// nextMessage takes a whole handshake message, with its header, if there is one.
func (s *Stream) nextMessage() ([]byte, error) {
	if len(s.messages) < messageHeaderBytes {
		return nil, nil
	}
	size := messageHeaderBytes + int(binary.BigEndian.Uint32(s.messages)&0xffffff)
	if size > maxMessageBytes {
		return nil, &violation{decodeError, "sent a handshake message that is too long"}
	}
	if len(s.messages) < size {
		return nil, nil
	}
	message := s.messages[:size:size]
	s.messages = s.messages[size:]
	return message, nil
}

// atKeyChange checks that nothing read under the old keys is left over.
func (s *Stream) atKeyChange() error {
	if len(s.messages) > 0 {
		return &violation{unexpectedMessage, "let a handshake message span a key change"}
	}
	return nil
}

func (s *Stream) handleLateMessages() error {
	for {
		message, err := s.nextMessage()
		if message == nil {
			return err
		}
		switch body := message[messageHeaderBytes:]; {
		case message[0] == newSessionTicket: // sessions are never resumed
		case message[0] != keyUpdate:
			return errUnexpectedMessage
		case len(body) != 1 || body[0] > 1:
			return &violation{illegalParameter, "sent a malformed KeyUpdate"}
		default:
			if err := s.atKeyChange(); err != nil {
				return err
			}
			s.in.update()
			if body[0] == 1 {
				s.updateAsked.Store(true)
			}
		}
	}
}

var errUnexpectedMessage = &violation{unexpectedMessage, "sent an unexpected handshake message"}

// Unsent reports whether data that Writev took still waits for Flush.
func (s *Stream) Unsent() bool { return len(s.unsent) > 0 }

// Flush writes until nothing is unsent or write fails.
func (s *Stream) Flush(write func([]byte) (int, error)) error {
	for len(s.unsent) > 0 {
		n, err := write(s.unsent)
		s.unsent = s.unsent[max(n, 0):]
		if err != nil {
			return err
		}
		if n == 0 {
			return io.ErrShortWrite
		}
	}
	return nil
}

// Writev encrypts and writes bufs, which it leaves unchanged. It returns how
// many bytes it took, also with an error: those are sealed and must not be
// offered again, but some may be Unsent.
func (s *Stream) Writev(bufs [][]byte, write func([]byte) (int, error)) (taken int, err error) {
	from := gather{rest: bufs}
	for {
		if err := s.Flush(write); err != nil || !from.more() {
			return taken, err
		}
		s.unsent = s.outBuffer[:0]
		if s.updateAsked.Swap(false) || s.out.usedBytes >= maxBytesPerKey {
			s.queue(handshakeContent, []byte{keyUpdate, 0, 0, 1, 0})
			s.out.update()
		}
		for from.more() && cap(s.unsent)-len(s.unsent) >= headerBytes+maxPlaintext+1+tagBytes {
			taken += s.sealFrom(&from, applicationData)
		}
	}
}

// sealFrom adds one record to the unsent ones, and returns the bytes that it holds.
func (s *Stream) sealFrom(from *gather, kind contentType) int {
	start := len(s.unsent)
	record := s.unsent[start : start+headerBytes]
	for from.more() && len(record) < headerBytes+maxPlaintext {
		record = append(record, from.take(headerBytes+maxPlaintext-len(record))...)
	}
	s.unsent = s.unsent[:start+s.out.seal(record, kind)]
	return len(record) - headerBytes
}

// queue seals a handshake message or an alert. Nothing may be unsent.
func (s *Stream) queue(kind contentType, content []byte) {
	s.unsent = s.outBuffer[:0]
	for from := (gather{head: content}); from.more(); {
		s.sealFrom(&from, kind)
	}
}

// gather walks a list of buffers without changing it.
type gather struct {
	head []byte
	rest [][]byte
}

func (g *gather) more() bool {
	for len(g.head) == 0 && len(g.rest) > 0 {
		g.head, g.rest = g.rest[0], g.rest[1:]
	}
	return len(g.head) > 0
}

func (g *gather) take(limit int) []byte {
	chunk := g.head[:min(limit, len(g.head))]
	g.head = g.head[len(chunk):]
	return chunk
}
