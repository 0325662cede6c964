//go:build !purego

package crc32c

import "golang.org/x/sys/cpu"

var canFold = cpu.X86.HasSSE42 && cpu.X86.HasAVX512F && cpu.X86.HasAVX512VPCLMULQDQ

// fold is Update without its two inversions.
//
//go:noescape
func fold(crc uint32, data []byte) uint32
