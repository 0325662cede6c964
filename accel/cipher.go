package accel

import (
	"bytes"

	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/compressed"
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

// apply runs the cipher step of s, and any compression beside it, over whole blocks that start offset bytes in.
func (w *software) apply(s *Sequence, dst, src []byte, offset int) error {
	switch c := &s.cipher; {
	case s.cipherOp == OpDecrypt:
		return w.decrypt(s, dst, src, offset)
	case s.compresses:
		_, err := w.compress(c, dst, src, offset, 0)
		return err
	default:
		c.Key.Encrypt(dst, src, c.UnitBytes, c.tweakAt(offset), c.Step)
		return nil
	}
}

// decrypt gives the kernel each run of ordinary blocks at once. Without a decompress step it looks for no marker, since
// whatever is stored is then the ciphertext of something that a host may have written.
func (w *software) decrypt(s *Sequence, dst, src []byte, offset int) error {
	c, start := &s.cipher, 0
	for at := 0; at < len(src); at += c.BlockBytes {
		switch block := src[at : at+c.BlockBytes]; {
		case s.compresses && compressed.HasMagic(block):
			if done, err := w.decompress(c, dst[at:], block, offset+at); err != nil {
				return err
			} else if !done {
				continue
			}
		case block[0] == 0 && bytes.Equal(block, zeroBlock[:len(block)]):
			clear(dst[at : at+len(block)])
		default:
			continue
		}
		if start < at {
			c.Key.Decrypt(dst[start:at], src[start:at], c.UnitBytes, c.tweakAt(offset+start), c.Step)
		}
		start = at + c.BlockBytes
	}
	if start < len(src) {
		c.Key.Decrypt(dst[start:], src[start:], c.UnitBytes, c.tweakAt(offset+start), c.Step)
	}
	return nil
}

var zeroBlock [MaxBlockBytes]byte
