package npi

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
)

const (
	// spareRecords lets a range be cut in two before its own record is freed.
	spareRecords = 2
	// maxRollbackDescriptors bounds what one host adds to the store for the sake of a rollback.
	maxRollbackDescriptors = 64
)

// rangeRecords hands out the records of the mappings section. They come into use in order and never get
// a size of zero again, so a successor knows where to stop reading, and the rest of the section takes no memory.
type rangeRecords struct {
	records []mappingRecord
	used    int   // The records from here on were never written.
	free    []int // before used
}

func (s *rangeRecords) limit() int { return len(s.records) - spareRecords }

// add records a range, and makes the record's index its ID.
func (s *rangeRecords) add(r *hostmem.Range, serial uint64) {
	index := s.used
	if n := len(s.free); n > 0 {
		index, s.free = s.free[n-1], s.free[:n-1]
	} else {
		s.used++
	}
	r.ID = uint64(index)
	record := &s.records[index]
	record.address, record.size, record.offset, record.access = r.Address, r.Size, r.Offset, accessOf(r)
	crash.Point()
	commit.Store64(&record.serial, serial)
	crash.Point()
}

func (s *rangeRecords) remove(index int) {
	commit.Store64(&s.records[index].serial, 0)
	s.free = append(s.free, index)
	crash.Point()
}

// scan returns the indexes of the records that a predecessor left in use.
func (s *rangeRecords) scan() (live []int) {
	for ; s.used < len(s.records) && s.records[s.used].size != 0; s.used++ {
		if s.records[s.used].serial != 0 {
			live = append(live, s.used)
		} else {
			s.free = append(s.free, s.used)
		}
	}
	return live
}

func accessOf(r *hostmem.Range) (access uint64) {
	if r.Readable {
		access |= accessRead
	}
	if r.Writable {
		access |= accessWrite
	}
	if r.Shared() {
		access |= accessShared
	}
	return access
}

// adoptMappings maps the host's memory again. It returns the stored descriptors that the block no longer
// refers to, for the caller to remove once it has stored the block: format 1 had one for each mapping.
func (f *Function) adoptMappings() (unused []uint64, err error) {
	f.ranges = rangeRecords{records: f.block.mappings}
	live, records := f.ranges.scan(), f.ranges.records
	// The furthest into a file comes first, so that the file is mapped once. A cut range comes before its parts.
	slices.SortFunc(live, func(i, j int) int {
		a, b := &records[i], &records[j]
		return cmp.Or(cmp.Compare(b.offset+b.size, a.offset+a.size), cmp.Compare(b.size, a.size))
	})
	fds, table := map[uint64]int{}, hostmem.Table{}
	for _, index := range live {
		if err = f.adoptMapping(&table, index, fds); err != nil {
			err = fmt.Errorf("mapping at %#x: %w", records[index].address, err)
			break
		}
	}
	if err == nil && table.Len() > f.ranges.limit() {
		err = fmt.Errorf("it has %d mappings", table.Len())
	}
	referred := map[uint64]bool{}
	if err == nil {
		f.memory.Change(func(t *hostmem.Table) { *t = table })
		f.memory.Settle()
		for _, index := range live {
			referred[records[index].serial] = true
		}
	} else {
		f.files.Close()
	}
	for serial, fd := range fds {
		if _ = unix.Close(fd); !referred[serial] {
			unused = append(unused, serial)
		}
	}
	return unused, err
}

func (f *Function) adoptMapping(t *hostmem.Table, index int, fds map[uint64]int) error {
	record := &f.ranges.records[index]
	m := hostmem.Mapping{
		Address: record.address, Size: record.size, Offset: record.offset, FD: -1,
		Readable: record.access&accessRead != 0, Writable: record.access&accessWrite != 0,
	}
	if record.access&accessShared != 0 {
		var ok bool
		if m.FD, ok = fds[record.serial]; !ok {
			if m.FD, ok = f.config.Store.Take(f.memoryName(record.serial)); !ok {
				return errors.New("its descriptor is missing")
			}
			fds[record.serial] = m.FD
		}
	}
	r, err := f.files.Adopt(m, record.serial)
	if err != nil {
		return err
	}
	if whole := t.Find(r.Address); whole != nil && whole.Includes(r) { // The predecessor died while cutting it.
		r.Close()
		f.ranges.remove(index)
		return nil
	}
	if r.ID = uint64(index); r.Shared() {
		serial, _ := r.File()
		commit.Store64(&record.serial, serial)
	}
	return t.Insert(r)
}

// copyMappingsToFormat1 writes the mappings to a rollback copy. That format needs
// a descriptor for each, so it stores more of them, which a successor of format 2 drops.
func (f *Function) copyMappingsToFormat1(fd int, to handover.Section) (err error) {
	ranges := slices.SortedFunc(f.memory.Table().Ranges(), func(a, b *hostmem.Range) int { return cmp.Compare(a.ID, b.ID) })
	if len(ranges) > to.Records {
		return fmt.Errorf("format 1 cannot hold %d mappings", len(ranges))
	}
	records, seen, extra := make([]mappingRecord, len(ranges)), map[uint64]bool{}, map[string]int{}
	for i, r := range ranges {
		copy(records[i:i+1], f.ranges.records[r.ID:])
		if record := &records[i]; r.Shared() && seen[record.serial] {
			record.serial = f.nextSerial()
			_, extra[f.memoryName(record.serial)] = r.File()
		}
		seen[records[i].serial] = true
	}
	if len(extra) > maxRollbackDescriptors {
		return fmt.Errorf("format 1 would need %d more descriptors for the host's memory", len(extra))
	}
	for name, file := range extra {
		if err := f.config.Store.Put(name, file); err != nil {
			for name := range extra {
				f.config.Store.Remove(name)
			}
			return err
		}
	}
	_, err = unix.Pwrite(fd, unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(records))), len(records)*to.RecordBytes), int64(to.Offset))
	return err
}
