package accel

import "github.com/npid-project/npid/internal/compressed"

// CompressedBlockBytes is the block size of every compress and decompress step.
const CompressedBlockBytes = compressed.BlockBytes

// ErrDamaged is for a compressed block that does not decompress.
var ErrDamaged = compressed.ErrDamaged

// CompressingDriver is a Driver that may run OpCompress and OpDecompress. For any other driver, the channel runs them
// in software, together with the cipher step and the copy beside them.
type CompressingDriver interface {
	Driver
	Compresses() bool
}

// AppendCompressAndEncrypt adds two steps, after which each block that shrinks is ciphertext followed by zeroes.
func (s *Sequence) AppendCompressAndEncrypt(c *Cipher) { s.appendCodec(OpCompress, OpEncrypt, c) }

// AppendDecompressAndDecrypt adds the two steps that undo those. Decryption runs first.
func (s *Sequence) AppendDecompressAndDecrypt(c *Cipher) { s.appendCodec(OpDecompress, OpDecrypt, c) }

func (s *Sequence) appendCodec(op, cipherOp Op, c *Cipher) {
	if c.BlockBytes != CompressedBlockBytes {
		panic("accel: " + op.String() + " step with the wrong block size")
	}
	s.append(op, s.cipherOp == 0 && !s.digests)
	s.appendCipher(cipherOp, c)
	s.compresses = true
}

func (c *Cipher) placeAt(offset int) compressed.Place {
	return compressed.Place{Key: c.Key, UnitBytes: c.UnitBytes, First: c.tweakAt(offset), Step: c.Step}
}

// compress also encrypts, and adds the result to crc.
func (w *software) compress(c *Cipher, dst, src []byte, offset int, crc uint32) (_ uint32, err error) {
	for at := 0; at < len(src) && err == nil; at += CompressedBlockBytes {
		place := c.placeAt(offset + at)
		crc, err = w.codec.StoreCRC32C(&place, dst[at:], src[at:], crc)
	}
	return crc, err
}

// decompress handles a block with the magic number, unless that is ordinary ciphertext after all.
func (w *software) decompress(c *Cipher, dst, block []byte, offset int) (done bool, err error) {
	place := c.placeAt(offset)
	header, marked := w.codec.ReadHeader(&place, block)
	if !marked {
		return false, nil
	}
	return true, w.codec.Load(&place, header, dst, block)
}
