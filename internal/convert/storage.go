package convert

import (
	"context"
	"fmt"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// queueDepth is how many requests of one call are in flight.
const queueDepth = 16

// Storage is the control plane's blocking access to a device, beside its host's. It implements luks.Storage.
// Offsets and lengths are whole blocks, in bytes.
type Storage struct {
	Device bdev.Device
	Poller *poller.Poller
	// NotBefore is when an earlier process's writes can no longer land. Nobody replays those that it made through a
	// Storage, so no write fence covers them, and every call waits until then.
	NotBefore time.Time
}

// Size is the device's present size.
func (s Storage) Size() uint64 {
	info := s.Device.Info()
	return info.Blocks * uint64(info.BlockBytes)
}

func (s Storage) Read(ctx context.Context, offset uint64, data []byte) error {
	return s.transfer(ctx, bdev.OpRead, offset, data, nil)
}

// Write uses FUA, because a later flush would succeed even if the target had lost its cache in between.
func (s Storage) Write(ctx context.Context, offset uint64, data []byte) error {
	return s.transfer(ctx, bdev.OpWrite, offset, data, nil)
}

// Flush makes sure that what is read next is what a power failure would leave.
func (s Storage) Flush(ctx context.Context) error {
	// Unbounded keeps it from taking the report of a lost write, which is for the host's next flush.
	return s.run(ctx, []*transfer{{Request: bdev.Request{Op: bdev.OpFlush, Unbounded: true}}})
}

type transfer struct {
	bdev.Request
	region   accel.Region
	inFlight bool
}

// transfer reads or writes the blocks of data that wanted, if it is not nil, selects by their offset in data.
func (s Storage) transfer(ctx context.Context, op bdev.Op, offset uint64, data []byte, wanted func(at int) bool) error {
	blockBytes, size := s.Device.Info().BlockBytes, s.Size()
	if (offset|uint64(len(data)))%uint64(blockBytes) != 0 || offset > size || uint64(len(data)) > size-offset {
		return fmt.Errorf("%d bytes at %d are not whole blocks of the volume", len(data), offset)
	}
	var all []*transfer
	for start := 0; start < len(data); {
		end := start
		for end < len(data) && end-start < bdev.MaxTransferBytes && (wanted == nil || wanted(end)) {
			end += blockBytes
		}
		if end > start {
			lba, blocks := (offset+uint64(start))/uint64(blockBytes), uint32((end-start)/blockBytes)
			all = append(all, &transfer{
				Request: bdev.Request{Op: op, FUA: op == bdev.OpWrite, LBA: lba, Blocks: blocks}, region: accel.Region{Bytes: data[start:end]},
			})
		}
		start = max(end, start+blockBytes)
	}
	if err := s.run(ctx, all); err != nil {
		return fmt.Errorf("%s %d bytes at %d: %w", [...]string{bdev.OpRead: "read", bdev.OpWrite: "write"}[op], len(data), offset, err)
	}
	return nil
}

// run returns when nothing touches the transfers' memory any more.
func (s Storage) run(ctx context.Context, all []*transfer) error {
	if left := time.Until(s.NotBefore); left > 0 {
		select {
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
	if err := ctx.Err(); err != nil || len(all) == 0 {
		return err
	}
	b := &batch{poller: s.Poller, all: all, ended: make(chan struct{})}
	b.job.Run = b.advance
	for _, t := range all {
		t.Done = func(status nvme.Status) { b.requestDone(t, status) }
	}
	s.Poller.Post(func() {
		b.channel = s.Device.Open(s.Poller)
		b.advance()
	})
	defer context.AfterFunc(ctx, func() { s.Poller.Post(b.cancel) })()
	<-b.ended
	if b.failure == nvme.Success {
		return nil
	}
	s.Poller.Call(s.Poller.Accel().Drain) // A driver may still hold data.
	if err := ctx.Err(); err != nil {
		return err
	}
	return b.failure.Err()
}

// batch belongs to its poller until ended is closed.
type batch struct {
	poller         *poller.Poller
	channel        bdev.Channel // nil after the end
	job            poller.Job
	all            []*transfer
	next, inFlight int
	failure        nvme.Status
	ended          chan struct{}
}

func (b *batch) advance() {
	if b.channel == nil {
		return
	}
	// Counted first, so that a device which completes at once gets no more than this in one turn.
	for room := queueDepth - b.inFlight; room > 0 && b.next < len(b.all) && b.failure == nvme.Success; room-- {
		t := b.all[b.next]
		if t.Op != bdev.OpFlush {
			t.Data.Begin(b.poller.Accel(), len(t.region.Bytes))
			t.Data.AppendCopy(&t.region)
		}
		b.next, b.inFlight, t.inFlight = b.next+1, b.inFlight+1, true
		b.channel.Submit(&t.Request)
	}
	if b.inFlight == 0 && (b.next == len(b.all) || b.failure != nvme.Success) {
		b.channel.Close()
		b.channel = nil
		close(b.ended)
	}
}

func (b *batch) requestDone(t *transfer, status nvme.Status) {
	b.inFlight, t.inFlight = b.inFlight-1, false
	if b.failure == nvme.Success {
		b.failure = status
	}
	b.poller.Defer(&b.job)
}

func (b *batch) cancel() {
	if b.channel == nil {
		return
	}
	b.failure = nvme.AbortRequested
	for _, t := range b.all {
		if t.inFlight {
			b.channel.Cancel(&t.Request)
		}
	}
}
