package host

import (
	"context"
	"fmt"
	"math"

	"github.com/npid-project/npid/nvme"
)

const diskDepth = 64

// Disk is a namespace with a queue of its own. Its methods block, and many
// goroutines may call them. Offsets and lengths are in bytes, and whole blocks.
type Disk struct {
	*Namespace
	controller *Controller
	shared     *sharedQueue
}

// OpenDisk opens a namespace. ID 0 means the first.
func (c *Controller) OpenDisk(ctx context.Context, nsid uint32) (*Disk, error) {
	ns, err := c.Namespace(ctx, nsid)
	if err != nil {
		return nil, err
	}
	q, err := c.NewQueue(ctx, min(diskDepth, c.MaxDepth()))
	if err != nil {
		return nil, err
	}
	return &Disk{Namespace: ns, controller: c, shared: share(q)}, nil
}

// Close deletes the disk's queue.
func (d *Disk) Close(ctx context.Context) error {
	err := d.shared.queue.Close(ctx)
	if err == nil {
		d.shared.retire()
	}
	return err
}

// Do runs any I/O command, as Controller.Admin runs an admin command.
func (d *Disk) Do(ctx context.Context, command nvme.Command, data []byte) (nvme.Completion, error) {
	return d.shared.do(ctx, command, data)
}

// ReadAt fills data from offset.
func (d *Disk) ReadAt(ctx context.Context, data []byte, offset int64) error {
	return d.transfer(ctx, "read", nvme.OpRead, 0, data, offset)
}

// WriteAt stores data at offset.
func (d *Disk) WriteAt(ctx context.Context, data []byte, offset int64) error {
	return d.transfer(ctx, "write", nvme.OpWrite, 0, data, offset)
}

// WriteThrough is WriteAt with Force Unit Access: the data is durable when it returns.
func (d *Disk) WriteThrough(ctx context.Context, data []byte, offset int64) error {
	return d.transfer(ctx, "write", nvme.OpWrite, nvme.ForceUnitAccess, data, offset)
}

func (d *Disk) transfer(ctx context.Context, verb string, opcode uint8, flags uint32, data []byte, offset int64) error {
	return d.split(verb, offset, int64(len(data)), d.controller.MaxTransferBytes()/d.BlockBytes, func(lba uint64, blocks int) error {
		command := d.Command(opcode, lba, blocks)
		command.CDW12 |= flags
		piece := data[:blocks*d.BlockBytes]
		data = data[len(piece):]
		_, err := d.Do(ctx, command, piece)
		return err
	})
}

// Flush makes all completed writes durable.
func (d *Disk) Flush(ctx context.Context) error {
	if _, err := d.Do(ctx, nvme.Command{Opcode: nvme.OpFlush, NSID: d.ID}, nil); err != nil {
		return fmt.Errorf("flush: %w", err)
	}
	return nil
}

// WriteZeroes makes a range read as zeroes.
func (d *Disk) WriteZeroes(ctx context.Context, offset, length int64) error {
	const mostBytes = 4 << 20 // A controller that encrypts must write them all, and should not look stuck.
	return d.split("zero", offset, length, mostBytes/d.BlockBytes, func(lba uint64, blocks int) error {
		_, err := d.Do(ctx, d.Command(nvme.OpWriteZeroes, lba, blocks), nil)
		return err
	})
}

// Deallocate tells the controller that a range's contents are not needed.
func (d *Disk) Deallocate(ctx context.Context, offset, length int64) error {
	return d.split("deallocate", offset, length, math.MaxInt32, func(lba uint64, blocks int) error {
		command := nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: d.ID, CDW11: nvme.DSMDeallocate}
		_, err := d.Do(ctx, command, nvme.Marshal(nvme.DSMRange{Blocks: uint32(blocks), LBA: lba}))
		return err
	})
}

// split calls do for each piece of a range, in order.
func (d *Disk) split(verb string, offset, length int64, mostBlocks int, do func(lba uint64, blocks int) error) error {
	blockBytes := int64(d.BlockBytes)
	if offset < 0 || length < 0 || offset%blockBytes != 0 || length%blockBytes != 0 {
		return fmt.Errorf("%s %d bytes at %d: not whole blocks of %d bytes", verb, length, offset, blockBytes)
	}
	for lba, left := uint64(offset/blockBytes), length/blockBytes; left > 0; {
		blocks := min(left, int64(mostBlocks))
		if err := do(lba, int(blocks)); err != nil {
			return fmt.Errorf("%s %d blocks at block %d: %w", verb, blocks, lba, err)
		}
		lba, left = lba+uint64(blocks), left-blocks
	}
	return nil
}
