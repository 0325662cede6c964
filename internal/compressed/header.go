package compressed

import (
	"encoding/binary"

	"github.com/npid-project/npid/accel/xts"
)

// A header is the magic number, the depth, and the marker, which is the depth and the rest of Header, encrypted.
const (
	magic        = "npidLZ4\x01"
	depthOffset  = 8
	markerOffset = 16
	headerBytes  = 32
)

// Header is what the marker of a compressed or escaped block says.
type Header struct {
	depth       uint64 // how many times the block has been escaped
	crc         uint32 // of the stream
	streamBytes uint16
}

// HasMagic reports whether a stored block may have a header, under some key.
func HasMagic(block []byte) bool { return string(block[:len(magic)]) == magic }

// markerTweak is one that the block's layout uses for no data, so no host can have a marker made or read for it.
func (p *Place) markerTweak() xts.Tweak {
	return xts.Tweak{Low: p.First.Low ^ 1<<63, High: p.First.High ^ 1<<63}
}

// markerOf returns the tweak of a block's payload. As it changes with the stream, the target cannot find the
// stream's exact length by comparing two versions of the block.
func markerOf(block []byte) xts.Tweak {
	return xts.Tweak{Low: binary.LittleEndian.Uint64(block[markerOffset:]), High: binary.LittleEndian.Uint64(block[markerOffset+8:])}
}

// ReadHeader reports whether a stored block has a header that was made for this place.
func (c *Codec) ReadHeader(p *Place, block []byte) (h Header, marked bool) {
	if !HasMagic(block) {
		return h, false
	}
	order, m := binary.LittleEndian, c.marker[:]
	copy(m, block[markerOffset:headerBytes])
	p.Key.Decrypt(m, m, len(m), p.markerTweak(), xts.Tweak{})
	h = Header{depth: order.Uint64(m), crc: order.Uint32(m[8:]), streamBytes: order.Uint16(m[12:])}
	return h, h.depth == order.Uint64(block[depthOffset:]) && order.Uint16(m[14:]) == 0
}

// putHeader returns what markerOf will.
func (c *Codec) putHeader(p *Place, block []byte, h Header) xts.Tweak {
	order, m := binary.LittleEndian, c.marker[:]
	order.PutUint64(m, h.depth)
	order.PutUint64(m[8:], uint64(h.crc)|uint64(h.streamBytes)<<32)
	p.Key.Encrypt(m, m, len(m), p.markerTweak(), xts.Tweak{})
	copy(block, magic)
	order.PutUint64(block[depthOffset:], h.depth)
	copy(block[markerOffset:headerBytes], m)
	return xts.Tweak{Low: order.Uint64(m), High: order.Uint64(m[8:])}
}
