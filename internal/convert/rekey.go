package convert

import (
	"bytes"
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
)

// Rekey carries on the re-encryption that a LUKS2 header describes. The header is the only record of its progress.
type Rekey struct {
	disk      *bdev.Disk
	device    *LUKSDevice
	storage   Storage
	keys      luks.Keys
	old, next *xts.Key

	header  *luks.Header // nil if it must be read: at first, and after an error
	resume  func()       // set while the host must keep off blocks whose key is in doubt
	done    atomic.Uint64
	buffers [2][]byte
}

// NewRekey prepares a rekey of disk, whose stack is device, over storage. With resumed, which says that
// it may have made progress before, the whole disk waits until the first step has read the header.
func NewRekey(ctx context.Context, disk *bdev.Disk, device *LUKSDevice, storage Storage, keys luks.Keys, resumed bool) (*Rekey, error) {
	old, oldErr := expand(keys.Key)
	next, nextErr := expand(keys.Next)
	err := errors.Join(oldErr, nextErr)
	r := &Rekey{disk: disk, device: device, storage: storage, keys: keys, old: old, next: next}
	if err == nil && resumed {
		r.resume, err = disk.Quiesce(ctx, 0, math.MaxUint64)
	}
	return r, err
}

// Holding implements Task.
func (r *Rekey) Holding() bool { return r.resume != nil }

// Progress implements Task.
func (r *Rekey) Progress() (done, total uint64) {
	total = r.size()
	return min(r.done.Load(), total), total
}

// Changed says, once the task is complete, whether the data is under the new key. If not, the header never heard of it.
func (r *Rekey) Changed() bool { return r.done.Load() == luks.All }

func (r *Rekey) size() uint64 { return r.device.Info().Blocks * uint64(r.device.blockBytes) }

// Step implements Task.
func (r *Rekey) Step(ctx context.Context, zoneBytes int) (bytes int, complete bool, err error) {
	return r.stream(ctx, zoneBytes, func() bool { return false })
}

// stream implements streamer.
func (r *Rekey) stream(ctx context.Context, zoneBytes int, more func() bool) (bytes int, complete bool, err error) {
	switch {
	case r.header == nil:
		complete, err = r.recover(ctx, zoneBytes)
	case r.Changed():
		complete, err = true, r.header.FinishRekey(ctx)
	default:
		bytes, err = r.convertZones(ctx, zoneBytes, more)
	}
	if err != nil || complete {
		r.header = nil
	}
	return bytes, complete && err == nil, err
}

// release lets the host go on, with the first done bytes under the new key.
func (r *Rekey) release(done uint64) {
	r.device.keys.Store(&keyMap{key: r.old, next: r.next, boundary: done / uint64(r.device.blockBytes)})
	r.done.Store(done)
	if r.resume != nil {
		r.resume()
		r.resume = nil
	}
}

func (r *Rekey) advance(ctx context.Context, done uint64) error {
	err := r.header.Advance(ctx, done)
	if err == nil {
		r.release(done)
	}
	return err
}

// write leaves unwritten blocks so.
func (r *Rekey) write(ctx context.Context, start uint64, zone []byte, written []bool) error {
	return r.storage.transfer(ctx, bdev.OpWrite, r.device.layout.DataOffset+start, zone, func(at int) bool { return written[at/r.device.blockBytes] })
}

// recipher changes the key of each block that is not all zeroes, and says which those are.
func (r *Rekey) recipher(zone []byte, start uint64, from, to *xts.Key) (written []bool) {
	for block := range slices.Chunk(zone, r.device.blockBytes) {
		used := !isZero(block)
		if c := r.device.cipherAt(nil, start); used {
			from.Decrypt(block, block, c.UnitBytes, c.First, c.Step)
			to.Encrypt(block, block, c.UnitBytes, c.First, c.Step)
		}
		written, start = append(written, used), start+uint64(len(block))
	}
	return written
}

var errHeaderChanged = errors.New("something else has changed the LUKS2 header; detach the volume, and attach it again")

// recover reads the header, and finishes its hot zone. The reads wait until no old write can land on their blocks.
func (r *Rekey) recover(ctx context.Context, zoneBytes int) (complete bool, err error) {
	if err := r.storage.Flush(ctx); err != nil {
		return false, err
	}
	if r.header, err = luks.Read(ctx, r.storage); err != nil {
		return false, err
	}
	progress, rekeying := r.header.Rekeying()
	if rekeying {
		err = r.header.CheckRekey(ctx, r.keys)
	} else {
		progress.Done, err = r.outcome(ctx)
	}
	switch {
	case err != nil:
		return false, err
	case r.header.Layout() != r.device.layout, r.resume == nil && progress != luks.Progress{Done: r.done.Load()},
		progress.Done != luks.All && (progress.Done|progress.Hot)%uint64(r.device.blockBytes) != 0:
		return false, errHeaderChanged
	case progress.Hot == 0:
		r.release(progress.Done)
		return !rekeying, nil
	}
	for at := uint64(0); at < progress.Hot; at += uint64(zoneBytes) {
		start, zone := progress.Done+at, sized(&r.buffers[0], int(min(uint64(zoneBytes), progress.Hot-at)))
		if err := r.storage.Read(ctx, r.device.layout.DataOffset+start, zone); err != nil {
			return false, err
		}
		reverted := slices.Clone(zone)
		r.recipher(reverted, start, r.next, r.old)
		if err := r.header.Restore(ctx, at, zone, reverted); err != nil {
			return false, err
		}
		if err := r.write(ctx, start, zone, r.recipher(zone, start, r.old, r.next)); err != nil {
			return false, err
		}
	}
	if end := progress.Done + progress.Hot; end < r.size() {
		return false, r.advance(ctx, end)
	}
	return false, r.advance(ctx, luks.All)
}

// outcome is for a header with no re-encryption, which has either ended or never begun.
func (r *Rekey) outcome(ctx context.Context) (done uint64, err error) {
	if ended, err := r.header.HasKey(ctx, r.keys.Next); ended || err != nil {
		return luks.All, err
	}
	if unbegun, err := r.header.HasKey(ctx, r.keys.Key); unbegun || err != nil {
		return 0, err
	}
	return 0, errHeaderChanged
}

func sized(buffer *[]byte, size int) []byte {
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	return *buffer
}

var zeroBlock [accel.MaxBlockBytes]byte

func isZero(data []byte) bool {
	for block := range slices.Chunk(data, len(zeroBlock)) {
		if !bytes.Equal(block, zeroBlock[:len(block)]) {
			return false
		}
	}
	return true
}
