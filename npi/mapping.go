package npi

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/nvme"
)

var errHostFault = errors.New("a fault in the host's memory: its file was truncated, or has no room")

// Mapping is a range of host memory. With a file, its numbers are multiples of 4096.
type Mapping struct {
	Address, Size      uint64
	FD                 int // the file behind it, or -1; the caller keeps it, open until Map is done
	Offset             uint64
	Readable, Writable bool
}

// storedFiles returns an empty set of files, each of which will be in the descriptor store for as long as it is mapped.
func (f *Function) storedFiles() *hostmem.Files {
	return &hostmem.Files{
		Limit: MaxMappings,
		Keep:  func(serial uint64, fd int) error { return f.config.Store.Put(f.memoryName(serial), fd) },
		Drop:  func(serial uint64) { f.config.Store.Remove(f.memoryName(serial)) },
	}
}

// changeTable edits the host's mappings, and has every queue follow the change.
func (f *Function) changeTable(edit func(*hostmem.Table)) {
	f.memory.Change(edit)
	f.onEveryQueue((*completionQueue).followTable, f.settleTable)
}

func (f *Function) settleTable() { f.discard(f.memory.Settle()...) }

// discard closes ranges. Only the last of a file has to leave the poller for that.
func (f *Function) discard(ranges ...*hostmem.Range) {
	if last := slices.DeleteFunc(ranges, (*hostmem.Range).TryClose); len(last) > 0 {
		f.offload(func() {
			for _, r := range last {
				r.Close()
			}
		}, func() {})
	}
}

func (f *Function) nextSerial() uint64 {
	commit.Store64(f.block.lastSerial, *f.block.lastSerial+1)
	return *f.block.lastSerial
}

// Map adds host memory, and calls done on the home poller. Repeating a mapping
// exactly succeeds. An error wraps the errno that fits it.
func (f *Function) Map(m Mapping, done func(error)) {
	serial := f.nextSerial()
	var r *hostmem.Range
	var err error
	f.offload(func() { r, err = f.files.Open(hostmem.Mapping(m), serial) }, func() {
		if err == nil {
			err = f.addRange(r, serial)
		}
		if r != nil && f.memory.Table().Find(r.Address) != r {
			f.discard(r)
		}
		if err != nil {
			err = fmt.Errorf("map %#x bytes at %#x: %w", m.Size, m.Address, err)
		}
		done(err)
	})
}

func (f *Function) addRange(r *hostmem.Range, serial uint64) (err error) {
	if same := f.memory.Table().Find(r.Address); same != nil && same.Equal(r) {
		return nil
	}
	if err := f.checkRoomForRange(); err != nil {
		return err
	}
	insert := func(t *hostmem.Table) {
		if err = t.Insert(r); err == nil {
			if r.Shared() {
				serial, _ = r.File()
			}
			f.ranges.add(r, serial)
		}
	}
	if f.hasQueueIn(r) {
		f.changeTable(insert)
	} else { // No poller waits for this memory, and each finds it in the table when a command names it.
		f.memory.Change(insert)
		f.settleTable()
	}
	return err
}

func (f *Function) checkRoomForRange() error {
	if limit := f.ranges.limit(); f.memory.Table().Len() >= limit {
		return fmt.Errorf("a host may have %d mappings: %w", limit, unix.ENOSPC)
	}
	return nil
}

// hasQueueIn reports whether a range has part of a queue, or of the shadow doorbells.
func (f *Function) hasQueueIn(r *hostmem.Range) bool {
	b := f.block
	for id := range queueIDs {
		if f.sqs[id] != nil && r.Overlaps(b.sqs[id].address, uint64(b.sqs[id].size)*nvme.CommandBytes) ||
			f.cqs[id] != nil && r.Overlaps(b.cqs[id].address, uint64(b.cqs[id].size)*nvme.CompletionBytes) {
			return true
		}
	}
	shadow := b.registers.shadow
	return shadow.inUse() && (r.Overlaps(shadow.values(), nvme.PageBytes) || r.Overlaps(shadow.eventIndexes, nvme.PageBytes))
}

// Unmap removes the memory within a range, and keeps the rest of a mapping that it cuts.
// Commands whose data lies there fail. Queues wait for the memory to return.
func (f *Function) Unmap(address, size uint64) (err error) {
	switch last := address + size - 1; {
	case size == 0:
		err = fmt.Errorf("it is empty: %w", unix.EINVAL)
	case address == 0 && size == math.MaxUint64: // No size can name every address.
		f.removeAllRanges()
	default:
		if r := f.memory.Table().Find(address); r != nil && r.Address < address && r.Overlaps(last+1, 1) {
			err = f.checkRoomForRange() // It leaves two for one.
		}
		if err == nil {
			err = f.removeRanges(address, last)
		}
	}
	if err != nil {
		return fmt.Errorf("unmap %#x bytes at %#x: %w", size, address, err)
	}
	return nil
}

func (f *Function) removeAllRanges() { _ = f.removeRanges(0, math.MaxUint64) } // That cuts none.

// removeRanges records what is left of a cut range before it frees that range's record.
// A successor that finds both keeps the whole, and the host's request is handled again.
func (f *Function) removeRanges(first, last uint64) (err error) {
	f.changeTable(func(t *hostmem.Table) {
		var removed, left []*hostmem.Range
		removed, left, err = t.Remove(first, last)
		for _, r := range left {
			f.ranges.add(r, f.ranges.records[r.ID].serial)
		}
		for _, r := range removed {
			f.ranges.remove(int(r.ID))
		}
	})
	return err
}

// checkMapped reports whether an extent is mapped. It logs memory that the host announced without a file.
func (f *Function) checkMapped(t *hostmem.Table, e accel.Extent, write bool) bool {
	address, missing := t.Gap(e, write)
	if missing {
		if r := t.Find(address); r != nil && !r.Shared() {
			f.log.Warn("the host used memory that it does not share: give the VM a memory backend with share=on",
				zap.Uint64("address", address))
		}
	}
	return !missing
}
