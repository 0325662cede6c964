package bdev

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

func noise(blocks int) []byte {
	data := filled(0, blocks)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// ranges are pairs of an LBA and a length.
type ranges [][2]uint32

func (r ranges) Len() int { return len(r) }

func (r ranges) At(index int) (lba uint64, blocks uint32, status nvme.Status) {
	return uint64(r[index][0]), r[index][1], nvme.Success
}

func (r ranges) set(io *IO) { io.Ranges = r }

func replayed(io *IO) { io.Replayed = true }

func slowLimiter() []*Limiter {
	limiter := NewLimiter()
	limiter.Set(Limits{TotalOps: 1})
	return []*Limiter{limiter}
}

func TestDiskOptions(t *testing.T) {
	g := newDiskRig(t, DiskOptions{ReadOnly: true})
	equal(t, "read-only", g.disk.Info().ReadOnly, true)
	for _, op := range []Operation{OperationWrite, OperationWriteZeroes, OperationDeallocate} {
		g.expect(g.submit(0, op, 0, filled(1, 1)), nvme.NamespaceWriteProtected)
	}
	g.expectSeen(g.device)

	g = newDiskRig(t, DiskOptions{NoDeallocate: true, Limiters: slowLimiter()})
	g.expect(g.submit(0, OperationDeallocate, 0, filled(1, 1)), nvme.Success)
	g.expectSeen(g.device)
	g.expect(g.write(0, 0, 1), nvme.Success)
	delayed := g.write(1, 0, 1)
	g.expect(delayed)
	g.now += time.Second
	g.expect(delayed, nvme.Success)
}

func TestDiskSplitsLongTransfers(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	data, read := noise(600), filled(0, 600)
	g.expect(g.submit(0, OperationWrite, 3, data, replayed), nvme.Success)
	g.expectSeen(g.device, seen{OpWrite, 3, 256, true}, seen{OpWrite, 259, 256, true}, seen{OpWrite, 515, 88, true})
	g.expect(g.submit(1, OperationRead, 3, read), nvme.Success)
	equal(t, "stored rightly", bytes.HasPrefix(g.device.Bytes()[3*testBlockBytes:], data), true)
	equal(t, "read rightly", bytes.Equal(read, data), true)
	g.expect(g.submit(0, OperationCompare, 3, data), nvme.InvalidField)
	g.expect(g.submit(0, OperationRead, testBlocks-599, read), nvme.LBAOutOfRange)
	g.expect(g.submit(0, OperationRead, 0, nil), nvme.Success)
}

func TestDiskChecksEveryRangeFirst(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	for op, want := range map[Operation]Op{OperationDeallocate: OpDeallocate, OperationWriteZeroes: OpWriteZeroes} {
		g.expect(g.submit(0, op, 0, nil, ranges{{0, 1}, {testBlocks, 1}}.set), nvme.LBAOutOfRange)
		g.expect(g.submit(0, op, 0, nil, ranges{{8, 2}, {1 << 30, 0}, {1, 1}, {0, 0}}.set), nvme.Success)
		g.expectSeen(g.device, seen{want, 8, 2, false}, seen{want, 1, 1, false})
	}
}

func TestDiskCountsFromTheFetchOnEveryPoller(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	g.now = time.Second
	g.settle()
	g.write(0, 0, 2)
	g.submit(1, OperationWrite, 0, filled(1, 1), func(io *IO) { io.Fetched -= time.Millisecond })
	g.write(2, testBlocks, 1)
	var stats OperationStats
	g.whileTurning(func() { stats = g.disk.Stats()[OperationWrite] })
	stats.Latency = [LatencyBuckets]uint64{}
	equal(t, "statistics", stats, OperationStats{Commands: 3, Errors: 1, Bytes: 3 * testBlockBytes, Time: time.Millisecond})
}

func TestCloseEndsIOsWhereverTheyWait(t *testing.T) {
	inBubble(t, DiskOptions{Limiters: slowLimiter()}, func(g *diskRig) {
		resume := g.quiesce(100, 1)
		g.device.stalled = true
		waiting := []*command{g.write(0, 100, 1), g.write(0, 0, 1), g.submit(1, OperationFlush, 0, nil)}
		for range maxCompares + 1 {
			waiting = append(waiting, g.submit(1, OperationCompare, 0, filled(0, 1)))
		}
		own := g.start(func() error { return g.disk.Flush(g.Context(), g.pollers[0]) })
		g.whileTurning(g.disk.Close)
		equal(g, "open channels", g.device.channels, 0)
		resume()
		for _, x := range append(waiting, g.write(0, 0, 1), g.write(2, 0, 1)) {
			g.expect(x, nvme.AbortRequested)
		}
		equal(g, "the control plane's flush was told", errors.Is(g.result(own), ErrClosed), true)
		equal(g, "a swap is refused", errors.Is(g.disk.Swap(g.Context(), g.other), ErrClosed), true)
	})
}

func TestControlPlaneIOPassesLimitsAndQuiescedRanges(t *testing.T) {
	inBubble(t, DiskOptions{Limiters: slowLimiter()}, func(g *diskRig) {
		defer g.quiesce(0, testBlocks)()
		ctx, data, read := g.Context(), noise(600), filled(0, 600)
		must(g, g.result(g.start(func() error {
			return errors.Join(g.disk.Write(ctx, g.pollers[0], 9, data), g.disk.Flush(ctx, g.pollers[1]), g.disk.Read(ctx, g.pollers[2], 9, read))
		})))
		equal(g, "read rightly", bytes.Equal(read, data), true)
		equal(g, "the request after the writes", g.device.seen[3].op, OpFlush)
		g.whileTurning(func() {
			equal(g, "statistics", *g.disk.Stats(), Stats{})
			equal(g, "part of a block is refused", g.disk.Write(ctx, g.pollers[0], 0, data[:100]) != nil, true)
			equal(g, "a read past the end is refused", g.disk.Read(ctx, g.pollers[0], testBlocks-1, read) != nil, true)
		})
	})
}

func TestControlPlaneIOEndsWithItsContext(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		g.device.stalled = true
		ctx, cancel := context.WithCancel(g.Context())
		write := g.start(func() error { return g.disk.Write(ctx, g.pollers[1], 0, noise(600)) })
		equal(g, "returned while the device stalls", g.returned(write), false)
		cancel()
		equal(g, "cancelled", errors.Is(g.result(write), context.Canceled), true)
		equal(g, "requests in flight", len(g.device.inFlight), 0)
		g.expectSeen(g.device, seen{OpWrite, 0, 256, false})
	})
}
