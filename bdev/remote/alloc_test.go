//go:build !race

// The race detector makes the buffers of system calls escape.

package remote

import (
	"runtime"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

func TestIOAllocatesNothing(t *testing.T) {
	config := targetConfig(1, "127.0.0.1:0", "127.0.0.1:0")
	remote := startTarget(t, config)
	v, err := startFabric(t, Config{}, patient).Attach(t.Context(), Spec{
		ID: volumeID(1), HostNQN: hostNQN, Discovery: []Endpoint{{Address: remote.Address()}}, Policy: RoundRobin,
	})
	must(t, err)
	eventually(t, "both paths", func() bool { return len(*v.routes.Load()) == 2 })
	c, data := newClient(v, 0), make([]byte, 64<<10)
	wantNoAllocation(t, func() {
		must(t, c.do(bdev.OpWrite, 0, data[:4096]))
		must(t, c.do(bdev.OpWrite, 0, data))
		must(t, c.do(bdev.OpRead, 0, data))
		must(t, c.do(bdev.OpDeallocate, 0, data))
		must(t, c.do(bdev.OpFlush, 0, nil))
	})
}

func wantNoAllocation(t *testing.T, round func()) {
	t.Helper()
	const rounds = 20
	// The count is of the whole process, so pools that are still growing, and timers, can spoil an attempt.
	var before, after runtime.MemStats
	for range 10 {
		runtime.ReadMemStats(&before)
		for range rounds {
			round()
		}
		if runtime.ReadMemStats(&after); after.Mallocs == before.Mallocs {
			return
		}
	}
	t.Errorf("%d rounds made %d allocations", rounds, after.Mallocs-before.Mallocs)
}

// agreeable lets every pair succeed and stores none. The target's own way to run a pair takes a goroutine.
type agreeable struct{ bdev.Device }

type agreeableChannel struct{ bdev.Channel }

func (d agreeable) Info() bdev.Info {
	info := d.Device.Info()
	info.CompareAndWrite = 1
	return info
}

func (d agreeable) Open(p *poller.Poller) bdev.Channel { return agreeableChannel{d.Device.Open(p)} }

func (c agreeableChannel) Submit(r *bdev.Request) {
	if r.Op == bdev.OpCompareAndWrite {
		r.Done(nvme.Success)
	} else {
		c.Channel.Submit(r)
	}
}

func TestCompareAndWriteAllocatesNothing(t *testing.T) {
	remote := startTarget(t, targetConfig(1))
	memory, err := bdev.NewMemory(4096, 8)
	must(t, err)
	must(t, remote.Subsystem.AddNamespace(2, volumeID(2), agreeable{memory}))
	v, err := startFabric(t, Config{}, patient).Attach(t.Context(), Spec{
		ID: volumeID(2), HostNQN: hostNQN, Discovery: []Endpoint{{Address: remote.Address()}},
	})
	must(t, err)
	disk, p := bdev.NewDisk(encrypted(t, v), bdev.DiskOptions{}), v.fabric.config.Pollers[0]
	defer disk.Close()

	result, comparison := make(chan nvme.Status, 1), new(bdev.Comparison)
	io := &bdev.IO{Op: bdev.OperationWrite, Blocks: 1, Done: func(status nvme.Status) { result <- status }}
	block := &accel.Region{Bytes: make([]byte, 4096)}
	submit := func() {
		io.Data().Begin(p.Accel(), len(block.Bytes))
		io.Data().AppendCopy(block)
		disk.Channel(p).SubmitFused(io, comparison, block)
	}
	wantNoAllocation(t, func() {
		for first := range byte(2) { // To expect zeroes takes a read first.
			block.Bytes[0], io.FUA = first, first == 1
			p.Post(submit)
			must(t, (<-result).Err())
		}
	})
}
