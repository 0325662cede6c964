package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// termTimeout is how long a termination request may wait for the socket.
const termTimeout = 100 * time.Millisecond

// blockingConn is a connection that goroutines use with blocking calls: an admin queue, or an I/O queue that is
// still being set up.
//
// Until serve is called, one goroutine sends each command and reads its response. It never reads ahead, so the
// socket can be handed to a poller between commands.
type blockingConn struct {
	raw     net.Conn // closing it interrupts everything
	conn    net.Conn // raw, or TLS over it
	timeout time.Duration

	tx, rx      pdu.Framing
	maxH2CBytes uint32

	served  bool
	writing chan struct{} // a lock that each write takes
	header  [pdu.MaxDataOffset]byte

	lifetime context.Context // cancelled, with the cause, when the connection fails
	end      context.CancelCauseFunc
	failing  sync.Once
	closing  atomic.Bool // we have sent FIN, so the end of the stream is no failure

	mu      sync.Mutex
	calls   map[uint16]*call
	lastCID uint16
}

// call is one command in flight. Only the reader changes it, until done is closed.
type call struct {
	data       []byte // to be filled by the target
	received   int
	mayBeShort bool
	badDigest  bool
	completion nvme.Completion
	done       chan struct{}
	release    func()
}

func newBlockingConn(conn net.Conn, timeout time.Duration) *blockingConn {
	bc := &blockingConn{
		raw: conn, conn: conn, timeout: timeout, tx: pdu.Framing{FromHost: true},
		writing: make(chan struct{}, 1), calls: map[uint16]*call{},
	}
	bc.lifetime, bc.end = context.WithCancelCause(context.Background())
	return bc
}

// fail closes the connection, and returns the error of the first call.
func (bc *blockingConn) fail(err error) error {
	bc.failing.Do(func() {
		if bc.closing.Load() {
			err = ErrClosed
		}
		_ = bc.raw.Close() // First, so that nothing is sent once lifetime has ended.
		bc.end(err)
	})
	return bc.err()
}

func (bc *blockingConn) err() error { return context.Cause(bc.lifetime) }

// failAfter fails the connection unless stop is called within timeout.
func (bc *blockingConn) failAfter(step string, timeout time.Duration) (stop func() bool) {
	return time.AfterFunc(timeout, func() {
		_ = bc.fail(fmt.Errorf("%w: %s took over %v", ErrTimeout, step, timeout))
	}).Stop
}

func (bc *blockingConn) write(wire []byte) error {
	bc.writing <- struct{}{}
	defer func() { <-bc.writing }()
	if _, err := bc.conn.Write(wire); err != nil {
		return bc.fail(fmt.Errorf("send: %w", err))
	}
	return nil
}

// request is a command to execute.
type request struct {
	name    string
	command nvme.Command
	data    []byte
	timeout time.Duration // zero for none
	release func()        // if set, called when the command completes
}

// do executes one step of setting up.
func (bc *blockingConn) do(name string, command nvme.Command, data []byte) (uint64, error) {
	return bc.execute(context.Background(), request{name: name, command: command, data: data, timeout: bc.timeout})
}

// execute returns the command's result. If ctx ends first, the command goes on without its caller.
func (bc *blockingConn) execute(ctx context.Context, r request) (result uint64, err error) {
	c, err := bc.begin(r)
	for err == nil && !bc.served && !isClosed(c.done) {
		err = bc.receive()
	}
	if err == nil {
		err = bc.await(ctx, c)
	}
	if err == nil {
		result, err = c.completion.Result, c.completion.Status().Err()
	}
	if err == nil && c.badDigest {
		err = accel.ErrDigest
	}
	if err != nil {
		return result, fmt.Errorf("%s: %w", r.name, err)
	}
	copy(r.data, c.data)
	return result, nil
}

func (bc *blockingConn) await(ctx context.Context, c *call) error {
	select {
	case <-c.done:
	case <-bc.lifetime.Done():
	case <-ctx.Done():
	}
	switch {
	case isClosed(c.done):
		return nil
	case bc.err() != nil:
		return bc.err()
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

// begin sends a command. Its data goes in the capsule, where every target takes 8 KiB for admin and Fabrics
// commands (NVMe/TCP 1.0, 3.3.1).
func (bc *blockingConn) begin(r request) (*call, error) {
	c := &call{done: make(chan struct{}), mayBeShort: r.command.Opcode == nvme.OpFabrics}
	var inCapsule []byte
	if directionOf(&r.command) == toController {
		inCapsule = r.data
	} else {
		c.data = make([]byte, len(r.data))
	}
	stop := func() bool { return false }
	if r.timeout > 0 {
		stop = bc.failAfter(r.name, r.timeout)
	}
	c.release = func() {
		stop()
		if r.release != nil {
			r.release()
		}
	}
	r.command.CID = bc.register(c)
	setDataPointer(&r.command, len(r.data), len(inCapsule) > 0)
	wire := make([]byte, bc.tx.Layout(pdu.TypeCommand, len(inCapsule)).Bytes)
	frame := bc.tx.PutCommand(wire, &r.command, len(inCapsule))
	copy(frame.Data(wire), inCapsule)
	frame.PutDataDigest(wire, pdu.Digest(inCapsule))
	return c, bc.write(wire)
}

// register gives c the next free command id. It skips FFFFh, which the error log uses for "no command"
// (NVMe 1.4, 5.14.1).
func (bc *blockingConn) register(c *call) uint16 {
	bc.mu.Lock()
	defer bc.mu.Unlock()
	for {
		if bc.lastCID++; bc.lastCID != 0xffff && bc.calls[bc.lastCID] == nil {
			bc.calls[bc.lastCID] = c
			return bc.lastCID
		}
	}
}

func (bc *blockingConn) find(cid uint16) *call {
	bc.mu.Lock()
	defer bc.mu.Unlock()
	return bc.calls[cid]
}

// serve starts the reader, after which any goroutine may execute commands.
func (bc *blockingConn) serve() {
	bc.served = true
	go func() {
		for {
			if bc.receive() != nil {
				return
			}
		}
	}()
}

// receive handles one PDU. If it returns an error, the connection is closed.
func (bc *blockingConn) receive() error {
	frame, err := bc.readHeader()
	switch {
	case err != nil:
	case frame.Type == pdu.TypeResponse:
		err = bc.complete(pdu.Response(bc.header[:]))
	case frame.Type == pdu.TypeC2HData:
		err = bc.readData(frame)
	default:
		err = unexpected(frame, bc.header[:])
	}
	if err != nil {
		return bc.reject(err)
	}
	return nil
}

// reject closes the connection. If the last PDU broke the protocol, it first sends H2CTermReq (NVMe/TCP 1.0, 3.5).
func (bc *blockingConn) reject(err error) error {
	if violation, ok := err.(*pdu.Error); ok { //nolint:errorlint // A wrapped one is the target's C2HTermReq, which gets no answer.
		defer time.AfterFunc(termTimeout, func() { _ = bc.fail(violation) }).Stop()
		wire := make([]byte, pdu.MaxTermBytes)
		bc.writing <- struct{}{}
		defer func() { <-bc.writing }()
		_, _ = bc.conn.Write(wire[:bc.tx.PutTerm(wire, violation, bc.header[:])])
	}
	return bc.fail(err)
}

// readHeader reads all that precedes the next PDU's data.
func (bc *blockingConn) readHeader() (pdu.Frame, error) {
	clear(bc.header[:])
	for have := 0; ; {
		frame, err := bc.rx.Parse(bc.header[:have])
		if !errors.Is(err, pdu.ErrShort) {
			return frame, err
		}
		if err := bc.read(bc.header[have:frame.DataOffset]); err != nil {
			return frame, err
		}
		have = frame.DataOffset
	}
}

func (bc *blockingConn) read(into []byte) error {
	if _, err := io.ReadFull(bc.conn, into); err != nil {
		return fmt.Errorf("receive: %w", err)
	}
	return nil
}

func (bc *blockingConn) readData(frame pdu.Frame) error {
	t := pdu.TransferOf(bc.header[:])
	c := bc.find(t.CID)
	if c == nil {
		return unknownCommand(pdu.FieldCID, t.CID)
	}
	if err := checkRange(t, c.received, len(c.data)); err != nil {
		return err
	}
	wire := make([]byte, frame.Bytes)
	if err := bc.read(wire[frame.DataOffset:]); err != nil {
		return err
	}
	c.received += copy(c.data[c.received:], frame.Data(wire))
	if frame.HasDataDigest() && frame.DataDigest(wire) != pdu.Digest(frame.Data(wire)) {
		c.badDigest = true
	}
	if frame.Flags&pdu.FlagSuccess != 0 {
		return bc.complete(nvme.Completion{CID: t.CID})
	}
	return nil
}

func (bc *blockingConn) complete(completion nvme.Completion) error {
	c := bc.find(completion.CID)
	if c == nil {
		return unknownCommand(pdu.FieldResponseCID, completion.CID)
	}
	if completion.Status().Code() == nvme.Success && c.received < len(c.data) && !c.mayBeShort {
		return errEarlySuccess()
	}
	bc.mu.Lock()
	delete(bc.calls, completion.CID)
	bc.mu.Unlock()
	c.completion = completion
	c.release()
	close(c.done)
	return nil
}
