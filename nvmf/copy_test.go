package nvmf_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/internal/devicetest"
)

const (
	diskBytes   = diskBlocks * blockBytes
	pieceBlocks = bdev.MaxTransferBytes / blockBytes
)

func from(nsid uint32, lba uint64, blocks int) nvme.CopyRange {
	return nvme.CopyRange{NSID: nsid, LBA: lba, NLB: uint16(blocks - 1)}
}

// copyTo is a Copy into namespace 1.
func copyTo(lba uint64, format uint32, sources ...nvme.CopyRange) (nvme.Command, []byte) {
	return nvme.Command{
		Opcode: nvme.OpCopy, NSID: 1, CDW10: uint32(lba), CDW11: uint32(lba >> 32), CDW12: format<<8 | uint32(len(sources)-1),
	}, nvme.Marshal(sources)
}

func (g *rig) enableCopyBetweenNamespaces() {
	g.ok(g.admin(setFeature(nvme.FeatureHostBehavior, 0), append([]byte{4: 0xff}, make([]byte, 507)...)))
}

// transfer reads or writes all of a namespace.
func (g *rig) transfer(opcode uint8, nsid uint32, data []byte) []byte {
	for at := 0; at < len(data); at += bdev.MaxTransferBytes {
		command := blockCommand(opcode, uint64(at/blockBytes), pieceBlocks)
		command.NSID = nsid
		g.ok(g.io(command, data[at:][:bdev.MaxTransferBytes]))
	}
	g.devices[nsid-1].Calls()
	return data
}

func (g *rig) addDisk(nsid uint32, options bdev.DiskOptions) *bdev.Disk {
	disk := bdev.NewDisk(g.devices[nsid-1], options)
	g.must(g.subsystem.AddDisk(nsid, idOf(nsid), disk))
	return disk
}

func (g *rig) pass(length time.Duration) {
	for end := g.now + length; g.now < end; g.settle() {
		g.now += 10 * time.Millisecond
	}
}

func (g *rig) poolUsed() int { return g.poller.Accel().Pool().Stats().UsedBytes }

func TestIdentifyOffersCopy(t *testing.T) {
	state := new(nvmf.ControllerState)
	g := newRig(t, 1, nvmf.ControllerConfig{State: state})
	id, ns := g.identity(), decode[nvme.IdentifyNamespace](g, g.identify(nvme.CNSNamespace, 1))
	equal(t, "ONCS from Verify on", id.ONCS>>7, 0b111)
	equal(t, "OCFS", id.OCFS, 0b101)
	equal(t, "MSSRL, MCL and MSRC", [3]int{int(ns.MSSRL), int(ns.MCL), int(ns.MSRC)}, [3]int{32768, 32768, 127})
	effects := decode[[512]uint32](g, g.log(nvme.LogCommandEffects, 4096))
	equal(t, "the effects of Copy and Verify", [2]uint32{effects[256+0x19], effects[256+0x0c]}, [2]uint32{3, 1})

	g.expect(g.io(copyTo(8, 2, from(1, 0, 1))), nvme.InvalidField)
	g.enableCopyBetweenNamespaces()
	g = successor(t, state, 1)
	equal(t, "CDFE", g.ok(g.admin(getFeature(nvme.FeatureHostBehavior, 0, 0), dirty(512))).data[4], 0b100)
	g.ok(g.io(copyTo(8, 2, from(1, 0, 1))))
	g.controller.Reset()
	g.expect(g.io(copyTo(8, 2, from(1, 0, 1))), nvme.InvalidField)
}

func TestCopyGathersItsRanges(t *testing.T) {
	g := newRig(t, 2, nvmf.ControllerConfig{})
	g.enableCopyBetweenNamespaces()
	disks := [][]byte{1: g.transfer(nvme.OpWrite, 1, noise(1, diskBytes)), 2: g.transfer(nvme.OpWrite, 2, noise(2, diskBytes))}
	const to = 500
	sources := []nvme.CopyRange{from(1, 499, 1), from(2, 400, 1200), from(1, 2000, 48), from(1, 0, 250), from(2, 7, 1)}
	g.ok(g.io(copyTo(to, 2, sources...)))
	want, at := slices.Clone(disks[1]), to*blockBytes
	for _, s := range sources {
		at += copy(want[at:], disks[s.NSID][s.LBA*blockBytes:][:(int(s.NLB)+1)*blockBytes])
	}
	equal(t, "the destination is right", bytes.Equal(g.transfer(nvme.OpRead, 1, dirty(diskBytes)), want), true)
	equal(t, "the source is unchanged", bytes.Equal(g.transfer(nvme.OpRead, 2, dirty(diskBytes)), disks[2]), true)
	equal(t, "the buffers in use", g.poolUsed(), 0)
}

func TestShortCopyIsOneWrite(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.identity()
	for _, fua := range []uint32{nvme.ForceUnitAccess, 0} {
		command, ranges := copyTo(100, 0, from(77, 9, 2), from(0, 1, 3)) // Format 0 has no NSID.
		command.CDW12 |= fua
		g.ok(g.io(command, ranges))
		g.expectCalls(1, devicetest.Call{Op: bdev.OpRead, LBA: 9, Blocks: 2}, devicetest.Call{Op: bdev.OpRead, LBA: 1, Blocks: 3},
			devicetest.Call{Op: bdev.OpWrite, LBA: 100, Blocks: 5, FUA: fua != 0})
	}
	g.shutDown()
	g.expectCalls(1, devicetest.Call{Op: bdev.OpFlush})
}

func TestBadCopyTouchesNothing(t *testing.T) {
	g := newRig(t, 2, nvmf.ControllerConfig{})
	g.must(g.subsystem.AddNamespace(5, idOf(5), devicetest.New(t, 4096, 8)))
	g.enableCopyBetweenNamespaces()
	good := from(2, 0, 1)
	for name, c := range map[string]struct {
		to      uint64
		format  uint32
		sources []nvme.CopyRange
		want    nvme.Status
	}{
		"format 1":             {8, 1, []nvme.CopyRange{good}, nvme.InvalidField},
		"format 3":             {8, 3, []nvme.CopyRange{good}, nvme.InvalidField},
		"too many ranges":      {8, 0, slices.Repeat([]nvme.CopyRange{good}, 129), nvme.CommandSizeLimitExceeded},
		"too long":             {8, 2, []nvme.CopyRange{good, from(2, 0, 32768)}, nvme.CommandSizeLimitExceeded},
		"destination too far":  {diskBlocks - 1, 0, []nvme.CopyRange{good, good}, nvme.LBAOutOfRange},
		"destination wraps":    {1<<64 - 1, 0, []nvme.CopyRange{good, good}, nvme.LBAOutOfRange},
		"source wraps":         {8, 2, []nvme.CopyRange{good, from(2, 1<<64-1, 2)}, nvme.LBAOutOfRange},
		"overlap at the start": {8, 0, []nvme.CopyRange{from(0, 5, 4)}, nvme.OverlappingIORange},
		"overlap at the end":   {8, 2, []nvme.CopyRange{from(1, 12, 1), from(2, 0, 4)}, nvme.OverlappingIORange},
		"NSID 0":               {8, 2, []nvme.CopyRange{good, from(0, 0, 1)}, nvme.InvalidNamespace},
		"every NSID":           {8, 2, []nvme.CopyRange{from(nvme.AllNamespaces, 0, 1)}, nvme.InvalidNamespace},
		"inactive source":      {8, 2, []nvme.CopyRange{from(3, 0, 1), good}, nvme.InvalidField},
		"another block size":   {8, 2, []nvme.CopyRange{good, from(5, 0, 1)}, nvme.IncompatibleNamespace},
	} {
		equal(t, name, g.io(copyTo(c.to, c.format, c.sources...)).Status&^nvme.More, c.want|nvme.DoNotRetry)
	}
	g.change(1, func(info *bdev.Info) { info.ReadOnly = true })
	g.expect(g.io(copyTo(8, 2, good)), nvme.NamespaceWriteProtected)
	g.expectCalls(1)
	g.expectCalls(2)

	g.change(1, func(info *bdev.Info) { info.ReadOnly = false })
	g.change(2, func(info *bdev.Info) { info.ReadOnly = true })
	g.ok(g.io(copyTo(8, 2, from(1, 6, 2), from(2, 8, 1), from(1, 12, 1))))
	g.remove(5)
}

func TestReplayedCopyFencesItsDestinationWhateverBecomesOfIt(t *testing.T) {
	for name, c := range map[string]struct {
		nsid      uint32
		mapStatus nvme.Status
		want      nvme.Status
		blocks    uint32
	}{
		"it runs":            {2, nvme.Success, nvme.Success, 600},
		"its source is gone": {3, nvme.Success, nvme.InvalidField, 600},
		"its ranges are too": {2, nvme.DataTransferError, nvme.DataTransferError, 32768},
	} {
		g := newRig(t, 2, nvmf.ControllerConfig{})
		g.enableCopyBetweenNamespaces()
		x := newExchange(copyTo(70, 2, from(c.nsid, 0, 100), from(2, 0, 500)))
		x.Replayed, x.mapStatus = true, c.mapStatus
		g.ioQueue().Execute(&x.Request) // The fence must be up before any queue fetches.
		calls := g.devices[0].Calls()
		if want := (devicetest.Call{Op: bdev.OpFlush, Replayed: true, Unbounded: true, Reach: bdev.Extent{LBA: 70, Blocks: c.blocks}}); len(calls) != 1 || calls[0] != want {
			t.Errorf("%s: the destination got %+v, want %+v", name, calls, want)
		}
		g.settle()
		g.expect(x, c.want)
	}
}

func TestCopyThatIsCutShort(t *testing.T) {
	for name, c := range map[string]struct {
		cut  func(*rig, *exchange)
		want nvme.Status
	}{
		"abort":               {func(_ *rig, x *exchange) { x.Cancel() }, nvme.AbortRequested},
		"source detached":     {func(g *rig, _ *exchange) { g.remove(2) }, nvme.InvalidField},
		"source replaced":     {func(g *rig, _ *exchange) { g.remove(2); g.add(2) }, nvme.InvalidField},
		"destination gone":    {func(g *rig, _ *exchange) { g.remove(1) }, nvme.InvalidField},
		"source shrinks":      {func(g *rig, _ *exchange) { g.change(2, func(i *bdev.Info) { i.Blocks = 1500 }) }, nvme.LBAOutOfRange},
		"source grows":        {func(g *rig, _ *exchange) { g.change(2, func(i *bdev.Info) { i.Blocks *= 2 }) }, nvme.Success},
		"source fails":        {func(g *rig, _ *exchange) { g.devices[1].Fail(nvme.UnrecoveredReadError) }, nvme.UnrecoveredReadError},
		"destination is read": {func(g *rig, _ *exchange) { g.change(1, func(i *bdev.Info) { i.ReadOnly = true }) }, nvme.NamespaceWriteProtected},
	} {
		for stalled := range 2 {
			g := newRig(t, 2, nvmf.ControllerConfig{})
			g.enableCopyBetweenNamespaces()
			g.devices[stalled].Stall()
			x := g.io(copyTo(0, 2, from(2, 0, diskBlocks)))
			g.pending(x)
			c.cut(g, x)
			g.devices[stalled].Resume()
			g.settle()
			equal(t, name, [2]int{x.completions, int(x.Status.Code())}, [2]int{1, int(c.want)})
			equal(t, name+": the buffers in use", g.poolUsed(), 0)
		}
	}
}

func TestOffloadsShareFourBuffersAndEndOnTime(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	g.addDisk(1, bdev.DiskOptions{Timeout: time.Second})
	g.add(2)
	g.devices[0].Stall()
	var waiting []*exchange
	for range 50 {
		waiting = append(waiting, g.io(copyTo(1024, 0, from(1, 0, 1024))))
	}
	equal(t, "the buffers in use", g.poolUsed(), 4*bdev.MaxTransferBytes)
	neighbour := blockCommand(nvme.OpVerify, 0, diskBlocks)
	neighbour.NSID = 2
	g.ok(g.io(neighbour, nil))

	waiting[49].Cancel()
	g.pass(500 * time.Millisecond)
	g.expect(waiting[49], nvme.AbortRequested)
	later := g.io(blockCommand(nvme.OpVerify, 0, 1), nil)
	g.pass(500 * time.Millisecond)
	for _, x := range waiting[:49] {
		g.expect(x, nvme.NamespaceNotReady)
	}
	g.pending(later)
	g.pass(500 * time.Millisecond)
	g.expect(later, nvme.NamespaceNotReady)
	equal(t, "the buffers in use at the end", g.poolUsed(), 0)
}

func TestOffloadsGiveTheSameResultsWithAFullPool(t *testing.T) {
	for _, blockBytes := range []int{512, 4096} {
		const blocks = 301
		g := newRig(t, 0, nvmf.ControllerConfig{})
		memory, err := bdev.NewMemory(blockBytes, 2*blocks)
		g.must(err)
		g.must(g.subsystem.AddDisk(1, idOf(1), bdev.NewDisk(memory, bdev.DiskOptions{})))
		for lba := uint64(0); lba < blocks; lba += 1 + lba%7 {
			g.ok(g.io(blockCommand(nvme.OpWrite, lba, 1), noise(1, blockBytes)))
		}
		results := func(lba uint64) (all string) {
			for _, opcode := range []uint8{nvme.OpCRC32C, nvme.OpSHA256, nvme.OpBlockMap} {
				x := g.ok(g.io(blockCommand(opcode, lba, blocks), dirty(64)))
				all += fmt.Sprintf("%x %x\n", x.Result, x.data)
			}
			return all
		}
		want := results(0)
		for pool := g.poller.Accel().Pool(); pool.Get(bdev.MaxTransferBytes) != nil; {
			continue
		}
		g.ok(g.io(copyTo(blocks, 0, from(1, 0, 7), from(1, 7, blocks-7))))
		equal(t, "the results for the copy", results(blocks), want)
	}
}

func TestCopyIsChargedToBothVolumes(t *testing.T) {
	for name, limits := range map[string][2]bdev.Limits{
		"destination": {{WriteBytes: diskBytes}, {}},
		"source":      {{}, {ReadBytes: diskBytes}},
	} {
		g := newRig(t, 0, nvmf.ControllerConfig{})
		for i := range limits {
			limiter := bdev.NewLimiter()
			limiter.Set(limits[i])
			g.addDisk(uint32(i+1), bdev.DiskOptions{Limiters: []*bdev.Limiter{limiter}})
		}
		g.enableCopyBetweenNamespaces()
		x := g.io(copyTo(0, 2, from(2, 0, diskBlocks)))
		g.pass(600 * time.Millisecond)
		equal(t, name+": completions in 0.6 s", x.completions, 0)
		g.pass(500 * time.Millisecond)
		g.ok(x)
	}
}

func TestThrottledOffloadsShowInTheSummary(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	limiter := bdev.NewLimiter()
	limiter.Set(bdev.Limits{ReadBytes: diskBytes})
	disk := g.addDisk(1, bdev.DiskOptions{Limiters: []*bdev.Limiter{limiter}})
	x := g.io(blockCommand(nvme.OpVerify, 0, diskBlocks), nil)
	g.pass(2 * time.Second)
	g.ok(x)
	equal(t, "whether the summary has delays", disk.Summary().Throttling.Delays > 0, true)
}

// The log names a volume for its failures.
func TestASourceThatCannotBeReadHasAFailure(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	source := g.addDisk(2, bdev.DiskOptions{})
	g.enableCopyBetweenNamespaces()
	g.devices[1].Fail(nvme.UnrecoveredReadError)
	g.expect(g.io(copyTo(0, 2, from(2, 0, diskBlocks))), nvme.UnrecoveredReadError)
	count, latest := source.Failures()
	equal(t, "the source's failures, and the latest", [2]int{int(count), int(latest)}, [2]int{1, int(nvme.UnrecoveredReadError)})
}

func TestCopyWaitsForQuiescedBlocks(t *testing.T) {
	for _, quiesced := range []uint64{10, 1010} {
		g := newRig(t, 0, nvmf.ControllerConfig{})
		disk := g.addDisk(1, bdev.DiskOptions{})
		resume, err := disk.Quiesce(context.Background(), quiesced, 1)
		g.must(err)
		x := g.io(copyTo(1000, 0, from(1, 0, 600)))
		g.pending(x)
		resume()
		g.settle()
		g.ok(x)
	}
}

func TestOffloadsHonourReservations(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	var err error
	g.subsystem, err = nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: testNQN, Reservations: true})
	g.must(err)
	t.Cleanup(func() { g.whileTurning(g.subsystem.Close) })
	g.add(1)
	g.add(2)
	become := func(host byte) {
		g.queue, g.controller = nil, g.subsystem.NewController(g.poller, nvmf.ControllerConfig{Fabrics: &nvmf.FabricsConfig{HostID: [16]byte{host}}})
		g.enableCopyBetweenNamespaces()
	}
	reserve := func(nsid, kind uint32) {
		become(1)
		g.ok(g.io(nvme.Command{Opcode: nvme.OpReservationRegister, NSID: nsid}, nvme.Marshal(nvme.ReservationKeys{Other: 7})))
		g.ok(g.io(nvme.Command{Opcode: nvme.OpReservationAcquire, NSID: nsid, CDW10: kind << reservation.TypeShift}, nvme.Marshal(nvme.ReservationKeys{Current: 7})))
		g.ok(g.io(copyTo(8, 2, from(2, 0, 1))))
		become(2)
	}
	reserve(2, reservation.ExclusiveAccess)
	g.expect(g.io(copyTo(8, 2, from(2, 0, 1))), nvme.ReservationConflict)
	for _, opcode := range []uint8{nvme.OpVerify, nvme.OpCRC32C, nvme.OpSHA256, nvme.OpBlockMap} {
		g.expect(g.io(nvme.Command{Opcode: opcode, NSID: 2}, dirty(32)), nvme.ReservationConflict)
	}
	g.ok(g.io(copyTo(8, 0, from(1, 0, 1))))
	reserve(1, reservation.WriteExclusive)
	g.expect(g.io(copyTo(8, 0, from(1, 0, 1))), nvme.ReservationConflict)
	g.ok(g.io(blockCommand(nvme.OpCRC32C, 0, 1), nil))
}

// FuzzCopy holds that any list of ranges either fails and changes nothing, or gives what a plain model does.
func FuzzCopy(f *testing.F) {
	for _, sources := range [][]nvme.CopyRange{{from(1, 0, 1)}, {from(2, 3, 700), from(1, 1900, 9)}, {from(1, 90, 20)}} {
		f.Add(uint64(100), uint8(2), nvme.Marshal(sources))
	}
	f.Fuzz(func(t *testing.T, to uint64, format uint8, list []byte) {
		sources := make([]nvme.CopyRange, min(len(list)/32, 256))
		if len(sources) == 0 {
			return
		}
		g := newRig(t, 2, nvmf.ControllerConfig{})
		g.must(nvme.Unmarshal(list, sources))
		g.enableCopyBetweenNamespaces()
		disks := [][]byte{1: g.transfer(nvme.OpWrite, 1, noise(1, diskBytes)), 2: g.transfer(nvme.OpWrite, 2, noise(2, diskBytes))}
		command, _ := copyTo(to, uint32(format%16), sources...)
		x, want := g.io(command, list), slices.Clone(disks[1])
		for at := to * blockBytes; x.Status == nvme.Success && len(sources) > 0; sources = sources[1:] {
			s := sources[0]
			if format%16 == 0 {
				s.NSID = 1
			}
			data := disks[s.NSID][s.LBA*blockBytes:][:(int(s.NLB)+1)*blockBytes]
			at += uint64(copy(want[at:][:len(data)], data))
		}
		equal(t, "completions", x.completions, 1)
		equal(t, "the destination is right", bytes.Equal(g.transfer(nvme.OpRead, 1, dirty(diskBytes)), want), true)
	})
}
