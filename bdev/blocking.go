package bdev

import (
	"context"
	"fmt"
	"math"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Read fills data, which is whole blocks, from lba on, by way of poller p.
//
// Read, Write and Flush are for the control plane. They wait, they pass the
// limiters and quiesced ranges, and they are not counted. Each has one request
// in flight. If ctx ends first it is cancelled, and data is not touched after the return.
func (d *Disk) Read(ctx context.Context, p *poller.Poller, lba uint64, data []byte) error {
	return d.run(ctx, p, OperationRead, lba, data)
}

// Write stores data, which is whole blocks, from lba on. It is durable after a Flush. A read-only disk refuses it.
func (d *Disk) Write(ctx context.Context, p *poller.Poller, lba uint64, data []byte) error {
	return d.run(ctx, p, OperationWrite, lba, data)
}

// Flush makes every completed write durable.
func (d *Disk) Flush(ctx context.Context, p *poller.Poller) error {
	return d.run(ctx, p, OperationFlush, 0, nil)
}

func (d *Disk) run(ctx context.Context, p *poller.Poller, op Operation, lba uint64, data []byte) error {
	blocks := len(data) >> d.blockShift
	if blocks<<d.blockShift != len(data) || blocks > math.MaxUint32 {
		return fmt.Errorf("cannot %v %d bytes in blocks of %d", op, len(data), 1<<d.blockShift)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	outcome := make(chan error, 1)
	io := &IO{Op: op, LBA: lba, Blocks: uint32(blocks), control: true}
	p.Post(func() {
		c := d.Channel(p)
		io.Fetched, io.Done = p.Now(), func(status nvme.Status) {
			switch {
			case status == nvme.Success:
				outcome <- nil
			case c.closed:
				outcome <- ErrClosed
			case io.cancelled:
				outcome <- ctx.Err()
			default:
				outcome <- status.Err()
			}
		}
		io.Data().Begin(p.Accel(), len(data))
		io.Data().AppendCopy(&accel.Region{Bytes: data})
		c.Submit(io)
	})
	stop := context.AfterFunc(ctx, func() { p.Post(io.Cancel) })
	defer stop()
	if err := <-outcome; err != nil {
		p.Call(p.Accel().Drain) // A driver may still hold data.
		return fmt.Errorf("%v %d blocks at %d: %w", op, blocks, lba, err)
	}
	return nil
}
