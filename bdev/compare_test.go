package bdev

import (
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

func TestCompareWaitsForThePoolAndGivesItsBufferBack(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	pool := g.pollers[0].Accel().Pool()
	var taken [][]byte
	for pool.Has(accel.MaxBufferBytes) {
		taken = append(taken, pool.Get(accel.MaxBufferBytes))
	}
	compare := g.submit(0, OperationCompare, 0, filled(0, 1))
	g.settle()
	equal(t, "reads while the pool is empty", len(g.device.seen), 0)
	for _, buffer := range taken {
		pool.Put(buffer)
	}
	g.settle()
	g.expect(compare, nvme.Success)
	equal(t, "bytes of the pool in use", pool.Stats().UsedBytes, 0)
}
