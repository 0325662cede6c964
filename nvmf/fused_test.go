package nvmf_test

import (
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

func (g *rig) addFusing(nsid uint32) {
	g.must(g.subsystem.AddDisk(nsid, idOf(nsid), bdev.NewDisk(g.devices[nsid-1], bdev.DiskOptions{SoleWriter: true})))
}

func fusedPair(lba uint64, blocks uint32) (compare, write *exchange) {
	compare = newExchange(blockCommand(nvme.OpCompare, lba, blocks), make([]byte, blocks*blockBytes))
	write = newExchange(blockCommand(nvme.OpWrite, lba, blocks), dirty(int(blocks)*blockBytes))
	compare.Command.Flags, write.Command.Flags = nvme.FlagsFuseFirst, nvme.FlagsFuseSecond
	return compare, write
}

func (g *rig) expectPair(compare, write *exchange, first, second nvme.Status) {
	g.Helper()
	g.ioQueue().ExecuteFused(&compare.Request, &write.Request)
	for write.completions == 0 {
		g.whileTurning(func() {})
	}
	g.expect(compare, first)
	g.expect(write, second)
}

func TestCompareAndWriteIsOfferedOnlyIfEveryNamespaceHasIt(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	equal(t, "FUSES with no namespace", g.identity().FUSES, 0)
	g.addFusing(1)
	equal(t, "FUSES", g.identity().FUSES, nvme.FUSESCompareAndWrite)
	equal(t, "NACWU", decode[nvme.IdentifyNamespace](g, g.identify(nvme.CNSNamespace, 1)).NACWU, 7)
	g.add(2)
	equal(t, "FUSES with one that cannot", g.identity().FUSES, 0)

	compare, write := fusedPair(0, 8)
	g.expectPair(compare, write, nvme.Success, nvme.Success)
	compare, write = fusedPair(0, 1)
	compare.Command.NSID, write.Command.NSID = 2, 2
	g.expect(g.io(compare.Command, compare.data), nvme.InvalidField)
	g.expect(g.io(write.Command, write.data), nvme.InvalidField)
}

func TestBadFusedPairsChangeNothing(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	g.addFusing(1)
	for _, test := range []struct {
		spoil         func(compare, write *exchange)
		first, second nvme.Status
	}{
		{func(c, _ *exchange) { c.data[511] = 1 }, nvme.CompareFailure, nvme.AbortedFailedFused},
		{func(_, w *exchange) { w.Command.SetRange(1, 1) }, nvme.InvalidField, nvme.InvalidField},
		{func(_, w *exchange) { w.Command.SetRange(0, 2) }, nvme.InvalidField, nvme.InvalidField},
		{func(_, w *exchange) { w.Command.NSID = 0 }, nvme.InvalidField, nvme.InvalidField},
		{func(_, w *exchange) { w.Command.Opcode = nvme.OpWriteZeroes }, nvme.InvalidField, nvme.InvalidField},
		{func(c, w *exchange) { c.Command.CDW11, w.Command.CDW11 = 1, 1 }, nvme.LBAOutOfRange, nvme.AbortedFailedFused},
		{func(c, w *exchange) { c.Command.CDW12, w.Command.CDW12 = 8, 8 }, nvme.AtomicWriteUnitExceeded, nvme.AtomicWriteUnitExceeded},
		{func(c, _ *exchange) { c.mapStatus = nvme.DataTransferError }, nvme.DataTransferError, nvme.DataTransferError},
	} {
		compare, write := fusedPair(0, 1)
		test.spoil(compare, write)
		g.expectPair(compare, write, test.first, test.second)
	}
	compare, write := fusedPair(0, 1)
	g.expect(g.io(compare.Command, compare.data), nvme.AbortedMissingFused)
	g.expect(g.io(write.Command, write.data), nvme.AbortedMissingFused)
	g.ok(g.io(blockCommand(nvme.OpCompare, 0, 2), make([]byte, 2*blockBytes)))
}
