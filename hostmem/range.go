package hostmem

import (
	"fmt"
	"math"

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

// Range is a mapping in this process. Its FD is -1: see File.
type Range struct {
	Mapping
	ID uint64 // for the owner's use

	file *file  // or nil
	data []byte // its part of the file
}

// File returns the name that Files gave the range's file, and a descriptor that lasts as long as the range. It must be Shared.
func (r *Range) File() (name uint64, fd int) { return r.file.name, r.file.fd }

// Close lets go of the range's file. It may block.
func (r *Range) Close() {
	if r.file != nil {
		r.file.owner.release(r.file)
	}
}

// TryClose is Close that never blocks. It does nothing, and says so, for the last range of a file.
func (r *Range) TryClose() bool {
	if r.file == nil {
		return true
	}
	count := r.file.ranges.Load()
	return count > 1 && r.file.ranges.CompareAndSwap(count, count-1)
}

// part returns a range of its own for the addresses from first to last.
func (r *Range) part(first, last uint64) *Range {
	p, skip := *r, first-r.Address
	p.Address, p.Size = first, last-first+1
	if r.file != nil {
		r.file.ranges.Add(1)
		p.Offset, p.data = r.Offset+skip, r.data[skip:skip+p.Size]
	}
	return &p
}

// Overlaps reports whether the range has any of the size bytes at address.
func (r *Range) Overlaps(address, size uint64) bool {
	return address-r.Address < r.Size || r.Address-address < size
}

// Shared reports whether the range has a file. Without one it only occupies its addresses.
func (r *Range) Shared() bool { return r.data != nil }

// Equal reports whether both ranges map the same part of the same file in the same way.
func (r *Range) Equal(other *Range) bool { return r.Size == other.Size && r.Includes(other) }

// Includes reports whether part is all or some of the range, mapped in the same way.
func (r *Range) Includes(part *Range) bool {
	if part.Address < r.Address || part.last() > r.last() ||
		part.Readable != r.Readable || part.Writable != r.Writable || part.Shared() != r.Shared() {
		return false
	}
	return !r.Shared() || part.file.id == r.file.id && part.Offset-r.Offset == part.Address-r.Address
}

func (r *Range) allows(write bool) bool {
	return r.Shared() && (write && r.Writable || !write && r.Readable)
}
