package hostmem

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Files is the files behind one host's ranges. Each is mapped once, however many ranges lie in it,
// unless a range lies past what was mapped or needs more access. Its methods may block.
type Files struct {
	// Limit, unless zero, is how many files Open allows.
	Limit int
	// Keep, if set, is told of each file that Open maps, and may refuse it. Drop is told when its last range is closed.
	Keep func(name uint64, fd int) error
	Drop func(name uint64)

	mu    sync.Mutex
	open  []*file
	bytes uint64 // of address space
}

type fileID struct{ device, inode uint64 }

type file struct {
	owner    *Files
	id       fileID
	name     uint64
	fd       int
	memory   []byte // from the start of the file
	writable bool
	ranges   atomic.Int64 // It falls to zero only under owner.mu.
}

// Open checks a mapping and returns its range. If its file is new, that gets name. An error wraps the errno that fits it.
func (s *Files) Open(m Mapping, name uint64) (*Range, error) { return s.add(m, name, true) }

// Adopt is Open for a file that a predecessor kept under name, so it ignores Limit and Keep.
func (s *Files) Adopt(m Mapping, name uint64) (*Range, error) { return s.add(m, name, false) }

func (s *Files) add(m Mapping, name uint64, isNew bool) (*Range, error) {
	if err := m.check(); err != nil {
		return nil, err
	}
	r := &Range{Mapping: m}
	if r.FD = -1; m.FD < 0 {
		r.Offset = 0
		return r, nil
	}
	var stat unix.Stat_t
	if unix.Fstat(m.FD, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, fmt.Errorf("its descriptor is no regular file: %w", unix.EBADF)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	id, end := fileID{stat.Dev, stat.Ino}, m.Offset+m.Size
	if i := slices.IndexFunc(s.open, func(f *file) bool {
		return f.id == id && end <= uint64(len(f.memory)) && (f.writable || !m.Writable)
	}); i >= 0 {
		r.file = s.open[i]
	} else {
		r.file = &file{owner: s, id: id, name: name}
		if err := s.admit(r.file, m, uint64(stat.Size), isNew); err != nil {
			return nil, err
		}
	}
	r.file.ranges.Add(1)
	r.data = r.file.memory[m.Offset:end:end]
	return r, nil
}

func (s *Files) admit(f *file, m Mapping, fileBytes uint64, isNew bool) error {
	length, room := m.Offset+m.Size, maxSharedBytes-min(s.bytes, maxSharedBytes)
	switch {
	case isNew && s.Limit > 0 && len(s.open) >= s.Limit:
		return fmt.Errorf("a host may share %d files: %w", s.Limit, unix.ENOSPC)
	case length > room:
		return fmt.Errorf("a host may share %d GiB: %w", maxSharedBytes>>30, unix.ENOSPC)
	case fileBytes <= room:
		length = max(length, fileBytes)
	}
	if err := f.mapFrom(m, length); err != nil {
		return err
	}
	if isNew && s.Keep != nil {
		if err := s.Keep(f.name, m.FD); err != nil {
			f.unmap()
			return err
		}
	}
	s.open, s.bytes = append(s.open, f), s.bytes+uint64(len(f.memory))
	return nil
}

// mapFrom maps the file for writing if it can, since a later range may need that.
func (f *file) mapFrom(m Mapping, length uint64) (err error) {
	page := uint64(os.Getpagesize())
	if fs := new(unix.Statfs_t); unix.Fstatfs(m.FD, fs) == nil && fs.Type == unix.HUGETLBFS_MAGIC {
		page = uint64(fs.Bsize)
	}
	size := int((length + page - 1) / page * page)
	const flags = unix.MAP_SHARED | unix.MAP_NORESERVE // Reserve no huge pages for parts that the host does not use.
	f.memory, err = unix.Mmap(m.FD, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	if f.writable = err == nil; !f.writable && !m.Writable {
		f.memory, err = unix.Mmap(m.FD, 0, size, unix.PROT_READ, flags)
	}
	if err != nil {
		return fmt.Errorf("mmap: %w", err)
	}
	_ = unix.Madvise(f.memory, unix.MADV_DONTDUMP) // Keep a tenant's memory out of our core file.
	if f.fd, err = unix.FcntlInt(uintptr(m.FD), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		_ = unix.Munmap(f.memory)
		return fmt.Errorf("keep its descriptor: %w", err)
	}
	return nil
}

func (f *file) unmap() {
	_ = unix.Munmap(f.memory)
	_ = unix.Close(f.fd)
}

func (s *Files) release(f *file) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f.ranges.Add(-1) > 0 {
		return
	}
	s.open = slices.DeleteFunc(s.open, func(other *file) bool { return other == f })
	s.bytes -= uint64(len(f.memory))
	f.unmap()
	if s.Drop != nil && !slices.ContainsFunc(s.open, func(other *file) bool { return other.name == f.name }) {
		s.Drop(f.name)
	}
}

// Close unmaps every file without telling Drop, and returns their names. No range may be used or closed after it.
func (s *Files) Close() (names []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.open {
		f.unmap()
		names = append(names, f.name)
	}
	s.open, s.bytes = nil, 0
	return names
}
