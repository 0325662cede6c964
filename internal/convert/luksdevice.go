package convert

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const tweakBytes = 512

// LUKSDevice is the data of a LUKS2 volume, in the clear. Its blocks are the larger of the volume's and the sectors.
type LUKSDevice struct {
	below      bdev.Device
	layout     luks.Layout
	blockBytes int
	firstLBA   uint64 // below
	scale      uint32 // blocks below for each of its own
	keys       atomic.Pointer[keyMap]
}

// keyMap has the blocks before boundary under next, and the others under key.
type keyMap struct {
	key, next *xts.Key
	boundary  uint64
}

func expand(key []byte) (*xts.Key, error) { return xts.NewKey(key[:len(key)/2], key[len(key)/2:]) }

// NewLUKSDevice does no I/O. Closing the device closes below.
func NewLUKSDevice(below bdev.Device, layout luks.Layout, key []byte) (*LUKSDevice, error) {
	expanded, err := expand(key)
	if err != nil {
		return nil, err
	}
	lower := below.Info().BlockBytes
	if layout.Compressed && lower != accel.CompressedBlockBytes {
		return nil, fmt.Errorf("cannot compress blocks of %d bytes", lower)
	}
	d := &LUKSDevice{below: below, layout: layout, blockBytes: max(lower, layout.SectorBytes), firstLBA: layout.DataOffset / uint64(lower)}
	d.scale = uint32(d.blockBytes / lower)
	d.keys.Store(&keyMap{key: expanded})
	return d, nil
}

// Info withholds WriteZeroes, which would show the target which blocks hold zeroes.
func (d *LUKSDevice) Info() bdev.Info {
	info := d.below.Info()
	info.BlockBytes, info.Blocks = d.blockBytes, (info.Blocks-min(d.firstLBA, info.Blocks))/uint64(d.scale)
	info.WriteZeroes, info.DeallocateExtents, info.Geometry = false, false, bdev.Geometry{}
	info.CompareAndWrite = min(info.CompareAndWrite/d.scale, 1) // Two blocks may be under two keys.
	if d.layout.Compressed {                                    // Equal blocks need not be stored alike, so the target cannot compare them.
		info.CompareAndWrite = 0
	}
	return info
}

// Open implements bdev.Device.
func (d *LUKSDevice) Open(p *poller.Poller) bdev.Channel {
	c := &luksChannel{device: d, below: d.below.Open(p)}
	c.childDone = c.partDone
	return c
}

// Close implements bdev.Device.
func (d *LUKSDevice) Close(ctx context.Context) error { return d.below.Close(ctx) }

// cipherAt is for the data from offset on, in bytes.
func (d *LUKSDevice) cipherAt(key *xts.Key, offset uint64) accel.Cipher {
	return accel.Cipher{
		Key: key, BlockBytes: d.blockBytes, UnitBytes: d.layout.SectorBytes,
		First: xts.Tweak{Low: d.layout.FirstTweak + offset/tweakBytes}, Step: xts.Tweak{Low: uint64(d.layout.SectorBytes / tweakBytes)},
	}
}

type luksChannel struct {
	relays
	device *LUKSDevice
	below  bdev.Channel
}

func (c *luksChannel) Submit(r *bdev.Request) {
	if r.Op == bdev.OpWriteZeroes {
		r.Done(nvme.InvalidOpcode)
		return
	}
	c.sendPart(c.take(r))
}

// sendPart sends as much of the rest as is under one key.
func (c *luksChannel) sendPart(t *relay) {
	d, r := c.device, t.parent
	if r.Op == bdev.OpFlush {
		flush := t.prepare(c.below, 0, 0)
		if r.Reach.Blocks > 0 {
			flush.Reach = bdev.Extent{LBA: d.firstLBA + r.Reach.LBA*uint64(d.scale), Blocks: r.Reach.Blocks * d.scale}
		}
		c.below.Submit(flush)
		return
	}
	const maxBlocks = 1 << 28 // so that a deallocation's count still fits when it is scaled
	lba, blocks, keys := r.LBA+uint64(t.doneBlocks), min(r.Blocks-t.doneBlocks, maxBlocks), d.keys.Load()
	key := keys.key
	if lba < keys.boundary {
		key, blocks = keys.next, uint32(min(uint64(blocks), keys.boundary-lba))
	}
	child, cipher := t.prepare(c.below, blocks, d.blockBytes), d.cipherAt(key, lba*uint64(d.blockBytes))
	child.LBA, child.Blocks = d.firstLBA+lba*uint64(d.scale), blocks*d.scale
	child.Unbounded = r.Unbounded || r.Replayed && r.Op.Modifies() && blocks < r.Blocks
	switch {
	case r.Op == bdev.OpRead && d.layout.Compressed:
		child.Data.AppendDecompressAndDecrypt(&cipher)
	case r.Op == bdev.OpRead:
		child.Data.AppendDecrypt(&cipher)
	case r.Op == bdev.OpWrite && d.layout.Compressed:
		child.Data.AppendCompressAndEncrypt(&cipher)
	case r.Op == bdev.OpWrite:
		child.Data.AppendEncrypt(&cipher)
	case r.Op == bdev.OpCompareAndWrite:
		child.Data.AppendEncrypt(&cipher)
		child.Comparison.Expected.AppendEncrypt(&cipher)
	}
	t.doneBlocks += blocks
	c.below.Submit(child)
}

func (c *luksChannel) partDone(t *relay, status nvme.Status) {
	switch {
	case status != nvme.Success || t.parent.Op == bdev.OpFlush || t.doneBlocks == t.parent.Blocks:
		c.finish(t, status)
	case t.cancelled:
		c.finish(t, nvme.AbortRequested)
	default:
		c.sendPart(t)
	}
}

func (c *luksChannel) Close() { c.below.Close() }
