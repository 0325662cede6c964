package npi

import (
	"encoding/binary"

	"github.com/npid-project/npid/hostmem"
)

// No vendor id is registered for this project. Drivers bind by class, and have no quirks for this pair.
const (
	vendorID = 0x1234
	deviceID = 0x4e50
)

// Offsets in the configuration space (NVMe 1.4, PCI Header). The three capabilities lie where we put them.
const (
	configVendor       = 0x00
	configCommand      = 0x04
	configStatus       = 0x06
	configClass        = 0x08
	configCacheLine    = 0x0c
	configBAR0         = 0x10
	configSubsystem    = 0x2c
	configCapabilities = 0x34
	configINTxLine     = 0x3c
	configINTxPin      = 0x3d

	configPower        = 0x40
	configPowerControl = configPower + 4

	configMSIX        = 0x50
	configMSIXControl = configMSIX + 2

	configExpress        = 0x60
	configDeviceControl  = configExpress + 0x08
	configLinkCapability = configExpress + 0x0c
	configLinkControl    = configExpress + 0x10
	configLinkStatus     = configExpress + 0x12
)

// Bits of those registers (NVMe 1.4: PCI Header, PCI Power Management Capabilities, MSI-X Capability, PCI Express Capability).
const (
	commandMemory    = 1 << 1
	commandBusMaster = 1 << 2
	commandErrors    = 1<<6 | 1<<8
	commandNoINTx    = 1 << 10

	statusINTx         = 1 << 3
	statusCapabilities = 1 << 4

	powerStateMask = 3 // D0 is 0 and D3 is 3. A write of any other state is ignored.

	msixMaskAll = 1 << 14
	msixEnable  = 1 << 15
	// Both lie in BAR0. The host's VMM keeps their contents.
	msixTableOffset = 0x2000
	msixPBAOffset   = 0x3000

	deviceControlFLR = 1 << 15
)

func (c *configBytes) put16(offset int, value uint16) {
	binary.LittleEndian.PutUint16(c[offset:], value)
}
func (c *configBytes) put32(offset int, value uint32) {
	binary.LittleEndian.PutUint32(c[offset:], value)
}

// fixedConfig returns the bits that the host cannot change.
func fixedConfig(vectors int) (c configBytes) {
	const (
		classNVMe   = 0x010802
		revision    = 1
		bar64Bit    = 1 << 2
		pinA        = 1
		idPower     = 0x01
		idMSIX      = 0x11
		idExpress   = 0x10
		power12     = 3      // version 1.2
		noSoftReset = 1 << 3 // state survives D3
		endpoint2   = 2      // version 2, and an endpoint
		roleErrors  = 1 << 15
		canFLR      = 1 << 28
		oneLaneGen1 = 1<<4 | 1
	)
	c.put32(configVendor, deviceID<<16|vendorID)
	c.put16(configStatus, statusCapabilities)
	c.put32(configClass, classNVMe<<8|revision)
	c.put32(configBAR0, bar64Bit)
	c.put32(configSubsystem, deviceID<<16|vendorID)
	c[configCapabilities] = configPower
	c[configINTxPin] = pinA

	c.put32(configPower, power12<<16|configMSIX<<8|idPower)
	c.put16(configPowerControl, noSoftReset)

	c.put32(configMSIX, uint32(vectors-1)<<16|configExpress<<8|idMSIX)
	c.put32(configMSIX+4, msixTableOffset)
	c.put32(configMSIX+8, msixPBAOffset)

	c.put32(configExpress, endpoint2<<16|idExpress)
	c.put32(configExpress+4, canFLR|roleErrors)
	c.put32(configLinkCapability, oneLaneGen1)
	c.put16(configLinkStatus, oneLaneGen1)
	return c
}

// writableBits are those that the host can change. A BAR shows its size by its fixed low bits (PCI Express Base, Base Address Registers).
var writableBits = func() (c configBytes) {
	const linkControls = 0x00c8 // completion boundary, common clock, extended sync
	c.put16(configCommand, commandMemory|commandBusMaster|commandErrors|commandNoINTx)
	c[configCacheLine] = 0xff
	c.put32(configBAR0, ^uint32(BAR0Bytes-1))
	c.put32(configBAR0+4, ^uint32(0))
	c[configINTxLine] = 0xff
	c[configPowerControl] = powerStateMask
	c.put16(configMSIXControl, msixEnable|msixMaskAll)
	c.put16(configDeviceControl, ^uint16(deviceControlFLR))
	c.put16(configLinkControl, linkControls)
	return c
}()

func (f *Function) configWord(offset int) uint16 {
	return binary.LittleEndian.Uint16(f.block.config[offset:])
}

// ReadConfig reads the configuration space. What lies outside it reads as ones.
func (f *Function) ReadConfig(offset uint64, data []byte) {
	image := f.fixedBits
	for i, written := range f.block.config[:] {
		image[i] |= written & f.writableBits[i]
	}
	if f.wantsINTx() {
		image[configStatus] |= statusINTx
	}
	readImage(data, offset, image[:], ConfigBytes)
}

// WriteConfig writes the configuration space.
func (f *Function) WriteConfig(offset uint64, data []byte) {
	config := f.block.config
	for i := 0; offset < uint64(len(config)) && i < len(data); offset, i = offset+1, i+1 {
		value := data[i] & f.writableBits[offset]
		switch {
		case offset == configDeviceControl+1 && data[i]&(deviceControlFLR>>8) != 0:
			f.Reset()
			return
		case offset == configPowerControl && value != 0 && value != powerStateMask:
		default:
			config[offset] = value
		}
	}
	f.followBusMaster()
}

func (f *Function) isBusMaster() bool {
	return f.host.AlwaysBusMaster || f.configWord(configCommand)&commandBusMaster != 0
}

// followBusMaster allows DMA only while Bus Master Enable is set (PCI Express Base, Command Register).
// Linux clears that bit before kexec, so that no device writes into the new kernel.
func (f *Function) followBusMaster() {
	if blocked := !f.isBusMaster(); blocked != f.memory.Table().Blocked {
		f.changeTable(func(t *hostmem.Table) { t.Blocked = blocked })
	}
}
