// Package crypto is the block device that encrypts with AES-XTS.
//
// The device moves no data. It appends a cipher step to each request's accel
// sequence, and the lowest device runs it between the host's memory and a
// private buffer. Keys and devices are immutable, so any goroutine may share them.
package crypto

import (
	"context"
	"errors"
	"fmt"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// maxBlocks keeps every layout's tweaks distinct, whatever size a target claims.
const maxBlocks = 1 << 61

// NewDevice returns a device that stores its blocks encrypted on below. Closing it closes below.
func NewDevice(below bdev.Device, key *Key, layout Layout) (bdev.Device, error) {
	return newDevice(below, key, layout, false)
}

// NewCompressingDevice is NewDevice for a device that compresses each block first. It also reads what that one wrote.
func NewCompressingDevice(below bdev.Device, key *Key, layout Layout) (bdev.Device, error) {
	return newDevice(below, key, layout, true)
}

func newDevice(below bdev.Device, key *Key, layout Layout, compresses bool) (bdev.Device, error) {
	blockBytes := below.Info().BlockBytes
	switch {
	case key == nil:
		return nil, errors.New("no key")
	case !layout.valid():
		return nil, fmt.Errorf("unknown tweak layout %d", uint8(layout))
	case blockBytes < sectorBytes || blockBytes > accel.MaxBlockBytes || blockBytes&(blockBytes-1) != 0:
		return nil, fmt.Errorf("cannot encrypt blocks of %d bytes", blockBytes)
	case compresses && blockBytes != accel.CompressedBlockBytes:
		return nil, fmt.Errorf("cannot compress blocks of %d bytes", blockBytes)
	}
	return &device{below: below, key: key.expanded, layout: layout, blockBytes: blockBytes, compresses: compresses}, nil
}

type device struct {
	below      bdev.Device
	key        *xts.Key
	layout     Layout
	compresses bool
	blockBytes int
}

// Info withholds WriteZeroes: passed down, it would show the target which blocks hold zeroes.
func (d *device) Info() bdev.Info {
	info := d.below.Info()
	info.WriteZeroes = false
	info.Blocks = min(info.Blocks, maxBlocks)
	if d.compresses { // Equal blocks need not be stored alike, so the target cannot compare them.
		info.CompareAndWrite = 0
	}
	return info
}

func (d *device) Open(p *poller.Poller) bdev.Channel {
	return &channel{Channel: d.below.Open(p), device: d}
}

func (d *device) Close(ctx context.Context) error { return d.below.Close(ctx) }

type channel struct {
	bdev.Channel
	device *device
}

func (c *channel) Submit(r *bdev.Request) {
	switch r.Op {
	case bdev.OpRead:
		cipher := c.device.cipherAt(r.LBA)
		if c.device.compresses {
			r.Data.AppendDecompressAndDecrypt(&cipher)
		} else {
			r.Data.AppendDecrypt(&cipher)
		}
	case bdev.OpWrite:
		cipher := c.device.cipherAt(r.LBA)
		if c.device.compresses {
			r.Data.AppendCompressAndEncrypt(&cipher)
		} else {
			r.Data.AppendEncrypt(&cipher)
		}
	case bdev.OpCompareAndWrite:
		cipher := c.device.cipherAt(r.LBA)
		r.Data.AppendEncrypt(&cipher)
		r.Comparison.Expected.AppendEncrypt(&cipher)
	case bdev.OpWriteZeroes:
		r.Done(nvme.InvalidOpcode)
		return
	}
	c.Channel.Submit(r)
}

func (d *device) cipherAt(lba uint64) accel.Cipher {
	unitBytes, first, step := d.layout.tweaks(lba, d.blockBytes)
	return accel.Cipher{Key: d.key, BlockBytes: d.blockBytes, UnitBytes: unitBytes, First: first, Step: step}
}
