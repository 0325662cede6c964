package crypto

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/npid-project/npid/accel/xts"
)

const sectorBytes = 512

// Layout says how a block's address becomes XTS tweaks. A volume reads back
// only with the layout that wrote it. The first four have the numbers of SMA's tweak modes.
type Layout uint8

const (
	// Plain64 has the LBA in bytes 0-7, as dm-crypt's aes-xts-plain64 with the logical block as its sector.
	Plain64 Layout = iota
	// JoinNegLBA is Plain64 with the LBA's complement, less its top bit, in bytes 8-15.
	JoinNegLBA
	// Incr512FullLBA enciphers each 512 bytes alone, with their sector number from byte 0 on.
	Incr512FullLBA
	// Incr512UpperLBA enciphers each 512 bytes alone, with their sector number in bytes 8-15.
	Incr512UpperLBA
	// SPDKSoftware has the LBA in bytes 8-15, as SPDK's software engine does.
	SPDKSoftware
)

var layoutNames = []string{"plain64", "join-neg-lba", "incr-512-full-lba", "incr-512-upper-lba", "spdk-software"}

func (l Layout) valid() bool { return int(l) < len(layoutNames) }

func (l Layout) String() string {
	if !l.valid() {
		return fmt.Sprintf("Layout(%d)", uint8(l))
	}
	return layoutNames[l]
}

// MarshalText returns the layout's name.
func (l Layout) MarshalText() ([]byte, error) {
	if !l.valid() {
		return nil, fmt.Errorf("unknown tweak layout %d", uint8(l))
	}
	return []byte(layoutNames[l]), nil
}

// UnmarshalText accepts a layout's name.
func (l *Layout) UnmarshalText(text []byte) error {
	at := slices.Index(layoutNames, string(text))
	if at < 0 {
		return fmt.Errorf("tweak layout %q is not one of %s", text, strings.Join(layoutNames, ", "))
	}
	*l = Layout(at)
	return nil
}

// tweaks returns the size of a data unit, the tweak of the first at lba, and what each later one adds.
func (l Layout) tweaks(lba uint64, blockBytes int) (unitBytes int, first, step xts.Tweak) {
	switch l {
	case JoinNegLBA:
		return blockBytes, xts.Tweak{Low: lba, High: ^lba & math.MaxInt64}, xts.Tweak{Low: 1, High: math.MaxUint64}
	case Incr512FullLBA:
		return sectorBytes, xts.Tweak{Low: lba * uint64(blockBytes/sectorBytes)}, xts.Tweak{Low: 1}
	case Incr512UpperLBA:
		return sectorBytes, xts.Tweak{High: lba * uint64(blockBytes/sectorBytes)}, xts.Tweak{High: 1}
	case SPDKSoftware:
		return blockBytes, xts.Tweak{High: lba}, xts.Tweak{High: 1}
	default:
		return blockBytes, xts.Tweak{Low: lba}, xts.Tweak{Low: 1}
	}
}
