package conformance

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/npid-project/npid/internal/faulttest"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/nvme"
)

// offender is a host that misbehaves beside a good one.
type offender struct {
	*rig
	// neighbourAdvances waits until the good host has verified some more I/O.
	neighbourAdvances func()
}

// contain runs a misbehaviour while another host verifies its I/O on the same
// poller. The misbehaviour ends by resetting or replacing its host if it must.
func contain(t *testing.T, ways []hosttest.Way, misbehave func(offender)) {
	const mostLogLines = 40
	for _, way := range affordable(ways) {
		t.Run(way.Name, func(t *testing.T) {
			neighbour := newRig(t, hosttest.Config{Name: "pf0vf1", Way: way})
			progress, finish := neighbour.verifyInBackground(workload.VerifyOptions{
				Queues: 1, Depth: 4, MaxIOBytes: 4 * page, Range: workload.Range{Length: 256 << 10},
			})
			core, logs := observer.New(zap.InfoLevel)
			r := newRig(t, hosttest.Config{Way: way, Pollers: neighbour.drive.Pollers, Log: zap.New(core)})
			progress()
			misbehave(offender{r, progress})
			progress()
			r.works()
			finish()
			if memory, _ := r.c.Memory(); bytes.Contains(memory.Bytes[:4<<20], []byte(workload.BlockMagic)) {
				t.Error("the neighbour's data shows in the offender's memory")
			}
			if status := neighbour.drive.Status(); status.Failures != 0 {
				t.Errorf("the neighbour's controller failed: %+v", status)
			}
			if logs.Len() > mostLogLines {
				t.Errorf("the offender caused %d log lines, the last being %v", logs.Len(), logs.All()[logs.Len()-1])
			}
		})
	}
}

func TestContainWildAddressesAndLoopingLists(t *testing.T) {
	contain(t, hosttest.Ways, func(o offender) { o.tryBadPointers() })
}

func TestContainRandomCommands(t *testing.T) {
	contain(t, hosttest.Ways, func(o offender) {
		random := rand.New(rand.NewPCG(1, 2))
		lists, data := o.alloc(4*page), o.alloc(40*page)
		// Pointers lead only to these two or to nowhere, so the host's own queues survive.
		pointer := func() uint64 {
			return []uint64{lists.Address, lists.Address + 4*page - 8, data.Address, data.Address + 6, nowhere, 1<<64 - 8}[random.IntN(6)]
		}
		small := func() uint32 { return random.Uint32() >> (random.IntN(4)*4 + 20) }
		for range rounds(150) {
			for !o.queue().Full() {
				command := nvme.Command{
					Opcode: uint8(random.IntN(11)), Flags: uint8(random.IntN(3)) << 6, NSID: 1, PRP1: pointer(), PRP2: pointer(),
					CDW10: small(), CDW11: small() & 4, CDW12: small() >> 2,
				}
				if command.Flags != 0 {
					command.PRP2 = uint64(random.IntN(4))<<60 | uint64(small())<<4
				}
				o.io.Submit(&command, host.Buffer{}, 0)
			}
			o.io.Ring()
			o.collect()
		}
	})
}

func TestContainBadDoorbells(t *testing.T) {
	contain(t, hosttest.Ways, func(o offender) {
		for range rounds(22) { // Enough to meet the limit on log lines.
			o.queue().SQ.ForceDoorbell(0xffffffff)
			o.awaitFatal()
			o.reset()
			o.queue().SQ.ForceDoorbell(33)
			o.awaitFatal()
			o.reset()
		}
		// A bad head may be seen only when the controller needs room.
		cq := o.newCQ(1, 2)
		sq := o.newSQ(1, 1, 8)
		cq.ForceDoorbell(2)
		flushes(sq, 4)
		o.awaitFatal()
		o.neighbourAdvances()
		o.reset()

		o.c.NewSubmissionRing(9, o.alloc(page)).ForceDoorbell(1)
		o.c.NewCompletionRing(127, o.alloc(page)).ForceDoorbell(1)
		o.neighbourAdvances()
		o.reset()
	})
}

func TestContainAHostThatNeverReapsOrAlwaysResets(t *testing.T) {
	contain(t, hosttest.Ways, func(o offender) {
		o.newCQ(1, 2)
		flushes(o.newSQ(1, 1, 512), 511)
		o.neighbourAdvances()
		for range rounds(50) {
			o.setRegister(nvme.RegCC, 4, 0)
			o.setRegister(nvme.RegCC, 4, enable)
		}
		o.reset()
	})
}

func TestContainAQueueThatFeedsItself(t *testing.T) {
	contain(t, hosttest.Ways, func(o offender) {
		// Each read overwrites the rings from which it came.
		o.write(0, noise(page))
		cq := o.newCQ(2, 64)
		sq := o.newSQ(2, 2, 64)
		for i := range 63 {
			command := o.ns.Command(nvme.OpRead, 0, page/blockBytes)
			command.PRP1 = []uint64{sq.Memory.Address, cq.Memory.Address}[i%2]
			sq.Push(&command)
		}
		sq.Ring()
		o.neighbourAdvances()
		o.reset()
	})
}

func skipWithoutFaultAddresses(t *testing.T) {
	if !faulttest.BusErrorsHaveAddresses(t) {
		t.Skip("this emulator gives a bus error no address")
	}
}

func TestContainTruncatedBuffers(t *testing.T) {
	skipWithoutFaultAddresses(t)
	contain(t, hosttest.Ways, func(o offender) {
		memory, file := o.c.Memory()
		info, err := file.Stat()
		o.must(err)
		const cut = 1 << 20
		o.write(0, noise(page))
		o.stall(4, memory.Slice(len(memory.Bytes)-cut, cut))
		o.must(file.Truncate(info.Size() - cut))
		o.drive.Gate.Release()
		o.awaitFatal()
		o.neighbourAdvances()
		o.reset()
	})
}

func TestContainTruncatedQueues(t *testing.T) {
	skipWithoutFaultAddresses(t)
	contain(t, hosttest.Ways, func(o offender) {
		o.stall(4, o.alloc(4*page))
		_, file := o.c.Memory()
		o.must(file.Truncate(0)) // From here on the host must not touch its memory either.
		o.drive.Gate.Release()
		o.eventually("the controller stops", func() bool { return o.drive.Status().Failures > 0 || !o.drive.Status().Attached })
		o.neighbourAdvances()
		o.attach()
	})
}

func TestContainHostsThatDieInMidFlight(t *testing.T) {
	contain(t, hosttest.Ways, func(o offender) {
		for range rounds(5) {
			o.stall(16, o.alloc(16*page))
			o.attach()
			o.drive.Gate.Release()
		}
	})
}
