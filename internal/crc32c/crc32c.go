// Package crc32c is the data path's CRC-32C. It is hash/crc32's, except on a CPU where carry-less multiplies do better.
package crc32c

import "hash/crc32"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Update adds data to crc, which is zero for no data.
func Update(crc uint32, data []byte) uint32 {
	if canFold {
		return ^fold(^crc, data)
	}
	return crc32.Update(crc, castagnoli, data)
}
