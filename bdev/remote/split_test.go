package remote

import (
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

func everyOtherBlock() *hostIO {
	io := newIO(bdev.OpDeallocate, 0, 0)
	for i := range uint64(256) {
		io.Extents = append(io.Extents, bdev.Extent{LBA: 2 * i, Blocks: 1})
	}
	return io
}

func TestLargeRequestsTakeFewCommandsAtOnce(t *testing.T) {
	const mebibyte = 1 << 20 / blockBytes
	zeroing := func() *hostIO { return newIO(bdev.OpWriteZeroes, 0, 256*mebibyte) }
	discard := func() *hostIO { return newIO(bdev.OpDeallocate, 0, 500) }
	for name, c := range map[string]struct {
		io       func() *hostIO
		limit    func(*commandLimits)
		commands int
	}{
		"256 MiB of zeroes": {zeroing, func(l *commandLimits) { l.zeroBlocks = mostZeroBlocks }, 8},
		"with WZSL":         {zeroing, func(l *commandLimits) { l.zeroBlocks = 8 * mebibyte }, 32},
		"256 ranges":        {everyOtherBlock, func(*commandLimits) {}, 1},
		"with DMRL":         {everyOtherBlock, func(l *commandLimits) { l.deallocateRanges = 10 }, 26},
		"with DMSL":         {everyOtherBlock, func(l *commandLimits) { l.deallocateBlocks = 100 }, 3},
		"with DMRSL":        {discard, func(l *commandLimits) { l.deallocateRangeBlocks = 7 }, 1},
		"with all three":    {discard, func(l *commandLimits) { *l = commandLimits{1, 4, 7, 25} }, 20},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p, io := w.newPort(), c.io()
				w.disk.data = slices.Repeat([]byte{'a'}, max(diskBlocks, int(io.Blocks))*blockBytes)
				d := w.attach(directSpec(p))
				c.limit(&(*d.routes.Load())[0].limits)
				p.intercept = landsAfter(time.Second)
				rounds := time.Duration((c.commands + maxChildren - 1) / maxChildren)
				if d.expect(d.start(io), nvme.Success, rounds*time.Second, rounds*time.Second+slack); len(p.io) != c.commands {
					t.Errorf("%d commands, want %d", len(p.io), c.commands)
				}
				for _, e := range io.Extents {
					wantFilled(t, w.disk.data[e.LBA*blockBytes:][:blockBytes], 0)
					wantFilled(t, w.disk.data[e.End()*blockBytes:][:blockBytes], 'a')
				}
				wantFilled(t, w.disk.data[:io.Blocks*blockBytes], 0)
			})
		})
	}
}

func TestCancelledChildrenAreFencedAndAFailedOneStopsTheRest(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		(*d.routes.Load())[0].limits.deallocateRanges = 1
		p.intercept = landsAfter(time.Second)
		d.cancel(d.start(everyOtherBlock()))
		if p.intercept = nil; d.Status().Fences != maxChildren {
			t.Errorf("status is %+v", d.Status())
		}
		d.expect(d.start(write(2, 1, 'a')), nvme.Success, time.Second, time.Second+slack)

		p.io = nil
		p.once(nvme.OpDatasetManagement, func(c *simCommand) { c.status = nvme.WriteFault | nvme.DoNotRetry })
		if d.expect(d.start(everyOtherBlock()), nvme.WriteFault|nvme.DoNotRetry, 0, slack); len(p.io) != maxChildren {
			t.Errorf("%d commands", len(p.io))
		}
	})
}
