package engine

import (
	"errors"

	"go.uber.org/zap"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/compressed"
)

const (
	minUnitShift  = 9
	maxBlockShift = 12
)

// executor runs descriptors for one goroutine, as sequences on an inline channel. So both drivers share their kernels.
type executor struct {
	log      *zap.Logger
	channel  *accel.Channel
	sequence accel.Sequence
	window   accel.Region
	extents  []accel.Extent
	pattern  [1024]byte
	err      error
	record   func(error)
}

func newExecutor(log *zap.Logger) *executor {
	x := &executor{log: log}
	x.channel, _ = accel.NewChannel(accel.Inline(), accel.MaxBufferBytes, nil) // Neither argument can fail it.
	x.record = func(err error) { x.err = err }
	return x
}

func (x *executor) runChain(r *Ring, chain []Descriptor) (code Code, crc uint32) {
	code = Done
	for i := 0; i < len(chain) && code == Done; i++ {
		d := &chain[i]
		switch {
		case !d.valid(r):
			code = BadDescriptor
		case d.Op == OpFill:
			code = x.fill(r, d)
		case d.Op == OpCRC32C:
			code = x.digest(r, d)
			crc = x.sequence.CRC32C()
		case i+1 < len(chain) && chain[i+1].digestsResultOf(r, d):
			i++
			code = x.move(r, d, &chain[i])
			crc = x.sequence.CRC32C()
		default:
			code = x.move(r, d, nil)
		}
		if code != Done && code != Mismatch { // A mismatch is a fact about the data, for its owner to report.
			x.log.Warn("lookaside chain failed", zap.Stringer("reason", code), zap.Int("descriptor", i), zap.Uint8("op", uint8(d.Op)))
		}
	}
	x.sequence.Begin(x.channel, 0) // Let go of the key and the buffers.
	x.window = accel.Region{}
	return code, crc
}

func (d *Descriptor) valid(r *Ring) bool {
	if d.Op < OpCopy || d.Op > OpCRC32C || d.Flags&^knownFlags != 0 || d.SrcKey >= RingSize || d.DstKey >= RingSize {
		return false
	}
	if d.Op != OpEncrypt && d.Op != OpDecrypt {
		return d.Flags&FlagCompress == 0
	}
	if d.Flags&FlagCompress != 0 && 1<<d.BlockShift != accel.CompressedBlockBytes {
		return false
	}
	return d.Operand < RingSize && r.CipherKeys[d.Operand] != nil &&
		minUnitShift <= d.UnitShift && d.UnitShift <= d.BlockShift && d.BlockShift <= maxBlockShift &&
		d.Length&(1<<d.BlockShift-1) == 0
}

// digestsResultOf reports whether d is a CRC that can be taken during move, of what that stores.
func (d *Descriptor) digestsResultOf(r *Ring, move *Descriptor) bool {
	space := &r.Spaces[move.DstKey]
	return d.Op == OpCRC32C && d.valid(r) && space.Read && space.local() &&
		d.SrcKey == move.DstKey && d.Src == move.Dst && d.Length == move.Length
}

func (a *AddressSpace) local() bool { return a.Region.Space == nil }

// bytes returns part of a local space.
func (a *AddressSpace) bytes(address uint64, length uint32) (_ []byte, ok bool) {
	all := a.Region.Bytes
	if address > uint64(len(all)) || uint64(length) > uint64(len(all))-address {
		return nil, false
	}
	return all[address:][:length], true
}

// narrow makes x.window the part of a space from address on. The sequence finds where it ends.
func (x *executor) narrow(a *AddressSpace, address uint64, length uint32) (ok bool) {
	x.window = a.Region
	if a.local() {
		x.window.Bytes, ok = a.bytes(address, length)
		return ok
	}
	extents := a.Region.Extents
	for len(extents) > 0 && address >= uint64(extents[0].Length) {
		address, extents = address-uint64(extents[0].Length), extents[1:]
	}
	if len(extents) > 0 && address > 0 {
		x.extents = append(x.extents[:0], extents...)
		x.extents[0].Address += address
		x.extents[0].Length -= int(address)
		extents = x.extents
	}
	x.window.Extents = extents
	return true
}

func (x *executor) move(r *Ring, d, digest *Descriptor) Code {
	src, dst := &r.Spaces[d.SrcKey], &r.Spaces[d.DstKey]
	x.sequence.Begin(x.channel, int(d.Length))
	if !src.Read || !dst.Write {
		return Denied
	}
	near, nearAddress, far, farAddress := dst, d.Dst, src, d.Src
	if !dst.local() {
		near, nearAddress, far, farAddress = src, d.Src, dst, d.Dst
	}
	if !near.local() {
		return BadDescriptor
	}
	buffer, ok := near.bytes(nearAddress, d.Length)
	if !ok || !x.narrow(far, farAddress, d.Length) {
		return Denied
	}
	x.sequence.AppendCopy(&x.window)
	if d.Op != OpCopy {
		x.appendCipher(r, d)
	}
	if digest != nil {
		x.appendDigest(digest)
	}
	if !dst.local() {
		x.sequence.Reverse()
	}
	return x.finish(buffer)
}

func (x *executor) appendCipher(r *Ring, d *Descriptor) {
	cipher := accel.Cipher{
		Key: r.CipherKeys[d.Operand], BlockBytes: 1 << d.BlockShift, UnitBytes: 1 << d.UnitShift,
		First: d.Tweak, Step: d.TweakStep,
	}
	switch compresses := d.Flags&FlagCompress != 0; {
	case compresses && d.Op == OpEncrypt:
		x.sequence.AppendCompressAndEncrypt(&cipher)
	case compresses:
		x.sequence.AppendDecompressAndDecrypt(&cipher)
	case d.Op == OpEncrypt:
		x.sequence.AppendEncrypt(&cipher)
	default:
		x.sequence.AppendDecrypt(&cipher)
	}
}

func (x *executor) appendDigest(d *Descriptor) {
	if d.Flags&FlagCheck != 0 {
		x.sequence.AppendCheckCRC32C(d.Operand)
	} else {
		x.sequence.AppendCRC32C()
	}
}

func (x *executor) digest(r *Ring, d *Descriptor) Code {
	src := &r.Spaces[d.SrcKey]
	x.sequence.Begin(x.channel, int(d.Length))
	if !src.local() {
		return BadDescriptor // A host could change its memory under the digest.
	}
	buffer, ok := src.bytes(d.Src, d.Length)
	if !ok || !src.Read {
		return Denied
	}
	x.appendDigest(d)
	return x.finish(buffer)
}

func (x *executor) fill(r *Ring, d *Descriptor) Code {
	dst := &r.Spaces[d.DstKey]
	if !dst.Write || !x.narrow(dst, d.Dst, d.Length) {
		return Denied
	}
	for i := range x.pattern {
		x.pattern[i] = byte(d.Operand)
	}
	for offset, length := 0, int(d.Length); offset < length; offset += len(x.pattern) {
		if err := x.window.Write(x.pattern[:min(len(x.pattern), length-offset)], offset); err != nil {
			return codeOf(err)
		}
	}
	return Done
}

func (x *executor) finish(buffer []byte) Code {
	x.sequence.Bind(buffer)
	x.sequence.Finish(x.record)
	return codeOf(x.err)
}

func codeOf(err error) Code {
	switch {
	case err == nil:
		return Done
	case errors.Is(err, accel.ErrDigest):
		return Mismatch
	case errors.Is(err, accel.ErrFault):
		return Fault
	case errors.Is(err, accel.ErrDamaged):
		return Damaged
	case errors.Is(err, compressed.ErrTooDeep):
		return TooDeep
	default:
		return Denied
	}
}
