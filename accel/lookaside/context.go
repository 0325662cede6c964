package lookaside

import (
	"errors"
	"math/bits"
	"slices"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/lookaside/internal/engine"
	"github.com/npid-project/npid/internal/compressed"
)

// slots is how many sequences a ring holds: each takes two keys, and at most two descriptors.
const slots = engine.RingSize / 2

var errorOf = [...]error{
	engine.BadDescriptor: errors.New("lookaside engine refused a descriptor"),
	engine.Denied:        accel.ErrUnmapped,
	engine.Fault:         accel.ErrFault,
	engine.Mismatch:      accel.ErrDigest,
	engine.Damaged:       accel.ErrDamaged,
	engine.TooDeep:       compressed.ErrTooDeep,
}

// context turns one channel's sequences into chains. They complete in the order in which they came.
type context struct {
	ring               *engine.Ring
	inRing             [slots]*accel.Sequence
	submitted, retired uint64
	backlog            []*accel.Sequence // waiting for a slot
}

func (c *context) room() int { return slots - int(c.submitted-c.retired) }

func (c *context) Submit(s *accel.Sequence) {
	if c.room() == 0 {
		c.backlog = append(c.backlog, s)
		return
	}
	slot := uint16(c.submitted % slots)
	c.submitted++
	c.inRing[slot] = s
	var chain [2]engine.Descriptor
	c.ring.Submit(c.describe(chain[:0], s, slot))
}

// keysOf returns the keys that a slot's chain uses for its bound buffer and for its region.
func keysOf(slot uint16) (buffer, region uint16) { return 2 * slot, 2*slot + 1 }

// describe fills in the slot's keys, granting no more than s needs, and appends its descriptors to chain.
func (c *context) describe(chain []engine.Descriptor, s *accel.Sequence, slot uint16) []engine.Descriptor {
	bufferKey, regionKey := keysOf(slot)
	steps, length := s.Steps(), uint32(s.Size())
	copies := slices.Contains(steps, accel.OpCopy)
	c.ring.Spaces[bufferKey] = engine.AddressSpace{Region: accel.Region{Bytes: s.Buffer()}, Read: true, Write: !copies || !s.Reversed()}

	move := engine.Descriptor{Op: engine.OpCopy, Length: length, SrcKey: bufferKey, DstKey: bufferKey}
	if copies {
		region, offset := s.Region()
		c.ring.Spaces[regionKey] = engine.AddressSpace{Region: *region, Read: !s.Reversed(), Write: s.Reversed()}
		if s.Reversed() {
			move.DstKey, move.Dst = regionKey, uint64(offset)
		} else {
			move.SrcKey, move.Src = regionKey, uint64(offset)
		}
	}
	ciphers := slices.Contains(steps, accel.OpEncrypt) || slices.Contains(steps, accel.OpDecrypt)
	if slices.Contains(steps, accel.OpCompress) || slices.Contains(steps, accel.OpDecompress) {
		move.Flags = engine.FlagCompress
	}
	for _, op := range steps {
		switch {
		case op == accel.OpCRC32C:
			chain = append(chain, describeDigest(s, bufferKey))
		case op == accel.OpCompress || op == accel.OpDecompress: // part of the cipher's descriptor
		case op != accel.OpCopy:
			c.ring.CipherKeys[slot] = s.Cipher().Key
			chain = append(chain, describeCipher(move, op, s.Cipher(), slot))
		case !ciphers:
			chain = append(chain, move)
		}
	}
	return chain
}

func describeDigest(s *accel.Sequence, bufferKey uint16) engine.Descriptor {
	d := engine.Descriptor{Op: engine.OpCRC32C, Length: uint32(s.Size()), SrcKey: bufferKey}
	if want, checked := s.WantCRC32C(); checked {
		d.Flags, d.Operand = engine.FlagCheck, want
	}
	return d
}

// describeCipher makes the copy d encipher as it goes.
func describeCipher(d engine.Descriptor, op accel.Op, cipher *accel.Cipher, cipherKey uint16) engine.Descriptor {
	d.Op = engine.OpEncrypt
	if op == accel.OpDecrypt {
		d.Op = engine.OpDecrypt
	}
	d.Operand, d.Tweak, d.TweakStep = uint32(cipherKey), cipher.First, cipher.Step
	d.BlockShift = uint8(bits.TrailingZeros(uint(cipher.BlockBytes)))
	d.UnitShift = uint8(bits.TrailingZeros(uint(cipher.UnitBytes)))
	return d
}

func (c *context) Poll() (completed int) {
	for {
		code, crc := c.ring.Retire()
		if code == engine.Pending {
			break
		}
		c.release().Complete(crc, errorOf[code])
		completed++
	}
	if admitted := min(c.room(), len(c.backlog)); admitted > 0 {
		for _, s := range c.backlog[:admitted] {
			c.Submit(s)
		}
		c.backlog = slices.Delete(c.backlog, 0, admitted)
	}
	return completed
}

// release empties the oldest slot, revokes its keys and returns its sequence.
func (c *context) release() *accel.Sequence {
	slot := uint16(c.retired % slots)
	c.retired++
	s := c.inRing[slot]
	bufferKey, regionKey := keysOf(slot)
	c.inRing[slot], c.ring.CipherKeys[slot] = nil, nil
	c.ring.Spaces[bufferKey], c.ring.Spaces[regionKey] = engine.AddressSpace{}, engine.AddressSpace{}
	return s
}

func (c *context) Drain() {
	c.ring.Stop()
	for c.retired != c.submitted {
		c.ring.Drain()
		c.Poll()
	}
	c.ring.Resume()
}

func (c *context) Close() { c.ring.Close() }
