package bdev

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

const longestBlocks = MaxTransferBytes / testBlockBytes

// copyOn copies a disk's first MaxTransferBytes to just behind them.
func (g *diskRig) copyOn(disk *Disk) *command {
	c, x := disk.Channel(g.pollers[0]), new(command)
	x.LBA, x.Blocks = longestBlocks, longestBlocks
	x.Done = func(status nvme.Status) { x.outcomes = append(x.outcomes, status.Code()) }
	c.SubmitOffload(&x.IO, &Offload{Kind: OffloadCopy, Sources: []Source{{c, Extent{0, longestBlocks}}}}, nvme.Success)
	g.settle()
	return x
}

func (g *diskRig) diskOn(device Device) *Disk {
	disk := NewDisk(device, DiskOptions{})
	g.Cleanup(func() { g.whileTurning(disk.Close) })
	return disk
}

// stallNeighbours starts a command that never ends on each of more disks than the pool has buffers for.
func (g *diskRig) stallNeighbours(start func(*Disk)) {
	g.other.stalled = true
	for range g.pollers[0].Accel().Pool().Stats().LimitBytes/MaxTransferBytes + 1 {
		start(g.diskOn(g.other))
	}
}

func (g *diskRig) wantRoomForConnections() {
	if pool := g.pollers[0].Accel().Pool(); !pool.HasSpare(accel.MaxBufferBytes) {
		g.Errorf("connections are left to their reserves: %+v", pool.Stats())
	}
}

func (g *diskRig) writeNoise() []byte {
	data := make([]byte, MaxTransferBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	g.expect(g.submit(0, OperationWrite, 0, data), nvme.Success)
	return data
}

func TestACopyPassesStalledNeighbours(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	data, copied := g.writeNoise(), make([]byte, MaxTransferBytes)
	g.stallNeighbours(func(disk *Disk) { g.copyOn(disk) })
	g.wantRoomForConnections()
	g.expect(g.copyOn(g.disk), nvme.Success)
	g.expect(g.submit(0, OperationRead, longestBlocks, copied), nvme.Success)
	equal(t, "the copy is right", bytes.Equal(copied, data), true)
}

// atomicWrites is a device that tears no write.
type atomicWrites struct{ *stalling }

func (d atomicWrites) Info() Info {
	info := d.stalling.Info()
	info.Geometry.AtomicWrite = longestBlocks
	return info
}

func TestAnAtomicCopyStaysOneWrite(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	g.stallNeighbours(func(disk *Disk) { g.copyOn(disk) })
	disk, pool := g.diskOn(atomicWrites{g.device}), g.pollers[0].Accel().Pool()
	whole := []seen{{OpRead, 0, longestBlocks, false}, {OpWrite, longestBlocks, longestBlocks, false}}
	g.expect(g.copyOn(disk), nvme.Success)
	g.expectSeen(g.device, whole...)

	others := pool.Allot(0, pool.Stats().LimitBytes/2)
	waiting := g.copyOn(disk)
	g.expect(waiting)
	others.Close()
	g.expect(waiting, nvme.Success)
	g.expectSeen(g.device, whole...)
}

func TestAComparePassesStalledNeighbours(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	data, own := g.writeNoise(), g.disk
	g.stallNeighbours(func(disk *Disk) {
		g.disk = disk
		g.submit(0, OperationCompare, 0, data)
	})
	g.disk = own
	g.wantRoomForConnections()
	data = data[testBlockBytes:]
	g.expect(g.submit(0, OperationCompare, 1, data), nvme.Success)
	for _, at := range []int{0, smallBufferBytes, len(data) - 1} {
		data[at]++
		g.expect(g.submit(0, OperationCompare, 1, data), nvme.CompareFailure)
		data[at]--
	}
}
