package bdev

import (
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

func TestAnAtomicCompareWaitsForThePoolAndGivesItsBufferBack(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	g.disk = g.diskOn(atomicWrites{g.device})
	pool := g.pollers[0].Accel().Pool()
	var taken [][]byte
	for pool.Has(accel.MaxBufferBytes) {
		taken = append(taken, pool.Get(accel.MaxBufferBytes))
	}
	compare := g.submit(0, OperationCompare, 0, filled(0, longestBlocks))
	g.settle()
	equal(t, "reads while the pool is empty", len(g.device.seen), 0)
	for _, buffer := range taken {
		pool.Put(buffer)
	}
	g.settle()
	g.expect(compare, nvme.Success)
	g.expectSeen(g.device, seen{OpRead, 0, longestBlocks, false})
	equal(t, "bytes of the pool in use", pool.Stats().UsedBytes, 0)
}
