package bdev

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

// plain is a device without Write Zeroes, as an encrypted one is.
type plain struct{ *stalling }

func (d plain) Info() Info {
	info := d.stalling.Info()
	info.WriteZeroes = false
	return info
}

func TestEmulatedWriteZeroesHasSeveralWritesInFlight(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	g.disk.below = plain{g.device}
	g.disk.Refresh()
	g.expect(g.write(0, 0, testBlocks), nvme.Success)
	zero := func() *command {
		g.device.stalled, g.device.seen = true, nil
		x := g.submit(0, OperationWriteZeroes, 1, filled(1, 800))
		g.expectSeen(g.device, seen{OpWrite, 1, 256, false}, seen{OpWrite, 257, 256, false}, seen{OpWrite, 513, 256, false}, seen{OpWrite, 769, 32, false})
		g.expect(x)
		return x
	}
	x := zero()
	x.Cancel()
	g.expect(x, nvme.AbortRequested)
	equal(t, "writes in flight", len(g.device.inFlight), 0)

	x = zero()
	for r, below := range g.device.inFlight {
		delete(g.device.inFlight, r)
		below.Submit(r)
	}
	g.expect(x, nvme.Success)
	equal(t, "stored rightly", bytes.HasPrefix(g.device.Bytes(), slices.Concat(filled(1, 1), filled(0, 800), filled(1, 1))), true)
	var stats OperationStats
	g.whileTurning(func() { stats = g.disk.Stats()[OperationWriteZeroes] })
	equal(t, "commands and bytes", [2]uint64{stats.Commands, stats.Bytes}, [2]uint64{2, 800 * testBlockBytes})
}

func TestRangesGoDownTogether(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		g.device.extents, g.device.stalled = true, true
		g.disk.Refresh()
		resume := g.quiesce(41, 1)
		x := g.submit(0, OperationDeallocate, 0, nil, ranges{{8, 2}, {10, 3}, {5, 0}, {40, 2}, {1, 1}}.set)
		g.expectSeen(g.device)
		resume()
		g.expectSeen(g.device, seen{op: OpDeallocate})
		if want := []Extent{{8, 5}, {40, 2}, {1, 1}}; !slices.Equal(x.request.Extents, want) {
			g.Errorf("the extents are %v", x.request.Extents)
		}
		g.complete(x)
		g.expect(x, nvme.Success)
		equal(g, "lists in use", g.disk.Channel(g.pollers[0]).extents.inUse, 0)
	})
}

func TestDeadlineCountsFromTheFetchAndSparesTheThrottled(t *testing.T) {
	const timeout = 8 * time.Second
	inBubble(t, DiskOptions{Timeout: timeout, Limiters: slowLimiter()}, func(g *diskRig) {
		g.device.stalled = true
		var writes []*command
		for lba := range uint64(12) {
			writes = append(writes, g.write(0, lba, 1))
		}
		for _, x := range writes {
			g.settle()
			equal(g, "the deadline", x.request.Deadline, max(timeout, g.now+timeout/graceShare))
			g.complete(x)
			g.expect(x, nvme.Success)
			g.now += time.Second
		}

		defer g.quiesce(0, 1)()
		x := g.submit(0, OperationRead, 0, filled(0, 1), func(io *IO) { io.Fetched -= time.Second })
		g.now += timeout - time.Second - 1
		g.expect(x)
		g.now++
		g.expect(x, nvme.NamespaceNotReady)
	})
}

func TestStatsSetApartTheTimeAtTheTarget(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	g.device.stalled = true
	x := g.write(0, 0, 1)
	g.now, x.request.AtTarget = 5*time.Second, 2*time.Second
	g.settle()
	g.complete(x)
	var stats OperationStats
	g.whileTurning(func() { stats = g.disk.Stats()[OperationWrite] })
	equal(t, "the times", [2]time.Duration{stats.Time, stats.AtTarget}, [2]time.Duration{5 * time.Second, 2 * time.Second})
}
