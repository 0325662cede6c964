package npi

import (
	"fmt"
	"math"
	"os"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

// maxSharedBytes keeps one host from using up the address space of the process.
const maxSharedBytes = 2 << 40

// Mapping is a range of host memory. With a file, its numbers are multiples of 4096.
type Mapping struct {
	Address, Size      uint64
	FD                 int // the file behind it, or -1; the caller keeps it, open until Map is done
	Offset             uint64
	Readable, Writable bool
}

// Bits of span.access.
const (
	accessRead uint64 = 1 << iota
	accessWrite
	accessShared // there is a file behind it
)

// span is what the state block keeps of a mapping.
type span struct {
	address, size uint64
	offset        uint64
	access        uint64
	inode         uint64
}

func (s *span) last() uint64   { return s.address + s.size - 1 }
func (s *span) isShared() bool { return s.access&accessShared != 0 }

func (s *span) allows(write bool) bool {
	need := accessShared | accessRead
	if write {
		need = accessShared | accessWrite
	}
	return s.access&need == need
}

func (s *span) check() error {
	switch {
	case s.size == 0 || s.last() < s.address:
		return fmt.Errorf("it is empty or wraps round: %w", unix.EINVAL)
	case !s.isShared():
		return nil
	case (s.address|s.size|s.offset)%nvme.PageBytes != 0:
		return fmt.Errorf("it is not aligned to %d bytes: %w", nvme.PageBytes, unix.EINVAL)
	case s.size > maxSharedBytes || s.offset > math.MaxInt64-maxSharedBytes:
		return fmt.Errorf("it is too large, or too far into its file: %w", unix.EINVAL)
	}
	return nil
}

// hostRange is a mapping in this process.
type hostRange struct {
	span
	data   []byte // nil unless it is shared
	whole  []byte // data, rounded out to the pages of its file
	serial uint64
	record *mappingRecord
}

func (r *hostRange) mapFile(fd int) error {
	var stat unix.Stat_t
	var fs unix.Statfs_t
	if unix.Fstat(fd, &stat) != nil || unix.Fstatfs(fd, &fs) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return fmt.Errorf("its descriptor is no regular file: %w", unix.EBADF)
	}
	page := uint64(os.Getpagesize())
	if fs.Type == unix.HUGETLBFS_MAGIC {
		page = uint64(fs.Bsize)
	}
	protection := unix.PROT_READ
	if r.access&accessWrite != 0 {
		protection |= unix.PROT_WRITE
	}
	skip := r.offset % page
	length := (skip + r.size + page - 1) / page * page
	whole, err := unix.Mmap(fd, int64(r.offset-skip), int(length), protection, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("mmap: %w", err)
	}
	_ = unix.Madvise(whole, unix.MADV_DONTDUMP) // A tenant's memory has no place in our core file.
	r.whole, r.data, r.inode = whole, whole[skip:skip+r.size], stat.Ino
	return nil
}

func (r *hostRange) release() {
	if r.whole != nil {
		_ = unix.Munmap(r.whole)
	}
}

// admits says why a span cannot be added, or returns nil.
func (t *table) admits(s span) error {
	if err := s.check(); err != nil {
		return err
	}
	switch i := t.search(s.address); {
	case i < len(t.ranges) && t.ranges[i].address <= s.last():
		return fmt.Errorf("it overlaps the mapping at %#x: %w", t.ranges[i].address, unix.EEXIST)
	case len(t.ranges) == MaxMappings:
		return fmt.Errorf("a host may have %d mappings: %w", MaxMappings, unix.ENOSPC)
	case s.isShared() && t.sharedBytes()+s.size > maxSharedBytes:
		return fmt.Errorf("a host may share %d GiB: %w", maxSharedBytes>>30, unix.ENOSPC)
	}
	return nil
}

func (t *table) insert(r *hostRange) { t.ranges = slices.Insert(t.ranges, t.search(r.address), r) }

// changeTable publishes a changed copy of the table, and has every queue follow it.
func (f *Function) changeTable(change func(*table)) {
	old := f.memory.table.Load()
	t := &table{ranges: slices.Clone(old.ranges), blocked: old.blocked, pages: old.pages}
	change(t)
	if f.tableChanges == 0 && len(t.ranges) >= len(old.ranges) && (old.blocked || !t.blocked) {
		f.memory.lagging.Store(t)
	}
	f.memory.table.Store(t)
	f.tableChanges++
	f.onEveryQueue((*completionQueue).followTable, func() {
		if f.tableChanges--; f.tableChanges > 0 {
			return
		}
		f.memory.lagging.Store(f.memory.table.Load())
		if gone := f.leaving; len(gone) > 0 {
			f.leaving = nil
			f.offload(func() { f.discard(gone...) }, func() {})
		}
	})
}

// Map adds host memory, and calls done on the home poller. Repeating a mapping
// exactly succeeds. An error wraps the errno that fits it.
func (f *Function) Map(m Mapping, done func(error)) {
	r := &hostRange{span: span{address: m.Address, size: m.Size}}
	if m.Readable {
		r.access |= accessRead
	}
	if m.Writable {
		r.access |= accessWrite
	}
	if m.FD >= 0 {
		r.access, r.offset = r.access|accessShared, m.Offset
	}
	f.block.lastSerial++
	r.serial = f.block.lastSerial

	err := r.check()
	f.offload(func() {
		if err == nil && r.isShared() {
			if err = r.mapFile(m.FD); err == nil {
				err = f.config.Store.Put(f.memoryName(r.serial), m.FD)
			}
		}
	}, func() {
		if err == nil {
			err = f.addRange(r)
		}
		if r.record == nil {
			f.offload(func() { f.discard(r) }, func() {})
		}
		if err != nil {
			err = fmt.Errorf("map %#x bytes at %#x: %w", m.Size, m.Address, err)
		}
		done(err)
	})
}

func (f *Function) addRange(r *hostRange) error {
	t := f.memory.table.Load()
	if same := t.find(r.address); same != nil && same.span == r.span {
		return nil
	}
	if err := t.admits(r.span); err != nil {
		return err
	}
	free := slices.IndexFunc(f.block.mappings[:], func(m mappingRecord) bool { return m.serial == 0 })
	r.record = &f.block.mappings[free]
	r.record.span = r.span
	crash.Point()
	r.record.serial = r.serial
	crash.Point()
	f.changeTable(func(t *table) { t.insert(r) })
	return nil
}

// Unmap removes the mappings that lie within a range, which must cut none.
// Commands whose data lies there fail. Queues wait for the memory to return.
func (f *Function) Unmap(address, size uint64) error {
	whole := span{address: address, size: size}
	if err := whole.check(); err != nil {
		return fmt.Errorf("unmap %#x bytes at %#x: %w", size, address, err)
	}
	t := f.memory.table.Load()
	for _, cut := range [...]*hostRange{t.find(address), t.find(whole.last())} {
		if cut != nil && (cut.address < address || cut.last() > whole.last()) {
			return fmt.Errorf("unmap %#x bytes at %#x: it cuts the mapping at %#x: %w", size, address, cut.address, unix.EINVAL)
		}
	}
	f.removeRanges(func(r *hostRange) bool { return r.address >= address && r.address <= whole.last() })
	return nil
}

func (f *Function) removeRanges(chosen func(*hostRange) bool) {
	f.changeTable(func(t *table) {
		for _, r := range t.ranges {
			if chosen(r) {
				r.record.serial = 0
				crash.Point()
				f.leaving = append(f.leaving, r)
			}
		}
		t.ranges = slices.DeleteFunc(t.ranges, chosen)
	})
}

func (f *Function) discard(ranges ...*hostRange) {
	for _, r := range ranges {
		r.release()
		f.config.Store.Remove(f.memoryName(r.serial))
	}
}

// checkMapped reports whether memory that the host names is there. If the host only failed to share it, that is logged.
func (f *Function) checkMapped(t *table, e accel.Extent, write bool) bool {
	address, missing := t.gap(e, write)
	if missing {
		if r := t.find(address); r != nil && !r.isShared() {
			f.log.Warn("the host used memory that it does not share: give the VM a memory backend with share=on",
				zap.Uint64("address", address))
		}
	}
	return !missing
}
