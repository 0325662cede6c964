package bdev

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"sync"
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
)

func (g *diskRig) startQuiesce(ctx context.Context, lba, blocks uint64, resume *func()) chan error {
	return g.start(func() (err error) {
		*resume, err = g.disk.Quiesce(ctx, lba, blocks)
		return err
	})
}

func (g *diskRig) quiesce(lba, blocks uint64) (resume func()) {
	g.Helper()
	must(g, g.result(g.startQuiesce(g.Context(), lba, blocks, &resume)))
	return resume
}

func TestQuiesceWaitsForOverlapsOnEveryPoller(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		g.device.stalled = true
		first, last := g.write(0, 9, 2), g.submit(1, OperationRead, 19, filled(0, 2))
		g.write(0, 8, 2) // These three never end.
		g.write(1, 20, 1)
		g.submit(1, OperationFlush, 0, nil)
		g.device.stalled = false

		var resume func()
		call := g.startQuiesce(g.Context(), 10, 10, &resume)
		waiting := []*command{g.write(0, 10, 1), g.write(2, 0, 100), g.submit(1, OperationDeallocate, 0, nil, ranges{{0, 1}, {15, 1}}.set)}
		g.expect(g.write(2, 20, 1), nvme.Success)
		g.expect(g.submit(2, OperationFlush, 0, nil), nvme.Success)
		g.complete(first)
		equal(g, "returned with a read in flight", g.returned(call), false)
		g.complete(last)
		must(g, g.result(call))

		cancelled := g.write(0, 12, 1)
		cancelled.Cancel()
		g.expect(cancelled, nvme.AbortRequested)
		for _, x := range waiting {
			g.expect(x)
		}
		resume()
		resume()
		for _, x := range waiting {
			g.expect(x, nvme.Success)
		}
	})
}

func TestRequestWaitsForEachRangeThatItOverlaps(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		resumeLow, resumeRest := g.quiesce(0, 10), g.quiesce(5, math.MaxUint64)
		both, low := g.write(0, 7, 1), g.write(0, 0, 1)
		resumeLow()
		g.expect(low, nvme.Success)
		g.expect(both)
		resumeRest()
		g.expect(both, nvme.Success)
	})
}

func TestQuiesceThatIsCalledOffLeavesNothingWaiting(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		g.device.stalled = true
		g.write(0, 0, 1)
		g.device.stalled = false
		ctx, cancel := context.WithCancel(g.Context())
		call := g.startQuiesce(ctx, 0, 10, new(func()))
		x := g.write(1, 0, 1)
		g.expect(x)
		cancel()
		equal(g, "cancelled", errors.Is(g.result(call), context.Canceled), true)
		g.expect(x, nvme.Success)
		equal(g, "drains left", len(g.disk.Channel(g.pollers[0]).drains), 0)
	})
}

func TestQuiesceDoesNotWaitForThrottledRequests(t *testing.T) {
	inBubble(t, DiskOptions{Limiters: slowLimiter()}, func(g *diskRig) {
		g.write(0, 0, 1)
		throttled := g.write(0, 0, 1)
		resume := g.quiesce(0, 1)
		g.now += time.Minute
		g.expect(throttled)
		resume()
		g.expect(throttled, nvme.Success)
	})
}

func TestReplayIntoAQuiescedRangeIsFencedAtOnce(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		resume := g.quiesce(0, 10)
		x := g.submit(0, OperationWrite, 1, filled(7, 1), replayed)
		g.expectSeen(g.device, seen{op: OpFlush, unbounded: true})
		g.expect(x)
		resume()
		g.expectSeen(g.device, seen{OpWrite, 1, 1, false})
		g.expect(x, nvme.Success)
		equal(g, "the block's first byte", g.device.Bytes()[testBlockBytes], 7)
	})
}

func TestSwapDrainsTheOldStackFirst(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		g.other.info.WriteZeroes, g.other.info.Deallocate = false, false
		g.device.stalled = true
		write, flush := g.write(0, 0, 1), g.submit(1, OperationFlush, 0, nil)
		swap := g.start(func() error { return g.disk.Swap(g.Context(), g.other) })
		waiting := []*command{g.submit(2, OperationWriteZeroes, 5, filled(0, 2)), g.submit(2, OperationDeallocate, 5, filled(0, 2))}
		own := g.start(func() error { return g.disk.Read(g.Context(), g.pollers[2], 9, filled(0, 1)) })
		g.complete(write)
		equal(g, "returned with a flush in flight", g.returned(swap), false)
		g.expectSeen(g.other)
		g.complete(flush)
		must(g, errors.Join(g.result(swap), g.result(own)))

		equal(g, "channels of the old stack", g.device.channels, 0)
		equal(g, "Info", g.disk.Info(), g.other.info)
		g.expectSeen(g.device, seen{OpWrite, 0, 1, false}, seen{op: OpFlush})
		g.expectSeen(g.other, seen{OpWrite, 5, 2, false}, seen{OpRead, 9, 1, false}) // only what the new stack takes
		for _, x := range append(waiting, write, flush) {
			g.expect(x, nvme.Success)
		}
	})
}

func TestSwapThatFailsKeepsTheOldStack(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		for _, info := range []Info{{BlockBytes: 4096, Blocks: testBlocks}, {BlockBytes: testBlockBytes, Blocks: testBlocks - 1}} {
			equal(g, "another geometry is refused", g.disk.Swap(g.Context(), &Memory{info: info}) != nil, true)
		}
		g.device.stalled = true
		g.write(0, 0, 1)
		g.device.stalled = false
		ctx, cancel := context.WithCancel(g.Context())
		swap := g.start(func() error { return g.disk.Swap(ctx, g.other) })
		x := g.write(1, 0, 1)
		g.expect(x)
		cancel()
		equal(g, "cancelled", errors.Is(g.result(swap), context.Canceled), true)
		g.expect(x, nvme.Success)
		g.expectSeen(g.other)
	})
}

// Each poller counts up in a block of its own, while the disk is copied and moved back and forth.
func TestMoveUnderIOLosesNoWrite(t *testing.T) {
	pollers := pollertest.Start(t, 3)
	devices := []*Memory{newTestMemory(t), newTestMemory(t)}
	disk := NewDisk(devices[0], DiskOptions{})
	var running sync.WaitGroup
	defer running.Wait()
	defer disk.Close()
	wrote := make(chan struct{})
	for lba, p := range pollers {
		running.Go(func() {
			outcome, region := make(chan nvme.Status, 1), accel.Region{Bytes: filled(0, 1)}
			io := &IO{LBA: uint64(lba), Blocks: 1, Done: func(status nvme.Status) { outcome <- status }}
			do := func(op Operation) bool {
				p.Post(func() {
					io.Op = op
					io.Data().Begin(p.Accel(), testBlockBytes)
					io.Data().AppendCopy(&region)
					disk.Channel(p).Submit(io)
				})
				return <-outcome == nvme.Success
			}
			for count := uint64(0); do(OperationRead); count++ {
				equal(t, "the count read back", binary.LittleEndian.Uint64(region.Bytes), count)
				binary.LittleEndian.PutUint64(region.Bytes, count+1)
				do(OperationWrite)
				select {
				case wrote <- struct{}{}:
				default:
				}
			}
		})
	}
	for round := range 40 {
		<-wrote
		resume, err := disk.Quiesce(t.Context(), 0, testBlocks)
		must(t, err)
		to := devices[(round+1)%2]
		must(t, disk.Read(t.Context(), pollers[round%3], 0, to.Bytes()))
		must(t, disk.Swap(t.Context(), to))
		equal(t, "the copy is whole", bytes.Equal(devices[0].Bytes(), devices[1].Bytes()), true)
		resume()
	}
}
