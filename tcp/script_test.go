package tcp

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	testSubNQN  = "nqn.2026-12.test:subsystem"
	testHostNQN = "nqn.2026-12.test:host"
	testID      = 42
)

// scriptedTarget is a minimal controller behind net.Pipe, for use under synctest.
type scriptedTarget struct {
	greeting func(*pdu.ICResp)
	// script sees each command first, and returns whether it has dealt with it.
	script   func(*session, nvme.Command) bool
	identity nvme.IdentifyController
	entries  uint64 // CAP.MQES

	mu       sync.Mutex
	commands []nvme.Command
	terms    []pdu.FatalStatus
	open     int
}

func newScriptedTarget() *scriptedTarget {
	target := &scriptedTarget{entries: 127, identity: nvme.IdentifyController{IOCCSZ: 4}}
	copy(target.identity.SUBNQN[:], testSubNQN)
	return target
}

func (target *scriptedTarget) options() Options {
	return Options{Address: "target:4420", SubNQN: testSubNQN, HostNQN: testHostNQN, Dial: target.dial}
}

func (target *scriptedTarget) connect(t *testing.T, o Options) *Controller {
	t.Helper()
	c, err := Connect(t.Context(), o)
	must(t, err)
	t.Cleanup(c.Close)
	return c
}

// seen returns the commands so far that have the given opcode.
func (target *scriptedTarget) seen(opcode uint8) (found []nvme.Command) {
	target.mu.Lock()
	defer target.mu.Unlock()
	for _, command := range target.commands {
		if command.Opcode == opcode {
			found = append(found, command)
		}
	}
	return found
}

func (target *scriptedTarget) locked(change func()) {
	target.mu.Lock()
	defer target.mu.Unlock()
	change()
}

// hostEnd hands an I/O queue a socket on which nothing happens.
type hostEnd struct{ net.Conn }

func (c hostEnd) Detach() (Socket, error) {
	return &memorySocket{room: unlimited}, c.Close()
}

func (target *scriptedTarget) dial(context.Context, string, string) (net.Conn, error) {
	host, conn := net.Pipe()
	target.locked(func() { target.open++ })
	go func() {
		s := &session{target: target, conn: conn, rx: pdu.Framing{FromHost: true}}
		for s.serveOne() {
		}
		conn.Close()
		target.locked(func() { target.open-- })
	}()
	return hostEnd{host}, nil
}

// session is one connection of a scriptedTarget.
type session struct {
	target *scriptedTarget
	conn   net.Conn
	rx, tx pdu.Framing
	config uint32
}

func (s *session) read() (wire []byte, frame pdu.Frame, err error) {
	for want := pdu.CommonBytes; len(wire) < want; want = max(frame.DataOffset, frame.Bytes) {
		have := len(wire)
		wire = append(wire, make([]byte, want-have)...)
		if _, err = io.ReadFull(s.conn, wire[have:]); err != nil {
			break
		}
		if frame, err = s.rx.Parse(wire); !errors.Is(err, pdu.ErrShort) && err != nil {
			break
		}
	}
	return wire, frame, err
}

func (s *session) write(wire []byte) { _, _ = s.conn.Write(wire) }

func (s *session) serveOne() bool {
	wire, frame, err := s.read()
	if err != nil {
		return false
	}
	switch target := s.target; frame.Type {
	case pdu.TypeICReq:
		request, _ := pdu.ParseICReq(wire)
		if request.HPDA != 0 || request.MaxR2T != 0 { // as Linux does
			return false
		}
		response := pdu.ICResp{HeaderDigest: request.HeaderDigest, DataDigest: request.DataDigest, MaxH2CData: 8192, CPDA: 5}
		if target.greeting != nil {
			target.greeting(&response)
		}
		s.rx, s.tx = pdu.Framings(request, response)
		response.Put(wire)
		s.write(wire)
	case pdu.TypeH2CTerm:
		target.locked(func() { target.terms = append(target.terms, pdu.TermOf(wire).Status) })
	default:
		var command nvme.Command
		pdu.Command(wire, &command)
		target.locked(func() { target.commands = append(target.commands, command) })
		if target.script == nil || !target.script(s, command) {
			s.execute(command)
		}
	}
	return true
}

func isFabrics(command nvme.Command, commandType uint8) bool {
	return command.Opcode == nvme.OpFabrics && command.NSID == uint32(commandType)
}

func (s *session) execute(command nvme.Command) {
	var result uint64
	switch {
	case isFabrics(command, nvme.FabricsConnect) && command.SGL().Type == nvme.SGLInCapsule:
		result = testID
	case isFabrics(command, nvme.FabricsPropertySet):
		s.config = command.CDW12
	case isFabrics(command, nvme.FabricsPropertyGet) && command.CDW11 == nvme.RegCAP:
		result = s.target.entries
	case isFabrics(command, nvme.FabricsPropertyGet):
		result = uint64(s.config & nvme.CCEnable)
		if s.config&nvme.CCShutdownMask != 0 {
			result |= uint64(nvme.CSTSShutdownComplete)
		}
	case command.Opcode == nvme.AdminIdentify && uint8(command.CDW10) == nvme.CNSController:
		s.give(command, nvme.Marshal(&s.target.identity))
		return
	case command.Opcode == nvme.AdminSetFeatures:
		result = 2<<16 | 3
	case command.Opcode == nvme.AdminKeepAlive:
	case command.Opcode == nvme.AdminAsyncEvent:
		return
	default:
		s.respond(command, nvme.InvalidField, 0)
		return
	}
	s.respond(command, nvme.Success, result)
}

// respond returns true, for scripts to end with.
func (s *session) respond(command nvme.Command, status nvme.Status, result uint64) bool {
	completion := nvme.Completion{CID: command.CID, Result: result}
	completion.SetStatus(status)
	wire := make([]byte, pdu.MaxDataOffset)
	s.write(wire[:s.tx.PutResponse(wire, &completion).Bytes])
	return true
}

// give sends data in two uneven PDUs, and no response.
func (s *session) give(command nvme.Command, data []byte) bool {
	s.write(s.dataPDU(command, 0, data[:3], 0))
	s.write(s.dataPDU(command, 3, data[3:], lastAndSuccess))
	return true
}

func (s *session) dataPDU(command nvme.Command, offset int, data []byte, flags pdu.Flags) []byte {
	wire := make([]byte, s.tx.Layout(pdu.TypeC2HData, len(data)).Bytes)
	frame := s.tx.PutData(wire, pdu.Transfer{CID: command.CID, Offset: uint32(offset), Length: uint32(len(data))}, flags)
	copy(frame.Data(wire), data)
	frame.PutDataDigest(wire, pdu.Digest(data))
	return wire
}

// timed returns how long work takes on synctest's clock.
func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}
