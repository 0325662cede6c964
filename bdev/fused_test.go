package bdev

import (
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

func (g *diskRig) swap(on int, lba uint64, expected, fill byte, edits ...func(*IO)) *command {
	p, x := g.pollers[on], &command{data: accel.Region{Bytes: filled(fill, 1)}}
	x.Op, x.LBA, x.Blocks = OperationWrite, lba, 1
	x.Done = func(status nvme.Status) { x.outcomes = append(x.outcomes, status.Code()) }
	x.Data().Begin(p.Accel(), testBlockBytes)
	x.Data().AppendCopy(&x.data)
	for _, edit := range edits {
		edit(&x.IO)
	}
	g.disk.Channel(p).SubmitFused(&x.IO, new(Comparison), &accel.Region{Bytes: filled(expected, 1)})
	g.returned(nil)
	return x
}

func TestSoleWriterKeepsOtherWritesOutOfACompareAndWrite(t *testing.T) {
	inBubble(t, DiskOptions{SoleWriter: true}, func(g *diskRig) {
		g.device.stalled = true
		earlier := g.write(1, 5, 1)
		pair := g.swap(0, 5, 1, 2)
		later := g.submit(2, OperationWrite, 5, filled(3, 1))
		elsewhere := g.write(1, 6, 1)
		g.expectSeen(g.device, seen{OpWrite, 5, 1, false}, seen{OpWrite, 6, 1, false})
		g.complete(elsewhere)
		g.complete(earlier)
		g.returned(nil)
		g.expectSeen(g.device, seen{OpRead, 5, 1, false})
		g.complete(pair)
		g.expectSeen(g.device, seen{OpWrite, 5, 1, false})
		g.complete(pair)
		g.expect(pair, nvme.Success)
		equal(t, "the block", g.device.Bytes()[5*testBlockBytes], 2)
		g.complete(later)

		g.device.stalled = false
		g.expect(g.swap(0, 5, 2, 4), nvme.CompareFailure)
		equal(t, "the block", g.device.Bytes()[5*testBlockBytes], 3)
		var stats *Stats
		g.whileTurning(func() { stats = g.disk.Stats() })
		equal(t, "compares", stats[OperationCompare].Commands, 2)
		equal(t, "failed compares", stats[OperationCompare].Errors, 1)
		equal(t, "writes", stats[OperationWrite].Commands, 4)
	})
}

func TestCancelledCompareAndWriteGivesItsBlocksBack(t *testing.T) {
	inBubble(t, DiskOptions{SoleWriter: true}, func(g *diskRig) {
		g.device.stalled = true
		earlier := g.write(1, 5, 1)
		cancelled, next := g.swap(0, 5, 1, 2), g.swap(0, 6, 0, 2)
		cancelled.Cancel()
		g.expect(cancelled, nvme.AbortRequested)
		g.device.stalled = false
		g.complete(earlier)
		g.returned(nil)
		g.expect(next, nvme.Success)
		g.expect(g.write(1, 5, 1), nvme.Success)
	})
}

func TestCompareAndWriteThatTheDiskCannotRun(t *testing.T) {
	inBubble(t, DiskOptions{}, func(g *diskRig) {
		g.expect(g.swap(0, 5, 0, 2), nvme.InvalidField)
		g.expect(g.swap(0, 5, 0, 2, func(io *IO) { io.Replayed = true }), UnknownFate.Code())
		g.expectSeen(g.device, seen{OpFlush, 0, 0, true})
	})
	inBubble(t, DiskOptions{SoleWriter: true, ReadOnly: true}, func(g *diskRig) {
		g.expect(g.swap(0, 5, 0, 2), nvme.NamespaceWriteProtected)
	})
}

func TestCommandsThatWaitForTheirTurnShareTheTimeout(t *testing.T) {
	const timeout = 8 * time.Second
	for name, submit := range map[string]func(*diskRig, func(*IO)) *command{
		"pair":    func(g *diskRig, edit func(*IO)) *command { return g.swap(0, 5, 0, 2, edit) },
		"Compare": func(g *diskRig, edit func(*IO)) *command { return g.submit(0, OperationCompare, 5, filled(0, 1), edit) },
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, DiskOptions{SoleWriter: true, Timeout: timeout}, func(g *diskRig) {
				g.device.stalled = true
				var commands []*command
				for range maxCompares + 2 {
					commands = append(commands, submit(g, func(io *IO) { io.Fetched = g.now }))
				}
				g.now += timeout
				g.settle()
				recent := submit(g, func(io *IO) { io.Fetched = g.now })
				delete(g.device.inFlight, &commands[0].request)
				commands[0].request.Done(nvme.NamespaceNotReady)
				g.returned(nil)
				for _, x := range commands[maxCompares:] {
					g.expect(x, nvme.NamespaceNotReady)
				}
				g.expect(recent)
			})
		})
	}
}
