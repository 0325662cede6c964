// Package compressed is the stored form of a compressed volume's blocks, which docs/internals/formats.md defines.
//
// A block is stored in its own place, as one of:
//
//	ordinary:    its ciphertext, as on a volume that is not compressed
//	compressed:  a header, its encrypted LZ4 stream, and zeroes
//	escaped:     ordinary ciphertext that happens to start with a valid header, with that header's depth raised
//
// Nothing here allocates. A caller's plaintext may be memory that someone else can change.
package compressed

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/bits"

	"github.com/pierrec/lz4/v4"

	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/crc32c"
)

// BlockBytes is the only size of block that is compressed.
const BlockBytes = 4096

const (
	// A compressed block keeps a multiple of stepBytes, less slackBytes. The slack is for the target's own framing,
	// so that it can pack two halves into one block.
	stepBytes  = 256
	slackBytes = 48

	maxStreamBytes = BlockBytes - stepBytes - slackBytes - headerBytes
	minUnitBytes   = 512 // of package xts

	// acceleration is not part of the format. On programs, 8 is over twice as fast as LZ4's default, and costs 3 to 5% of the space.
	acceleration = 8
)

// Ways in which a block can fail.
var (
	ErrDamaged = errors.New("a compressed block is damaged")
	ErrTooDeep = errors.New("a block cannot be escaped once more")
)

var zeroes [BlockBytes]byte

// Place is how one block is enciphered when it is not compressed.
type Place struct {
	Key         *xts.Key
	UnitBytes   int
	First, Step xts.Tweak
}

// Codec is one goroutine's scratch memory. The zero value is ready. Volumes may share it: no result depends on an earlier block.
type Codec struct {
	plain, stream [BlockBytes]byte
	marker        [minUnitBytes]byte
	lz4           lz4.CompressorCCompat
}

// Store writes the stored form of the block src to dst. They are the same memory or do not overlap.
func (c *Codec) Store(p *Place, dst, src []byte) error {
	_, err := c.StoreCRC32C(p, dst, src, 0)
	return err
}

// StoreCRC32C is Store that also adds the stored form to crc. For an ordinary block, that is done in the cipher's loop.
func (c *Codec) StoreCRC32C(p *Place, dst, src []byte, crc uint32) (uint32, error) {
	dst, src = dst[:BlockBytes], src[:BlockBytes]
	if streamBytes := c.compress(src); streamBytes > 0 {
		c.seal(p, dst, streamBytes)
		return crc32c.Update(crc, dst), nil
	}
	ordinary := p.Key.EncryptCRC32C(dst, src, p.UnitBytes, p.First, p.Step, crc)
	switch h, marked := c.ReadHeader(p, dst); {
	case marked && h.depth == math.MaxUint64:
		return 0, ErrTooDeep
	case marked:
		h.depth++
		c.putHeader(p, dst, h)
	case bytes.Equal(dst, zeroes[:]): // It would read as a block that was never written.
		c.seal(p, dst, 0)
	default:
		return ordinary, nil
	}
	return crc32c.Update(crc, dst), nil
}

// Shrinks reports whether Store would compress a block.
func (c *Codec) Shrinks(block []byte) bool { return c.compress(block) > 0 }

// compress returns the length of the stream that it has made, or zero if that would save too little.
func (c *Codec) compress(block []byte) int {
	if looksRandom((*[BlockBytes]byte)(block)) {
		return 0
	}
	copy(c.plain[:], block) // LZ4 reads its input more than once.
	c.lz4.Acceleration = acceleration
	streamBytes, err := c.lz4.CompressBlock(c.plain[:], c.stream[:maxStreamBytes])
	if err != nil {
		return 0
	}
	return streamBytes
}

// payloadBytes rounds the length of a stream up to what is stored of it.
func payloadBytes(streamBytes int) int {
	const overhead = headerBytes + slackBytes
	return (streamBytes+overhead+stepBytes-1)/stepBytes*stepBytes - overhead
}

// unitFor returns scratch memory for a payload as one XTS data unit. What follows the payload does not affect it.
func (c *Codec) unitFor(payloadBytes int) []byte {
	return c.stream[:max(minUnitBytes, 1<<bits.Len(uint(payloadBytes-1)))]
}

func (c *Codec) seal(p *Place, dst []byte, streamBytes int) {
	size := payloadBytes(streamBytes)
	unit := c.unitFor(size)
	clear(unit[streamBytes:size])
	tweak := c.putHeader(p, dst, Header{crc: crc32c.Update(0, unit[:streamBytes]), streamBytes: uint16(streamBytes)})
	p.Key.Encrypt(unit, unit, len(unit), tweak, xts.Tweak{})
	clear(dst[headerBytes+copy(dst[headerBytes:], unit[:size]):])
}

// Load writes to dst the plaintext of the block src, whose header is h. It never reads dst.
func (c *Codec) Load(p *Place, h Header, dst, src []byte) error {
	dst, src = dst[:BlockBytes], src[:BlockBytes]
	switch {
	case h.depth > 0:
		copy(c.stream[:], src)
		h.depth--
		c.putHeader(p, c.stream[:], h)
		p.Key.Decrypt(dst, c.stream[:], p.UnitBytes, p.First, p.Step)
		return nil
	case h.streamBytes == 0:
		p.Key.Decrypt(dst, zeroes[:], p.UnitBytes, p.First, p.Step)
		return nil
	case h.streamBytes > maxStreamBytes:
		return ErrDamaged
	}
	size := payloadBytes(int(h.streamBytes))
	unit := c.unitFor(size)
	copy(unit, src[headerBytes:][:size])
	p.Key.Decrypt(unit, unit, len(unit), markerOf(src), xts.Tweak{})
	stream := unit[:h.streamBytes]
	if crc32c.Update(0, stream) != h.crc {
		return ErrDamaged
	}
	// A short result would leave part of an earlier block, perhaps another tenant's.
	if n, err := lz4.UncompressBlock(stream, c.plain[:]); err != nil || n != BlockBytes {
		return ErrDamaged
	}
	copy(dst, c.plain[:])
	return nil
}

// looksRandom spares LZ4 the blocks in which it would almost surely find nothing. It counts the different values
// among 256 bytes spread over the block. Random bytes have 162 on average, with a standard deviation of 5.
func looksRandom(block *[BlockBytes]byte) bool {
	const lineBytes, leastValues = 64, 146
	// The sample is taken first, and from every cache line, so that all of the block's cache misses overlap.
	var sample [BlockBytes / lineBytes]uint32
	for line := range uint(len(sample)) {
		sample[line] = binary.LittleEndian.Uint32(block[line*lineBytes+line*4%lineBytes:])
	}
	var seen [256]byte
	for _, word := range &sample {
		seen[byte(word)], seen[byte(word>>8)], seen[byte(word>>16)], seen[word>>24] = 1, 1, 1, 1
	}
	values := 0
	for at := 0; at < len(seen); at += 8 {
		values += bits.OnesCount64(binary.LittleEndian.Uint64(seen[at:]))
	}
	return values >= leastValues
}
