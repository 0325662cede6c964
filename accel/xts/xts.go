// Package xts is AES-XTS (IEEE 1619) over whole data units, with 128- or 256-bit keys.
//
// A kernel reads each source byte once and never reads its destination, so
// either may be memory that someone else can change. A fault in either is an
// ordinary panic under debug.SetPanicOnFault. Nothing here allocates.
//
// The build tag purego leaves out the assembly.
package xts

import (
	"crypto/subtle"
	"errors"
	"fmt"
	"hash/crc32"
	"math/bits"
)

// minUnitBytes divides every data unit, so no kernel has a tail or steals ciphertext.
const minUnitBytes = 512

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Tweak is a data unit's 128-bit number. Low is bytes 0-7 of the little-endian tweak.
type Tweak struct{ Low, High uint64 }

// Advance returns t plus units times step, modulo 2^128.
func (t Tweak) Advance(step Tweak, units uint64) Tweak {
	high, low := bits.Mul64(step.Low, units)
	low, carry := bits.Add64(t.Low, low, 0)
	return Tweak{Low: low, High: t.High + high + step.High*units + carry}
}

// Key is an expanded pair of AES keys. It is safe for concurrent use.
type Key struct{ kernel kernel }

// kernel runs one implementation with one pair of keys. Its arguments are already checked.
type kernel interface {
	run(m mode, dst, src []byte, unitBytes int, first, step Tweak, crc uint32) uint32
}

type mode uint8

const (
	encrypt mode = iota
	decrypt
	encryptAndDigest
)

type implementation struct {
	name   string
	expand func(key, key2 []byte) kernel
}

// implementations lists those that this CPU can run, fastest first.
var implementations = append(assemblyImplementations(), implementation{"portable", newPortable})

// Implementation names the kernel in use: vaes512, vaes, aesni, armv8 or portable.
func Implementation() string { return implementations[0].name }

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
	return &Key{implementations[0].expand(key, key2)}, nil
}

// Format keeps the round keys out of logs, whatever the verb.
func (Key) Format(f fmt.State, _ rune) { fmt.Fprint(f, "XTS key (redacted)") }

// Encrypt enciphers src into dst, which are the same memory or do not overlap.
// src holds whole units of unitBytes, a power of two from 512 up. The first has
// the tweak first, and each later one adds step.
func (k *Key) Encrypt(dst, src []byte, unitBytes int, first, step Tweak) {
	checkSizes(dst, src, unitBytes)
	k.kernel.run(encrypt, dst, src, unitBytes, first, step, 0)
}

// Decrypt is the inverse of Encrypt.
func (k *Key) Decrypt(dst, src []byte, unitBytes int, first, step Tweak) {
	checkSizes(dst, src, unitBytes)
	k.kernel.run(decrypt, dst, src, unitBytes, first, step, 0)
}

// EncryptCRC32C is Encrypt that also adds the ciphertext to crc, as crc32.Update
// does. It alone reads dst back, so dst must be private.
func (k *Key) EncryptCRC32C(dst, src []byte, unitBytes int, first, step Tweak, crc uint32) uint32 {
	checkSizes(dst, src, unitBytes)
	return k.kernel.run(encryptAndDigest, dst, src, unitBytes, first, step, crc)
}

func checkSizes(dst, src []byte, unitBytes int) {
	if unitBytes < minUnitBytes || (unitBytes|len(src))&(unitBytes-1) != 0 || len(dst) < len(src) {
		panic("xts: bad unit size, part of a unit, or short destination")
	}
}
