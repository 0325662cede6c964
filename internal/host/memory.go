package host

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

// Buffer is memory that the device can reach, at Address.
type Buffer struct {
	Address uint64
	Bytes   []byte
}

// Slice returns length bytes of the buffer, from offset.
func (b Buffer) Slice(offset, length int) Buffer {
	return Buffer{b.Address + uint64(offset), b.Bytes[offset : offset+length : offset+length]}
}

// NewSharedMemory returns a memory file of at least size bytes, and its mapping.
func NewSharedMemory(size int) (*os.File, []byte, error) {
	size = roundUp(size, os.Getpagesize())
	fd, err := unix.MemfdCreate("npihost", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, nil, fmt.Errorf("create DMA memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), "DMA memory")
	var memory []byte
	if err = file.Truncate(int64(size)); err == nil {
		memory, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		_ = file.Close()
		return nil, nil, fmt.Errorf("map %d bytes of DMA memory: %w", size, err)
	}
	return file, memory, nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

type span struct{ offset, length int }

// arena hands out whole pages, lowest address first.
type arena struct {
	memory Buffer
	mu     sync.Mutex
	free   []span // sorted, and never adjacent
}

func newArena(memory Buffer) *arena {
	return &arena{memory: memory, free: []span{{0, len(memory.Bytes)}}}
}

func (a *arena) alloc(size int) (Buffer, error) {
	length := roundUp(size, nvme.PageBytes)
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.IndexFunc(a.free, func(s span) bool { return s.length >= length })
	if length <= 0 || i < 0 {
		return Buffer{}, fmt.Errorf("no room for %d bytes in %d MiB of DMA memory", size, len(a.memory.Bytes)>>20)
	}
	buffer := a.memory.Slice(a.free[i].offset, size)
	a.free[i] = span{a.free[i].offset + length, a.free[i].length - length}
	if a.free[i].length == 0 {
		a.free = slices.Delete(a.free, i, i+1)
	}
	clear(buffer.Bytes)
	return buffer, nil
}

func (a *arena) release(b Buffer) {
	if len(b.Bytes) == 0 {
		return
	}
	freed := span{int(b.Address - a.memory.Address), roundUp(len(b.Bytes), nvme.PageBytes)}
	a.mu.Lock()
	defer a.mu.Unlock()
	from, _ := slices.BinarySearchFunc(a.free, freed, func(x, y span) int { return cmp.Compare(x.offset, y.offset) })
	to := from
	if to < len(a.free) && a.free[to].offset == freed.offset+freed.length {
		freed.length += a.free[to].length
		to++
	}
	if from > 0 && a.free[from-1].offset+a.free[from-1].length == freed.offset {
		from--
		freed = span{a.free[from].offset, a.free[from].length + freed.length}
	}
	a.free = slices.Replace(a.free, from, to, freed)
}

// Alloc returns zeroed DMA memory that starts on a page.
func (c *Controller) Alloc(size int) (Buffer, error) { return c.arena.alloc(size) }

// Free gives back what Alloc returned. No outstanding command may refer to it.
func (c *Controller) Free(b Buffer) { c.arena.release(b) }
