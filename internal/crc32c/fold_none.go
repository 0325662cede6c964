//go:build purego || !(amd64 || arm64)

package crc32c

const canFold = false

func fold(uint32, []byte) uint32 { panic("crc32c: no vector kernel") }
