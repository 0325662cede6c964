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
	"github.com/npid-project/npid/npi/internal/crash"
)

var errHostFault = errors.New("a fault in the host's memory: its file was truncated, or has no room")

// Mapping is a range of host memory. With a file, its numbers are multiples of 4096.
type Mapping struct {
	Address, Size      uint64
	FD                 int // the file behind it, or -1; the caller keeps it, open until Map is done
	Offset             uint64
	Readable, Writable bool
}

// changeTable edits the host's mappings, and has every queue follow the change.
func (f *Function) changeTable(edit func(*hostmem.Table)) {
	f.memory.Change(edit)
	f.onEveryQueue((*completionQueue).followTable, func() {
		if removed := f.memory.Settle(); len(removed) > 0 {
			f.offload(func() { f.discard(removed...) }, func() {})
		}
	})
}

// Map adds host memory, and calls done on the home poller. Repeating a mapping
// exactly succeeds. An error wraps the errno that fits it.
func (f *Function) Map(m Mapping, done func(error)) {
	serial := *f.block.lastSerial + 1
	commit.Store64(f.block.lastSerial, serial)

	var r *hostmem.Range
	var err error
	f.offload(func() {
		if r, err = hostmem.Open(hostmem.Mapping(m)); err == nil {
			if r.ID = serial; r.Shared() {
				err = f.config.Store.Put(f.memoryName(serial), m.FD)
			}
		}
	}, func() {
		if err == nil {
			err = f.addRange(r)
		}
		if r != nil && f.memory.Table().Find(r.Address) != r {
			f.offload(func() { f.discard(r) }, func() {})
		}
		if err != nil {
			err = fmt.Errorf("map %#x bytes at %#x: %w", m.Size, m.Address, err)
		}
		done(err)
	})
}

func (f *Function) addRange(r *hostmem.Range) (err error) {
	if same := f.memory.Table().Find(r.Address); same != nil && same.Equal(r) {
		return nil
	}
	free := slices.IndexFunc(f.block.mappings, func(m mappingRecord) bool { return m.serial == 0 })
	if free < 0 {
		return fmt.Errorf("a host may have %d mappings: %w", len(f.block.mappings), unix.ENOSPC)
	}
	f.changeTable(func(t *hostmem.Table) {
		if err = t.Insert(r); err == nil {
			record := &f.block.mappings[free]
			*record = recordOf(r)
			crash.Point()
			commit.Store64(&record.serial, r.ID)
			crash.Point()
			f.mappingRecords[r] = record
		}
	})
	return err
}

// recordOf leaves the serial number zero.
func recordOf(r *hostmem.Range) mappingRecord {
	record := mappingRecord{address: r.Address, size: r.Size, offset: r.Offset}
	if r.Readable {
		record.access |= accessRead
	}
	if r.Writable {
		record.access |= accessWrite
	}
	if r.Shared() {
		record.access |= accessShared
	}
	return record
}

// Unmap removes the mappings that lie within a range, which must cut none.
// Commands whose data lies there fail. Queues wait for the memory to return.
func (f *Function) Unmap(address, size uint64) error {
	err := fmt.Errorf("it is empty: %w", unix.EINVAL)
	if size > 0 {
		err = f.removeRanges(address, address+size-1)
	}
	if err != nil {
		return fmt.Errorf("unmap %#x bytes at %#x: %w", size, address, err)
	}
	return nil
}

func (f *Function) removeAllRanges() { _ = f.removeRanges(0, math.MaxUint64) } // That cuts none.

func (f *Function) removeRanges(first, last uint64) (err error) {
	f.changeTable(func(t *hostmem.Table) {
		var removed []*hostmem.Range
		removed, err = t.Remove(first, last)
		for _, r := range removed {
			commit.Store64(&f.mappingRecords[r].serial, 0)
			crash.Point()
			delete(f.mappingRecords, r)
		}
	})
	return err
}

func (f *Function) discard(ranges ...*hostmem.Range) {
	for _, r := range ranges {
		r.Close()
		f.config.Store.Remove(f.memoryName(r.ID))
	}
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
