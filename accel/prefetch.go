package accel

import "github.com/npid-project/npid/internal/prefetch"

const (
	// pageBytes is how far the CPU's own prefetcher follows a stream.
	pageBytes = 4096
	// touchedExtents is as many pages as one NVMe/TCP command has.
	touchedExtents = 32
)

// A host's pages are scattered, and seldom in this core's cache or TLB. A cipher kernel prefetches only within the
// page that it was given, so by itself it would wait for memory at the start of each.

// touch prefetches the first line of each extent in the size bytes at the cursor. Together, their page table walks
// overlap.
func (c cursor) touch(size int, write bool) {
	if c.region == nil || len(c.region.Extents) < 2 {
		return
	}
	for range touchedExtents {
		piece := c.peek(size, write)
		if size -= len(piece); len(piece) == 0 {
			return
		}
		prefetch.Lines(piece[:1], write)
		if c.skip(len(piece)); size == 0 {
			return
		}
	}
}

// prefetchPage prefetches a page that starts ahead bytes past the cursor, or size bytes if that is less.
func (c cursor) prefetchPage(ahead, size int, write bool) {
	if size > 0 && c.region != nil {
		c.skip(ahead)
		prefetch.Lines(c.peek(min(size, pageBytes), write), write)
	}
}
