package nvmf

import (
	"encoding/binary"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// The features whose value is data, and not a dword of the command.
const (
	timestampBytes    = 8 // (NVMe 1.4, 5.21.1.14)
	timestampMask     = 1<<48 - 1
	timestampFromHost = 1 << 49 // its origin
	hostBehaviorBytes = 512     // (NVMe 1.4, Host Behavior Support)
	cdfeOffset        = 4       // within that
)

// extraFeatures are the values that a host can set and release ebb7979 lacks. They are part of ControllerState.
type extraFeatures struct {
	timestampBase int64 // the Unix time, in milliseconds, at which the timestamp was zero
	timestampSet  uint32
	advancedRetry uint32 // ACRE
	keepAlive     uint32 // of a PCIe controller, where it has no effect
	copyFormats   uint32 // CDFE
}

// featureBytes is the length of a feature's data, or zero if it has none.
func (c *Controller) featureBytes(id uint8) int {
	switch {
	case c.subsystem.isDiscovery():
	case id == nvme.FeatureTimestamp:
		return timestampBytes
	case id == nvme.FeatureHostBehavior:
		return hostBehaviorBytes
	}
	return 0
}

// featureData returns the start of a feature's current value. Its default is all zeroes.
func (c *Controller) featureData(id uint8) []byte {
	extra := &c.state.extra
	if id == nvme.FeatureHostBehavior {
		return []byte{0: byte(extra.advancedRetry), cdfeOffset: byte(extra.copyFormats)}
	}
	value := uint64(time.Now().UnixMilli()-extra.timestampBase) & timestampMask
	if extra.timestampSet != 0 {
		value |= timestampFromHost
	}
	return binary.LittleEndian.AppendUint64(nil, value)
}

func (c *Controller) storeFeatureData(r *Request, id uint8) nvme.Status {
	data := make([]byte, c.featureBytes(id))
	status := r.mapData(len(data), false)
	if status == nvme.Success {
		status = bdev.StatusOf(r.Region.Read(data, 0))
	}
	switch extra := &c.state.extra; {
	case status != nvme.Success:
	case id == nvme.FeatureTimestamp:
		extra.timestampBase, extra.timestampSet = time.Now().UnixMilli()-int64(binary.LittleEndian.Uint64(data)&timestampMask), 1
	case data[0] > 1:
		return invalidField
	default:
		extra.advancedRetry, extra.copyFormats = uint32(data[0]), uint32(data[cdfeOffset])&optionalCopyFormats
	}
	return status
}
