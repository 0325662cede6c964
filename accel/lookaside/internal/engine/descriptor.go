// Package engine is a data mover in software, modelled on SNIA's SDXI. It does not conform to it.
//
// A producer owns a [Ring]. It fills in keys and descriptors, rings the doorbell
// once for each chain, and polls that chain's status block. Workers take whole
// chains, run their descriptors in order, and stop a chain at its first failure.
// Different chains run side by side unless a fence lies between them.
//
// The engine knows only what is in the ring: between chains a worker keeps nothing.
package engine

import (
	"sync/atomic"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
)

// Op is a descriptor's operation.
type Op uint8

// The operations. Of the two sides of a copy or a cipher, at least one is local memory.
const (
	OpCopy    Op = iota + 1
	OpFill       // stores the low byte of Operand throughout Dst
	OpEncrypt    // with the cipher key numbered Operand
	OpDecrypt    // likewise; a block of zeroes gives zeroes
	OpCRC32C     // of Src, which is local memory, into the status block
)

// Flags modify a descriptor.
type Flags uint8

// The flags.
const (
	FlagMore     Flags = 1 << iota // the chain goes on in the next descriptor
	FlagFence                      // on a chain's first descriptor: start only when all earlier chains are done
	FlagCheck                      // on OpCRC32C: fail unless the digest equals Operand
	FlagCompress                   // on OpEncrypt: compress first; on OpDecrypt: decompress afterwards

	knownFlags = FlagMore | FlagFence | FlagCheck | FlagCompress
)

// MaxChain is the most descriptors in one chain.
const MaxChain = 8

// Descriptor is one operation: 64 bytes, with no pointer.
type Descriptor struct {
	Op         Op
	Flags      Flags
	BlockShift uint8 // the cipher's block and data unit, as powers of two
	UnitShift  uint8
	SrcKey     uint16
	DstKey     uint16
	Length     uint32
	Operand    uint32
	Src        uint64 // an address in the space that SrcKey names
	Dst        uint64
	Tweak      xts.Tweak
	TweakStep  xts.Tweak
}

// AddressSpace is what a key names: a host's memory or a local buffer. Addresses
// count bytes through the Region, much as an IOMMU makes scattered pages
// contiguous. The zero value refuses every access.
type AddressSpace struct {
	Region      accel.Region
	Read, Write bool
}

// Code is the outcome of a chain.
type Code uint32

// The outcomes.
const (
	Pending Code = iota
	Done
	BadDescriptor
	Denied // the access lies outside the address space, or its key does not allow it
	Fault
	Mismatch
	Damaged // a compressed block is
	TooDeep // a block cannot be escaped
)

func (c Code) String() string {
	return [...]string{
		"pending", "done", "bad descriptor", "access denied", "memory fault", "CRC-32C mismatch",
		"damaged block", "block escaped too often",
	}[c]
}

// statusBlock reports a chain. Storing code publishes crc.
type statusBlock struct {
	code atomic.Uint32
	crc  uint32
	_    [56]byte // Neighbours are written by different cores.
}
