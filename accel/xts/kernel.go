//go:build !purego && (amd64 || arm64)

package xts

import (
	"math/bits"
	"runtime"
)

// batchUnits is how many tweaks are encrypted together, so that their latencies overlap.
const batchUnits = 16

// batch is the argument of an assembly kernel.
//
// A kernel works in chunks of 8 to 32 blocks. During one chunk's AES rounds it
// prepares the next chunk's masks and, if it digests, takes the CRC of the chunk before.
type batch struct {
	dst, src  *byte
	size      int // a positive multiple of unitBytes
	rest      int // size and the later batches' too, which a kernel prefetches into
	unitBytes int
	crc       uint32                // without the inversions of crc32.Update
	seeds     [batchUnits + 1]Tweak // each unit's first mask; a kernel looks one past the last
}

// assembly is the kernel on the CPU's AES instructions.
type assembly struct {
	forward, inverse, tweak schedule
	registerBits            int // Only amd64 has a choice.
}

func newAssembly(key, key2 []byte) *assembly {
	a := new(assembly)
	a.forward.expand(key)
	a.inverse.invert(&a.forward)
	a.tweak.expand(key2)
	// Wiping any earlier could let a straggler write blocks under a key of zeroes.
	runtime.SetFinalizer(a, func(a *assembly) { *a = assembly{} })
	return a
}

func (a *assembly) run(m mode, dst, src []byte, unitBytes int, tweak, step Tweak, crc uint32) uint32 {
	b := batch{unitBytes: unitBytes, crc: ^crc}
	for at := 0; at < len(src); at += b.size {
		b.dst, b.src, b.size = &dst[at], &src[at], min(len(src)-at, batchUnits*unitBytes)
		b.rest = len(src) - at
		units := b.size >> bits.TrailingZeros(uint(unitBytes))
		encryptTweaks(&a.tweak, &b.seeds[0], units, tweak.Low, tweak.High, step.Low, step.High)
		a.runBatch(m, &b)
		tweak = tweak.Advance(step, batchUnits)
	}
	runtime.KeepAlive(a)
	return ^b.crc
}

// encryptTweaks stores the encryptions of count tweaks, at least one, from seeds on.
//
//go:noescape
func encryptTweaks(s *schedule, seeds *Tweak, count int, low, high, stepLow, stepHigh uint64)
