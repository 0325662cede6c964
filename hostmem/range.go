package hostmem

import (
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

const (
	alignment = 4096
	// maxSharedBytes keeps one host from using up the address space of the process.
	maxSharedBytes = 2 << 40
)

// Mapping describes a range of host memory. With a file, its numbers are multiples of 4096.
type Mapping struct {
	Address, Size      uint64
	FD                 int // the file behind it, or -1; the caller keeps it, open until it is mapped
	Offset             uint64
	Readable, Writable bool
}

func (m *Mapping) last() uint64 { return m.Address + m.Size - 1 }

func (m *Mapping) check() error {
	switch {
	case m.Size == 0 || m.last() < m.Address:
		return fmt.Errorf("it is empty or wraps round: %w", unix.EINVAL)
	case m.FD < 0:
		return nil
	case (m.Address|m.Size|m.Offset)%alignment != 0:
		return fmt.Errorf("it is not aligned to %d bytes: %w", alignment, unix.EINVAL)
	case m.Size > maxSharedBytes || m.Offset > math.MaxInt64-maxSharedBytes:
		return fmt.Errorf("it is too large, or too far into its file: %w", unix.EINVAL)
	}
	return nil
}

// Range is a mapping in this process. It keeps no descriptor, so its FD is -1.
type Range struct {
	Mapping
	ID uint64 // for the owner's use

	data  []byte // nil without a file
	whole []byte // data, rounded out to the pages of its file
	inode uint64
}

// Open checks a mapping, and maps its file if it has one. It may block. An error wraps the errno that fits it.
func Open(m Mapping) (*Range, error) {
	if err := m.check(); err != nil {
		return nil, err
	}
	r := &Range{Mapping: m}
	if r.FD = -1; m.FD < 0 {
		r.Offset = 0
		return r, nil
	}
	var stat unix.Stat_t
	var fs unix.Statfs_t
	if unix.Fstat(m.FD, &stat) != nil || unix.Fstatfs(m.FD, &fs) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, fmt.Errorf("its descriptor is no regular file: %w", unix.EBADF)
	}
	page := uint64(os.Getpagesize())
	if fs.Type == unix.HUGETLBFS_MAGIC {
		page = uint64(fs.Bsize)
	}
	protection := unix.PROT_READ
	if m.Writable {
		protection |= unix.PROT_WRITE
	}
	skip := m.Offset % page
	length := (skip + m.Size + page - 1) / page * page
	whole, err := unix.Mmap(m.FD, int64(m.Offset-skip), int(length), protection, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mmap: %w", err)
	}
	_ = unix.Madvise(whole, unix.MADV_DONTDUMP) // Keep a tenant's memory out of our core file.
	r.whole, r.data, r.inode = whole, whole[skip:skip+m.Size], stat.Ino
	return r, nil
}

// Close unmaps the range. It may block.
func (r *Range) Close() {
	if r.whole != nil {
		_ = unix.Munmap(r.whole)
	}
}

// Shared reports whether the range has a file. Without one it only occupies its addresses.
func (r *Range) Shared() bool { return r.data != nil }

// Equal reports whether both ranges map the same part of the same file in the same way.
func (r *Range) Equal(other *Range) bool {
	return r.Mapping == other.Mapping && r.inode == other.inode && r.Shared() == other.Shared()
}

func (r *Range) allows(write bool) bool {
	return r.Shared() && (write && r.Writable || !write && r.Readable)
}
