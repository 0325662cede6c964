package nvmf_test

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/internal/devicetest"
)

var flushAll = nvme.Command{Opcode: nvme.OpFlush, NSID: nvme.AllNamespaces}

func (g *rig) expectCalls(nsid uint32, want ...devicetest.Call) {
	if got := g.devices[nsid-1].Calls(); !slices.Equal(got, want) {
		g.Helper()
		g.Errorf("device %d got %+v, want %+v", nsid, got, want)
	}
}

func TestReadReturnsWhatWasWritten(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	const blocks = bdev.MaxTransferBytes / blockBytes
	data := noise(1, bdev.MaxTransferBytes)
	g.ok(g.io(blockCommand(nvme.OpWrite, diskBlocks-blocks, blocks), data))
	if !bytes.HasSuffix(g.devices[0].Bytes(), data) {
		t.Error("the write did not land at the end of the device")
	}
	if read := g.ok(g.io(blockCommand(nvme.OpRead, diskBlocks-blocks, blocks), dirty(len(data)))); !bytes.Equal(read.data, data) {
		t.Error("the read returned other data")
	}
}

func TestBadIOCommands(t *testing.T) {
	g := newRig(t, 2, nvmf.ControllerConfig{})
	g.change(2, func(info *bdev.Info) { info.ReadOnly = true })
	on := func(nsid uint32, command nvme.Command) nvme.Command {
		command.NSID = nsid
		return command
	}
	fused := blockCommand(nvme.OpCompare, 0, 1)
	fused.Flags = 1
	trim, ranges := deallocate(nvme.DSMRange{Blocks: 1})
	for name, test := range map[string]struct {
		command nvme.Command
		want    nvme.Status
	}{
		"unknown opcode":       {nvme.Command{Opcode: 0x04, NSID: 1}, nvme.InvalidOpcode},
		"fused":                {fused, nvme.InvalidField},
		"NSID 0":               {on(0, blockCommand(nvme.OpRead, 0, 1)), nvme.InvalidNamespace},
		"NSID past NN":         {on(nvmf.MaxNamespaces+1, blockCommand(nvme.OpRead, 0, 1)), nvme.InvalidNamespace},
		"broadcast write":      {on(nvme.AllNamespaces, blockCommand(nvme.OpWrite, 0, 1)), nvme.InvalidNamespace},
		"inactive NSID":        {on(3, blockCommand(nvme.OpRead, 0, 1)), nvme.InvalidField},
		"past MDTS":            {blockCommand(nvme.OpRead, 0, bdev.MaxTransferBytes/blockBytes+1), nvme.InvalidField},
		"65536 blocks":         {blockCommand(nvme.OpWrite, 0, 65536), nvme.InvalidField},
		"starts past the end":  {blockCommand(nvme.OpRead, diskBlocks, 1), nvme.LBAOutOfRange},
		"ends past the end":    {blockCommand(nvme.OpCompare, diskBlocks-1, 2), nvme.LBAOutOfRange},
		"wraps round":          {blockCommand(nvme.OpWrite, 1<<64-1, 2), nvme.LBAOutOfRange},
		"zeroes past the end":  {blockCommand(nvme.OpWriteZeroes, 0, 65536), nvme.LBAOutOfRange},
		"read-only write":      {on(2, blockCommand(nvme.OpWrite, 0, 1)), nvme.NamespaceWriteProtected},
		"read-only zeroes":     {on(2, blockCommand(nvme.OpWriteZeroes, 0, 1)), nvme.NamespaceWriteProtected},
		"read-only deallocate": {on(2, trim), nvme.NamespaceWriteProtected},
	} {
		x := g.io(test.command, ranges)
		equal(t, name, x.Status, test.want|nvme.DoNotRetry|nvme.More)
		equal(t, name+" completions", x.completions, 1)
	}
	g.expectCalls(1)
	g.expectCalls(2)
	g.expect(g.io(blockCommand(nvme.OpRead, 0, 2), dirty(blockBytes)), nvme.DataTransferError)
	g.ok(g.io(on(2, blockCommand(nvme.OpRead, 0, 1)), dirty(blockBytes)))
}

func (g *rig) writeIsFUA(nsid uint32, flags uint32) bool {
	command := blockCommand(nvme.OpWrite, 0, 1)
	command.NSID, command.CDW12 = nsid, flags
	g.ok(g.io(command, dirty(blockBytes)))
	calls := g.devices[nsid-1].Calls()
	return calls[len(calls)-1].FUA
}

func TestWriteCache(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.change(1, withCache)
	equal(t, "FUA before the host knows of the cache", g.writeIsFUA(1, 0), true)
	equal(t, "VWC", g.identity().VWC, 0b111)
	equal(t, "FUA of a plain write", g.writeIsFUA(1, 0), false)
	equal(t, "FUA when asked for", g.writeIsFUA(1, nvme.ForceUnitAccess), true)

	g.devices[0].Stall()
	disable := g.admin(setFeature(nvme.FeatureVolatileWriteCache, 0), nil)
	g.pending(disable)
	g.expectCalls(1, devicetest.Call{Op: bdev.OpFlush})
	g.devices[0].Resume()
	g.settle()
	g.ok(disable)
	equal(t, "FUA with the cache off", g.writeIsFUA(1, 0), true)

	g.controller.Reset()
	equal(t, "FUA after a reset", g.writeIsFUA(1, 0), false)
}

func TestCacheIsReportedWhateverTheVolumesHave(t *testing.T) {
	for namespaces := range 2 {
		equal(t, "VWC", newRig(t, namespaces, nvmf.ControllerConfig{}).identity().VWC&1, 1)
	}
}

func TestAdoptedHostThatWasToldOfNoCacheIsWrittenThrough(t *testing.T) {
	const cacheOffset, cacheAbsent = 0x1006, 2 // as release ebb7979 saved it
	state := new(nvmf.ControllerState)
	newRig(t, 1, nvmf.ControllerConfig{State: state}).identity()
	equal(t, "the saved answer", stateBytes(state)[cacheOffset], 1)
	stateBytes(state)[cacheOffset] = cacheAbsent
	g := successor(t, state, 1)
	g.identity() // A tool may ask without the driver's knowing.
	g.controller.Reset()
	g.identity()
	equal(t, "FUA", g.writeIsFUA(1, 0), true)

	g.controller.Shutdown(func(nvme.Status) {})
	g.controller.Reset()
	g.identity()
	equal(t, "FUA for the next driver", g.writeIsFUA(1, 0), false)
}

func TestFlushOfAllNamespaces(t *testing.T) {
	g := newRig(t, 3, nvmf.ControllerConfig{})
	g.devices[0].Fail(nvme.WriteFault)
	g.expect(g.io(flushAll, nil), nvme.WriteFault)
	for nsid := range uint32(3) {
		g.expectCalls(nsid+1, devicetest.Call{Op: bdev.OpFlush})
	}

	g.devices[0].Stall()
	x := g.io(flushAll, nil)
	g.pending(x)
	g.remove(1)
	g.ok(x)
	g.expectCalls(3, devicetest.Call{Op: bdev.OpFlush})
}

func TestWriteZeroes(t *testing.T) {
	for name, native := range map[string]bool{"by the device": true, "as data": false} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, 1, nvmf.ControllerConfig{})
			g.change(1, func(info *bdev.Info) { info.WriteZeroes, info.WriteCache = native, true })
			g.identity()
			disk := g.devices[0].Bytes()
			want := noise(2, len(disk))
			copy(disk, want)
			clear(want[3*blockBytes:][:600*blockBytes])

			command := blockCommand(nvme.OpWriteZeroes, 3, 600)
			command.CDW12 |= nvme.ForceUnitAccess
			g.ok(g.io(command, nil))
			if !bytes.Equal(disk, want) {
				t.Error("the wrong blocks were zeroed")
			}
			if native {
				g.expectCalls(1, devicetest.Call{Op: bdev.OpWriteZeroes, LBA: 3, Blocks: 600, FUA: true})
				return
			}
			g.expectCalls(1,
				devicetest.Call{Op: bdev.OpWrite, LBA: 3, Blocks: 256, FUA: true},
				devicetest.Call{Op: bdev.OpWrite, LBA: 259, Blocks: 256, FUA: true},
				devicetest.Call{Op: bdev.OpWrite, LBA: 515, Blocks: 88, FUA: true})
		})
	}
}

func TestLongWriteZeroesYieldsAndStopsWhenCancelled(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.change(1, func(info *bdev.Info) { info.WriteZeroes = false })
	x := newExchange(blockCommand(nvme.OpWriteZeroes, 0, diskBlocks), nil)
	g.ioQueue().Execute(&x.Request)
	equal(t, "writes before the end of the turn", len(g.devices[0].Calls()), 8)
	x.Cancel()
	g.settle()
	g.expect(x, nvme.AbortRequested)
	g.expectCalls(1)
}

func TestCompare(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	const blocks = 21
	data := noise(3, blocks*blockBytes)
	g.ok(g.io(blockCommand(nvme.OpWrite, 5, blocks), data))

	// More than there are buffers, so that most of them wait.
	g.devices[0].Stall()
	var compares []*exchange
	for i := range 12 {
		other := slices.Clone(data)
		if i%2 == 1 {
			other[len(other)-1-(i-1)*1000] ^= 1
		}
		compares = append(compares, g.io(blockCommand(nvme.OpCompare, 5, blocks), other))
	}
	equal(t, "reads at once", g.devices[0].Stalled(), 4)
	compares[0].Cancel()
	compares[10].Cancel()
	g.devices[0].Resume()
	g.settle()
	for i, x := range compares {
		switch {
		case i%10 == 0:
			g.expect(x, nvme.AbortRequested)
		case i%2 == 1:
			g.expect(x, nvme.CompareFailure)
		default:
			g.ok(x)
		}
	}
	g.expect(g.io(blockCommand(nvme.OpCompare, 5, blocks), data[:len(data)-1]), nvme.DataTransferError)
}

func TestDatasetManagement(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.change(1, withCache)
	g.identity()
	g.ok(g.io(deallocate(nvme.DSMRange{LBA: 8, Blocks: 4}, nvme.DSMRange{LBA: 1 << 40}, nvme.DSMRange{LBA: 1, Blocks: 1})))
	g.expectCalls(1, devicetest.Call{Op: bdev.OpDeallocate, LBA: 8, Blocks: 4}, devicetest.Call{Op: bdev.OpDeallocate, LBA: 1, Blocks: 1})

	g.expect(g.io(deallocate(nvme.DSMRange{Blocks: 1}, nvme.DSMRange{LBA: 1, Blocks: diskBlocks})), nvme.LBAOutOfRange)
	hint, ranges := deallocate(nvme.DSMRange{Blocks: 1})
	hint.CDW11 = 0b11
	g.ok(g.io(hint, ranges))
	g.change(1, func(info *bdev.Info) { info.Deallocate = false })
	g.ok(g.io(deallocate(nvme.DSMRange{Blocks: 1})))
	g.expectCalls(1)
}

func TestRangeThatTheHostChangesMeanwhileIsCheckedAgain(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.devices[0].Stall()
	x := g.io(deallocate(nvme.DSMRange{Blocks: 1}, nvme.DSMRange{Blocks: 1}))
	copy(x.data[16:], nvme.Marshal(nvme.DSMRange{LBA: diskBlocks, Blocks: 1}))
	g.devices[0].Resume()
	g.settle()
	g.expect(x, nvme.LBAOutOfRange)
}

func TestAReplayTellsTheDeviceOfAllThatThePredecessorMayHaveChanged(t *testing.T) {
	one, two := nvme.DSMRange{Blocks: 1}, nvme.DSMRange{LBA: 9, Blocks: 1}
	unmapped := func(x *exchange) *exchange {
		x.mapStatus = nvme.DataTransferError
		return x
	}
	for name, test := range map[string]struct {
		x         *exchange
		unbounded bool
	}{
		"write":                   {newExchange(blockCommand(nvme.OpWrite, 0, 1), dirty(blockBytes)), false},
		"zeroes in one request":   {newExchange(blockCommand(nvme.OpWriteZeroes, 0, 256), nil), false},
		"zeroes in two requests":  {newExchange(blockCommand(nvme.OpWriteZeroes, 0, 257), nil), true},
		"one range":               {newExchange(deallocate(one)), false},
		"two ranges":              {newExchange(deallocate(one, two)), true},
		"data that is unmapped":   {unmapped(newExchange(blockCommand(nvme.OpWrite, 0, 1), nil)), true},
		"a list that is unmapped": {unmapped(newExchange(deallocate(one))), true},
	} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, 1, nvmf.ControllerConfig{})
			g.change(1, func(info *bdev.Info) { info.WriteZeroes = false })
			test.x.Replayed = true
			g.ioQueue().Execute(&test.x.Request)
			// It must know before Execute returns: a reset or a new command may be next.
			if calls := g.devices[0].Calls(); len(calls) == 0 || calls[0].Unbounded != test.unbounded {
				t.Errorf("the device got %+v", calls)
			}
			g.settle()
			g.expect(test.x, test.x.mapStatus)
		})
	}
}

func TestCancelAndReplay(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.devices[0].Stall()
	x := newExchange(blockCommand(nvme.OpRead, 7, 1), dirty(blockBytes))
	x.Replayed = true
	g.ioQueue().Execute(&x.Request)
	g.expectCalls(1, devicetest.Call{Op: bdev.OpRead, LBA: 7, Blocks: 1, Replayed: true})
	x.Cancel()
	x.Cancel()
	g.settle()
	x.Cancel()
	g.expect(x, nvme.AbortRequested)
	equal(t, "errors logged", g.smart().ErrorLogEntries.Low, 0)

	g.devices[0].Resume()
	x.completions = 0
	g.queue.Execute(&x.Request)
	g.settle()
	g.ok(x)
}

func TestStats(t *testing.T) {
	g := newRig(t, 2, nvmf.ControllerConfig{})
	g.devices[0].Stall()
	g.io(blockCommand(nvme.OpWrite, 0, 8), dirty(8*blockBytes))
	g.now += time.Millisecond
	g.devices[0].Resume()
	g.settle()
	g.io(blockCommand(nvme.OpWrite, diskBlocks, 1), nil)

	var stats map[uint32]*nvmf.Stats
	g.whileTurning(func() { stats = g.subsystem.Stats() })
	want := nvmf.OperationStats{Commands: 2, Errors: 1, Bytes: 8 * blockBytes, Time: time.Millisecond}
	want.Latency[0], want.Latency[7] = 1, 1
	equal(t, "bound of the slow write's bucket", nvmf.LatencyBound(7), 1024*time.Microsecond)
	equal(t, "statistics", *stats[1], nvmf.Stats{nvmf.OperationWrite: want})
	equal(t, "an idle namespace's statistics", *stats[2], nvmf.Stats{})
}

// newMemoryRig has a device that records nothing.
func newMemoryRig(t testing.TB) *rig {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	g.must(g.subsystem.AddNamespace(1, idOf(1), g.devices[0].Memory))
	return g
}

func TestIOAllocatesNothing(t *testing.T) {
	g := newMemoryRig(t)
	exchanges := []*exchange{newExchange(flushAll, nil), newExchange(deallocate(nvme.DSMRange{Blocks: 1}, nvme.DSMRange{Blocks: 2}))}
	for _, opcode := range []uint8{nvme.OpWrite, nvme.OpRead, nvme.OpCompare, nvme.OpWriteZeroes, nvme.OpFlush} {
		exchanges = append(exchanges, newExchange(blockCommand(opcode, 0, 8), dirty(8*blockBytes)))
	}
	allocations := testing.AllocsPerRun(100, func() {
		for _, x := range exchanges {
			x.completions = 0
			g.ioQueue().Execute(&x.Request)
			g.settle()
			g.ok(x)
		}
	})
	equal(t, "allocations", allocations, 0)
}

func BenchmarkRead512(b *testing.B) {
	g := newMemoryRig(b)
	x := newExchange(blockCommand(nvme.OpRead, 0, 1), dirty(blockBytes))
	queue := g.ioQueue()
	for b.Loop() {
		queue.Execute(&x.Request)
	}
}
