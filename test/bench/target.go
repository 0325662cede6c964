package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	maxIOBytes     = 128 << 10
	inCapsuleBytes = 16 << 10 // as Linux's target has it
	queueEntries   = 256
)

// The target moves this much in one system call, and then gives the host a turn.
const (
	targetReceiveBytes = 132 << 10
	targetSendBytes    = 128 << 10
)

// target is the leanest NVMe/TCP target that will do, so that the middle is what limits a run.
// It trusts its hosts, and all its namespaces are the one volume. It belongs to its poller.
type target struct {
	poller        *poller.Poller
	volume        *volume
	listener      int
	port          int
	zeroCopyReads bool  // the run has no writes, so the volume can be sent by reference
	network       *gate // delays the answers of every namespace that has no gate of its own
	subsystems    map[string]*subsystem
	controllers   uint16
	connections   map[*connection]struct{}
	err           error // the first breach of the protocol
}

func newTarget(p *poller.Poller) (t *target, err error) {
	t = &target{poller: p, volume: newVolume(), connections: map[*connection]struct{}{}}
	t.network, t.subsystems = newGate(p, 0, 0), map[string]*subsystem{}
	if t.listener, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
		return nil, err
	}
	err = errors.Join(
		unix.SetsockoptInt(t.listener, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
		// Any user may choose Reno. A system's default may be BBR, whose pacing timers would make the target the limit.
		unix.SetsockoptString(t.listener, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno"),
		unix.Bind(t.listener, &unix.SockaddrInet4{Addr: loopback}),
		unix.Listen(t.listener, unix.SOMAXCONN))
	name, _ := unix.Getsockname(t.listener)
	if address, ok := name.(*unix.SockaddrInet4); ok && err == nil {
		t.port = address.Port
		_, err = p.Watch(t.listener, poller.Readable, t.accept)
	}
	return t, err
}

func (t *target) close() {
	for c := range t.connections {
		c.close()
	}
	unix.Close(t.listener)
}

func (t *target) accept(poller.Ready) {
	fd, _, err := unix.Accept4(t.listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err != nil {
		return
	}
	c := &connection{target: t, subsystem: new(subsystem), fd: fd, rx: pdu.Framing{FromHost: true}, input: newInput()}
	c.headers = make([]byte, 0, 2*queueEntries*pdu.ICBytes)
	c.job.Run, c.resting = c.send, t.poller.NewTimer(c.send)
	if c.watch, err = t.poller.Watch(fd, poller.Readable, c.ready); err != nil {
		unix.Close(fd)
		return
	}
	t.connections[c] = struct{}{}
}

// answer is a PDU or two that the host is owed.
type answer struct {
	cid            uint16
	opcode         uint8 // OpRead for data and a response, OpWrite for an R2T, otherwise a response alone
	offset, length int
}

type connection struct {
	*target
	fd     int
	watch  *poller.Watch
	job    poller.Job
	rx, tx pdu.Framing
	input  input
	admin  adminState
	tls    *tlsServer // or nil

	subsystem *subsystem
	resting   *poller.Timer // is set while a slow path reads nothing

	answers  []answer
	headers  []byte
	gathered int // how much of headers is in vectors
	vectors  []unix.Iovec
	splicer  *splicer
	backlog  []byte // a private copy of what the socket has refused, or of admin answers
}

func (c *connection) close() {
	if _, open := c.connections[c]; open {
		delete(c.connections, c)
		c.watch.Stop()
		c.splicer.close()
		unix.Close(c.fd)
		c.fd = -1
	}
}

func (c *connection) ready(events poller.Ready) {
	c.poller.Defer(&c.job)
	if events == poller.Writable {
		return
	}
	in := &c.input
	if c.tls != nil {
		in = &c.tls.records
	}
	if in.receive(c.fd, targetReceiveBytes) != nil {
		c.close()
	} else if err := c.parse(); err != nil {
		c.err = errors.Join(c.err, fmt.Errorf("target: %w", err))
		c.close()
	}
}

func (c *connection) parse() error {
	if c.tls == nil && !c.rx.HeaderDigest && c.input.bytes[0] == recordHandshake {
		c.tls, c.input = &tlsServer{records: c.input}, newInput()
	}
	if c.tls != nil {
		reply, err := c.tls.open(&c.input)
		if err != nil {
			return err
		}
		c.backlog = append(c.backlog, reply...)
	}
	return c.input.parse(&c.rx, c.handle)
}

// enqueue has a copy of a PDU sent.
func (c *connection) enqueue(wire []byte) {
	if c.tls != nil {
		c.backlog = c.tls.out.seal(c.backlog, wire, recordData)
	} else {
		c.backlog = append(c.backlog, wire...)
	}
}

func (c *connection) handle(frame pdu.Frame, wire []byte) error {
	switch {
	case frame.Type == pdu.TypeICReq:
		return c.initialize(wire)
	case !c.rx.HeaderDigest || !c.rx.DataDigest:
		return errors.New("a host did not ask for both digests")
	case frame.Type == pdu.TypeH2CData:
		t := pdu.TransferOf(wire) // The tag is the block.
		c.store(int(t.Tag)*blockBytes+int(t.Offset), frame, wire)
		if frame.Flags&pdu.FlagLast != 0 {
			c.network.pass(c, answer{cid: t.CID})
		}
		return nil
	case frame.Type != pdu.TypeCommand:
		return fmt.Errorf("unexpected %v", frame.Type)
	}
	var command nvme.Command
	pdu.Command(wire, &command)
	if c.admin.isAdminQueue || command.Opcode == nvme.OpFabrics {
		return c.administer(&command, frame.Data(wire))
	}
	return c.execute(&command, frame, wire)
}

func (c *connection) execute(command *nvme.Command, frame pdu.Frame, wire []byte) error {
	a := answer{cid: command.CID}
	if command.Opcode == nvme.OpRead || command.Opcode == nvme.OpWrite {
		sectorBytes, sectors := blockBytes>>c.subsystem.sectorShift, uint64(volumeBlocks)<<c.subsystem.sectorShift
		if command.LBA() >= sectors || command.LBA()+uint64(command.Blocks()) > sectors {
			return fmt.Errorf("block %d is out of range", command.LBA())
		}
		a.offset, a.length = int(command.LBA())*sectorBytes, int(command.Blocks())*sectorBytes
		if frame.DataBytes > 0 {
			c.store(a.offset, frame, wire)
		} else {
			a.opcode = command.Opcode
		}
	}
	cmp.Or(c.subsystem.gates[command.NSID], c.network).pass(c, a)
	return nil
}

// store takes a PDU's data. A slow path then rests for as long as the data would have taken.
func (c *connection) store(offset int, frame pdu.Frame, wire []byte) {
	if rate := c.subsystem.slowBytesPerSecond; rate > 0 {
		c.resting.Reset(time.Duration(frame.DataBytes) * time.Second / time.Duration(rate))
	} else {
		c.volume.write(offset, frame.Data(wire), frame.DataDigest(wire))
	}
}

func (c *connection) initialize(wire []byte) error {
	request, err := pdu.ParseICReq(wire)
	response := pdu.ICResp{HeaderDigest: request.HeaderDigest, DataDigest: request.DataDigest, MaxH2CData: maxIOBytes}
	c.rx, c.tx = pdu.Framings(request, response)
	reply := make([]byte, pdu.ICBytes)
	response.Put(reply)
	c.enqueue(reply)
	return err
}

// send offers the socket one batch.
func (c *connection) send() {
	if c.tls != nil && len(c.backlog) == 0 && len(c.answers) > 0 {
		c.gather()
		c.sealVectors()
	}
	var err error
	switch {
	case c.fd < 0:
		return
	case c.splicer.hasBuffered():
		err = c.splicer.flush(c.fd)
	case len(c.backlog) > 0:
		var n int
		n, err = sendSome(c.fd, c.backlog)
		c.backlog = c.backlog[n:]
	case len(c.answers) > 0:
		if c.gather() >= zeroCopyMinBytes && c.zeroCopyReads && c.subsystem.gates == nil {
			err = c.spliceVectors()
		} else {
			err = c.sendVectors()
		}
	}
	want := poller.Readable
	if c.resting.IsSet() {
		want = 0
	}
	switch {
	case err != nil:
		c.close()
	case c.splicer.hasBuffered() || len(c.backlog) > 0 || len(c.answers) > 0:
		c.watch.Want(want | poller.Writable)
	default:
		c.watch.Want(want)
	}
}

// gather lays out the next batch, and returns how much data it has. Reads go straight from the volume.
func (c *connection) gather() (bytes int) {
	c.headers, c.vectors, c.gathered = c.headers[:0], c.vectors[:0], 0
	taken := 0
	for ; taken < min(len(c.answers), queueEntries) && bytes < targetSendBytes; taken++ {
		a := &c.answers[taken]
		transfer := pdu.Transfer{CID: a.cid, Length: uint32(a.length)}
		switch a.opcode {
		case nvme.OpWrite:
			transfer.Tag = uint16(a.offset / blockBytes)
			c.extend(c.tx.PutR2T(c.spare(), transfer).Bytes)
			continue
		case nvme.OpRead:
			data, digest := c.volume.read(a.offset, a.length)
			c.extend(c.tx.PutData(c.spare(), transfer, pdu.FlagLast).DataOffset)
			c.addVector(c.headers[c.gathered:])
			c.addVector(data)
			c.gathered = len(c.headers)
			c.headers = binary.LittleEndian.AppendUint32(c.headers, digest)
			bytes += a.length
		}
		c.extend(c.tx.PutResponse(c.spare(), &nvme.Completion{SQID: c.admin.queueID, CID: a.cid}).Bytes)
	}
	c.addVector(c.headers[c.gathered:])
	c.answers = append(c.answers[:0], c.answers[taken:]...)
	return bytes
}

func (c *connection) spare() []byte { return c.headers[len(c.headers):cap(c.headers)] }

func (c *connection) extend(bytes int) { c.headers = c.headers[:len(c.headers)+bytes] }

func (c *connection) addVector(data []byte) {
	c.vectors = append(c.vectors, unix.Iovec{Base: &data[0], Len: uint64(len(data))})
}

func bytesOf(v unix.Iovec) []byte { return unsafe.Slice(v.Base, v.Len) }

func (c *connection) sendVectors() error {
	message := unix.Msghdr{Iov: &c.vectors[0], Iovlen: uint64(len(c.vectors))}
	n, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(c.fd), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
	sent, err := transferred(n, errno)
	for _, v := range c.vectors {
		if sent < int(v.Len) {
			c.backlog = append(c.backlog, bytesOf(v)[sent:]...)
		}
		sent = max(sent-int(v.Len), 0)
	}
	return err
}
