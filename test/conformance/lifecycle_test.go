package conformance

import (
	"bytes"
	"context"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/nvme"
)

const enable = uint64(nvme.CCEntrySizes | nvme.CCEnable)

// enableByHand starts the controller with admin queues of four entries, and nothing more.
func (r *rig) enableByHand(sq, cq uint64) {
	r.setRegister(nvme.RegAQA, 4, 3<<16|3)
	for offset, address := range map[uint32]uint64{nvme.RegASQ: sq, nvme.RegACQ: cq} {
		r.setRegister(offset, 4, address&0xffffffff)
		r.setRegister(offset+4, 4, address>>32)
	}
	r.setRegister(nvme.RegCC, 4, enable)
}

func TestRegistersReadAlikeInEitherWidth(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, offset := range []uint32{nvme.RegCAP, nvme.RegASQ, nvme.RegACQ} {
			whole, halves := r.register(offset, 8), r.register(offset, 4)|r.register(offset+4, 4)<<32
			if whole == 0 || whole != halves {
				r.Errorf("register %#x reads %#x whole and %#x in halves", offset, whole, halves)
			}
		}
		if r.register(nvme.RegCC, 4) != enable || r.register(nvme.RegAQA, 4) == 0 || r.register(nvme.RegVS, 4) != uint64(nvme.Version14) {
			r.Error("CC, AQA or VS is wrong")
		}
		for _, offset := range []uint32{nvme.RegCAP, nvme.RegVS, nvme.RegCSTS, 0x800} {
			before := r.register(offset, 4)
			if r.setRegister(offset, 4, 0xffffffff); r.register(offset, 4) != before {
				r.Errorf("read-only register %#x was written", offset)
			}
		}
		r.works()
	})
}

func TestNothingOutlivesAReset(t *testing.T) {
	resets := map[string]func(*rig) error{
		"CC.EN":    func(r *rig) error { return r.c.Disable(r.ctx) },
		"function": func(r *rig) error { return r.c.ResetFunction(r.ctx) },
	}
	everywhere(t, func(r *rig) {
		for how, reset := range resets {
			buffer := r.alloc(8 * page)
			r.requestEvent()
			r.stall(8, buffer)
			r.must(reset(r))
			r.must(r.c.AwaitStatus(r.ctx, nvme.CSTSReady, 0))
			// The next kernel owns all of it now.
			memory, _ := r.c.Memory()
			memory = memory.Slice(0, 1<<20)
			paint(memory)
			r.drive.Gate.Release()
			if r.idle(); !painted(memory) {
				r.Errorf("the controller wrote to memory after a reset by %s", how)
			}
			r.reset()
			r.works()
		}
	})
}

func TestShutdownWaitsForAFlush(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.works()
		r.drive.Gate.Hold()
		r.setRegister(nvme.RegCC, 4, enable|uint64(nvme.CCShutdownNormal))
		r.eventually("a flush reaches the device", func() bool { return r.drive.Gate.Held() > 0 })
		if status := uint32(r.register(nvme.RegCSTS, 4)); status&nvme.CSTSShutdownMask != nvme.CSTSShutdownBusy {
			r.Errorf("CSTS is %#x during the flush", status)
		}
		r.drive.Gate.Release()
		r.must(r.c.AwaitStatus(r.ctx, nvme.CSTSShutdownMask, nvme.CSTSShutdownComplete))
		r.reset()
		if status := r.register(nvme.RegCSTS, 4); status != uint64(nvme.CSTSReady) {
			r.Errorf("CSTS is %#x after the next start", status)
		}
		r.works()
	})
}

func TestDoorbellsDoNothingWhileDisabled(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.must(r.c.Disable(r.ctx))
		for id := range uint16(3) {
			r.c.NewSubmissionRing(id, r.alloc(page)).ForceDoorbell(5)
			r.c.NewCompletionRing(id, r.alloc(page)).ForceDoorbell(5)
		}
		r.idle()
		r.reset()
		r.works()
	})
}

func TestABadAdminQueueIsFatalUntilReset(t *testing.T) {
	everywhere(t, func(r *rig) {
		good := r.alloc(page).Address
		for _, queues := range [][2]uint64{{nowhere, good}, {good, nowhere}, {0, 0}} {
			r.must(r.c.Disable(r.ctx))
			r.enableByHand(queues[0], queues[1])
			r.awaitFatal()
		}
		r.reset()
		r.works()
	})
}

// A BIOS polls, sets no feature, and identifies every NSID.
func TestFirmwareNeedsNoNegotiation(t *testing.T) {
	everywhere(t, func(r *rig) {
		data, namespaces := noise(blockBytes), r.c.Identity().NN
		r.write(0, data)
		r.c.Abandon()
		r.c = r.drive.Open(func(o *host.Options) { o.Poll, o.Disabled = true, true })
		pair := func(id uint16) (*host.SubmissionRing, *host.CompletionRing) {
			return r.c.NewSubmissionRing(id, r.alloc(4*nvme.CommandBytes)), r.c.NewCompletionRing(id, r.alloc(4*nvme.CompletionBytes))
		}
		do := func(sq *host.SubmissionRing, cq *host.CompletionRing, command nvme.Command) {
			sq.Push(&command)
			sq.Ring()
			r.expect("command", r.pop(cq), nvme.Success)
			cq.Ring()
		}
		adminSQ, adminCQ := pair(0)
		r.enableByHand(adminSQ.Memory.Address, adminCQ.Memory.Address)
		r.must(r.c.AwaitStatus(r.ctx, nvme.CSTSReady, nvme.CSTSReady))
		if namespaces > 256 {
			r.Fatalf("NN is %d", namespaces)
		}
		buffer := r.alloc(page)
		for nsid := uint32(1); nsid <= namespaces; nsid++ {
			paint(buffer)
			do(adminSQ, adminCQ, nvme.Command{Opcode: nvme.AdminIdentify, NSID: nsid, PRP1: buffer.Address})
			if zero(buffer.Bytes) != (nsid > 1) {
				r.Errorf("namespace %d has the wrong data", nsid)
			}
		}
		sq, cq := pair(1)
		do(adminSQ, adminCQ, cq.CreateCommand())
		do(adminSQ, adminCQ, sq.CreateCommand(1))
		do(sq, cq, nvme.Command{Opcode: nvme.OpRead, NSID: 1, PRP1: buffer.Address})
		if !bytes.Equal(buffer.Bytes[:blockBytes], data) {
			r.Error("the boot sector is wrong")
		}
	})
}

func TestTheNextHostStartsClean(t *testing.T) {
	everywhere(t, func(r *rig) {
		v := workload.NewVerifier(workload.VerifyOptions{Commands: 100, Range: workload.Range{Length: 1 << 20}})
		r.must(v.Run(r.ctx, r.c))
		r.requestEvent()
		r.stall(4, r.alloc(4*page))
		r.c.Abandon()
		r.c = r.drive.Open(func(o *host.Options) { o.Disabled = true })
		r.drive.Gate.Release()
		for _, offset := range []uint32{nvme.RegCC, nvme.RegCSTS, nvme.RegAQA, nvme.RegASQ, nvme.RegACQ} {
			if value := r.register(offset, 4); value != 0 {
				r.Errorf("register %#x holds %#x", offset, value)
			}
		}
		if memory, _ := r.c.Memory(); !zero(memory.Bytes[:8<<20]) {
			r.Error("the memory is not blank")
		}
		r.reset()
		r.must(v.Check(r.ctx, r.c))
	})
}

func TestOneHostAtATime(t *testing.T) {
	over(t, []hosttest.Way{hosttest.Shadow, hosttest.Window}, func(r *rig) {
		if second, err := host.Open(r.ctx, r.drive.Path, host.Options{Timeout: hosttest.Patience}); err == nil {
			second.Abandon()
			r.Error("a second host attached")
		}
		r.works()
	})
}

func ended() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func TestARestartIsOnlyAPause(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.admin("enable notices", setFeature(nvme.FeatureAsyncEventConfig, nvme.NoticeNamespaceChanged), nvme.Success)
		pending := r.requestEvent()
		progress, finish := r.verifyInBackground(workload.VerifyOptions{Queues: 3, MaxIOBytes: 4 * page, Range: workload.Range{Length: 1 << 20}})
		progress()
		stored, resets := r.drive.Store.Len(), r.drive.Status().Resets
		for _, ctx := range []context.Context{r.ctx, ended(), r.ctx, ended()} {
			r.drive.Suspend(ctx)
			r.idle()
			r.drive.Resume()
			progress()
		}
		if r.drive.Store.Len() > stored || r.drive.Status().Resets > resets {
			r.Errorf("%d stored descriptors became %d, and the status is %+v", stored, r.drive.Store.Len(), r.drive.Status())
		}
		finish()
		if !r.stillParked(pending) {
			r.Fatal("a restart looked like an event")
		}
		r.drive.Attach(2)
		r.awaitEvent(pending, nvme.EventNamespaceChanged)
	})
}

func TestASuccessorRunsUnfinishedCommandsOnce(t *testing.T) {
	everywhere(t, func(r *rig) {
		data, buffer := noise(page), r.alloc(6*page)
		r.write(0, data)
		r.stall(6, buffer)
		r.drive.Suspend(ended())
		r.drive.Gate.Release()
		r.drive.Resume()
		for _, completion := range r.collect() {
			r.expect("read", completion, nvme.Success)
		}
		if !bytes.Equal(buffer.Bytes, bytes.Repeat(data, 6)) || r.drive.Gate.Replays.Load() != 6 {
			r.Errorf("wrong data, or %d replays for 6 commands", r.drive.Gate.Replays.Load())
		}
		r.works() // The driver would notice a second completion.
		if log, err := r.c.SMART(r.ctx); err != nil || log.HostWrites.Low != 2 {
			r.Errorf("SMART counts %d writes, want 2 (%v)", log.HostWrites.Low, err)
		}
	})
}

func TestAHostMayActWhileTheDaemonIsAway(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.works()
		r.drive.Suspend(r.ctx)
		enabled := make(chan error, 1)
		go func() { enabled <- r.c.Enable(r.ctx) }()
		r.idle()
		r.drive.Resume()
		r.must(<-enabled)
		r.io = nil
		r.works()

		r.drive.Suspend(r.ctx)
		r.c.Abandon()
		r.drive.Resume()
		r.attach()
		r.works()
	})
}

func TestClosingADriveReleasesItsHost(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.stall(1, r.alloc(page))
		r.drive.Close()
		r.eventually("the host notices", func() bool { return r.c.Check(r.ctx) != nil })
		if r.drive.Store.Len() != 0 {
			r.Errorf("%d descriptors are still stored", r.drive.Store.Len())
		}
	})
}
