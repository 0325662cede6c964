package convert

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// answering is a device that holds no data.
type answering func(*bdev.Request) nvme.Status

func (answering) Info() bdev.Info                    { return bdev.Info{BlockBytes: sector, Blocks: 8, Deallocate: true} }
func (a answering) Open(*poller.Poller) bdev.Channel { return &answeringChannel{a} }
func (answering) Close(context.Context) error        { return nil }

type answeringChannel struct{ answer answering }

func (a answeringChannel) Submit(r *bdev.Request) { r.Done(a.answer(r)) }
func (answeringChannel) Cancel(*bdev.Request)     {}
func (answeringChannel) Close()                   {}

func succeed(*bdev.Request) nvme.Status { return nvme.Success }

func copiedMirror(source, destination answering) *Mirror {
	copied := new(atomic.Uint64)
	copied.Store(source.Info().Blocks)
	return NewMirror(source, destination, copied)
}

// The source's write fence may end sooner, above all if it is exclusive.
func TestReplayedChangeIsFencedAtTheDestinationToo(t *testing.T) {
	p, fenced := pollertest.Start(t, 1)[0], false
	mirror := copiedMirror(succeed, func(r *bdev.Request) nvme.Status {
		fenced = r.Replayed && r.Unbounded
		return nvme.Success
	})
	p.Call(func() {
		mirror.Open(p).Submit(&bdev.Request{Op: bdev.OpDeallocate, Blocks: 1, Replayed: true, Unbounded: true, Done: func(nvme.Status) {}})
	})
	if !fenced {
		t.Error("the first copy can overtake later writes at the destination")
	}
}

func TestMoveDoesNotSwitchFromASourceThatWasTakenOver(t *testing.T) {
	p := pollertest.Start(t, 1)[0]
	mirror := copiedMirror(func(r *bdev.Request) nvme.Status {
		if r.Op == bdev.OpRead {
			return nvme.Success
		}
		return nvme.ReservationConflict
	}, succeed)
	disk := bdev.NewDisk(mirror, bdev.DiskOptions{})
	defer disk.Close()
	if switched, err := NewMove(disk, mirror, p, time.Time{}, false).Switch(t.Context(), func() error { return nil }); switched || err == nil {
		t.Errorf("switched: %v, with the error %v", switched, err)
	}
}

func TestOnlyAnIsolatedCompareAndWriteThatSucceedsIsMirrored(t *testing.T) {
	p := pollertest.Start(t, 1)[0]
	for _, test := range []struct {
		atSource nvme.Status
		isolated bool
		writes   int
		copied   uint64
	}{
		{nvme.Success, true, 1, 8}, {nvme.CompareFailure, true, 0, 8}, {bdev.UnknownFate, true, 0, 3}, {nvme.Success, false, 0, 3},
	} {
		var ops []bdev.Op
		mirror := copiedMirror(func(*bdev.Request) nvme.Status { return test.atSource }, func(r *bdev.Request) nvme.Status {
			ops = append(ops, r.Op)
			return nvme.Success
		})
		p.Call(func() {
			r := &bdev.Request{Op: bdev.OpCompareAndWrite, LBA: 3, Blocks: 1, Comparison: &bdev.Comparison{Isolated: test.isolated}, Done: func(nvme.Status) {}}
			r.Data.Begin(p.Accel(), sector)
			mirror.Open(p).Submit(r)
		})
		if !slices.Equal(ops, slices.Repeat([]bdev.Op{bdev.OpWrite}, test.writes)) || mirror.copied.Load() != test.copied {
			t.Errorf("%+v: the destination got %v, and %d blocks count as copied", test, ops, mirror.copied.Load())
		}
	}
}
