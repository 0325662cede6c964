package vhost

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/hostmem"
)

const (
	maxRegions  = 512
	maxFiles    = 64
	regionBytes = 32
	pageBytes   = 4096
	// maxAreaBytes is enough to log 64 TiB of addresses.
	maxAreaBytes = 2 << 30
)

// parseRegion rounds the size up, since a mapping has whole pages anyway (vhost-user, Memory region description).
func parseRegion(m *message, at int) regionRecord {
	return regionRecord{guest: m.u64(at), size: (m.u64(at+8) + pageBytes - 1) &^ (pageBytes - 1), user: m.u64(at + 16), offset: m.u64(at + 24)}
}

func (r *regionRecord) mapping(fd int) hostmem.Mapping {
	return hostmem.Mapping{Address: r.guest, Size: r.size, FD: fd, Offset: r.offset, Readable: true, Writable: true}
}

// mapRegion adds a region to the table, and to the block.
func (s *session) mapRegion(t *hostmem.Table, region regionRecord, fd int) error {
	free := slices.IndexFunc(s.regions, func(r regionRecord) bool { return r.size == 0 })
	if free < 0 {
		return fmt.Errorf("a front end may have %d memory regions", maxRegions)
	}
	s.record.lastFile++
	mapped, err := s.files.Open(region.mapping(fd), s.record.lastFile)
	if err == nil {
		if err = t.Insert(mapped); err != nil {
			mapped.Close()
		}
	}
	if err != nil {
		return fmt.Errorf("the memory region at %#x: %w", region.guest, err)
	}
	region.file, _ = mapped.File()
	s.regions[free] = region
	return nil
}

// changeMemory returns once no request uses what the edit took away.
func (s *session) changeMemory(edit func(*hostmem.Table) error) (err error) {
	s.memory.Change(func(t *hostmem.Table) { err = edit(t) })
	s.updateQueues()
	for _, removed := range s.memory.Settle() {
		removed.Close()
	}
	return err
}

func (s *session) setMemoryTable(m *message) error {
	count := int(m.u32(0))
	if count != len(m.fds) || len(m.payload) < 8+count*regionBytes {
		return fmt.Errorf("%d regions come with %d bytes and %d descriptors", count, len(m.payload), len(m.fds))
	}
	return s.changeMemory(func(t *hostmem.Table) error {
		_, _, err := t.Remove(0, math.MaxUint64)
		clear(s.regions)
		for i := 0; i < count && err == nil; i++ {
			err = s.mapRegion(t, parseRegion(m, 8+i*regionBytes), m.fds[i])
		}
		return err
	})
}

func (s *session) addRegion(m *message) error {
	return s.changeMemory(func(t *hostmem.Table) error { return s.mapRegion(t, parseRegion(m, 8), m.fds[0]) })
}

func (s *session) removeRegion(m *message) error {
	region := parseRegion(m, 8)
	at := slices.IndexFunc(s.regions, func(r regionRecord) bool { return r.size != 0 && r.guest == region.guest && r.size == region.size })
	if at < 0 {
		return fmt.Errorf("there is no memory region of %d bytes at %#x", region.size, region.guest)
	}
	s.regions[at] = regionRecord{}
	return s.changeMemory(func(t *hostmem.Table) error {
		_, _, err := t.Remove(region.guest, region.guest+region.size-1)
		return err
	})
}

// resolve returns the memory at one of the front end's own addresses, or nil unless one region has all of it.
func (s *session) resolve(user uint64, length int) []byte {
	for i := range s.regions {
		if r := &s.regions[i]; user-r.user < r.size {
			if memory := s.memory.Table().Resolve(r.guest+user-r.user, length, true); len(memory) == length {
				return memory
			}
		}
	}
	return nil
}

// sharedArea is the dirty log or the inflight region, in this process.
type sharedArea struct {
	mapping []byte
	bytes   []byte // a whole number of words
}

func mapArea(fd int, a area) (sharedArea, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return sharedArea{}, errors.New("its descriptor is no regular file")
	}
	if a.size == 0 || a.size > maxAreaBytes || a.offset > maxAreaBytes || a.offset%8 != 0 || a.offset+a.size > uint64(stat.Size) {
		return sharedArea{}, fmt.Errorf("%d bytes at %d do not fit its file", a.size, a.offset)
	}
	end := int(a.offset+a.size+7) &^ 7
	length := end
	if fs := new(unix.Statfs_t); unix.Fstatfs(fd, fs) == nil && fs.Type == unix.HUGETLBFS_MAGIC { // munmap takes only whole huge pages.
		page := int(fs.Bsize)
		length = (end + page - 1) / page * page
	}
	// As with the guest's memory, huge pages are for the front end to reserve, and a fault is contained.
	mapping, err := unix.Mmap(fd, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_NORESERVE)
	if err != nil {
		return sharedArea{}, fmt.Errorf("mmap: %w", err)
	}
	return sharedArea{mapping, mapping[a.offset:end]}, nil
}

func (a sharedArea) unmap() {
	if a.mapping != nil {
		_ = unix.Munmap(a.mapping) // It cannot fail for a whole mapping.
	}
}

// replaceArea returns once the queues have left the old area. Until then, a fault in either is contained.
func (s *session) replaceArea(which *sharedArea, next sharedArea) {
	old := *which
	*which = next
	for _, leaving := range [][]byte{old.mapping, nil} {
		_ = s.changeMemory(func(t *hostmem.Table) error {
			t.Pages = [][]byte{s.log.mapping, s.inflight.mapping, leaving}
			return nil
		})
	}
	old.unmap()
}

// shareArea owns fd.
func (s *session) shareArea(name string, which *sharedArea, record *area, fd int, a area) error {
	next, err := mapArea(fd, a)
	if err != nil {
		closeAll(fd)
		return fmt.Errorf("the %s area: %w", name, err)
	}
	*record = a
	s.keep(name, fd, func() { s.replaceArea(which, next) })
	return nil
}

// setLog has switched to the new log when it answers, since the front end then reads the old one for the last time.
func (s *session) setLog(m *message) (*reply, error) {
	return &reply{payload: m.payload}, s.shareArea(nameLog, &s.log, &s.record.log, m.takeFD(), area{m.u64(0), m.u64(8)})
}

func (s *session) restoreMemory() error {
	for name, which := range map[string]struct {
		shared *sharedArea
		area
	}{nameLog: {&s.log, s.record.log}, nameInflight: {&s.inflight, s.record.inflight}} {
		if fd := s.fd(name); fd >= 0 {
			mapped, err := mapArea(fd, which.area)
			if err != nil {
				return fmt.Errorf("the %s area: %w", name, err)
			}
			s.replaceArea(which.shared, mapped)
		}
	}
	err := s.changeMemory(func(t *hostmem.Table) error {
		for _, region := range s.regions {
			if region.size == 0 {
				continue
			}
			fd := s.fd(nameFile(region.file))
			if fd < 0 {
				return fmt.Errorf("the memory at %#x is not stored", region.guest)
			}
			mapped, err := s.files.Adopt(region.mapping(fd), region.file)
			if err == nil {
				err = t.Insert(mapped)
			}
			if err != nil {
				return fmt.Errorf("the memory at %#x: %w", region.guest, err)
			}
		}
		return nil
	})
	for mapped := range s.memory.Table().Ranges() { // Each has a descriptor of its own now.
		if file, _ := mapped.File(); s.fd(nameFile(file)) >= 0 {
			closeAll(s.fd(nameFile(file)))
			delete(s.fds, nameFile(file))
		}
	}
	return err
}
