package vfio

import (
	"context"
	"fmt"
)

// Regions of a PCI device.
const (
	RegionBAR0   uint32 = 0
	RegionConfig uint32 = 7
)

// Interrupt indexes of a PCI device.
const (
	IRQINTx uint32 = 0
	IRQMSIX uint32 = 2
)

// Flags of SetIRQs.
const (
	IRQDataNone    uint32 = 1 << 0
	IRQDataEventFD uint32 = 1 << 2
	IRQUnmask      uint32 = 1 << 4
	IRQTrigger     uint32 = 1 << 5
)

// What the device may do with mapped memory.
const (
	DMARead  uint32 = 1 << 0
	DMAWrite uint32 = 1 << 1
)

const (
	accessBytes     = 16
	regionInfoBytes = 32
	regionMappable  = 1 << 2
	capabilities    = `{"capabilities":{"max_msg_fds":8,"max_data_xfer_size":1048576,"max_dma_maps":65535,"pgsizes":4096}}` + "\x00"
)

// call is Call for a reply that has no descriptors and at least wantBytes of body.
func (c *Conn) call(ctx context.Context, command uint16, body []byte, wantBytes int, fds ...int) ([]byte, error) {
	reply, err := c.Call(ctx, command, body, fds...)
	closeAll(reply.FDs)
	if err == nil && len(reply.Body) < wantBytes {
		err = fmt.Errorf("vfio-user command %d: reply of %d bytes, want %d", command, len(reply.Body), wantBytes)
	}
	return reply.Body, err
}

func dwords(values ...uint32) (wire []byte) {
	for _, v := range values {
		wire = le.AppendUint32(wire, v)
	}
	return wire
}

// VersionBody is the body of the first message. A VMM lists its capabilities; SPDK's initiator does not.
func VersionBody(listCapabilities bool) []byte {
	body := []byte{0, 0, 1, 0}
	if listCapabilities {
		body = append(body, capabilities...)
	}
	return body
}

// Negotiate sends the first message.
func (c *Conn) Negotiate(ctx context.Context, listCapabilities bool) error {
	reply, err := c.call(ctx, CmdVersion, VersionBody(listCapabilities), 4)
	if err == nil && le.Uint16(reply) != 0 {
		err = fmt.Errorf("the device speaks vfio-user version %d, not 0", le.Uint16(reply))
	}
	return err
}

// Map shows the device size bytes of the file fd, from its start, at address. A negative fd sends none.
func (c *Conn) Map(ctx context.Context, fd int, address, size uint64, access uint32) error {
	body := le.AppendUint64(le.AppendUint64(dwords(32, access, 0, 0), address), size)
	var fds []int
	if fd >= 0 {
		fds = []int{fd}
	}
	_, err := c.call(ctx, CmdDMAMap, body, 0, fds...)
	return err
}

// Unmap takes back what Map showed.
func (c *Conn) Unmap(ctx context.Context, address, size uint64) error {
	_, err := c.call(ctx, CmdDMAUnmap, le.AppendUint64(le.AppendUint64(dwords(24, 0), address), size), 0)
	return err
}

// RegionFile returns the file behind a region and the region's offset in it.
// The descriptor is -1 if the region cannot be mapped; otherwise the caller closes it.
func (c *Conn) RegionFile(ctx context.Context, region uint32) (fd int, offset int64, err error) {
	const roomBytes = 256 // for the capabilities, without which no descriptor need come
	body := make([]byte, regionInfoBytes)
	copy(body, dwords(roomBytes, 0, region))
	reply, err := c.Call(ctx, CmdRegionInfo, body)
	if err != nil || len(reply.FDs) == 0 || len(reply.Body) < regionInfoBytes || le.Uint32(reply.Body[4:])&regionMappable == 0 {
		closeAll(reply.FDs)
		return -1, 0, err
	}
	closeAll(reply.FDs[1:])
	return reply.FDs[0], int64(le.Uint64(reply.Body[24:])), nil
}

// IRQCount returns how many interrupts an index has.
func (c *Conn) IRQCount(ctx context.Context, index uint32) (int, error) {
	reply, err := c.call(ctx, CmdIRQInfo, dwords(16, 0, index, 0), 16)
	if err != nil {
		return 0, err
	}
	return int(le.Uint32(reply[12:])), nil
}

// SetIRQs configures count interrupts of an index.
func (c *Conn) SetIRQs(ctx context.Context, flags, index, start, count uint32, eventFDs ...int) error {
	_, err := c.call(ctx, CmdSetIRQs, dwords(20, flags, index, start, count), 0, eventFDs...)
	return err
}

// Reset resets the device. Mappings stay.
func (c *Conn) Reset(ctx context.Context) error {
	_, err := c.call(ctx, CmdReset, nil, 0)
	return err
}

// AppendAccess appends the body of a region read, or of a write without its data.
func AppendAccess(body []byte, region uint32, offset uint64, size int) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(body, offset), region), uint32(size))
}

// Read reads up to eight bytes of a region.
func (c *Conn) Read(ctx context.Context, region uint32, offset uint64, size int) (uint64, error) {
	reply, err := c.call(ctx, CmdRegionRead, AppendAccess(nil, region, offset, size), accessBytes+size)
	if err != nil {
		return 0, err
	}
	var value [8]byte
	copy(value[:size], reply[accessBytes:])
	return le.Uint64(value[:]), nil
}

// Write writes up to eight bytes of a region, and waits for the reply.
func (c *Conn) Write(ctx context.Context, region uint32, offset uint64, size int, value uint64) error {
	body := le.AppendUint64(AppendAccess(nil, region, offset, size), value)
	_, err := c.call(ctx, CmdRegionWrite, body[:accessBytes+size], 0)
	return err
}

// Post writes four bytes of a region and asks for no reply. A failure shows in Err.
func (c *Conn) Post(region uint32, offset uint64, value uint32) {
	var body [accessBytes + 4]byte
	c.send(CmdRegionWrite, le.AppendUint32(AppendAccess(body[:0], region, offset, 4), value), nil, nil)
}
