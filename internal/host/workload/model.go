package workload

import (
	"errors"
	"fmt"
)

// ErrCorrupt means that a block does not hold what was last written to it.
var ErrCorrupt = errors.New("wrong data")

// blockState is what may be in one block. Versions count from 1.
type blockState struct {
	// A read may find any version from oldest to newest. They differ after a
	// write that was not acknowledged. While oldest is 0 it may find anything.
	oldest, newest uint32
	issued         uint32
	busy           bool // a command is in flight, and no other may overlap it
}

// model is the blocks of a range. A lock guards busy, and whoever set that owns the rest of the block.
type model []blockState

func (m model) claim() bool {
	for i := range m {
		if m[i].busy { // The other fields are not ours to read.
			return false
		}
	}
	m.setBusy(true)
	return true
}

func (m model) setBusy(busy bool) {
	for i := range m {
		m[i].busy = busy
	}
}

func (b *blockState) startWrite() uint64 {
	b.issued++
	b.newest = b.issued
	return uint64(b.issued)
}

func (b *blockState) acknowledge() { b.oldest = b.newest }

// observe judges what a read found. Once seen, a version must stay: a write that failed cannot land later.
func (b *blockState) observe(lba, version uint64, problem string) error {
	if problem == "" {
		if version >= uint64(b.oldest) && version <= uint64(b.newest) {
			b.oldest, b.newest = uint32(version), uint32(version)
			return nil
		}
		problem = fmt.Sprintf("version %d", version)
	}
	want := fmt.Sprint(b.oldest)
	if b.newest != b.oldest {
		want += fmt.Sprintf(" to %d", b.newest)
	}
	return fmt.Errorf("%w: block %d should hold version %s, and holds %s", ErrCorrupt, lba, want, problem)
}
