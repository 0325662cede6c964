package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// termTimeout is how long a termination request may wait for the socket.
const termTimeout = 100 * time.Millisecond

// link is a connection in blocking use: an admin queue, or an I/O queue that is being set up.
//
// Until serve is called, one goroutine uses it, and reads its own answers. It
// never reads ahead, so the connection can be handed on between commands.
type link struct {
	raw     net.Conn // closing it interrupts everything
	conn    net.Conn // raw, or TLS over it
	timeout time.Duration

	tx, rx      pdu.Framing
	maxH2CBytes uint32

	served  bool
	writing chan struct{} // held for each write
	header  [pdu.MaxDataOffset]byte

	life    context.Context // ends, with a cause, when the link fails
	end     context.CancelCauseFunc
	failing sync.Once

	mu      sync.Mutex
	calls   map[uint16]*call
	lastCID uint16
}

// call is one command in flight. Only the reader changes it, until done is closed.
type call struct {
	data       []byte // to be filled by the target
	received   int
	mayBeShort bool
	damaged    bool
	completion nvme.Completion
	done       chan struct{}
	release    func()
}

func newLink(conn net.Conn, timeout time.Duration) *link {
	l := &link{
		raw: conn, conn: conn, timeout: timeout, tx: pdu.Framing{FromHost: true},
		writing: make(chan struct{}, 1), calls: map[uint16]*call{},
	}
	l.life, l.end = context.WithCancelCause(context.Background())
	return l
}

// fail ends the link, and returns the first reason that it was given.
func (l *link) fail(err error) error {
	l.failing.Do(func() {
		_ = l.raw.Close() // First, so that nothing is sent once life has ended.
		l.end(err)
	})
	return l.err()
}

func (l *link) err() error { return context.Cause(l.life) }

// limit fails the link unless the returned function is called in time.
func (l *link) limit(step string, timeout time.Duration) (stop func() bool) {
	return time.AfterFunc(timeout, func() {
		_ = l.fail(fmt.Errorf("%w: %s took over %v", ErrTimeout, step, timeout))
	}).Stop
}

func (l *link) write(wire []byte) error {
	l.writing <- struct{}{}
	defer func() { <-l.writing }()
	if _, err := l.conn.Write(wire); err != nil {
		return l.fail(fmt.Errorf("send: %w", err))
	}
	return nil
}

// request is a command to execute.
type request struct {
	name    string
	command nvme.Command
	data    []byte
	timeout time.Duration // zero for none
	release func()        // if set, called when the command no longer has a place in the queue
}

// do executes one step of setting up.
func (l *link) do(name string, command nvme.Command, data []byte) (uint64, error) {
	return l.execute(context.Background(), request{name: name, command: command, data: data, timeout: l.timeout})
}

// execute returns the command's result. If ctx ends first, the command goes on without its caller.
func (l *link) execute(ctx context.Context, r request) (result uint64, err error) {
	c, err := l.begin(r)
	for err == nil && !l.served && !isClosed(c.done) {
		err = l.receive()
	}
	if err == nil {
		err = l.await(ctx, c)
	}
	if err == nil {
		result, err = c.completion.Result, c.completion.Status().Err()
	}
	if err == nil && c.damaged {
		err = accel.ErrDigest
	}
	if err != nil {
		return result, fmt.Errorf("%s: %w", r.name, err)
	}
	copy(r.data, c.data)
	return result, nil
}

func (l *link) await(ctx context.Context, c *call) error {
	select {
	case <-c.done:
	case <-l.life.Done():
	case <-ctx.Done():
	}
	switch {
	case isClosed(c.done):
		return nil
	case l.err() != nil:
		return l.err()
	default:
		return context.Cause(ctx)
	}
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// begin sends a command.
func (l *link) begin(r request) (*call, error) {
	c := &call{done: make(chan struct{}), mayBeShort: r.command.Opcode == nvme.OpFabrics}
	var inCapsule []byte
	if directionOf(&r.command) == toController {
		inCapsule = r.data
	} else {
		c.data = make([]byte, len(r.data))
	}
	stop := func() bool { return false }
	if r.timeout > 0 {
		stop = l.limit(r.name, r.timeout)
	}
	c.release = func() {
		stop()
		if r.release != nil {
			r.release()
		}
	}
	r.command.CID = l.register(c)
	setDataPointer(&r.command, len(r.data), len(inCapsule) > 0)
	wire := make([]byte, l.tx.Layout(pdu.TypeCommand, len(inCapsule)).Bytes)
	frame := l.tx.PutCommand(wire, &r.command, len(inCapsule))
	copy(frame.Data(wire), inCapsule)
	frame.PutDataDigest(wire, pdu.Digest(inCapsule))
	return c, l.write(wire)
}

// register gives c an id that has not been used for as long as possible.
func (l *link) register(c *call) uint16 {
	l.mu.Lock()
	defer l.mu.Unlock()
	for {
		if l.lastCID++; l.lastCID != 0xffff && l.calls[l.lastCID] == nil {
			l.calls[l.lastCID] = c
			return l.lastCID
		}
	}
}

func (l *link) find(cid uint16) *call {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.calls[cid]
}

// serve starts the reader, after which any goroutine may execute commands.
func (l *link) serve() {
	l.served = true
	go func() {
		for {
			if l.receive() != nil {
				return
			}
		}
	}()
}

// receive handles one PDU. Any error has ended the link.
func (l *link) receive() error {
	frame, err := l.readHeader()
	switch {
	case err != nil:
	case frame.Type == pdu.TypeResponse:
		err = l.complete(pdu.Response(l.header[:]))
	case frame.Type == pdu.TypeC2HData:
		err = l.readData(frame)
	default:
		err = unexpected(frame, l.header[:])
	}
	if err != nil {
		return l.reject(err)
	}
	return nil
}

// reject ends the link, with a termination request if the last PDU was at fault.
func (l *link) reject(err error) error {
	if breach, ok := err.(*pdu.Error); ok { //nolint:errorlint // A wrapped one is the target's complaint, which gets no answer.
		defer time.AfterFunc(termTimeout, func() { _ = l.fail(breach) }).Stop()
		wire := make([]byte, pdu.MaxTermBytes)
		l.writing <- struct{}{}
		defer func() { <-l.writing }()
		_, _ = l.conn.Write(wire[:l.tx.PutTerm(wire, breach, l.header[:])])
	}
	return l.fail(err)
}

// readHeader reads all that precedes the next PDU's data.
func (l *link) readHeader() (pdu.Frame, error) {
	clear(l.header[:])
	for have := 0; ; {
		frame, err := l.rx.Parse(l.header[:have])
		if !errors.Is(err, pdu.ErrShort) {
			return frame, err
		}
		if err := l.read(l.header[have:frame.DataOffset]); err != nil {
			return frame, err
		}
		have = frame.DataOffset
	}
}

func (l *link) read(into []byte) error {
	if _, err := io.ReadFull(l.conn, into); err != nil {
		return fmt.Errorf("receive: %w", err)
	}
	return nil
}

func (l *link) readData(frame pdu.Frame) error {
	t := pdu.TransferOf(l.header[:])
	c := l.find(t.CID)
	if c == nil {
		return unknownCommand(pdu.FieldCID, t.CID)
	}
	if err := checkRange(t, c.received, len(c.data)); err != nil {
		return err
	}
	wire := make([]byte, frame.Bytes)
	if err := l.read(wire[frame.DataOffset:]); err != nil {
		return err
	}
	c.received += copy(c.data[c.received:], frame.Data(wire))
	if frame.HasDataDigest() && frame.DataDigest(wire) != pdu.Digest(frame.Data(wire)) {
		c.damaged = true
	}
	if frame.Flags&pdu.FlagSuccess != 0 {
		return l.complete(nvme.Completion{CID: t.CID})
	}
	return nil
}

func (l *link) complete(completion nvme.Completion) error {
	c := l.find(completion.CID)
	if c == nil {
		return unknownCommand(pdu.FieldResponseCID, completion.CID)
	}
	if completion.Status().Code() == nvme.Success && c.received < len(c.data) && !c.mayBeShort {
		return errEarlySuccess()
	}
	l.mu.Lock()
	delete(l.calls, completion.CID)
	l.mu.Unlock()
	c.completion = completion
	c.release()
	close(c.done)
	return nil
}
