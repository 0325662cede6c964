package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// The floor moves this much in one system call.
const (
	floorSendBytes    = 3 * maxIOBytes
	floorReceiveBytes = 2*maxIOBytes + lookaheadBytes
)

// floor is a bare loop that does only the cipher, the CRCs and the socket calls
// for a workload. It has no host: its plaintext never leaves its own core.
type floor struct {
	*workload
	clock  func() time.Duration
	now    time.Duration
	fd     int
	tx, rx pdu.Framing
	input  input
	output []byte
	unsent []byte
	owed   []owedPDU
	busy   time.Duration
}

// owedPDU is a slot's next command or, after an R2T, its data.
type owedPDU struct {
	command  nvme.Command
	transfer pdu.Transfer // has a length only for data
}

func (b *bench) measureFloor(ctx context.Context, s shape) (sample, error) {
	f := &floor{
		workload: newWorkload(s, plain64, b.load.latencies, make([]byte, s.memoryBytes())),
		clock:    b.load.poller.Clock, input: newInput(), output: make([]byte, floorSendBytes+2*maxIOBytes),
	}
	result, err := b.load.measure(f.workload, func() error {
		return onCPUs(b.cpus.subject, func() error { return f.run(ctx, b.load.target.port, b.duration) })
	})
	result.busy = f.busy
	return result, err
}

func (f *floor) run(ctx context.Context, port int, duration time.Duration) (err error) {
	if f.fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
		return err
	}
	defer unix.Close(f.fd)
	if err := f.connect(port); err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	f.now = f.clock()
	f.begin(f.now, duration)
	for index := range f.depth {
		f.submit(uint16(index))
	}
	for err == nil && f.outstanding > 0 {
		err = errors.Join(f.turn(), ctx.Err())
	}
	return err
}

// connect skips the Connect command, which the target does not insist on.
func (f *floor) connect(port int) error {
	request, wire := pdu.ICReq{HeaderDigest: true, DataDigest: true}, make([]byte, pdu.ICBytes)
	request.Put(wire)
	f.tx, f.rx = pdu.Framings(request, pdu.ICResp{HeaderDigest: true, DataDigest: true})
	f.unsent = wire
	return errors.Join(
		unix.SetsockoptInt(f.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
		unix.Connect(f.fd, &unix.SockaddrInet4{Addr: loopback, Port: port}),
		unix.SetNonblock(f.fd, true))
}

func (f *floor) turn() error {
	start, buffered := f.now, f.input.end-f.input.start
	if len(f.unsent) == 0 {
		f.stage()
	}
	var sent int
	var err error
	if len(f.unsent) > 0 {
		sent, err = sendSome(f.fd, f.unsent)
		f.unsent = f.unsent[sent:]
	}
	if err == nil && readable(f.fd) {
		err = f.input.receive(f.fd, floorReceiveBytes)
	}
	worked := sent > 0 || f.input.end-f.input.start > buffered
	if err == nil && worked {
		f.now = f.clock()
		err = f.input.parse(&f.rx, f.handle)
	}
	if f.now = f.clock(); worked {
		f.busy += f.now - start
	}
	return err
}

func (f *floor) submit(cid uint16) {
	owed := owedPDU{command: f.issue(int(cid), f.now).command(), transfer: pdu.Transfer{CID: cid}}
	owed.command.CID = cid
	f.owed = append(f.owed, owed)
}

func (f *floor) stage() {
	used, taken := 0, 0
	for ; taken < len(f.owed) && used < floorSendBytes; taken++ {
		var frame pdu.Frame
		owed, wire := &f.owed[taken], f.output[used:]
		s := &f.slots[owed.transfer.CID]
		if owed.transfer.Length > 0 {
			frame = f.tx.PutData(wire, owed.transfer, pdu.FlagLast)
		} else {
			inCapsule := 0
			if s.write && f.ioBytes <= inCapsuleBytes {
				inCapsule = f.ioBytes
			}
			frame = f.tx.PutCommand(wire, &owed.command, inCapsule)
		}
		if frame.DataBytes > 0 {
			first, step := plain64.tweaks(s.lba)
			frame.PutDataDigest(wire, volumeKey.EncryptCRC32C(frame.Data(wire), s.data, blockBytes, first, step, 0))
		}
		used += frame.Bytes
	}
	f.owed, f.unsent = append(f.owed[:0], f.owed[taken:]...), f.output[:used]
}

func (f *floor) handle(frame pdu.Frame, wire []byte) error {
	switch frame.Type {
	case pdu.TypeR2T:
		f.owed = append(f.owed, owedPDU{transfer: pdu.TransferOf(wire)})
	case pdu.TypeC2HData:
		s := &f.slots[pdu.TransferOf(wire).CID]
		if pdu.Digest(frame.Data(wire)) != frame.DataDigest(wire) {
			return fmt.Errorf("block %d has a wrong digest", s.lba)
		}
		first, step := plain64.tweaks(s.lba)
		volumeKey.Decrypt(s.data, frame.Data(wire), blockBytes, first, step)
	case pdu.TypeResponse:
		if response := pdu.Response(wire); f.complete(int(response.CID), response.Status().Err(), f.now) {
			f.submit(response.CID)
		}
	}
	return nil
}
