package workload

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

var le = binary.LittleEndian

// BlockMagic starts every block that a workload writes. The target behind an encrypted volume should never see it.
const BlockMagic = "npihost\x00"

// blockHeader follows BlockMagic. It decides every other byte, so a wrong block tells where it came from.
type blockHeader struct{ seed, lba, version uint64 }

const headerBytes = len(BlockMagic) + 3*8

func (s blockHeader) fill(block []byte) {
	copy(block, BlockMagic)
	le.PutUint64(block[8:], s.seed)
	le.PutUint64(block[16:], s.lba)
	le.PutUint64(block[24:], s.version)
	fillNoise(block[headerBytes:], mix(mix(mix(s.seed)+s.lba)+s.version))
}

func readHeader(block []byte) (s blockHeader, ok bool) {
	return blockHeader{le.Uint64(block[8:]), le.Uint64(block[16:]), le.Uint64(block[24:])}, string(block[:8]) == BlockMagic
}

const goldenRatio = 0x9e3779b97f4a7c15

func mix(x uint64) uint64 {
	x *= goldenRatio
	return x ^ x>>29
}

func fillNoise(data []byte, state uint64) {
	for ; len(data) >= 8; data = data[8:] {
		state += goldenRatio
		le.PutUint64(data, mix(state))
	}
}

// inspect returns the version that a block of this seed and address holds, or says what it holds instead.
func inspect(block, scratch []byte, seed, lba uint64) (version uint64, problem string) {
	s, stamped := readHeader(block)
	switch {
	case !stamped && isZero(block):
		return 0, "zeroes"
	case !stamped:
		return 0, "data that no run wrote"
	case s.seed != seed:
		return 0, fmt.Sprintf("block %d of a run with seed %d", s.lba, s.seed)
	case s.lba != lba:
		return 0, fmt.Sprintf("version %d of block %d", s.version, s.lba)
	}
	s.fill(scratch)
	if bytes.Equal(block, scratch) {
		return s.version, ""
	}
	at := 0
	for block[at] == scratch[at] {
		at++
	}
	return 0, fmt.Sprintf("version %d, damaged from byte %d", s.version, at)
}

func isZero(block []byte) bool { return len(bytes.TrimLeft(block, "\x00")) == 0 }
