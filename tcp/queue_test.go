package tcp

import (
	"io"
	"reflect"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

func TestEachIORunsOneSequence(t *testing.T) {
	for _, size := range []int{4096, maxTransferBytes} {
		r := newRig(t, shape{blockBytes: 4096, inCapsuleBytes: 8192, slow: true})
		r.socket.readLimit = 1500
		plain := randomBytes(1, size)
		write := r.submit(nvme.OpWrite, plain)
		sent := r.expect(pdu.TypeCommand)
		cid := sent.command.CID
		if size > r.inCapsuleBytes {
			r.wantIdlePool() // It takes memory only when the target asks.
			r.ask(cid, 1, 0, size)
			sent = r.expect(pdu.TypeH2CData)
		}
		wantBytes(t, "ciphertext", sent.data, encrypted(plain, testLBA, 4096))
		r.wantIdlePool()
		r.respond(cid, nvme.Success)
		r.wantResult(write, Answered, nvme.Success)

		read, cid := r.start(nvme.OpRead, make([]byte, size))
		r.wantIdlePool()
		r.give(cid, 0, sent.data, lastAndSuccess)
		r.wantResult(read, Answered, nvme.Success)
		wantBytes(t, "plaintext", read.memory.Bytes, plain)

		want := [][]accel.Op{{accel.OpCopy, accel.OpEncrypt, accel.OpCRC32C}, {accel.OpCRC32C, accel.OpDecrypt, accel.OpCopy}}
		if !reflect.DeepEqual(r.driver.steps, want) {
			t.Errorf("%d bytes ran %v, want %v", size, r.driver.steps, want)
		}
	}
}

func TestOneSystemCallCarriesABatch(t *testing.T) {
	r := newRig(t, shape{blockBytes: 4096, inCapsuleBytes: 4096, depth: 32})
	for range 12 {
		r.submit(nvme.OpWrite, make([]byte, 4096))
		r.submit(nvme.OpRead, make([]byte, 4096))
	}
	var reads []uint16
	for range 12 {
		r.respond(r.expect(pdu.TypeCommand).command.CID, nvme.Success)
		reads = append(reads, r.expect(pdu.TypeCommand).command.CID)
	}
	r.settle()
	readsBefore := r.socket.reads
	for _, cid := range reads {
		r.give(cid, 0, make([]byte, 4096), lastAndSuccess)
	}
	r.settle()
	if s := r.socket; s.writes != 1 || s.reads != readsBefore+1 || r.queue.Outstanding() != 0 {
		t.Errorf("%d writes and %d reads, with %d outstanding", s.writes, s.reads-readsBefore, r.queue.Outstanding())
	}
}

func TestInCapsuleLimit(t *testing.T) {
	for _, c := range []struct {
		limit, size int
		want        uint8
	}{
		{0, 512, nvme.SGLTransportData},
		{4096, 4096, nvme.SGLInCapsule},
		{4096 - 16, 4096, nvme.SGLTransportData},
		{maxTransferBytes, maxTransferBytes, nvme.SGLInCapsule},
	} {
		r := newRig(t, shape{inCapsuleBytes: c.limit})
		r.submit(nvme.OpWrite, make([]byte, c.size))
		p := r.expect(pdu.TypeCommand)
		if sgl := p.command.SGL(); sgl.Type != c.want || int(sgl.Length) != c.size || (len(p.data) == c.size) != (c.want == nvme.SGLInCapsule) {
			t.Errorf("%+v: sent %+v with %d bytes", c, sgl, len(p.data))
		}
	}
}

func TestR2TsAreQueuedAndSplit(t *testing.T) {
	bothDrivers(t, shape{blockBytes: 512, maxH2CBytes: 4096, cpda: 9}, func(t *testing.T, r *rig) {
		plain := randomBytes(1, 16384)
		x, cid := r.start(nvme.OpWrite, plain)
		r.ask(cid, 11, 0, 10240)
		r.ask(cid, 22, 10240, 6144)
		var stored []byte
		for _, want := range []struct {
			tag    uint16
			length uint32
			last   bool
		}{{11, 4096, false}, {11, 4096, false}, {11, 2048, true}, {22, 4096, false}, {22, 2048, true}} {
			p := r.expect(pdu.TypeH2CData)
			wantHeader := pdu.Transfer{CID: cid, Tag: want.tag, Offset: uint32(len(stored)), Length: want.length}
			if p.transfer != wantHeader || (p.Flags&pdu.FlagLast != 0) != want.last || p.DataOffset != 40 {
				t.Fatalf("got %+v in %+v, want %+v", p.transfer, p.Frame, want)
			}
			stored = append(stored, p.data...)
		}
		wantBytes(t, "ciphertext", stored, encrypted(plain, testLBA, 512))
		r.respond(cid, nvme.Success)
		r.wantResult(x, Answered, nvme.Success)
	})
}

func TestBlockCutByR2TIsEncryptedOnce(t *testing.T) {
	bothDrivers(t, shape{blockBytes: 4096}, func(t *testing.T, r *rig) {
		x, cid := r.start(nvme.OpWrite, randomBytes(1, 4096))
		r.ask(cid, 0, 0, 1001)
		stored := r.expect(pdu.TypeH2CData).data
		clear(x.memory.Bytes) // The host scribbles between the two halves.
		r.ask(cid, 0, 1001, 4096-1001)
		stored = append(stored, r.expect(pdu.TypeH2CData).data...)
		wantBytes(t, "ciphertext", stored, encrypted(randomBytes(1, 4096), testLBA, 4096))
	})
}

func TestPartOfARequest(t *testing.T) {
	r := newRig(t, shape{blockBytes: 512, inCapsuleBytes: 4096})
	plain := randomBytes(1, 8192)
	x := r.transfer(nvme.OpWrite, testLBA, plain)
	x.Offset, x.Size = 1024, 2048
	for range 2 { // The second time is a retry.
		r.queue.Submit(&x.Command)
		p := r.expect(pdu.TypeCommand)
		wantBytes(t, "ciphertext", p.data, encrypted(plain, testLBA, 512)[1024:3072])
		r.respond(p.command.CID, nvme.Success)
		r.settle()
	}
	wantBytes(t, "host memory", plain, randomBytes(1, 8192))
}

// onePage maps every page of a region to the same memory, as Windows does for data that it does not want.
type onePage struct{ page [4096]byte }

func (s *onePage) Fault(uintptr) bool { return false }

func (s *onePage) Resolve(address uint64, length int, _ bool) []byte {
	if address >= 1<<20 {
		return nil
	}
	rest := s.page[address%4096:]
	return rest[:min(length, len(rest))]
}

func TestReadIntoOnePageManyTimes(t *testing.T) {
	r := newRig(t, shape{blockBytes: 4096})
	x := r.transfer(nvme.OpRead, testLBA, make([]byte, 16384))
	x.memory = accel.Region{Space: new(onePage), Extents: []accel.Extent{{Length: 16384}}}
	r.queue.Submit(&x.Command)
	r.give(r.expect(pdu.TypeCommand).command.CID, 0, randomBytes(1, 16384), lastAndSuccess)
	r.wantResult(x, Answered, nvme.Success)
}

func TestBadDataDigestFailsOnlyThatRead(t *testing.T) {
	for name, cut := range map[string]int{"whole blocks": 4096, "cut block": 5000} {
		t.Run(name, func(t *testing.T) {
			bothDrivers(t, shape{blockBytes: 4096}, func(t *testing.T, r *rig) {
				x, cid := r.start(nvme.OpRead, make([]byte, 8192))
				data := randomBytes(1, 8192)
				r.give(cid, 0, data[:cut], 0)[100] ^= 1
				r.give(cid, cut, data[cut:], pdu.FlagLast)
				r.wantPending(x)
				r.respond(cid, nvme.Success)
				r.wantResult(x, BadDigest, nvme.TransientTransportError)
				wantBytes(t, "the damaged block", x.memory.Bytes[:4096], make([]byte, 4096))
				r.wantHealthy()
			})
		})
	}
}

func TestReadWaitsForItsDigest(t *testing.T) {
	r := newRig(t, shape{slow: true})
	x, cid := r.start(nvme.OpRead, make([]byte, 512))
	r.driver.paused = true
	r.give(cid, 0, make([]byte, 512), lastAndSuccess)[100] ^= 1
	r.wantPending(x)
	r.socket.readErr = io.EOF
	r.wantResult(x, Unknown, nvme.HostPathError)
}

func TestRefusalPartWay(t *testing.T) {
	bothDrivers(t, shape{maxH2CBytes: 4096}, func(t *testing.T, r *rig) {
		read, cid := r.start(nvme.OpRead, make([]byte, 8192))
		r.give(cid, 0, make([]byte, 100), 0)
		r.respond(cid, nvme.UnrecoveredReadError|nvme.DoNotRetry)
		r.wantResult(read, Answered, nvme.UnrecoveredReadError|nvme.DoNotRetry)

		// The refusal overtakes data that is half sent, and that must stay as it is.
		plain := randomBytes(1, 8192)
		write, cid := r.start(nvme.OpWrite, plain)
		r.socket.room = 100
		r.ask(cid, 0, 0, 4096)
		r.settle()
		r.ask(cid, 0, 4096, 4096)
		r.respond(cid, nvme.WriteFault)
		r.wantPending(write)
		r.socket.room = unlimited
		wantBytes(t, "data", r.expect(pdu.TypeH2CData).data, plain[:4096])
		r.wantResult(write, Answered, nvme.WriteFault)
		r.wantHealthy()
	})
}

func TestQueueDepthIsKept(t *testing.T) {
	r := newRig(t, shape{depth: 1})
	first, cid := r.start(nvme.OpFlush, nil)
	second := r.submit(nvme.OpFlush, nil)
	r.expectSilence()
	r.respond(cid, nvme.Success)
	r.wantResult(first, Answered, nvme.Success)
	r.respond(r.expect(pdu.TypeCommand).command.CID, nvme.Success)
	r.wantResult(second, Answered, nvme.Success)
}

func TestSecondCompletionMissesTheNextCommand(t *testing.T) {
	r := newRig(t, shape{depth: 1})
	_, cid := r.start(nvme.OpFlush, nil)
	r.respond(cid, nvme.Success)
	next, _ := r.start(nvme.OpFlush, nil)
	r.respond(cid, nvme.Success)
	r.wantResult(next, Unknown, nvme.HostPathError)
}

func TestOutcomesWhenTheConnectionEnds(t *testing.T) {
	for name, end := range map[string]func(*rig){
		"end of stream": func(r *rig) { r.socket.readErr = io.EOF },
		"write error":   func(r *rig) { r.socket.room, r.socket.writeErr = unlimited, unix.EPIPE },
		"Close":         func(r *rig) { r.queue.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			bothDrivers(t, shape{depth: 3, inCapsuleBytes: 512}, func(t *testing.T, r *rig) {
				sent, _ := r.start(nvme.OpWrite, make([]byte, 512))
				r.socket.room = 1
				begun := r.submit(nvme.OpWrite, make([]byte, 512))
				built := r.submit(nvme.OpWrite, make([]byte, 512))
				waiting := r.submit(nvme.OpWrite, make([]byte, 512))
				r.settle()
				end(r)
				r.wantResult(sent, Unknown, nvme.HostPathError)
				r.wantResult(begun, Unknown, nvme.HostPathError)
				r.wantResult(built, NotSent, nvme.HostPathError)
				r.wantResult(waiting, NotSent, nvme.HostPathError)
				r.wantResult(r.submit(nvme.OpFlush, nil), NotSent, nvme.HostPathError)
				if (r.failure == nil) != (name == "Close") {
					t.Errorf("reported failure: %v", r.failure)
				}
			})
		})
	}
}

func TestCloseFromDone(t *testing.T) {
	r := newRig(t, shape{})
	first, cid := r.start(nvme.OpFlush, nil)
	second, _ := r.start(nvme.OpFlush, nil)
	first.Done = func(Result) { r.queue.Close() }
	r.respond(cid, nvme.Success)
	r.wantResult(second, Unknown, nvme.HostPathError)
}

func TestUnsentBytesAreBounded(t *testing.T) {
	bothDrivers(t, shape{depth: 128, inCapsuleBytes: maxTransferBytes}, func(t *testing.T, r *rig) {
		r.socket.room = 0
		memory := make([]byte, 64<<10)
		for range 128 {
			r.submit(nvme.OpWrite, memory)
			r.settle()
		}
		if peak := r.poller.Accel().Pool().Stats().PeakBytes; peak > 3*bufferBytes {
			t.Errorf("a stalled connection took %d bytes", peak)
		}
	})
}

func TestReadsGoOnWhileUnsentDataHoldsThePool(t *testing.T) {
	bothDrivers(t, shape{poolBytes: bufferBytes, inCapsuleBytes: 4096}, func(_ *testing.T, r *rig) {
		read, cid := r.start(nvme.OpRead, make([]byte, maxTransferBytes))
		r.socket.room = 0 // This target reads nothing until we have read its data.
		r.submit(nvme.OpWrite, make([]byte, 4096))
		r.settle()
		r.give(cid, 0, make([]byte, maxTransferBytes), lastAndSuccess)
		r.wantResult(read, Answered, nvme.Success)
	})
}

// load keeps a queue full against a target that allocates nothing.
type load struct {
	*rig
	batch  []*transfer
	data   []byte
	done   int
	shares []*Share // if set, the commands are dealt out among them
}

func newLoad(t testing.TB, opcode uint8, size, depth int) *load {
	l := &load{rig: newRig(t, shape{blockBytes: 4096, inCapsuleBytes: 8192, depth: depth}), data: randomBytes(1, size)}
	for range depth {
		x := l.transfer(opcode, testLBA, randomBytes(2, size))
		x.Done = func(r Result) {
			if r.Status == nvme.Success {
				l.done++
			}
		}
		l.batch = append(l.batch, x)
	}
	return l
}

func (l *load) round() {
	for i, x := range l.batch {
		if l.shares == nil {
			l.queue.Submit(&x.Command)
		} else {
			l.shares[i%len(l.shares)].Submit(&x.Command)
		}
	}
	for l.turn() {
		for p, ok := l.take(); ok; p, ok = l.take() {
			switch {
			case p.Type == pdu.TypeH2CData:
				l.respond(p.transfer.CID, nvme.Success)
			case p.command.Opcode == nvme.OpRead:
				l.give(p.command.CID, 0, l.data, lastAndSuccess)
			case len(p.data) == 0:
				l.ask(p.command.CID, 0, 0, len(l.data))
			default:
				l.respond(p.command.CID, nvme.Success)
			}
		}
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	const rounds, depth = 5, 8
	for _, opcode := range []uint8{nvme.OpRead, nvme.OpWrite} {
		for _, size := range []int{4096, maxTransferBytes} {
			l := newLoad(t, opcode, size, depth)
			l.round()
			if n := testing.AllocsPerRun(rounds, l.round); n != 0 || l.done != (rounds+2)*depth {
				t.Errorf("opcode %d, %d bytes: %v allocations a round, %d successes", opcode, size, n, l.done)
			}
		}
	}
}

// BenchmarkQueue includes its target's copies and digests, and no system call.
func BenchmarkQueue(b *testing.B) {
	for name, opcode := range map[string]uint8{"read": nvme.OpRead, "write": nvme.OpWrite} {
		b.Run(name, func(b *testing.B) {
			const depth = 32
			l := newLoad(b, opcode, 4096, depth)
			b.SetBytes(depth * 4096)
			for b.Loop() {
				l.round()
			}
		})
	}
}

// BenchmarkShare is BenchmarkQueue's reads, with no shares and with 8.
func BenchmarkShare(b *testing.B) {
	for name, shares := range map[string]int{"queue": 0, "shares": 8} {
		b.Run(name, func(b *testing.B) {
			l := newLoad(b, nvme.OpRead, 4096, 32)
			group := NewGroup(l.queue, GroupEvents{})
			for range shares {
				l.shares = append(l.shares, group.NewShare())
			}
			for b.Loop() {
				l.round()
			}
		})
	}
}
