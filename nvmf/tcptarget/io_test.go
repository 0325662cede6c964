package tcptarget_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/tcp/pdu"
)

const longest = bdev.MaxTransferBytes

// writeMany has writes of many lengths in flight at once, cut into segments at random, and reads them back.
func writeMany(g *rig, p *peer, nsid uint32, inCapsuleBytes int, stall bool) {
	random := rand.New(rand.NewPCG(1, 2))
	command := func(opcode uint8, i, length int) nvme.Command {
		c := blockCommand(opcode, uint16(i), uint64(i*longest/blockBytes), length)
		c.NSID = nsid
		return c
	}
	if stall {
		g.device.Stall()
	}
	var written [][]byte
	var stream []byte
	for i := range 24 {
		data := noise(byte(i), min(blockBytes<<random.IntN(10)+blockBytes*random.IntN(2), longest))
		written = append(written, data)
		if len(data) <= inCapsuleBytes {
			stream = append(stream, p.capsule(command(nvme.OpWrite, i, len(data)), data)...)
			continue
		}
		r2t := p.ask(command(nvme.OpWrite, i, len(data)), len(data))
		for chunk := range slices.Chunk(data, p.limit) {
			stream = append(stream, p.dataPDU(r2t, chunk)...)
			r2t.Offset += uint32(len(chunk))
		}
	}
	for len(stream) > 0 {
		n := min(len(stream), 1+random.IntN(1<<random.IntN(19)))
		p.write(stream[:n])
		stream = stream[n:]
	}
	if stall {
		eventually(g, "the device holds every write", func() bool { return g.device.Stalled() == len(written) })
		g.device.Resume()
	}
	for range written {
		p.ok(p.response())
	}
	for i, data := range written {
		if !bytes.Equal(p.fetch(command(nvme.OpRead, i, len(data)), len(data)), data) {
			g.Errorf("write %d, of %d bytes, read back wrong", i, len(data))
		}
	}
}

func TestWritesReadBack(t *testing.T) {
	for name, test := range map[string]struct {
		config  tcptarget.Config
		request pdu.ICReq
		stall   bool
	}{
		"no digests":            {config: tcptarget.Config{InCapsuleBytes: 8192}},
		"both digests":          {config: tcptarget.Config{InCapsuleBytes: 65536}, request: bothDigests},
		"aligned for the host":  {config: tcptarget.Config{InCapsuleBytes: 4096}, request: pdu.ICReq{HPDA: 31, DataDigest: true}},
		"small PDUs only":       {config: tcptarget.Config{InCapsuleBytes: -1, MaxH2CData: 4100}, request: pdu.ICReq{HeaderDigest: true}},
		"a device that is slow": {config: tcptarget.Config{InCapsuleBytes: 8192}, request: bothDigests, stall: true},
	} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, test.config)
			_, p := g.associate(test.request)
			writeMany(g, p, 1, test.config.InCapsuleBytes, test.stall)
		})
	}
}

func TestServesAnEncryptedDevice(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	key, err := crypto.NewKey(noise(1, 32), noise(2, 32))
	must(t, err)
	var layout crypto.Layout
	device, err := crypto.NewDevice(g.device, key, layout)
	must(t, err)
	must(t, g.subsystem.AddNamespace(2, [16]byte{2}, device))
	_, p := g.associate(bothDigests)
	writeMany(g, p, 2, 8192, true)

	zero, read := blockCommand(nvme.OpWriteZeroes, 0, 0, 4096), blockCommand(nvme.OpRead, 0, 0, 4096)
	stored := func() []byte { return p.fetch(blockCommand(nvme.OpRead, 0, 0, 4096), 4096) }
	zero.NSID, read.NSID = 2, 2
	p.ok(p.run(zero))
	equal(t, "zeroes read back", bytes.Equal(p.fetch(read, 4096), make([]byte, 4096)), true)
	equal(t, "zeroes are stored in the clear", bytes.Equal(stored(), make([]byte, 4096)), false)
}

func TestHostThatStopsReadingHoldsUpOnlyItself(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	_, slow := g.associate(bothDigests)
	_, neighbour := g.associate(bothDigests)
	data := noise(1, longest)
	slow.answer(slow.ask(blockCommand(nvme.OpWrite, 0, 0, longest), longest), data)
	slow.ok(slow.response())
	g.device.Calls()

	const reads = 255
	g.device.Stall()
	for cid := range uint16(reads) {
		slow.write(slow.capsule(withTransfer(blockCommand(nvme.OpRead, cid, 0, longest), longest), nil))
	}
	slow.run(nvme.Command{Opcode: 0x70}) // Its response shows that the reads have arrived.
	equal(t, "bytes of buffers in use", g.device.Stalled()*longest, 4<<20)
	g.device.Resume()
	equal(t, "the neighbour's data is right", bytes.Equal(neighbour.fetch(blockCommand(nvme.OpRead, 0, 0, longest), longest), data), true)

	answered := make(map[uint16]bool)
	for range reads {
		frame, wire := slow.next(pdu.TypeC2HData)
		equal(t, "the data is right", bytes.Equal(frame.Data(wire), data), true)
		answered[slow.ok(slow.response()).CID] = true
	}
	equal(t, "reads answered", len(answered), reads)
}

func TestBadDataDigestFailsOnlyItsCommand(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	_, p := g.associate(bothDigests)
	data := noise(1, 8192)
	damage := func(wire []byte) []byte {
		wire[len(wire)-100] ^= 1
		return wire
	}
	p.write(damage(p.capsule(blockCommand(nvme.OpWrite, 1, 0, len(data)), data)))
	first := p.response()
	equal(t, "status in a capsule", first.Status(), nvme.TransientTransportError|nvme.More)

	r2t := p.ask(blockCommand(nvme.OpWrite, 2, 0, len(data)), len(data))
	p.write(damage(p.dataPDU(r2t, data[:4096])))
	r2t.Offset = 4096
	p.answer(r2t, data[4096:])
	second := p.response()
	equal(t, "status after R2T", second.Status(), nvme.TransientTransportError|nvme.More)
	equal(t, "requests of the device", len(g.device.Calls()), 0)
	p.ok(p.run(nvme.Command{Opcode: nvme.OpFlush, NSID: 1}))
}

func TestBadSGLs(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	_, p := g.associate(bothDigests)
	for name, test := range map[string]struct {
		opcode    uint8
		sgl       nvme.SGLDescriptor
		inCapsule int
		want      nvme.Status
	}{
		"host address":       {nvme.OpRead, nvme.SGLDescriptor{Type: nvme.SGLDataBlock, Length: 1024}, 0, nvme.InvalidSGLType},
		"read into capsule":  {nvme.OpRead, nvme.SGLDescriptor{Type: nvme.SGLInCapsule, Length: 1024}, 1024, nvme.InvalidSGLType},
		"both ways at once":  {nvme.OpWrite, nvme.SGLDescriptor{Type: nvme.SGLTransportData, Length: 1024}, 1024, nvme.InvalidSGLType},
		"empty":              {nvme.OpRead, nvme.SGLDescriptor{Type: nvme.SGLTransportData}, 0, nvme.InvalidSGLLength},
		"short":              {nvme.OpRead, nvme.SGLDescriptor{Type: nvme.SGLTransportData, Length: 512}, 0, nvme.InvalidSGLLength},
		"long":               {nvme.OpRead, nvme.SGLDescriptor{Type: nvme.SGLTransportData, Length: 2048}, 0, nvme.InvalidSGLLength},
		"huge":               {nvme.OpWrite, nvme.SGLDescriptor{Type: nvme.SGLTransportData, Length: 1 << 31}, 0, nvme.InvalidSGLLength},
		"beyond the capsule": {nvme.OpWrite, nvme.SGLDescriptor{Type: nvme.SGLInCapsule, Address: 4, Length: 1024}, 1024, nvme.InvalidSGLLength},
		"wild offset":        {nvme.OpWrite, nvme.SGLDescriptor{Type: nvme.SGLInCapsule, Address: 1<<64 - 8, Length: 1024}, 1024, nvme.InvalidSGLOffset},
	} {
		command := blockCommand(test.opcode, 0, 0, 1024)
		command.SetSGL(test.sgl)
		p.write(p.capsule(command, make([]byte, test.inCapsule)))
		response := p.response()
		equal(t, name, response.Status().Code(), test.want)
	}
	prps := p.run(blockCommand(nvme.OpRead, 0, 0, 1024))
	equal(t, "PRPs", prps.Status().Code(), nvme.InvalidField)

	// Linux pads the ranges of Dataset Management to a page.
	p.write(p.capsule(nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: 1, CDW11: nvme.DSMDeallocate}, make([]byte, 4096)))
	p.ok(p.response())
}

func TestSubmissionQueueHead(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	_, id := g.enabled(adminConnection())
	small := adminConnection().queue(id, 1)
	small.entries = 3
	p := g.initialized(bothDigests)
	heads := []uint16{p.ok(p.connect(small)).SQHead}
	for range 3 {
		heads = append(heads, p.ok(p.run(nvme.Command{Opcode: nvme.OpFlush, NSID: 1})).SQHead)
	}
	equal(t, "heads", [4]uint16(heads), [4]uint16{1, 2, 0, 1})

	free := adminConnection().queue(id, 2)
	free.attributes = 1 << 2
	p = g.initialized(bothDigests)
	equal(t, "head without flow control", p.ok(p.connect(free)).SQHead, 0xffff)
	p.write(p.capsule(withTransfer(blockCommand(nvme.OpRead, 0, 0, 512), 512), nil))
	frame, _ := p.next(pdu.TypeC2HData)
	equal(t, "SUCCESS flag", frame.Flags&pdu.FlagSuccess, pdu.FlagSuccess)
	equal(t, "the next response", p.run(nvme.Command{Opcode: nvme.OpFlush, NSID: 1, CID: 9}).CID, 9)
}

// exchanger returns a function that has depth commands answered, without allocating.
func exchanger(g *rig, opcode uint8, length, depth int) func() {
	must(g, g.subsystem.AddNamespace(2, [16]byte{2}, g.device.Memory))
	_, p := g.associate(bothDigests)
	var commands []byte
	answerBytes := depth * p.rx.Layout(pdu.TypeResponse, 0).Bytes
	for i := range depth {
		command := blockCommand(opcode, uint16(i), uint64(i*length/blockBytes), length)
		command.NSID = 2
		if opcode == nvme.OpWrite {
			commands = append(commands, p.capsule(command, noise(1, length))...)
		} else {
			commands = append(commands, p.capsule(withTransfer(command, length), nil)...)
			answerBytes += p.rx.Layout(pdu.TypeC2HData, length).Bytes
		}
	}
	answers := make([]byte, answerBytes)
	return func() {
		p.write(commands)
		_, err := io.ReadFull(p.socket, answers)
		must(g, err)
		p.ok(pdu.Response(answers[len(answers)-p.rx.Layout(pdu.TypeResponse, 0).Bytes:]))
	}
}

func TestIOAllocatesNothing(t *testing.T) {
	for _, opcode := range []uint8{nvme.OpRead, nvme.OpWrite} {
		exchange := exchanger(newRig(t, tcptarget.Config{}), opcode, 4096, 16)
		for range 50 {
			exchange()
		}
		equal(t, "allocations", testing.AllocsPerRun(200, exchange), 0)
	}
}

func BenchmarkLoopback(b *testing.B) {
	for name, opcode := range map[string]uint8{"read": nvme.OpRead, "write": nvme.OpWrite} {
		b.Run(name+"/64x4096", func(b *testing.B) {
			exchange := exchanger(newRig(b, tcptarget.Config{}), opcode, 4096, 64)
			b.SetBytes(64 * 4096)
			for b.Loop() {
				exchange()
			}
		})
	}
}
