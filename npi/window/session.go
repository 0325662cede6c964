package window

import (
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/windowfile"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Why a session ends.
var (
	errHostLeft  = errors.New("the host has left")
	errTruncated = errors.New("the host has truncated the window")
)

const (
	// bellBatch bounds what a host that floods the bell can cost in one turn.
	bellBatch = 256
	// mirroredBytes covers every register that a function has.
	mirroredBytes = nvme.RegACQ + 8
)

// session is the life of one file. Its methods run on the home poller, except for interrupt, touch and end.
type session struct {
	file     *file
	function *npi.Function
	home     *poller.Poller
	vectors  int

	arrived chan struct{} // closed when the host first writes to the bell
	ended   chan error

	watch    *poller.Watch
	messages [bellBatch]byte
	rung     bool
	step     poller.Job
	settled  func()

	serving        bool   // the host is attached, and its memory mapped
	waiting        bool   // for the function to settle
	unacknowledged bool   // the request has been carried out, and Done does not say so yet
	sequence       uint32 // of that request
}

func newSession(f *file, function *npi.Function) *session {
	config := function.Config()
	s := &session{
		file: f, function: function, home: config.Home, vectors: config.MaxQueues + 1,
		arrived: make(chan struct{}), ended: make(chan error, 1),
	}
	s.step.Run = s.advance
	s.settled = func() {
		s.waiting = false
		s.schedule()
	}
	return s
}

// end asks the server to end the session. The first reason counts.
func (s *session) end(reason error) {
	select {
	case s.ended <- reason:
	default:
	}
}

// touch runs access, and ends the session if the host has cut the control area off.
func (s *session) touch(access func(*windowfile.Control)) (intact bool) {
	if intact = s.file.guard(access); !intact {
		s.end(errTruncated)
	}
	return intact
}

func (s *session) listen() (err error) {
	s.watch, err = s.home.Watch(s.file.bell, poller.Readable, s.hear)
	return err
}

// stop makes the session leave the function alone. Interrupts go on until the function has let go of the host.
func (s *session) stop() {
	s.serving = false
	s.watch.Stop()
}

func (s *session) hear(poller.Ready) {
	n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(s.file.bell), uintptr(unsafe.Pointer(&s.messages)), bellBatch)
	switch {
	case errno == unix.EAGAIN:
	case errno != 0 || n == 0:
		s.watch.Stop()
		s.end(errHostLeft)
	case !s.rung:
		s.rung = true
		close(s.arrived)
	}
	if errno != 0 || !s.serving {
		return // Serving begins with a look at everything.
	}
	for _, message := range s.messages[:n] {
		if message == windowfile.BellRequest {
			s.schedule()
		} else if int(message) < 2*s.vectors {
			s.function.Ring(int(message))
		}
	}
}

// attach gives the function its host and the DMA area, and calls done when the file's descriptor is no longer needed for that.
func (s *session) attach(done func()) {
	host := npi.Host{Interrupt: s.interrupt, StatusChanged: s.schedule, AlwaysBusMaster: true}
	if !s.touch(func(c *windowfile.Control) { host.Doorbells, host.EventIndexes = c.Doorbells[:], c.EventIndexes[:] }) {
		done()
		return
	}
	s.function.Attach(host)
	memory := npi.Mapping{
		Address: windowfile.ControlBytes, Offset: windowfile.ControlBytes, Size: s.file.memoryBytes,
		FD: s.file.fd, Readable: true, Writable: true,
	}
	s.function.WhenSettled(func() {
		s.function.Map(memory, func(err error) {
			if err != nil {
				s.end(fmt.Errorf("map the DMA area: %w", err))
			} else {
				s.beginServing()
			}
			done()
		})
	})
}

// beginServing repeats every wake-up, since a predecessor may have died before it passed one on.
func (s *session) beginServing() {
	s.serving = true
	s.schedule()
	for vector := range s.vectors {
		s.function.Ring(2 * vector)
		s.function.Ring(2*vector + 1)
	}
	s.touch(func(c *windowfile.Control) {
		c.Done.ForceWake()
		for vector := range s.vectors {
			c.Interrupts[vector].ForceWake()
		}
	})
}

// schedule has advance run at the end of the turn, outside any call into the function.
func (s *session) schedule() { s.home.Defer(&s.step) }

// advance shows the host the registers and takes its next request. A successor
// repeats a request that Done has not acknowledged, which changes nothing.
func (s *session) advance() {
	if !s.serving || s.waiting {
		return
	}
	if s.function.Busy() {
		s.waiting = true
		s.function.WhenSettled(s.settled)
		return
	}
	var registers [mirroredBytes]byte
	for at := 0; at < mirroredBytes; at += 4 {
		s.function.ReadBAR0(uint64(at), registers[at:at+4])
	}
	var r request
	if !s.touch(func(c *windowfile.Control) { r = s.exchange(c, &registers) }) {
		s.serving = false
	} else if s.unacknowledged {
		s.carryOut(r)
		s.schedule()
	}
}

// request is a private copy of the host's request.
type request struct {
	operation, offset, size uint32
	value                   uint64
}

// exchange is all of advance that touches the file.
func (s *session) exchange(c *windowfile.Control, registers *[mirroredBytes]byte) request {
	for i := range mirroredBytes / 4 {
		c.Registers[i].Store(binary.LittleEndian.Uint32(registers[4*i:]))
	}
	if s.unacknowledged {
		c.Done.Count.Store(s.sequence)
		c.Done.Wake()
	}
	s.sequence = c.Request.Sequence.Load()
	s.unacknowledged = s.sequence != c.Done.Count.Load()
	return request{c.Request.Operation.Load(), c.Request.Offset.Load(), c.Request.Size.Load(), c.Request.Value.Load()}
}

// carryOut ignores an invalid request, as a bus would.
func (s *session) carryOut(r request) {
	switch {
	case r.operation == windowfile.OpReset:
		s.function.Reset()
	case r.operation == windowfile.OpWrite && (r.size == 4 || r.size == 8) && r.offset <= nvme.RegDoorbells-r.size:
		var value [8]byte
		binary.LittleEndian.PutUint64(value[:], r.value)
		s.function.WriteBAR0(uint64(r.offset), value[:r.size])
	}
}

// interrupt runs on the poller of the queue that has completions.
func (s *session) interrupt(_ *poller.Poller, vector int) {
	s.touch(func(c *windowfile.Control) {
		c.Interrupts[vector].Count.Add(1)
		c.Interrupts[vector].Wake()
	})
}
