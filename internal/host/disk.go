package host

import (
	"context"
	"fmt"
	"math"
	"sync"

	"github.com/npid-project/npid/nvme"
)

const diskDepth = 64

// Disk is a namespace with a queue of its own. Its methods block, and many
// goroutines may call them. Offsets and lengths are in bytes. A write of part
// of a block reads the block first, and runs while no other write does.
type Disk struct {
	*Namespace
	controller *Controller
	shared     *sharedQueue
	writing    sync.RWMutex // held exclusively while a block is patched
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
	return d.each("read", offset, int64(len(data)), d.controller.MaxTransferBytes(), func(p chunk) error {
		into := data[p.at:][:p.length]
		if p.blocks > 0 {
			return d.run(ctx, d.Command(nvme.OpRead, p.lba, p.blocks), into)
		}
		block := make([]byte, d.BlockBytes)
		err := d.run(ctx, d.Command(nvme.OpRead, p.lba, 1), block)
		copy(into, block[p.skip:])
		return err
	})
}

// WriteAt stores data at offset.
func (d *Disk) WriteAt(ctx context.Context, data []byte, offset int64) error {
	return d.write(ctx, data, offset, 0)
}

// WriteThrough is WriteAt with Force Unit Access: the data is durable when it returns.
func (d *Disk) WriteThrough(ctx context.Context, data []byte, offset int64) error {
	return d.write(ctx, data, offset, nvme.ForceUnitAccess)
}

func (d *Disk) write(ctx context.Context, data []byte, offset int64, flags uint32) error {
	return d.each("write", offset, int64(len(data)), d.controller.MaxTransferBytes(), func(p chunk) error {
		from := data[p.at:][:p.length]
		if p.blocks == 0 {
			return d.patch(ctx, p, from, flags)
		}
		command := d.Command(nvme.OpWrite, p.lba, p.blocks)
		command.CDW12 |= flags
		return d.modify(ctx, command, from)
	})
}

// Flush makes all completed writes durable.
func (d *Disk) Flush(ctx context.Context) error {
	if err := d.run(ctx, nvme.Command{Opcode: nvme.OpFlush, NSID: d.ID}, nil); err != nil {
		return fmt.Errorf("flush: %w", err)
	}
	return nil
}

// WriteZeroes makes a range read as zeroes.
func (d *Disk) WriteZeroes(ctx context.Context, offset, length int64) error {
	const mostBytes = 4 << 20 // A controller that encrypts must write them all, and should not look stuck.
	return d.each("zero", offset, length, mostBytes, func(p chunk) error {
		if p.blocks == 0 {
			return d.patch(ctx, p, make([]byte, p.length), 0)
		}
		return d.modify(ctx, d.Command(nvme.OpWriteZeroes, p.lba, p.blocks), nil)
	})
}

// Deallocate tells the controller that the whole blocks within a range are not needed.
func (d *Disk) Deallocate(ctx context.Context, offset, length int64) error {
	return d.each("deallocate", offset, length, math.MaxInt32, func(p chunk) error {
		if p.blocks == 0 {
			return nil
		}
		command := nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: d.ID, CDW11: nvme.DSMDeallocate}
		return d.modify(ctx, command, nvme.Marshal(nvme.DSMRange{Blocks: uint32(p.blocks), LBA: p.lba}))
	})
}

func (d *Disk) run(ctx context.Context, command nvme.Command, data []byte) error {
	_, err := d.Do(ctx, command, data)
	return err
}

func (d *Disk) modify(ctx context.Context, command nvme.Command, data []byte) error {
	d.writing.RLock()
	defer d.writing.RUnlock()
	return d.run(ctx, command, data)
}

func (d *Disk) patch(ctx context.Context, p chunk, data []byte, flags uint32) error {
	d.writing.Lock()
	defer d.writing.Unlock()
	block := make([]byte, d.BlockBytes)
	if err := d.run(ctx, d.Command(nvme.OpRead, p.lba, 1), block); err != nil {
		return err
	}
	copy(block[p.skip:], data)
	command := d.Command(nvme.OpWrite, p.lba, 1)
	command.CDW12 |= flags
	return d.run(ctx, command, block)
}

// chunk is some whole blocks of a range. If blocks is 0, it is a part of one block, from skip bytes in.
type chunk struct {
	at, length   int64 // within the range
	lba          uint64
	blocks, skip int
}

// each calls do for the chunks of a range, in order. It leaves the range check to the controller, since the
// namespace may have grown.
func (d *Disk) each(verb string, offset, length int64, mostBytes int, do func(chunk) error) error {
	if offset < 0 || length < 0 || offset > math.MaxInt64-length {
		return fmt.Errorf("cannot %s %d bytes at %d", verb, length, offset)
	}
	blockBytes := int64(d.BlockBytes)
	for at := int64(0); at < length; {
		p := chunk{at: at, lba: uint64((offset + at) / blockBytes), skip: int((offset + at) % blockBytes)}
		p.length = min(length-at, blockBytes-int64(p.skip))
		if p.length == blockBytes {
			p.blocks = int(min(length-at, int64(mostBytes)) / blockBytes)
			p.length = int64(p.blocks) * blockBytes
		}
		if err := do(p); err != nil {
			return fmt.Errorf("%s %d bytes at %d: %w", verb, p.length, offset+at, err)
		}
		at += p.length
	}
	return nil
}
