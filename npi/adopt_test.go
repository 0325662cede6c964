package npi

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
)

var errKilled = errors.New("killed at a crash point")

// crashAtEveryPoint kills the daemon the nth time that it reaches each crash point, for each n of when.
func (r *rig) crashAtEveryPoint(when ...int) (kills *int) {
	kills = new(int)
	var sites npitest.Sites
	crash.SetHook(func() {
		if slices.Contains(when, sites.Hit()) {
			panic(errKilled)
		}
	})
	r.Cleanup(func() { crash.SetHook(nil) })
	r.died = func(p any) {
		if p != any(errKilled) {
			panic(p)
		}
		*kills++
		r.restart()
	}
	return kills
}

// exercise takes a controller through its whole life, and checks every outcome.
func exercise(r *rig, shadow bool) {
	r.enable()
	check(r, r.mapMemory(newFile(r, page).at(extraBase)))
	event := r.admin.submit(nvme.Command{Opcode: nvme.AdminAsyncEvent})
	first := r.createPair(1, 4)
	first.run(flush)
	if shadow {
		r.useShadow()
	}
	cq := r.createCQ(2, 4)
	queues := []*hostSQ{first, r.createSQ(2, 8, cq), r.createSQ(3, 8, cq)}

	clear(r.device.Bytes()[:16*npitest.BlockBytes])
	for round := range 4 {
		var cids []uint16
		for i, sq := range queues {
			address, data := r.alloc(page)
			data[0] = byte(1 + round*3 + i)
			cids = append(cids, sq.submit(blockIO(nvme.OpWrite, uint64(data[0]), address)))
		}
		for i, sq := range queues {
			sq.cq.expect(cids[i], nvme.Success)
			lba := 1 + round*3 + i
			equal(r, "the block", r.device.Bytes()[lba*npitest.BlockBytes], byte(lba))
		}
	}

	r.device.Stall()
	aborted, deleted, unmapped := queues[1].submit(flush), queues[2].submit(flush), first.submit(blockIO(nvme.OpRead, 0, extraBase))
	r.until("the device to stall them", func() bool { return r.device.Stalled() == 3 })
	r.mustAdmin(nvme.Command{Opcode: nvme.AdminAbort, CDW10: uint32(aborted)<<16 | 2})
	cq.expect(aborted, nvme.AbortRequested)
	r.mustAdmin(nvme.Command{Opcode: nvme.AdminDeleteSQ, CDW10: 3})
	cq.expect(deleted, nvme.AbortedSQDeletion)
	check(r, r.unmap(extraBase, page))
	first.cq.expect(unmapped, nvme.DataTransferError)
	r.device.Release()

	r.mustAdmin(nvme.Command{Opcode: nvme.AdminDeleteSQ, CDW10: 2})
	r.mustAdmin(nvme.Command{Opcode: nvme.AdminDeleteCQ, CDW10: 2})
	equal(r, "the status on a queue made again", r.createPair(2, 2).status(flush), nvme.Success)
	r.settle()
	equal(r, "the number of stray completions", first.cq.collect()+cq.collect()+r.admin.cq.collect(), 0)
	equal(r, "whether the event request is parked", r.admin.cq.outstanding[event], true)

	r.write(nvme.RegCC, nvme.CCEnable|nvme.CCEntrySizes|nvme.CCShutdownNormal)
	r.until("the shutdown", func() bool { return r.read(nvme.RegCSTS) == nvme.CSTSReady|nvme.CSTSShutdownComplete })
	r.enable()
	r.writeConfig(configDeviceControl, deviceControlFLR)
	equal(r, "CSTS after FLR", r.read(nvme.RegCSTS), 0)
}

func TestCrashAtEveryPoint(t *testing.T) {
	for name, newRig := range doorbellKinds {
		t.Run(name, func(t *testing.T) {
			for _, when := range [][]int{{1}, {2, 3, 5, 8, 13}} {
				r := newRig(t)
				kills := r.crashAtEveryPoint(when...)
				exercise(r, name == "shadow")
				crash.SetHook(nil)
				if *kills < 20 {
					t.Fatalf("only %d kills", *kills)
				}
				equal(t, "the number of failures", r.f.status().Failures, 0)
			}
		})
	}
}

// Between the phase and the interrupt, the host may have read the completion or not.
func TestCrashWhilePosting(t *testing.T) {
	for name, host := range map[string]func(*hostCQ){
		"unread": func(*hostCQ) {},
		"read":   func(cq *hostCQ) { cq.collect() },
		"read and scrubbed": func(cq *hostCQ) {
			cq.collect()
			clear(cq.bytes)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			sq := r.createPair(2, 8)
			crash.SetHook(func() {
				if le.Uint32(sq.cq.bytes[completionTagOffset:]) != 0 {
					crash.SetHook(nil)
					panic(errKilled)
				}
			})
			r.died = func(any) {
				host(sq.cq)
				r.restart()
			}
			cid := sq.submit(flush)
			r.settle()
			equal(t, "whether an interrupt was made up for", r.interrupts[2] > 0, name == "unread")
			sq.cq.expect(cid, nvme.Success)
			equal(t, "the next status", sq.status(flush), nvme.Success)
		})
	}
}

func TestRestartWhileShadowDoorbellsAreOutOfReach(t *testing.T) {
	r := doorbellKinds["shadow"](t)
	sq := r.createPair(2, 8)
	unread := sq.submit(flush)
	r.settle()
	check(t, r.unmap(ramBase, ramBytes))
	r.restart()
	check(t, r.mapMemory(r.ram.at(ramBase)))
	r.settle()
	equal(t, "CSTS", r.read(nvme.RegCSTS), nvme.CSTSReady)
	sq.cq.expect(unread, nvme.Success)
	equal(t, "the next status", sq.status(flush), nvme.Success)
}

func TestOnlyAHostThatLeavesWithNoShutdownIsUnsafe(t *testing.T) {
	r := newRig(t)
	unsafeShutdowns := func() uint64 {
		address, data := r.alloc(page)
		getLog := nvme.GetLogPage(nvme.LogSMART, nvme.AllNamespaces, 0, nvme.SMARTLogBytes)
		getLog.PRP1 = address
		r.mustAdmin(getLog)
		var log nvme.SMARTLog
		check(t, nvme.Unmarshal(data, &log))
		return log.UnsafeShutdowns.Low
	}
	nextHost := func() {
		r.do(r.f.Detach)
		r.do(func() { r.f.Attach(r.host) })
		check(t, r.mapMemory(r.ram.at(ramBase)))
		r.enable()
	}
	unsafeShutdowns()
	r.enable() // as when a kernel takes over from firmware
	equal(t, "the count after a reset", unsafeShutdowns(), 0)
	r.write(nvme.RegCC, nvme.CCEnable|nvme.CCEntrySizes|nvme.CCShutdownNormal)
	r.until("the shutdown", func() bool { return r.read(nvme.RegCSTS)&nvme.CSTSShutdownMask == nvme.CSTSShutdownComplete })
	nextHost()
	equal(t, "the count after a shutdown", unsafeShutdowns(), 0)
	r.write(nvme.RegCC, 0)
	nextHost()
	equal(t, "the count after none", unsafeShutdowns(), 1)
}

func TestReplayComesBeforeAnyNewCommand(t *testing.T) {
	var replayed []bool
	var order []uint64
	r := newRig(t, func(r *rig) {
		r.device.OnSubmit = func(io *bdev.Request) { replayed, order = append(replayed, io.Replayed), append(order, io.LBA) }
	})
	home, other := r.createPair(1, 8), r.createPair(2, 8)
	address, _ := r.alloc(page)
	other.push(flush)
	other.push(flush)
	other.run(flush) // so that slots are no longer handed out in order
	r.device.Stall()
	for lba := range uint64(3) {
		other.submit(blockIO(nvme.OpWrite, lba, address))
	}
	r.settle()
	last := home.submit(blockIO(nvme.OpWrite, 9, address))

	r.kill()
	r.device.Release()
	replayed, order = nil, nil
	r.start()
	home.cq.expect(last, nvme.Success)
	if !slices.Equal(replayed, []bool{true, true, true, false}) || !slices.Equal(order, []uint64{0, 1, 2, 9}) {
		t.Fatalf("the device got blocks %v, replayed %v", order, replayed)
	}
	equal(t, "the number of completions", other.cq.collect(), 3)
}

func TestWritesOfAHostThatLeftAreStillReportedToTheDevice(t *testing.T) {
	var fenced bool
	r := newRig(t, func(r *rig) { r.device.OnCancel = func(io *bdev.Request) { fenced = io.Replayed } })
	sq := r.createPair(2, 8)
	r.device.Stall()
	sq.submit(blockIO(nvme.OpWrite, 0, ramBase))
	r.settle()
	r.kill()
	r.open()
	r.do(r.f.Detach)
	equal(t, "whether the write was replayed and cancelled", fenced, true)
	equal(t, "the number of completions", sq.cq.collect(), 0)
	equal(t, "the number of stored descriptors", r.store.Len(), 1)
}

func TestSuspendLetsCommandsFinishAndKeepsTheRest(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(2, 8)
	event := r.admin.submit(nvme.Command{Opcode: nvme.AdminAsyncEvent})
	r.device.Stall()
	running := sq.submit(blockIO(nvme.OpWrite, 0, ramBase))
	r.settle()

	suspended := make(chan error, 1)
	go func() { suspended <- r.f.Suspend(context.Background()) }()
	r.until("the queue to drain", func() bool { return r.f.cqs[2].mode == modeDraining })
	waiting := sq.submit(flush)
	r.turn()
	equal(t, "the number fetched", r.device.Stalled(), 1)
	r.device.Release()
	r.await(func() { check(t, <-suspended) })
	r.succeed()
	r.start()

	sq.cq.expect(running, nvme.Success)
	sq.cq.expect(waiting, nvme.Success)
	equal(t, "the number replayed", r.f.status().Replayed, 0)
	address, smart := r.alloc(page)
	getLog := nvme.GetLogPage(nvme.LogSMART, nvme.AllNamespaces, 0, nvme.SMARTLogBytes)
	getLog.PRP1 = address
	r.mustAdmin(getLog)
	equal(t, "the count of writes", le.Uint64(smart[80:]), 1)
	r.write(nvme.RegDoorbells+4*100, 0)
	r.admin.cq.expect(event, nvme.Success)
}

func TestSuspendLeavesStuckCommandsToBeReplayed(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(2, 8)
	r.device.Stall()
	stuck := sq.submit(flush)
	r.settle()
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	equal(t, "whether Suspend said so", errors.Is(r.suspend(ctx), context.Canceled), true)
	r.device.Release()
	r.start()
	sq.cq.expect(stuck, nvme.Success)
	equal(t, "the number replayed", r.f.status().Replayed, 1)
}

func TestBadBlockFailsTheControllerUntilReset(t *testing.T) {
	overwrite := func(offset int64, text string) func(*rig, *block) {
		return func(r *rig, b *block) {
			_, err := unix.Pwrite(b.file.FD, []byte(text), offset)
			check(r, err)
		}
	}
	for want, damage := range map[string]func(*rig, *block){
		"no state block":         overwrite(0, "x"),
		"has format 3":           overwrite(8, "\x03"),
		`needs section "xevice"`: overwrite(16, "x"),
		`"device" has version 2`: overwrite(32, "\x02"),
		"for 65 queue pairs":     func(_ *rig, b *block) { b.device.maxQueues++ },
		"not aligned":            func(_ *rig, b *block) { b.mappings[0].size++ },
		"descriptor is missing":  func(r *rig, b *block) { r.store.Remove(r.f.memoryName(b.mappings[0].serial)) },
		"no admin queue":         func(_ *rig, b *block) { b.sqs[0].live = 0 },
		"submission queue 2":     func(_ *rig, b *block) { b.sqs[2].size = 0 },
		"completion queue 2":     func(_ *rig, b *block) { b.cqs[2].slotsUsed = maxInFlight + 1 },
	} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t)
			r.createPair(2, 8)
			damage(r, r.f.block)
			r.restart()
			equal(t, "CSTS.CFS", r.read(nvme.RegCSTS)&nvme.CSTSFatal, nvme.CSTSFatal)
			equal(t, "the number of log lines", r.logged("has stopped"), 1)
			if failure := r.f.status().Failure; !strings.Contains(failure, want) {
				t.Fatalf("the failure is %q", failure)
			}
			check(t, r.mapMemory(r.ram.at(ramBase)))
			r.enable()
			equal(t, "the status", r.createPair(2, 8).status(flush), nvme.Success)
		})
	}
}
