package tcptarget_test

import (
	"bufio"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/internal/devicetest"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	subsystemNQN = "nqn.2026-01.test:subsystem"
	hostNQN      = "nqn.2026-01.test:host"
	blockBytes   = 512
	patience     = 30 * time.Second
)

var bothDigests = pdu.ICReq{HeaderDigest: true, DataDigest: true}

// rig is a server with one port, one subsystem and one namespace.
type rig struct {
	testing.TB
	server    *tcptarget.Server
	port      *tcptarget.Port
	subsystem *nvmf.Subsystem
	device    *devicetest.Device
}

func newRig(t testing.TB, config tcptarget.Config) *rig {
	t.Helper()
	if config.Pollers == nil {
		config.Pollers = pollertest.Start(t, 2)
	}
	g := &rig{TB: t, device: devicetest.New(t, blockBytes, 1<<16)}
	var err error
	g.subsystem, err = nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: subsystemNQN})
	must(t, err)
	t.Cleanup(g.subsystem.Close)
	must(t, g.subsystem.AddNamespace(1, [16]byte{1}, g.device))
	g.server, err = tcptarget.NewServer(config)
	must(t, err)
	t.Cleanup(g.server.Close)
	must(t, g.server.AddSubsystem(g.subsystem, tcptarget.Access{AnyHost: true}))
	g.port, err = g.server.Listen("127.0.0.1:0")
	must(t, err)
	return g
}

func must(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	if got != want {
		t.Helper()
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func noise(seed byte, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// peer is the host's end of one connection, with no checks on what it sends.
type peer struct {
	testing.TB
	socket net.Conn
	reader *bufio.Reader
	tx, rx pdu.Framing
	limit  int // MAXH2CDATA
}

func (g *rig) dial() *peer {
	socket, err := net.Dial("tcp", g.port.Addr().String())
	must(g, err)
	g.Cleanup(func() { socket.Close() })
	must(g, socket.SetDeadline(time.Now().Add(patience)))
	return &peer{TB: g.TB, socket: socket, reader: bufio.NewReader(socket), tx: pdu.Framing{FromHost: true}}
}

func icReq(request pdu.ICReq) []byte {
	wire := make([]byte, pdu.ICBytes)
	request.Put(wire)
	return wire
}

func (g *rig) initialized(request pdu.ICReq) *peer {
	p := g.dial()
	p.write(icReq(request))
	_, wire := p.next(pdu.TypeICResp)
	response, err := pdu.ParseICResp(wire, request)
	must(g, err)
	p.tx, p.rx = pdu.Framings(request, response)
	p.limit = int(response.MaxH2CData)
	return p
}

// connection is the parameters of a Connect.
type connection struct {
	subsystem, host string
	controller      uint16
	qid             uint16
	entries         uint32
	attributes      uint32
	keepAlive       time.Duration
}

func adminConnection() connection {
	return connection{subsystem: subsystemNQN, host: hostNQN, controller: nvme.AnyController, entries: 32}
}

func (c connection) queue(controller, qid uint16) connection {
	c.controller, c.qid, c.entries = controller, qid, 256
	return c
}

func (c connection) command() (nvme.Command, []byte) {
	data := nvme.ConnectData{CNTLID: c.controller}
	copy(data.SUBNQN[:], c.subsystem)
	copy(data.HOSTNQN[:], c.host)
	return nvme.Command{
		Opcode: nvme.OpFabrics, NSID: uint32(nvme.FabricsConnect),
		CDW10: uint32(c.qid) << 16, CDW11: c.attributes<<16 | (c.entries - 1), CDW12: uint32(c.keepAlive.Milliseconds()),
	}, nvme.Marshal(&data)
}

func (p *peer) connect(c connection) nvme.Completion {
	p.write(p.capsule(c.command()))
	return p.response()
}

func setCC(value uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.OpFabrics, NSID: uint32(nvme.FabricsPropertySet), CDW11: nvme.RegCC, CDW12: value}
}

func (p *peer) csts() uint32 {
	return uint32(p.ok(p.run(nvme.Command{Opcode: nvme.OpFabrics, NSID: uint32(nvme.FabricsPropertyGet), CDW11: nvme.RegCSTS})).Result)
}

// enabled returns the admin queue of a new controller, and its ID.
func (g *rig) enabled(c connection) (*peer, uint16) {
	admin := g.initialized(bothDigests)
	id := uint16(admin.ok(admin.connect(c)).Result)
	admin.ok(admin.run(setCC(nvme.CCEnable | nvme.CCEntrySizes)))
	return admin, id
}

func (g *rig) associate(request pdu.ICReq) (admin, queue *peer) {
	admin, id := g.enabled(adminConnection())
	queue = g.initialized(request)
	queue.ok(queue.connect(adminConnection().queue(id, 1)))
	return admin, queue
}

func (p *peer) write(wire []byte) {
	p.Helper()
	_, err := p.socket.Write(wire)
	must(p, err)
}

// capsule returns a command PDU. If there is data, its SGL points at that.
func (p *peer) capsule(command nvme.Command, data []byte) []byte {
	if len(data) > 0 && command.Flags == 0 {
		command.SetSGL(nvme.SGLDescriptor{Type: nvme.SGLInCapsule, Length: uint32(len(data))})
	}
	wire := make([]byte, p.tx.Layout(pdu.TypeCommand, len(data)).Bytes)
	return fill(p.tx.PutCommand(wire, &command, len(data)), wire, data)
}

func (p *peer) dataPDU(transfer pdu.Transfer, data []byte) []byte {
	transfer.Length = uint32(len(data))
	wire := make([]byte, p.tx.Layout(pdu.TypeH2CData, len(data)).Bytes)
	return fill(p.tx.PutData(wire, transfer, pdu.FlagLast), wire, data)
}

func fill(frame pdu.Frame, wire, data []byte) []byte {
	copy(frame.Data(wire), data)
	frame.PutDataDigest(wire, pdu.Digest(data))
	return wire
}

// next reads a PDU of one of the given types, and checks its digests.
func (p *peer) next(types ...pdu.Type) (pdu.Frame, []byte) {
	p.Helper()
	header, err := p.reader.Peek(pdu.CommonBytes)
	must(p, err)
	wire := make([]byte, int(header[4])|int(header[5])<<8|int(header[6])<<16)
	_, err = io.ReadFull(p.reader, wire)
	must(p, err)
	frame, err := p.rx.Parse(wire)
	must(p, err)
	if !slices.Contains(types, frame.Type) {
		p.Fatalf("got %v (% x), want one of %v", frame.Type, wire[:24], types)
	}
	if frame.HasDataDigest() && frame.DataDigest(wire) != pdu.Digest(frame.Data(wire)) {
		p.Fatal("bad data digest")
	}
	return frame, wire
}

func (p *peer) response() nvme.Completion {
	p.Helper()
	_, wire := p.next(pdu.TypeResponse)
	return pdu.Response(wire)
}

func (p *peer) ok(completion nvme.Completion) nvme.Completion {
	if completion.Status() != nvme.Success {
		p.Helper()
		p.Fatalf("command %d failed with %v", completion.CID, completion.Status())
	}
	return completion
}

func (p *peer) run(command nvme.Command) nvme.Completion {
	p.Helper()
	p.write(p.capsule(command, nil))
	return p.response()
}

func withTransfer(command nvme.Command, length int) nvme.Command {
	command.SetSGL(nvme.SGLDescriptor{Type: nvme.SGLTransportData, Length: uint32(length)})
	return command
}

// fetch runs a command that returns data.
func (p *peer) fetch(command nvme.Command, length int) []byte {
	p.Helper()
	p.write(p.capsule(withTransfer(command, length), nil))
	frame, wire := p.next(pdu.TypeC2HData)
	p.ok(p.response())
	return frame.Data(wire)
}

// ask sends a command whose data is to follow, and returns the R2T.
func (p *peer) ask(command nvme.Command, length int) pdu.Transfer {
	p.Helper()
	p.write(p.capsule(withTransfer(command, length), nil))
	_, wire := p.next(pdu.TypeR2T)
	return pdu.TransferOf(wire)
}

func (p *peer) answer(r2t pdu.Transfer, data []byte) {
	for chunk := range slices.Chunk(data, p.limit) {
		p.write(p.dataPDU(r2t, chunk))
		r2t.Offset += uint32(len(chunk))
	}
}

func (p *peer) expectEnd() {
	p.Helper()
	var timeout net.Error
	if b, err := p.reader.ReadByte(); err == nil || errors.As(err, &timeout) && timeout.Timeout() {
		p.Fatalf("the connection went on: read %#x, %v", b, err)
	}
}

// blockCommand covers length bytes from block lba.
func blockCommand(opcode uint8, cid uint16, lba uint64, length int) nvme.Command {
	command := nvme.Command{Opcode: opcode, CID: cid, NSID: 1}
	command.SetRange(lba, uint32(length/blockBytes))
	return command
}
