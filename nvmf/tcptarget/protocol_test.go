package tcptarget_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/tcp/pdu"
)

func (p *peer) expectTermination(want pdu.FatalStatus) {
	p.Helper()
	_, wire := p.next(pdu.TypeC2HTerm)
	equal(p, "fatal status", pdu.TermOf(wire).Status, want)
	p.expectEnd()
}

func TestBreachEarnsATerminationRequest(t *testing.T) {
	data := noise(1, 16384)
	answerWith := func(edit func(*pdu.Transfer), length int) func(*rig, *peer) []byte {
		return func(_ *rig, p *peer) []byte {
			r2t := p.ask(blockCommand(nvme.OpWrite, 1, 0, 12288), 12288)
			edit(&r2t)
			return p.dataPDU(r2t, data[:length])
		}
	}
	for name, test := range map[string]struct {
		breach func(*rig, *peer) []byte
		want   pdu.FatalStatus
	}{
		"not NVMe":     {func(*rig, *peer) []byte { return []byte("GET / HTTP/1.1\r\n\r\n") }, pdu.InvalidHeaderField},
		"second ICReq": {func(*rig, *peer) []byte { return icReq(bothDigests) }, pdu.SequenceError},
		"header digest": {func(_ *rig, p *peer) []byte {
			wire := p.capsule(flush, nil)
			wire[20] ^= 1
			return wire
		}, pdu.HeaderDigestError},
		"capsule too long": {func(_ *rig, p *peer) []byte {
			return p.capsule(blockCommand(nvme.OpWrite, 1, 0, len(data)), data)
		}, pdu.LimitExceeded},
		"queue overflows": {func(g *rig, p *peer) []byte {
			g.device.Stall()
			return bytes.Repeat(p.capsule(flush, nil), 257)
		}, pdu.SequenceError},
		"data not asked for": {func(_ *rig, p *peer) []byte { return p.dataPDU(pdu.Transfer{}, data[:512]) }, pdu.InvalidHeaderField},
		"wrong tag":          {answerWith(func(r *pdu.Transfer) { r.Tag = 999 }, 512), pdu.InvalidHeaderField},
		"wrong command":      {answerWith(func(r *pdu.Transfer) { r.CID++ }, 512), pdu.InvalidHeaderField},
		"gap in the data":    {answerWith(func(r *pdu.Transfer) { r.Offset = 512 }, 512), pdu.DataOutOfRange},
		"past MAXH2CDATA":    {answerWith(func(*pdu.Transfer) {}, 8196), pdu.LimitExceeded},
		"too much data": {func(_ *rig, p *peer) []byte {
			return p.dataPDU(p.ask(blockCommand(nvme.OpWrite, 1, 0, 512), 512), data[:1024])
		}, pdu.DataOutOfRange},
	} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, tcptarget.Config{MaxH2CData: 8192})
			admin, p := g.associate(bothDigests)
			p.write(test.breach(g, p))
			p.expectTermination(test.want)
			equal(t, "commands left with the device", g.device.Stalled(), 0)
			admin.ok(admin.run(keepAlive))
		})
	}
}

func TestBadStart(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	p := g.dial()
	p.write(p.capsule(adminConnection().command()))
	p.expectTermination(pdu.SequenceError)

	p = g.dial()
	request := icReq(bothDigests)
	request[8] = 1 // the format version
	p.write(request)
	p.expectTermination(pdu.UnsupportedParameter)

	p = g.initialized(bothDigests)
	farewell := make([]byte, pdu.MaxTermBytes)
	p.write(farewell[:p.tx.PutTerm(farewell, pdu.InvalidField(0, ""), nil)])
	p.expectEnd()
}

// FuzzConnection sends any bytes on a new, an admin or an I/O connection. The
// server must come to their end, and still serve a host.
func FuzzConnection(f *testing.F) {
	seed := &peer{tx: pdu.Framing{FromHost: true}}
	block := noise(1, blockBytes)
	f.Add(uint8(0), slices.Concat(icReq(pdu.ICReq{}), seed.capsule(discoveryConnection().command()), seed.capsule(setCC(1), nil),
		seed.capsule(withTransfer(nvme.GetLogPage(nvme.LogDiscovery, 0, 0, 2048), 2048), nil)))
	f.Add(uint8(1), slices.Concat(seed.capsule(setCC(1), nil), seed.capsule(requestEvent, nil),
		seed.capsule(withTransfer(nvme.Command{Opcode: nvme.AdminIdentify, CDW10: 1}, 4096), nil),
		seed.capsule(setCC(1|nvme.CCShutdownNormal), nil), seed.capsule(setCC(0), nil)))
	f.Add(uint8(2), slices.Concat(seed.dataPDU(pdu.Transfer{}, block), seed.dataPDU(pdu.Transfer{Offset: blockBytes}, block),
		seed.capsule(blockCommand(nvme.OpWrite, 1, 3, blockBytes), block), seed.capsule(blockCommand(nvme.OpCompare, 2, 3, blockBytes), block),
		seed.capsule(withTransfer(blockCommand(nvme.OpRead, 3, 3, blockBytes), blockBytes), nil), seed.capsule(flush, nil)))

	f.Fuzz(func(t *testing.T, start uint8, stream []byte) {
		g := newRig(t, tcptarget.Config{})
		var p *peer
		switch start % 3 {
		case 0:
			p = g.dial()
		case 1:
			p = g.initialized(pdu.ICReq{})
			p.ok(p.connect(adminConnection()))
		default:
			_, p = g.associate(pdu.ICReq{})
			p.ask(blockCommand(nvme.OpWrite, 0, 0, 2*blockBytes), 2*blockBytes)
		}
		_, _ = p.socket.Write(stream) // The server may hang up first.
		socket, _ := p.socket.(*net.TCPConn)
		_ = socket.CloseWrite()
		if _, err := io.Copy(io.Discard, p.reader); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the server did not hang up")
		}
		g.enabled(adminConnection())
	})
}
