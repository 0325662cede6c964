// Package virtio is the front end of the vhost-user protocol, with a driver's side of a split virtqueue.
// It shares no code with npid's back end. It checks little, so that tests can misbehave with it.
package virtio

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

var le = binary.LittleEndian

// Request is a kind of message (vhost-user, Front-end message types).
type Request uint32

// The requests.
const (
	GetFeatures         Request = 1
	SetFeatures         Request = 2
	SetOwner            Request = 3
	SetMemTable         Request = 5
	SetLogBase          Request = 6
	SetVringNum         Request = 8
	SetVringAddr        Request = 9
	SetVringBase        Request = 10
	GetVringBase        Request = 11
	SetVringKick        Request = 12
	SetVringCall        Request = 13
	GetProtocolFeatures Request = 15
	SetProtocolFeatures Request = 16
	GetQueueNum         Request = 17
	SetVringEnable      Request = 18
	SetBackendReqFD     Request = 21
	GetConfig           Request = 24
	GetInflightFD       Request = 31
	SetInflightFD       Request = 32
	AddMemReg           Request = 37
	RemMemReg           Request = 38
)

// Features of a block device.
const (
	ReadOnly   = 1 << 5
	BlockSize  = 1 << 6
	Flush      = 1 << 9
	Topology   = 1 << 10
	Multiqueue = 1 << 12
	Discard    = 1 << 13
	Zeroes     = 1 << 14
	LogAll     = 1 << 26
	Indirect   = 1 << 28
	EventIndex = 1 << 29
	Protocol   = 1 << 30
	Version1   = 1 << 32
)

const (
	protocolMultiqueue = 1 << 0
	protocolReplyAck   = 1 << 3
	protocolConfig     = 1 << 9

	version1  = 1
	isReply   = 1 << 2
	needReply = 1 << 3
)

// ErrRefused is the error of a request that the back end has answered with a failure.
var ErrRefused = errors.New("the back end refused it")

// Conn is a connection to a back end. Any goroutine may use it.
type Conn struct {
	// Features are those that both sides have, and Queues is how many the back end allows.
	Features uint64
	Queues   int

	mu      sync.Mutex
	socket  *net.UnixConn
	timeout time.Duration
	acks    bool
}

// Dial connects, and agrees on those of the wanted features that the back end offers.
func Dial(ctx context.Context, path string, wanted uint64, timeout time.Duration) (*Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	c := &Conn{timeout: timeout}
	c.socket, _ = socket.(*net.UnixConn)
	if err := c.negotiate(wanted | Protocol | Version1); err != nil {
		c.Close()
		return nil, fmt.Errorf("%w (a device needs a volume, and serves one host at a time)", err)
	}
	return c, nil
}

func (c *Conn) negotiate(wanted uint64) error {
	offered, err := c.number(GetFeatures)
	if c.Features = offered & wanted; err != nil {
		return err
	}
	protocol, err := c.number(GetProtocolFeatures)
	if err != nil {
		return err
	}
	if err := c.Tell(SetProtocolFeatures, Pack(protocol&(protocolMultiqueue|protocolReplyAck|protocolConfig))); err != nil {
		return err
	}
	c.acks = protocol&protocolReplyAck != 0
	queues, err := c.number(GetQueueNum)
	c.Queues = int(min(queues, 256))
	return errors.Join(err, c.Tell(SetOwner, nil), c.Tell(SetFeatures, Pack(c.Features)))
}

// Pack lays out numbers of fixed size as a payload.
func Pack(fields ...any) (payload []byte) {
	for _, field := range fields {
		var err error
		if payload, err = binary.Append(payload, le, field); err != nil {
			panic(err)
		}
	}
	return payload
}

// Tell sends a request that has no reply of its own, and waits for its acknowledgement.
func (c *Conn) Tell(request Request, payload []byte, fds ...int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.acks {
		return c.send(request, 0, payload, fds)
	}
	answer, _, err := c.exchange(request, needReply, payload, fds)
	if err == nil && le.Uint64(answer) != 0 {
		return fmt.Errorf("vhost-user request %d: %w", request, ErrRefused)
	}
	return err
}

// Ask returns a request's reply, which has at least 8 bytes, and the descriptor that came with it or -1.
func (c *Conn) Ask(request Request, payload []byte, fds ...int) (answer []byte, fd int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.exchange(request, 0, payload, fds)
}

func (c *Conn) number(request Request) (uint64, error) {
	answer, _, err := c.Ask(request, nil)
	if err != nil {
		return 0, err
	}
	return le.Uint64(answer), nil
}

func (c *Conn) send(request Request, flags uint32, payload []byte, fds []int) error {
	var control []byte
	if len(fds) > 0 {
		control = unix.UnixRights(fds...)
	}
	_ = c.socket.SetDeadline(time.Now().Add(c.timeout)) // It fails only if the write does.
	if _, _, err := c.socket.WriteMsgUnix(Pack(request, flags|version1, uint32(len(payload)), payload), control, nil); err != nil {
		return fmt.Errorf("vhost-user request %d: %w", request, err)
	}
	return nil
}

func (c *Conn) exchange(request Request, flags uint32, payload []byte, fds []int) (answer []byte, fd int, err error) {
	if err := c.send(request, flags, payload, fds); err != nil {
		return nil, -1, err
	}
	header, control := make([]byte, 12), make([]byte, unix.CmsgSpace(4))
	n, controlBytes, _, _, err := c.socket.ReadMsgUnix(header, control)
	if err == nil {
		_, err = io.ReadFull(c.socket, header[n:])
	}
	size := le.Uint32(header[8:])
	if err == nil && (Request(le.Uint32(header)) != request || le.Uint32(header[4:])&isReply == 0 || size < 8 || size > 4096) {
		err = fmt.Errorf("a reply starts with % x", header)
	}
	if err == nil {
		answer = make([]byte, size)
		_, err = io.ReadFull(c.socket, answer)
	}
	if err != nil {
		return nil, -1, fmt.Errorf("vhost-user request %d: %w", request, err)
	}
	if parts, _ := unix.ParseSocketControlMessage(control[:controlBytes]); len(parts) > 0 {
		if passed, _ := unix.ParseUnixRights(&parts[0]); len(passed) > 0 {
			return answer, passed[0], nil
		}
	}
	return answer, -1, nil
}

// UserOffset is how far above its guest address the front end says that it has mapped any memory.
const UserOffset = 0x7f00_0000_0000

// Share makes a file the guest's only memory.
func (c *Conn) Share(fd int, address uint64, size int) error {
	return c.Tell(SetMemTable, Pack(uint64(1), address, uint64(size), address+UserOffset, uint64(0)), fd)
}

// Size reads the disk's size and its block size, both in bytes.
func (c *Conn) Size() (bytes uint64, blockBytes int, err error) {
	const fieldBytes, configBytes = 12, 24
	answer, _, err := c.Ask(GetConfig, Pack(uint32(0), uint32(configBytes), uint32(0), make([]byte, configBytes)))
	if err != nil || len(answer) != fieldBytes+configBytes {
		return 0, 0, errors.Join(errors.New("cannot read the device's configuration"), err)
	}
	if blockBytes = SectorBytes; c.Features&BlockSize != 0 {
		blockBytes = int(le.Uint32(answer[fieldBytes+20:]))
	}
	return le.Uint64(answer[fieldBytes:]) * SectorBytes, blockBytes, nil
}

// Start has the back end serve a ring, from an index of its available ring.
func (c *Conn) Start(r *Ring, base uint16) error {
	return errors.Join(
		c.Tell(SetVringNum, Pack(r.Index, uint32(r.Size))), c.Tell(SetVringBase, Pack(r.Index, uint32(base))), c.SetAddresses(r),
		c.Tell(SetVringCall, Pack(uint64(r.Index)), r.CallFD), c.Tell(SetVringKick, Pack(uint64(r.Index)), r.KickFD),
		c.Tell(SetVringEnable, Pack(r.Index, uint32(1))))
}

// SetAddresses says where a ring is, and that its used ring is to be logged in a migration.
func (c *Conn) SetAddresses(r *Ring) error {
	available, used := r.Address+uint64(availableAt(r.Size)), r.Address+uint64(UsedAt(r.Size))
	return c.Tell(SetVringAddr, Pack(r.Index, uint32(1), r.Address+UserOffset, used+UserOffset, available+UserOffset, used))
}

// Stop returns the base for the next Start, once the ring's requests have ended.
func (c *Conn) Stop(r *Ring) (base uint16, err error) {
	answer, _, err := c.Ask(GetVringBase, Pack(r.Index, uint32(0)))
	if err != nil {
		return 0, err
	}
	return le.Uint16(answer[4:]), nil
}

// Err says whether the back end has closed the connection.
func (c *Conn) Err() error {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return err
	}
	polled := []unix.PollFd{{Events: unix.POLLRDHUP}}
	if err = raw.Control(func(fd uintptr) { polled[0].Fd = int32(fd); _, _ = unix.Poll(polled, 0) }); polled[0].Revents != 0 {
		return errors.New("the device has closed the connection")
	}
	return err
}

// Close disconnects.
func (c *Conn) Close() { _ = c.socket.Close() }
