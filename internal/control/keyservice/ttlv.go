package keyservice

import (
	"encoding/binary"
	"slices"
)

// A KMIP item has a tag of 3 bytes, a type of 1 and a length of 4, and then its value, padded to a multiple of 8
// (KMIP 1.2, "TTLV Encoding").
const (
	itemHeaderBytes = 8

	typeStructure   = 1
	typeInteger     = 2
	typeEnumeration = 5
	typeText        = 7
	typeBytes       = 8
)

func item(tag uint32, kind byte, value []byte) []byte {
	encoded := binary.BigEndian.AppendUint32(nil, tag<<8|uint32(kind))
	encoded = binary.BigEndian.AppendUint32(encoded, uint32(len(value)))
	return slices.Concat(encoded, value, make([]byte, -len(value)&7))
}

func structure(tag uint32, items ...[]byte) []byte {
	return item(tag, typeStructure, slices.Concat(items...))
}

func number(tag uint32, kind byte, value uint32) []byte {
	return item(tag, kind, binary.BigEndian.AppendUint32(nil, value))
}

// items is the value of a structure. An item that is cut short, and all after it, are absent.
type items []byte

// all returns the values of the items with this tag and type.
func (s items) all(tag uint32, kind byte) (values [][]byte) {
	for len(s) >= itemHeaderBytes {
		head, length, rest := binary.BigEndian.Uint32(s), uint64(binary.BigEndian.Uint32(s[4:])), s[itemHeaderBytes:]
		padded := (length + 7) &^ 7
		if padded > uint64(len(rest)) {
			break
		}
		if head == tag<<8|uint32(kind) {
			values = append(values, rest[:length])
		}
		s = rest[padded:]
	}
	return values
}

func (s items) first(tag uint32, kind byte) []byte {
	if values := s.all(tag, kind); len(values) > 0 {
		return values[0]
	}
	return nil
}

// in descends through structures.
func (s items) in(tags ...uint32) items {
	for _, tag := range tags {
		s = s.first(tag, typeStructure)
	}
	return s
}

func (s items) enumeration(tag uint32) (value uint32, ok bool) {
	if encoded := s.first(tag, typeEnumeration); len(encoded) == 4 {
		return binary.BigEndian.Uint32(encoded), true
	}
	return 0, false
}
