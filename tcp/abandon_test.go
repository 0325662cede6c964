package tcp

import (
	"errors"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// abandon gives x up and at once reuses its memory, as a host would. It returns that memory.
func (r *rig) abandon(x *transfer, wantWithdrawn bool) []byte {
	r.t.Helper()
	if withdrawn := r.queue.Abandon(&x.Command); withdrawn != wantWithdrawn {
		r.t.Fatalf("Abandon returned %v", withdrawn)
	}
	clear(x.memory.Bytes)
	return x.memory.Bytes
}

func TestAbandonBeforeSending(t *testing.T) {
	bothDrivers(t, shape{depth: 3, inCapsuleBytes: 512}, func(t *testing.T, r *rig) {
		r.socket.room = 0
		var writes []*transfer
		for seed := range uint64(4) {
			writes = append(writes, r.submit(nvme.OpWrite, randomBytes(seed, 512)))
		}
		r.turn()
		r.abandon(writes[1], true) // in the send buffer
		r.abandon(writes[3], true) // without a slot
		r.socket.room = unlimited
		for _, seed := range []uint64{0, 2} {
			p := r.expect(pdu.TypeCommand)
			wantBytes(t, "data", p.data, randomBytes(seed, 512))
			r.respond(p.command.CID, nvme.Success)
		}
		r.wantHealthy()
		if len(writes[1].results)+len(writes[3].results)+r.queue.Outstanding() != 0 {
			t.Error("a withdrawn command lives on")
		}
	})
}

func TestAbandonedReadIsDiscarded(t *testing.T) {
	bothDrivers(t, shape{blockBytes: 512}, func(t *testing.T, r *rig) {
		x, cid := r.start(nvme.OpRead, make([]byte, 2048))
		if r.slow {
			r.driver.paused = true
		}
		r.give(cid, 0, randomBytes(1, 1000), 0)
		r.settle()
		memory := r.abandon(x, false)
		r.give(cid, 1000, randomBytes(2, 1048), lastAndSuccess)
		r.wantResult(x, Answered, nvme.AbortRequested)
		wantBytes(t, "host memory", memory, make([]byte, 2048))
		r.wantHealthy()
	})
}

func TestAbandonedWriteStillWritesWhatWasMeant(t *testing.T) {
	bothDrivers(t, shape{blockBytes: 4096}, func(t *testing.T, r *rig) {
		x, cid := r.start(nvme.OpWrite, randomBytes(1, 16384))
		r.ask(cid, 0, 0, 4096)
		r.turn()
		r.abandon(x, false)
		x.sequence, x.memory = accel.Sequence{}, accel.Region{}
		stored := r.expect(pdu.TypeH2CData).data
		r.ask(cid, 0, 4096, 12288)
		stored = append(stored, r.expect(pdu.TypeH2CData).data...)
		wantBytes(t, "ciphertext", stored, encrypted(randomBytes(1, 16384), testLBA, 4096))
		r.wantPending(x)
		r.respond(cid, nvme.Success)
		r.wantResult(x, Answered, nvme.Success)
		r.wantHealthy()
	})
}

func wantUnmapped(t *testing.T, x *transfer) {
	t.Helper()
	if err := x.results[0].DataErr; !errors.Is(err, accel.ErrUnmapped) {
		t.Errorf("the data error is %v", err)
	}
}

func TestBadHostMemorySparesTheConnection(t *testing.T) {
	bothDrivers(t, shape{inCapsuleBytes: 4096}, func(t *testing.T, r *rig) {
		halfMapped := func(opcode uint8, size int) *transfer {
			x := r.submit(opcode, make([]byte, size))
			x.memory = accel.Region{Space: new(onePage), Extents: []accel.Extent{{Length: size / 2}, {Address: 1 << 20, Length: size / 2}}}
			return x
		}
		for _, size := range []int{4096, 16384} {
			write := halfMapped(nvme.OpWrite, size)
			r.wantResult(write, NotSent, nvme.HostPathError)
			wantUnmapped(t, write)
			r.expectSilence()
		}
		read := halfMapped(nvme.OpRead, 4096)
		r.give(r.expect(pdu.TypeCommand).command.CID, 0, make([]byte, 4096), lastAndSuccess)
		r.wantResult(read, Answered, nvme.DataTransferError)
		wantUnmapped(t, read)
		r.wantHealthy()
	})
}

func TestWriteTakenFirstCannotEndTheConnection(t *testing.T) {
	bothDrivers(t, shape{blockBytes: 512}, func(t *testing.T, r *rig) {
		bad := r.submit(nvme.OpWrite, make([]byte, 4096))
		bad.TakeFirst, bad.memory = true, accel.Region{}
		r.wantResult(bad, NotSent, nvme.HostPathError)
		wantUnmapped(t, bad)

		x := r.submit(nvme.OpWrite, randomBytes(1, 4096))
		x.TakeFirst = true
		cid := r.expect(pdu.TypeCommand).command.CID
		x.memory = accel.Region{}
		r.ask(cid, 0, 0, 4096)
		wantBytes(t, "ciphertext", r.expect(pdu.TypeH2CData).data, encrypted(randomBytes(1, 4096), testLBA, 512))
		r.respond(cid, nvme.Success)
		r.wantResult(x, Answered, nvme.Success)
		r.wantHealthy()
	})
}

func TestMemoryLostAfterTheCommandEndsTheConnection(t *testing.T) {
	for name, needData := range map[string]func(r *rig, x *transfer, cid uint16){
		"R2T":     func(r *rig, _ *transfer, cid uint16) { r.ask(cid, 0, 0, 4096) },
		"Abandon": func(r *rig, x *transfer, _ uint16) { r.abandon(x, false) },
	} {
		t.Run(name, func(t *testing.T) {
			bothDrivers(t, shape{}, func(t *testing.T, r *rig) {
				x, cid := r.start(nvme.OpWrite, make([]byte, 4096))
				x.memory = accel.Region{}
				needData(r, x, cid)
				r.wantResult(x, Unknown, nvme.HostPathError)
				wantUnmapped(t, x)
				r.expectSilence()
			})
		})
	}
}
