//go:build !purego && (amd64 || arm64)

package xts

import "math/bits"

const maxRounds = 14

// schedule holds round keys, the last always in the last slot. So AES-128 is
// AES-256 entered four rounds late, and one kernel serves both.
type schedule struct {
	keys  [maxRounds + 1][16]byte
	first int // the slot of the first key: 0, or 4 for AES-128
}

// expand is KeyExpansion of FIPS 197, section 5.2. It uses no table, so its timing does not depend on the key.
func (s *schedule) expand(key []byte) {
	keyWords := len(key) / 4
	s.first = maxRounds - (keyWords + 6)
	word := func(i int) []byte { return s.keys[s.first+i/4][i%4*4:][:4] }
	for i := range keyWords {
		copy(word(i), key[4*i:])
	}
	roundConstant := byte(1)
	for i := keyWords; i < 4*(len(s.keys)-s.first); i++ {
		t := [4]byte(word(i - 1))
		switch i % keyWords {
		case 0:
			t = [4]byte{substitute(t[1]) ^ roundConstant, substitute(t[2]), substitute(t[3]), substitute(t[0])}
			roundConstant = multiply(roundConstant, 2)
		case 4:
			t = [4]byte{substitute(t[0]), substitute(t[1]), substitute(t[2]), substitute(t[3])}
		}
		for j := range t {
			word(i)[j] = word(i - keyWords)[j] ^ t[j]
		}
	}
}

// invert makes s the schedule of the equivalent inverse cipher (FIPS 197, section 5.3.5).
func (s *schedule) invert(forward *schedule) {
	s.first = forward.first
	s.keys[s.first], s.keys[maxRounds] = forward.keys[maxRounds], forward.keys[s.first]
	for slot := s.first + 1; slot < maxRounds; slot++ {
		from := &forward.keys[maxRounds+s.first-slot]
		for i := range from {
			for row, factor := range [...]byte{14, 11, 13, 9} {
				s.keys[slot][i] ^= multiply(from[i&^3|(i+row)&3], factor)
			}
		}
	}
}

// substitute is the S-box: the inverse in GF(2^8), which is the 254th power, then an affine map.
func substitute(b byte) byte {
	inverse := byte(1)
	for range 7 {
		b = multiply(b, b)
		inverse = multiply(inverse, b)
	}
	result := byte(0x63)
	for i := range 5 {
		result ^= bits.RotateLeft8(inverse, i)
	}
	return result
}

// multiply is the product in AES's GF(2^8).
func multiply(a, b byte) (product byte) {
	for range 8 {
		product ^= a & -(b & 1)
		a, b = a<<1^0x1b&-(a>>7), b>>1
	}
	return product
}
