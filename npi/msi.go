package npi

import "math/bits"

// The MSI capability takes the place of MSI-X's (NVMe 1.4, Message Signaled Interrupt Capability).
const (
	configMSI        = configMSIX
	configMSIControl = configMSI + 2

	msiEnable     = 1 << 0
	maxMSIVectors = 32
)

// Vectors is how many interrupt vectors the host can use. Any goroutine may call it.
func (f *Function) Vectors() int {
	vectors := f.config.MaxQueues + 1
	if f.config.MSI {
		return 1 << (bits.Len(uint(min(vectors, maxMSIVectors))) - 1) // MSI has only powers of two.
	}
	return vectors
}

// setUpConfig chooses the fixed and the writable bits of the configuration space.
func (f *Function) setUpConfig() {
	f.fixedBits, f.writableBits = fixedConfig(f.Vectors()), writableBits
	if !f.config.MSI {
		return
	}
	const idMSI, address64, vectorsEnabled = 0x05, 1 << 7, 7 << 4
	control := uint32(address64 | bits.TrailingZeros(uint(f.Vectors()))<<1)
	clear(f.fixedBits[configMSI:configExpress])
	f.fixedBits.put32(configMSI, control<<16|configExpress<<8|idMSI)
	f.writableBits.put16(configMSIControl, msiEnable|vectorsEnabled)
	f.writableBits.put32(configMSI+4, ^uint32(3))
	f.writableBits.put32(configMSI+8, ^uint32(0))
	f.writableBits.put16(configMSI+12, ^uint16(0))
}

// usesMessages reports whether the host has enabled MSI-X or MSI. Only the bit of the one on offer is writable.
func (f *Function) usesMessages() bool {
	return f.configWord(configMSIXControl)&(msixEnable|msiEnable) != 0
}
