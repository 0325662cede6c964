package handover

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

const cacheLineBytes = 64

// Block is versioned shared memory: a sparse memfd with a list of sections, in
// which a process keeps what its successor needs. docs/internals/state-block.md has the format.
type Block struct {
	FD       int       // to Put in a Store; the block owns it
	Sections []Section // as they lie in the file
	IsNew    bool      // the file is not the saved one, so Put it before changing anything
	memory   []byte
}

// OpenBlock returns a block with the sections of layout, and the contents of
// those saved in fd, which the caller keeps. With none saved, all is zero.
//
// If the saved sections differ from the layout in any way, it builds a new file
// and leaves the old one as it was, so a crash loses nothing. What this program
// does not know is left out of the new file, where it would go stale.
func OpenBlock(magic string, layout []Section, fd int, saved []Section) (*Block, error) {
	usable, err := usableSections(layout, saved)
	if err != nil {
		return nil, err
	}
	b, size := &Block{Sections: slices.Clone(layout)}, pageBytes
	for i := range b.Sections {
		s := &b.Sections[i]
		s.Records = max(s.Records, Find(usable, s.Tag).Records)
		alignment := cacheLineBytes
		if s.bytes() >= pageBytes {
			alignment = pageBytes
		}
		s.Offset = (size + alignment - 1) / alignment * alignment
		size = s.Offset + s.bytes()
	}
	table := encodeTable(magic, b.Sections)
	if b.IsNew = !bytes.Equal(table, encodeTable(magic, saved)); b.IsNew {
		b.FD, err = NewFile(table, size)
	} else {
		b.FD, err = duplicate(fd)
	}
	if err != nil {
		return nil, err
	}
	b.memory, err = unix.Mmap(b.FD, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	for i := 0; b.IsNew && i < len(usable) && err == nil; i++ {
		err = b.fill(fd, usable[i])
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	return b, nil
}

// usableSections leaves out the optional sections that this program cannot read, and refuses any other.
func usableSections(layout, saved []Section) (usable []Section, err error) {
	for _, s := range saved {
		switch known := Find(layout, s.Tag); {
		case known.Tag != "" && (s.Version == known.Version || s.Version < known.Version && known.Convert != nil):
			usable = append(usable, s)
		case s.Optional:
		case known.Tag == "":
			return nil, fmt.Errorf("it needs section %q, which this program does not know", s.Tag)
		default:
			return nil, fmt.Errorf("its section %q has version %d, and this program knows %d", s.Tag, s.Version, known.Version)
		}
	}
	return usable, nil
}

func (b *Block) fill(fd int, from Section) error {
	to := Find(b.Sections, from.Tag)
	if to.Version == from.Version {
		return CopySection(b.FD, to, fd, from)
	}
	old := make([]byte, from.bytes())
	_, err := unix.Pread(fd, old, int64(from.Offset))
	if err = cmp.Or(err, to.Convert(Records[byte](b, to.Tag), old, from)); err != nil {
		return fmt.Errorf("convert section %q from version %d: %w", from.Tag, from.Version, err)
	}
	return nil
}

// NewFile returns a sparse memfd of size bytes that starts with header.
func NewFile(header []byte, size int) (fd int, err error) {
	if fd, err = unix.MemfdCreate("npid-state", unix.MFD_CLOEXEC); err == nil {
		_, err = unix.Pwrite(fd, header, 0)
		if err = cmp.Or(err, unix.Ftruncate(fd, int64(size))); err == nil {
			return fd, nil
		}
		_ = unix.Close(fd)
	}
	return -1, fmt.Errorf("create a state block: %w", err)
}

// Records returns a section's memory, until Close, as values of T. T must have no pointers.
// The memory is aligned to 64 bytes, or to 4096 if it is that long.
func Records[T any](b *Block, tag string) []T {
	s := Find(b.Sections, tag)
	first := (*T)(unsafe.Pointer(&b.memory[s.Offset]))
	return unsafe.Slice(first, s.bytes()/int(unsafe.Sizeof(*first)))
}

// Close unmaps the block. A store that has its file keeps that.
func (b *Block) Close() {
	_ = unix.Munmap(b.memory)
	_ = unix.Close(b.FD)
}
