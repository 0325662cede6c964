package convert

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// destinationPatience is the longest that the host waits in a zone for the destination.
const destinationPatience = 10 * time.Second

// Move copies a mirror's source to its destination. It writes only the blocks that differ,
// so unwritten blocks stay so, and copying a zone again costs no writes.
type Move struct {
	disk                *bdev.Disk
	mirror              *Mirror
	source, destination Storage
	fill                bool
	have, want          []byte
}

// NewMove prepares a move of disk, whose stack is mirror. With fill, it writes every block. notBefore is the destination's, as in Storage.
func NewMove(disk *bdev.Disk, mirror *Mirror, p *poller.Poller, notBefore time.Time, fill bool) *Move {
	return &Move{
		disk: disk, mirror: mirror, fill: fill,
		source: Storage{Device: mirror.source, Poller: p}, destination: Storage{mirror.destination, p, notBefore},
	}
}

// Holding implements Task.
func (*Move) Holding() bool { return false }

// Progress implements Task.
func (m *Move) Progress() (done, total uint64) {
	return m.mirror.copied.Load() * m.blockBytes(), m.source.Size()
}

func (m *Move) blockBytes() uint64 { return uint64(m.disk.Info().BlockBytes) }

// Step implements Task. A complete move can become incomplete again, until Switch.
func (m *Move) Step(ctx context.Context, zoneBytes int) (int, bool, error) {
	start, total := m.Progress()
	if room := m.destination.Size(); room < total {
		return 0, false, fmt.Errorf("the volume has %d bytes, and its destination only %d; grow that, or cancel the move", total, room)
	}
	if start >= total {
		return 0, true, nil
	}
	size, blockBytes := min(uint64(zoneBytes), total-start), m.blockBytes()
	have, want := sized(&m.have, int(size)), sized(&m.want, int(size))
	// The host must not wait in the zone while a destination is down, or has a write fence there.
	if err := m.destination.Read(ctx, start, have[:blockBytes]); err != nil && !isUnreadable(err) {
		return 0, false, fmt.Errorf("destination: %w", err)
	}
	resume, err := m.disk.Quiesce(ctx, start/blockBytes, size/blockBytes)
	if err != nil {
		return 0, false, err
	}
	defer resume()
	if err := m.copyZone(ctx, start, have, want); err != nil {
		return 0, false, err
	}
	m.mirror.copied.CompareAndSwap(start/blockBytes, (start+size)/blockBytes) // A rewind meanwhile stands.
	return int(size), false, nil
}

func (m *Move) copyZone(ctx context.Context, start uint64, have, want []byte) error {
	if err := m.source.Read(ctx, start, want); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, destinationPatience)
	defer cancel()
	var differs func(at int) bool
	if !m.fill {
		err := m.destination.Flush(ctx) // A block that is the same only in a cache is not copied yet.
		if err == nil {
			err = m.destination.Read(ctx, start, have)
		}
		unreadable := isUnreadable(err)
		if err != nil && !unreadable {
			return fmt.Errorf("destination: %w", err)
		}
		blockBytes := int(m.blockBytes())
		differs = func(at int) bool { return unreadable || !bytes.Equal(have[at:at+blockBytes], want[at:at+blockBytes]) }
	}
	if err := m.destination.transfer(ctx, bdev.OpWrite, start, want, differs); err != nil {
		return fmt.Errorf("destination: %w", err)
	}
	return nil
}

// isUnreadable is true of blocks that a write mends, such as a compressed one that is damaged.
func isUnreadable(err error) bool {
	refusal, _ := errors.AsType[nvme.StatusError](err)
	return refusal.Status.Code() == nvme.UnrecoveredReadError
}

// Switch puts the disk on the destination, if the two are still the same with the host stopped. commit stores that
// decision. The disk's size must not be refreshed meanwhile. An error with switched leaves the host stopped for good.
func (m *Move) Switch(ctx context.Context, commit func() error) (switched bool, err error) {
	// A card that has taken the source over lets this one read on, but not flush.
	if err := m.source.Flush(ctx); err != nil {
		return false, fmt.Errorf("flush the source: %w", err)
	}
	resume, err := m.disk.Quiesce(ctx, 0, math.MaxUint64)
	if err != nil {
		return false, err
	}
	if done, total := m.Progress(); done >= total {
		err = commit()
		switched = err == nil
	}
	if switched {
		if err := m.disk.Swap(context.WithoutCancel(ctx), m.mirror.destination); err != nil {
			return true, err
		}
	}
	resume()
	return switched, err
}
