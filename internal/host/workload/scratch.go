package workload

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/npid-project/npid/internal/host"
)

// ErrInUse means that a range holds data that no workload wrote.
var ErrInUse = errors.New("the namespace holds data")

// CheckScratch looks for somebody's data in the first MiB of a range, where a partition table or a file system would show.
func CheckScratch(ctx context.Context, c *host.Controller, nsid uint32, r Range) (err error) {
	const sampleBytes = 1 << 20
	disk, err := c.OpenDisk(ctx, nsid)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, disk.Close(ctx)) }()
	lba, blocks, err := r.blocks(disk.Namespace)
	if err != nil {
		return err
	}
	sample := make([]byte, min(blocks*uint64(disk.BlockBytes), sampleBytes))
	if err := disk.ReadAt(ctx, sample, r.Offset); err != nil {
		return err
	}
	for block := range slices.Chunk(sample, disk.BlockBytes) {
		if !isZero(block) && !bytes.HasPrefix(block, []byte(BlockMagic)) {
			return fmt.Errorf("%w in block %d", ErrInUse, lba)
		}
		lba++
	}
	return nil
}
