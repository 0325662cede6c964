//go:build !purego

package crc32c

import "golang.org/x/sys/cpu"

var canFold = cpu.ARM64.HasCRC32 && cpu.ARM64.HasPMULL

// fold is Update without its two inversions.
//
//go:noescape
func fold(crc uint32, data []byte) uint32
