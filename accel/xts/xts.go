// Package xts is AES-XTS (IEEE 1619) over whole data units, with 128- or 256-bit keys.
//
// A kernel reads each source byte once and never reads its destination, so
// either may be memory that someone else can change.
package xts

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
)

// Tweak is a data unit's 128-bit number. Low is bytes 0-7 of the little-endian tweak.
type Tweak struct{ Low, High uint64 }

// Advance returns t plus units times step, modulo 2^128.
func (t Tweak) Advance(step Tweak, units uint64) Tweak {
	high, low := bits.Mul64(step.Low, units)
	low, carry := bits.Add64(t.Low, low, 0)
	return Tweak{Low: low, High: t.High + high + step.High*units + carry}
}

// Key is an expanded pair of AES keys. It is safe for concurrent use.
type Key struct{ data, tweak cipher.Block }

// NewKey expands key, which encrypts data, and key2, which encrypts tweaks.
func NewKey(key, key2 []byte) (*Key, error) {
	switch {
	case len(key) != 16 && len(key) != 32:
		return nil, fmt.Errorf("key has %d bytes, not 16 or 32", len(key))
	case len(key2) != len(key):
		return nil, fmt.Errorf("key2 has %d bytes but key has %d", len(key2), len(key))
	case subtle.ConstantTimeCompare(key, key2) == 1:
		return nil, errors.New("key2 must differ from key")
	}
	data, _ := aes.NewCipher(key)
	tweak, _ := aes.NewCipher(key2)
	return &Key{data, tweak}, nil
}

// Encrypt enciphers src into dst, which are the same memory or do not overlap.
// src holds whole units of unitBytes, a multiple of 512. The first has the
// tweak first, and each later one adds step.
func (k *Key) Encrypt(dst, src []byte, unitBytes int, first, step Tweak) {
	k.run(k.data.Encrypt, dst, src, unitBytes, first, step)
}

// Decrypt is the inverse of Encrypt.
func (k *Key) Decrypt(dst, src []byte, unitBytes int, first, step Tweak) {
	k.run(k.data.Decrypt, dst, src, unitBytes, first, step)
}

func (k *Key) run(aesBlock func(dst, src []byte), dst, src []byte, unitBytes int, tweak, step Tweak) {
	le := binary.LittleEndian
	var block [aes.BlockSize]byte
	for unit := 0; unit < len(src); unit += unitBytes {
		le.PutUint64(block[:], tweak.Low)
		le.PutUint64(block[8:], tweak.High)
		k.tweak.Encrypt(block[:], block[:])
		low, high := le.Uint64(block[:]), le.Uint64(block[8:])
		for at := unit; at < unit+unitBytes; at += aes.BlockSize {
			le.PutUint64(block[:], le.Uint64(src[at:])^low)
			le.PutUint64(block[8:], le.Uint64(src[at+8:])^high)
			aesBlock(block[:], block[:])
			le.PutUint64(dst[at:], le.Uint64(block[:])^low)
			le.PutUint64(dst[at+8:], le.Uint64(block[8:])^high)
			low, high = low<<1^high>>63*0x87, high<<1|low>>63
		}
		tweak = tweak.Advance(step, 1)
	}
}
