package xts

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"hash/crc32"
	"sync"
)

// portable is the kernel on crypto/aes.
type portable struct{ data, tweak cipher.Block }

// scratchBlocks exists because what is passed to a cipher.Block cannot live on the stack.
var scratchBlocks = sync.Pool{New: func() any { return new([aes.BlockSize]byte) }}

func newPortable(key, key2 []byte) kernel {
	data, _ := aes.NewCipher(key) // NewKey has checked the lengths.
	tweak, _ := aes.NewCipher(key2)
	return &portable{data, tweak}
}

func (p *portable) run(m mode, dst, src []byte, unitBytes int, tweak, step Tweak, crc uint32) uint32 {
	scratch := scratchBlocks.Get().(*[aes.BlockSize]byte)
	defer scratchBlocks.Put(scratch)
	for at := 0; at < len(src); at += unitBytes {
		p.runUnit(m, dst[at:at+unitBytes], src[at:at+unitBytes], tweak, scratch[:])
		if m == encryptAndDigest {
			crc = crc32.Update(crc, castagnoli, dst[at:at+unitBytes])
		}
		tweak = tweak.Advance(step, 1)
	}
	return crc
}

func (p *portable) runUnit(m mode, dst, src []byte, tweak Tweak, block []byte) {
	le := binary.LittleEndian
	le.PutUint64(block, tweak.Low)
	le.PutUint64(block[8:], tweak.High)
	p.tweak.Encrypt(block, block)
	low, high := le.Uint64(block), le.Uint64(block[8:])
	for at := 0; at < len(src); at += aes.BlockSize {
		le.PutUint64(block, le.Uint64(src[at:])^low)
		le.PutUint64(block[8:], le.Uint64(src[at+8:])^high)
		if m == decrypt {
			p.data.Decrypt(block, block)
		} else {
			p.data.Encrypt(block, block)
		}
		le.PutUint64(dst[at:], le.Uint64(block)^low)
		le.PutUint64(dst[at+8:], le.Uint64(block[8:])^high)
		low, high = low<<1^high>>63*0x87, high<<1|low>>63
	}
}
