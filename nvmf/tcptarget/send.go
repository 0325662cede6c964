package tcptarget

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	// A batch ends at either limit, so that its data is still in the cache when the kernel copies it.
	batchCommands  = 64
	batchDataBytes = 256 << 10
	batchesPerTurn = 16
	// answerBytes bounds the headers, padding and digests that answer one command.
	answerBytes = pdu.MaxDataOffset + 64
	// noHead is SQHD when the host has turned flow control off (NVMe 2.1, 3.3.2).
	noHead = 0xffff
)

// sender gathers answers into a batch, and starts the next when the socket has taken all of it.
type sender struct {
	framing pdu.Framing
	job     poller.Job
	blocked bool       // until the socket is writable
	control []byte     // an ICResp or termination request, not yet in a batch
	ready   []*command // whose R2T or response is not yet in a batch

	headers  []byte // every byte of the batch that is not data; never reallocated within one
	gathered int    // how much of headers is in vectors
	message  unix.Msghdr
	vectors  []unix.Iovec
	vector   int // the first that is not wholly sent
	bytes    int // in vectors
	sent     int
	answered []answered
	released int // of answered
}

// answered is a command whose response ends at an offset in the batch.
type answered struct {
	command *command
	end     int
}

func (c *connection) enqueue(command *command) {
	c.sender.ready = append(c.sender.ready, command)
	c.poller.Defer(&c.sender.job)
}

func (c *connection) send() {
	s := &c.sender
	for range batchesPerTurn {
		if c.phase == phaseClosed || s.blocked {
			return
		}
		if s.sent == s.bytes && !c.nextBatch() {
			c.watch.Want(poller.Readable)
			if c.phase == phaseTerminating {
				_ = unix.Shutdown(c.fd, unix.SHUT_WR) // If it fails, so will the next read.
			}
			return
		}
		if err := s.write(c.fd); err != nil {
			c.close(err)
			return
		}
		c.releaseAnswered()
		if s.sent < s.bytes {
			s.blocked = true
			c.watch.Want(poller.Readable | poller.Writable)
		}
	}
	c.poller.Defer(&s.job)
}

func (s *sender) write(fd int) error {
	s.message.Iov = &s.vectors[s.vector]
	s.message.SetIovlen(len(s.vectors) - s.vector)
	written, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&s.message)), unix.MSG_NOSIGNAL)
	if errno == unix.EAGAIN || errno == unix.EINTR {
		return nil
	} else if errno != 0 {
		return errno
	}
	s.sent += int(written)
	if s.sent == s.bytes {
		return nil
	}
	left := uint64(written)
	for ; left >= s.vectors[s.vector].Len; s.vector++ {
		left -= s.vectors[s.vector].Len
	}
	v := &s.vectors[s.vector]
	v.Base, v.Len = (*byte)(unsafe.Add(unsafe.Pointer(v.Base), left)), v.Len-left
	return nil
}

// releaseAnswered frees each command as soon as its response is out, since the host may then reuse its place.
func (c *connection) releaseAnswered() {
	s := &c.sender
	for ; s.released < len(s.answered) && s.answered[s.released].end <= s.sent; s.released++ {
		s.answered[s.released].command.release()
	}
	c.feedStarved()
}

// nextBatch reports whether there is anything to send.
func (c *connection) nextBatch() bool {
	s := &c.sender
	if len(s.ready) == 0 && s.control == nil {
		return false
	}
	count := min(len(s.ready), batchCommands)
	s.headers = slices.Grow(s.headers[:0], count*answerBytes)
	s.vectors, s.answered = s.vectors[:0], s.answered[:0]
	s.gathered, s.vector, s.bytes, s.sent, s.released = 0, 0, 0, 0, 0
	s.addVector(s.control)
	s.control = nil

	taken := 0
	for ; taken < count && s.bytes < batchDataBytes; taken++ {
		if command := s.ready[taken]; command.stage == stageAsking {
			c.addR2T(command)
		} else {
			c.addAnswer(command)
		}
	}
	s.ready = slices.Delete(s.ready, 0, taken)
	s.gatherHeaders()
	return true
}

// addR2T asks for all of a command's data at once (NVMe/TCP 1.0, 3.6.2.10).
func (c *connection) addR2T(command *command) {
	s := &c.sender
	command.stage = stageReceiving
	transfer := pdu.Transfer{CID: command.Command.CID, Tag: command.tag, Length: uint32(len(command.data))}
	s.extend(s.framing.PutR2T(s.spare(), transfer).Bytes)
}

// addAnswer lets C2HData stand for the response only without flow control (NVMe/TCP 1.0, 3.3.2.1).
func (c *connection) addAnswer(command *command) {
	s := &c.sender
	hasData := command.sendsData && command.Status == nvme.Success
	implied := hasData && !c.flowControl && command.Result == 0
	if hasData {
		flags := pdu.FlagLast
		if implied {
			flags |= pdu.FlagSuccess
		}
		s.addData(command, flags)
	}
	if !implied {
		completion := nvme.Completion{Result: command.Result, SQHead: noHead, SQID: c.qid, CID: command.Command.CID}
		if c.flowControl {
			completion.SQHead = c.head
		}
		completion.SetStatus(command.Status)
		s.extend(s.framing.PutResponse(s.spare(), &completion).Bytes)
	}
	s.answered = append(s.answered, answered{command, s.bytes + len(s.headers) - s.gathered})
}

func (s *sender) addData(command *command, flags pdu.Flags) {
	frame := s.framing.PutData(s.spare(), pdu.Transfer{CID: command.Command.CID, Length: uint32(len(command.data))}, flags)
	s.extend(frame.DataOffset)
	s.gatherHeaders()
	s.addVector(command.data)
	if frame.HasDataDigest() {
		s.headers = binary.LittleEndian.AppendUint32(s.headers, pdu.Digest(command.data))
	}
}

func (s *sender) spare() []byte { return s.headers[len(s.headers):cap(s.headers)] }

func (s *sender) extend(bytes int) { s.headers = s.headers[:len(s.headers)+bytes] }

func (s *sender) gatherHeaders() {
	s.addVector(s.headers[s.gathered:])
	s.gathered = len(s.headers)
}

func (s *sender) addVector(data []byte) {
	if len(data) > 0 {
		s.vectors = append(s.vectors, unix.Iovec{Base: &data[0], Len: uint64(len(data))})
		s.bytes += len(data)
	}
}
