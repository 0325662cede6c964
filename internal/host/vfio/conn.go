// Package vfio is a vfio-user client. It shares no code with the server, so
// that each checks the other.
//
// A Conn is safe for concurrent use. Its goroutine reads replies until Close,
// and fails the connection on a reply that matches no request.
package vfio

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Commands.
const (
	CmdVersion     uint16 = 1
	CmdDMAMap      uint16 = 2
	CmdDMAUnmap    uint16 = 3
	CmdDeviceInfo  uint16 = 4
	CmdRegionInfo  uint16 = 5
	CmdIRQInfo     uint16 = 7
	CmdSetIRQs     uint16 = 8
	CmdRegionRead  uint16 = 9
	CmdRegionWrite uint16 = 10
	CmdReset       uint16 = 13
)

// Flags of a message header.
const (
	FlagReply   uint32 = 0x01
	FlagNoReply uint32 = 0x10
	FlagError   uint32 = 0x20

	flagTypeMask uint32 = 0x0f
)

const (
	headerBytes   = 16
	maxReplyBytes = 2 << 20
	maxReplyFDs   = 8
)

var le = binary.LittleEndian

// ErrDisconnected means that the server closed the connection.
var ErrDisconnected = errors.New("the device closed the connection")

// Reply is the answer to a request. The caller closes FDs.
type Reply struct {
	Body []byte
	FDs  []int

	command uint16
	err     error
}

// Conn is a connection to a vfio-user server.
type Conn struct {
	socket  *net.UnixConn
	timeout time.Duration

	sendMu sync.Mutex
	nextID uint16
	out    []byte

	mu      sync.Mutex
	waiting map[uint16]chan Reply
	err     error
	failed  chan struct{}
}

// Dial connects to the socket at path. A request fails if it has no reply within timeout.
func Dial(ctx context.Context, path string, timeout time.Duration) (*Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	c := &Conn{timeout: timeout, waiting: map[uint16]chan Reply{}, failed: make(chan struct{})}
	c.socket, _ = socket.(*net.UnixConn)
	go c.receive()
	return c, nil
}

// Close drops the connection.
func (c *Conn) Close() { c.fail(net.ErrClosed) }

// Err returns why the connection ended, or nil while it lasts.
func (c *Conn) Err() error {
	select {
	case <-c.failed:
		return c.err
	default:
		return nil
	}
}

func (c *Conn) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = err
		close(c.failed)
		_ = c.socket.Close()
	}
}

// AppendMessage appends a message in wire form.
func AppendMessage(wire []byte, id, command uint16, flags uint32, body []byte) []byte {
	wire = le.AppendUint16(le.AppendUint16(wire, id), command)
	wire = le.AppendUint32(wire, uint32(headerBytes+len(body)))
	wire = le.AppendUint32(le.AppendUint32(wire, flags), 0)
	return append(wire, body...)
}

// Call sends a request and waits for its reply. An error reply becomes a unix.Errno.
func (c *Conn) Call(ctx context.Context, command uint16, body []byte, fds ...int) (Reply, error) {
	answer := make(chan Reply, 1)
	c.send(command, body, fds, answer)
	timer := time.NewTimer(c.timeout)
	defer timer.Stop()
	var reply Reply
	select {
	case reply = <-answer:
	case <-ctx.Done():
		return Reply{}, ctx.Err()
	case <-timer.C:
		c.fail(fmt.Errorf("no reply to vfio-user command %d within %v", command, c.timeout))
		return Reply{}, c.Err()
	case <-c.failed:
		if len(answer) == 0 {
			return Reply{}, c.Err()
		}
		reply = <-answer // It came just before the end.
	}
	if reply.command != command {
		closeAll(reply.FDs)
		c.fail(fmt.Errorf("vfio-user command %d was answered as command %d", command, reply.command))
		return Reply{}, c.Err()
	}
	return reply, reply.err
}

// send writes one message. With no answer channel it asks for no reply, and does not allocate.
func (c *Conn) send(command uint16, body []byte, fds []int, answer chan Reply) {
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	c.nextID++
	flags := FlagNoReply
	if answer != nil {
		flags = 0
		c.mu.Lock()
		c.waiting[c.nextID] = answer
		c.mu.Unlock()
	}
	c.out = AppendMessage(c.out[:0], c.nextID, command, flags, body)
	err := c.socket.SetWriteDeadline(time.Now().Add(c.timeout))
	sent := 0
	if err == nil && len(fds) > 0 {
		sent, _, err = c.socket.WriteMsgUnix(c.out, unix.UnixRights(fds...), nil)
	}
	if err == nil && sent < len(c.out) {
		_, err = c.socket.Write(c.out[sent:])
	}
	if err != nil {
		c.fail(explain(err))
	}
}

func explain(err error) error {
	for _, hangUp := range []error{io.EOF, io.ErrUnexpectedEOF, unix.EPIPE, unix.ECONNRESET} {
		if errors.Is(err, hangUp) {
			return ErrDisconnected
		}
	}
	return err
}

func (c *Conn) receive() {
	for {
		id, reply, err := c.readReply()
		c.mu.Lock()
		answer := c.waiting[id]
		delete(c.waiting, id)
		c.mu.Unlock()
		if err == nil && answer == nil {
			err = fmt.Errorf("vfio-user reply %d to command %d matches no request", id, reply.command)
		}
		if err != nil {
			closeAll(reply.FDs)
			c.fail(explain(err))
			return
		}
		answer <- reply
	}
}

func (c *Conn) readReply() (id uint16, reply Reply, err error) {
	header, control := make([]byte, headerBytes), make([]byte, unix.CmsgSpace(4*maxReplyFDs))
	n, controlBytes, _, _, err := c.socket.ReadMsgUnix(header, control)
	if err != nil {
		return 0, reply, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlBytes])
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		reply.FDs = append(reply.FDs, fds...)
	}
	if _, err := io.ReadFull(c.socket, header[n:]); err != nil {
		return 0, reply, err
	}
	size, flags := le.Uint32(header[4:]), le.Uint32(header[8:])
	if size < headerBytes || size > maxReplyBytes || flags&flagTypeMask != FlagReply {
		return 0, reply, fmt.Errorf("bad vfio-user reply header %x", header)
	}
	reply.command, reply.Body = le.Uint16(header[2:]), make([]byte, size-headerBytes)
	if flags&FlagError != 0 {
		reply.err = fmt.Errorf("vfio-user command %d: %w", reply.command, unix.Errno(le.Uint32(header[12:])))
	}
	_, err = io.ReadFull(c.socket, reply.Body)
	return le.Uint16(header), reply, err
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
