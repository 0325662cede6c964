package nvme

import (
	"encoding/binary"
	"fmt"
	"math"
	"strings"
)

// Marshal returns the wire form of one of this package's layouts.
func Marshal(layout any) []byte {
	wire, err := binary.Append(nil, binary.LittleEndian, layout)
	if err != nil {
		panic(err) // Only a type that is no layout can fail.
	}
	return wire
}

// Unmarshal fills one of this package's layouts from the start of wire.
func Unmarshal(wire []byte, layout any) error {
	if _, err := binary.Decode(wire, binary.LittleEndian, layout); err != nil {
		return fmt.Errorf("decode %T from %d bytes: %w", layout, len(wire), err)
	}
	return nil
}

// PutASCII stores text in a field that the specification pads with spaces (NVMe 1.4, 1.5).
func PutASCII(field []byte, text string) {
	for i := copy(field, text); i < len(field); i++ {
		field[i] = ' '
	}
}

// Text returns the contents of a field that is padded with spaces or ends in NUL.
func Text(field []byte) string {
	text, _, _ := strings.Cut(string(field), "\x00")
	return strings.TrimRight(text, " ")
}

// Uint128 is a 16-byte counter.
type Uint128 struct{ Low, High uint64 }

// Uint64 returns the counter, or the largest uint64 if it does not fit.
func (u Uint128) Uint64() uint64 {
	if u.High != 0 {
		return math.MaxUint64
	}
	return u.Low
}
