package tcp

import "github.com/npid-project/npid/internal/prefetch"

const (
	// prefetchBytes is few enough lines that the core does not stall on them. The cipher prefetches the rest.
	prefetchBytes = 1 << 10
	// prefetchCommands is how many of a batch are prefetched. Doing all of a deep queue's made it slower.
	prefetchCommands = 4
)

// prefetch asks for the start of a write's data. The page table walk and the misses then overlap other work, since
// the data is not encrypted until the end of the turn.
func (q *Queue) prefetch(c *Command) {
	if q.backlog.Len() > prefetchCommands || c.Data == nil || directionOf(&c.NVMe) != toController {
		return
	}
	if region, offset := c.Data.Region(); region != nil && region.Space != nil && len(region.Extents) > 0 && offset+c.Offset == 0 {
		first := region.Extents[0]
		prefetch.Lines(region.Space.Resolve(first.Address, min(first.Length, prefetchBytes), false), false)
	}
}
