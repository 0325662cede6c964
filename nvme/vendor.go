package nvme

// npid's own I/O opcodes, whose low bits give the direction of their data. All but OpLoadSHA256 have a range, as a
// read has. docs/reference/commands.md describes them.
const (
	OpCRC32C     uint8 = 0x80
	OpLoadSHA256 uint8 = 0x81
	OpSHA256     uint8 = 0x82
	OpBlockMap   uint8 = 0x86
)

// SHA256More is the bit in CDW15 of OpSHA256 that asks for the hash's state in place of its digest.
const SHA256More uint32 = 1 << 0

// SHA256StateBytes is the size of that state, which OpLoadSHA256 takes back.
const SHA256StateBytes = 104

// BlockMapBytes is the size of the data of OpBlockMap: a bit for each block, in whole dwords.
func BlockMapBytes(blocks uint32) int { return int(blocks+31) / 32 * 4 }
