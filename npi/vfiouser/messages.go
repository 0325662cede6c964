package vfiouser

import (
	"errors"
	"fmt"
	"math"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/nvme"
)

// QEMU refuses a reply that is longer than its request, so this stays short.
var capabilities = fmt.Sprintf(`{"capabilities":{"max_msg_fds":%d,"max_data_xfer_size":%d,"max_dma_maps":%d}}`+"\x00",
	maxMessageFDs, maxTransferBytes, npi.MaxRanges)

type reply struct {
	body     []byte
	errno    unix.Errno
	withPage bool
}

type handler struct {
	bodyBytes int // at least
	handle    func(c *connection, body []byte)
}

// handlerOf says how to serve a command. Each handler calls answer or refuse
// once, now or later. A successor may handle the same message again, so none
// may do more the second time.
func handlerOf(command uint16) handler {
	switch command {
	case commandVersion:
		return handler{versionBytes, (*connection).version}
	case commandDMAMap:
		return handler{dmaMapBytes, (*connection).dmaMap}
	case commandDMAUnmap:
		return handler{dmaUnmapBytes, (*connection).dmaUnmap}
	case commandDeviceInfo:
		return handler{deviceInfoBytes, (*connection).deviceInfo}
	case commandRegionInfo:
		return handler{regionInfoBytes, (*connection).regionInfo}
	case commandIRQInfo:
		return handler{irqInfoBytes, (*connection).irqInfo}
	case commandSetIRQs:
		return handler{setIRQsBytes, (*connection).setIRQs}
	case commandRegionRead:
		return handler{accessBytes, (*connection).regionRead}
	case commandRegionWrite:
		return handler{accessBytes, (*connection).regionWrite}
	case commandReset:
		return handler{0, (*connection).reset}
	}
	return handler{}
}

func (c *connection) handle(message []byte) {
	c.request = parseHeader(message)
	body := message[headerBytes:]
	switch h := handlerOf(c.request.command); {
	case h.handle == nil:
		c.answer(reply{errno: unix.ENOTSUP}) // Clients probe for features, so this is not worth a log line.
	case len(body) < h.bodyBytes:
		c.refuse(errors.New("the message is too short"))
	case c.phase == phaseAccepted && c.request.command != commandVersion:
		c.refuse(errors.New("the version must be agreed first"))
	default:
		h.handle(c, body)
	}
}

// fds returns the descriptors of the message being handled. They are closed after it is answered.
func (c *connection) fds() []int {
	if c.passedWithin(int(c.request.size)) {
		return c.passed
	}
	return nil
}

// answer replies once the message has taken effect on every poller.
func (c *connection) answer(r reply) {
	if c.function.Busy() {
		c.afterSettling(func() { c.retire(c.request, r) })
	} else {
		c.retire(c.request, r)
	}
}

func (c *connection) refuse(err error) {
	c.server.log.Warn("refused a vfio-user message", zap.Uint16("command", c.request.command), zap.Error(err))
	errno := unix.EINVAL
	errors.As(err, &errno)
	c.answer(reply{errno: errno})
}

// conclude answers with an empty reply, or refuses.
func (c *connection) conclude(err error) {
	if err != nil {
		c.refuse(err)
	} else {
		c.answer(reply{})
	}
}

// version agrees on the client's major version, and a minor one no higher than the client's (vfio-user 0.9, VFIO_USER_VERSION).
func (c *connection) version(body []byte) {
	if major := le.Uint16(body); major != 0 {
		c.refuse(fmt.Errorf("protocol version %d: %w", major, unix.ENOTSUP))
		return
	}
	agreed := le.AppendUint16(le.AppendUint16(nil, 0), min(le.Uint16(body[2:]), highestMinorVersion))
	agreed = append(agreed, capabilities...)
	agree := func(phase uint32, doorbells Doorbells) {
		commit.Store32(&c.phase, phase)
		c.attach()
		c.server.log.Info("host attached", zap.String("doorbells", string(doorbells)))
		c.answer(reply{body: agreed})
	}

	// SPDK's client, which can only use a mapped page, is the one that sends no capabilities.
	choice := c.server.options.Doorbells
	switch {
	case c.phase != phaseAccepted:
		c.answer(reply{body: agreed})
	case choice == DoorbellsMapped || choice == DoorbellsAuto && len(body) == versionBytes:
		c.offload(func() error { return c.page.create(c.server.store) }, func(err error) {
			if err != nil {
				c.disconnect(err)
			} else {
				agree(phaseMapped, DoorbellsMapped)
			}
		})
	default:
		agree(phaseTrapped, DoorbellsTrapped)
	}
}

// dmaMap refuses an overlap with EEXIST (vfio-user 0.9, VFIO_USER_DMA_MAP).
func (c *connection) dmaMap(body []byte) {
	flags := le.Uint32(body[4:])
	mapping := npi.Mapping{
		Offset: le.Uint64(body[8:]), Address: le.Uint64(body[16:]), Size: le.Uint64(body[24:]),
		Readable: flags&dmaReadable != 0, Writable: flags&dmaWritable != 0,
		FD: -1,
	}
	switch fds := c.fds(); len(fds) {
	case 0:
	case 1:
		mapping.FD = fds[0]
	default:
		c.refuse(errors.New("a mapping has at most one descriptor"))
		return
	}
	c.waits++
	c.function.Map(mapping, func(err error) {
		c.conclude(err)
		c.resume()
	})
}

// dmaUnmap replies only once nothing uses the memory (vfio-user 0.9, VFIO_USER_DMA_UNMAP).
func (c *connection) dmaUnmap(body []byte) {
	flags, address, size := le.Uint32(body[4:]), le.Uint64(body[8:]), le.Uint64(body[16:])
	if flags == dmaUnmapAll && address == 0 && size == 0 {
		size = math.MaxUint64
	} else if flags != 0 {
		c.refuse(fmt.Errorf("unmap with flags %#x", flags))
		return
	}
	if err := c.function.Unmap(address, size); err != nil {
		c.refuse(err)
		return
	}
	c.answer(reply{body: body[:dmaUnmapBytes]})
}

func (c *connection) deviceInfo([]byte) {
	c.answer(reply{body: appendUint32s(c.replyBody(), deviceInfoBytes, deviceIsPCI|deviceCanReset, regionCount, irqCount)})
}

func (c *connection) regionInfo(body []byte) {
	room, index := le.Uint32(body), le.Uint32(body[8:])
	if room < regionInfoBytes || index >= regionCount {
		c.refuse(fmt.Errorf("no region %d, or no room for it in %d bytes", index, room))
		return
	}
	var flags, size, capOffset uint32
	switch index {
	case regionBAR0:
		flags, size = regionReadable|regionWritable, npi.BAR0Bytes
	case regionConfig:
		flags, size = regionReadable|regionWritable, npi.ConfigBytes
	}
	needed := uint32(regionInfoBytes)
	mappable := index == regionBAR0 && c.phase == phaseMapped
	if mappable {
		flags |= regionMappable
		needed += sparseCapBytes
		if room >= needed { // Otherwise the client asks again (vfio-user 0.9, VFIO_USER_DEVICE_GET_REGION_INFO).
			flags, capOffset = flags|regionHasCaps, regionInfoBytes
		}
	}
	info := appendUint32s(c.replyBody(), needed, flags, index, capOffset)
	info = le.AppendUint64(le.AppendUint64(info, uint64(size)), 0)
	if capOffset != 0 {
		const next, areas = 0, 1
		info = appendUint32s(info, sparseCapVersion<<16|sparseCapID, next, areas, 0)
		info = le.AppendUint64(le.AppendUint64(info, nvme.RegDoorbells), npi.DoorbellBytes)
	}
	c.answer(reply{body: info, withPage: mappable})
}

func parseAccess(body []byte) (offset uint64, region, count uint32) {
	return le.Uint64(body), le.Uint32(body[8:]), le.Uint32(body[12:])
}

// regionRead gives all ones for what does not exist, as PCI does. An error would hang cloud-hypervisor.
func (c *connection) regionRead(body []byte) {
	offset, region, count := parseAccess(body)
	if count > maxTransferBytes {
		c.refuse(fmt.Errorf("a read of %d bytes is longer than %d", count, maxTransferBytes))
		return
	}
	result := append(c.replyBody(), body[:accessBytes]...)[:accessBytes+count]
	switch data := result[accessBytes:]; region {
	case regionBAR0:
		c.function.ReadBAR0(offset, data)
	case regionConfig:
		c.function.ReadConfig(offset, data)
	default:
		for i := range data {
			data[i] = 0xff
		}
	}
	c.answer(reply{body: result})
}

func (c *connection) regionWrite(body []byte) {
	offset, region, count := parseAccess(body)
	data := body[accessBytes:]
	if uint64(count) != uint64(len(data)) {
		c.refuse(fmt.Errorf("a write of %d bytes carries %d", count, len(data)))
		return
	}
	switch region {
	case regionBAR0:
		c.function.WriteBAR0(offset, data)
	case regionConfig:
		c.function.WriteConfig(offset, data)
	}
	c.interrupts.updateINTx()
	c.answer(reply{body: body[:accessBytes]})
}

func (c *connection) reset([]byte) {
	c.function.Reset()
	c.answer(reply{})
}
