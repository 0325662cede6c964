package convert

import (
	"bytes"
	"sync/atomic"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
)

func TestVolumeGrowsInARekey(t *testing.T) {
	p := pollertest.Start(t, 1)[0]
	w := newWorld(t, p, false, 0)
	w.volume.data = w.volume.data[:headerBytes+dataBytes/2]
	disk, task, _ := w.start()
	defer disk.Close()
	for step, complete := 0, false; !complete; step++ {
		var err error
		_, complete, err = task.Step(t.Context(), minZoneBytes)
		must(t, err)
		if step == 1 {
			p.Call(func() { w.volume.data = w.volume.data[:headerBytes+dataBytes] })
			if info := disk.Refresh(); info.Blocks*uint64(info.BlockBytes) != dataBytes {
				t.Fatalf("the disk has %d blocks", info.Blocks)
			}
		}
	}
	w.verify()
}

func TestMoveOverwritesWhatTheDestinationHeld(t *testing.T) {
	p := pollertest.Start(t, 1)[0]
	for _, fill := range []bool{false, true} {
		w := newWorld(t, p, true, 0)
		hole := w.volume.data[headerBytes:][holeStart:holeEnd]
		copy(hole, bytes.Repeat([]byte("stale"), page))
		mirror := NewMirror(w.source, w.device(w.keys.Key), new(atomic.Uint64))
		disk := bdev.NewDisk(mirror, bdev.DiskOptions{})
		move := NewMove(disk, mirror, p, w.storage().NotBefore, fill)
		for switched := false; !switched; {
			_, _, err := move.Step(t.Context(), minZoneBytes)
			must(t, err)
			switched, err = move.Switch(t.Context(), func() error { return nil })
			must(t, err)
		}
		clear(w.source.data)
		w.host.check(t.Context(), disk, 0, dataBytes)
		if disk.Close(); isZero(hole[len(hole)-page:]) == fill {
			t.Errorf("with fill %v, unwritten blocks were treated the other way", fill)
		}
	}
}

func TestWriteAllocatesNothing(t *testing.T) {
	p := pollertest.Start(t, 1)[0]
	var sides [2]bdev.Device
	for i := range sides {
		memory, err := bdev.NewMemory(sector, 64)
		must(t, err)
		t.Cleanup(func() { must(t, memory.Close(t.Context())) })
		sides[i], err = NewLUKSDevice(memory, luks.Layout{DataOffset: page, SectorBytes: page}, luks.NewKey())
		must(t, err)
	}
	copied, region, done := new(atomic.Uint64), &accel.Region{Bytes: make([]byte, page)}, 0
	copied.Store(1)
	r := &bdev.Request{Op: bdev.OpWrite, Blocks: 1, Done: func(nvme.Status) { done++ }}
	p.Call(func() {
		channel := NewMirror(sides[0], sides[1], copied).Open(p)
		defer channel.Close()
		allocations := testing.AllocsPerRun(100, func() {
			r.Data.Begin(p.Accel(), page)
			r.Data.AppendCopy(region)
			channel.Submit(r)
			p.Accel().Drain() // once for each side
			p.Accel().Drain()
		})
		if allocations > 0 || done != 101 || copied.Load() != 1 {
			t.Errorf("%d mirrored writes completed, with %v allocations each", done, allocations)
		}
	})
}
