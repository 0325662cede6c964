package convert

import (
	"slices"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
)

func TestAReplaysFenceReachesItsBlocksOnBothSidesOfAMove(t *testing.T) {
	var fenced []bdev.Extent
	note := answering(func(r *bdev.Request) nvme.Status {
		if r.Replayed && r.Unbounded {
			fenced = append(fenced, r.Reach)
		}
		return nvme.Success
	})
	device, err := NewLUKSDevice(copiedMirror(note, note), luks.Layout{DataOffset: 16 * sector, SectorBytes: 8 * sector}, luks.NewKey())
	must(t, err)
	p := pollertest.Start(t, 1)[0]
	p.Call(func() {
		channel := device.Open(p)
		for _, reach := range []bdev.Extent{{LBA: 1, Blocks: 3}, {}} {
			channel.Submit(&bdev.Request{Op: bdev.OpFlush, Replayed: true, Unbounded: true, Reach: reach, Done: func(nvme.Status) {}})
		}
	})
	if want := []bdev.Extent{{LBA: 24, Blocks: 24}, {LBA: 24, Blocks: 24}, {}, {}}; !slices.Equal(fenced, want) {
		t.Errorf("fenced %v, want %v", fenced, want)
	}
}
