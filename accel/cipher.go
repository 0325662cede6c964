package accel

import (
	"bytes"

	"github.com/npid-project/npid/accel/xts"
)

// MaxBlockBytes is the largest block that a Cipher may have.
const MaxBlockBytes = 4096

// Cipher holds the parameters of an encrypt or decrypt step.
//
// A block that is all zeroes decrypts to zeroes: it was never written, or was deallocated.
type Cipher struct {
	Key        *xts.Key
	BlockBytes int       // the logical block: a power of two from 512 to MaxBlockBytes
	UnitBytes  int       // the XTS data unit, which divides BlockBytes
	First      xts.Tweak // of the first unit
	Step       xts.Tweak // added for each later unit
}

// tweakAt returns the tweak of the unit that starts offset bytes in.
func (c *Cipher) tweakAt(offset int) xts.Tweak {
	if offset == 0 {
		return c.First
	}
	return c.First.Advance(c.Step, uint64(offset/c.UnitBytes))
}

// encryptAndDigest is apply for OpEncrypt that also adds the ciphertext to crc.
func (c *Cipher) encryptAndDigest(dst, src []byte, offset int, crc uint32) uint32 {
	return c.Key.EncryptCRC32C(dst, src, c.UnitBytes, c.tweakAt(offset), c.Step, crc)
}

// apply runs op over whole blocks that start offset bytes into the step.
func (c *Cipher) apply(op Op, dst, src []byte, offset int) {
	if op == OpEncrypt {
		c.Key.Encrypt(dst, src, c.UnitBytes, c.tweakAt(offset), c.Step)
		return
	}
	start := 0
	for at := 0; at < len(src); at += c.BlockBytes {
		if src[at] != 0 || !bytes.Equal(src[at:at+c.BlockBytes], zeroBlock[:c.BlockBytes]) {
			continue
		}
		if start < at {
			c.Key.Decrypt(dst[start:at], src[start:at], c.UnitBytes, c.tweakAt(offset+start), c.Step)
		}
		start = at + c.BlockBytes
		clear(dst[at:start])
	}
	if start < len(src) {
		c.Key.Decrypt(dst[start:], src[start:], c.UnitBytes, c.tweakAt(offset+start), c.Step)
	}
}

var zeroBlock [MaxBlockBytes]byte
