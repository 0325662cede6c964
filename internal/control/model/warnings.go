package model

import (
	"fmt"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/npi"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	linuxTimeoutSeconds = 30 // the default of nvme_core.io_timeout
	linuxLeastRequests  = 4  // the lowest nr_requests
	linuxRetries        = 5  // the default of nvme_core.max_retries

	defaultMaxOutage = 10 * time.Minute
	longestMaxOutage = 6 * time.Hour // CRDT holds no more than 6,553 s.
)

func maxOutage(spec *npidv1.PcieSpec) time.Duration {
	if spec.MaxOutageSeconds == nil {
		return defaultMaxOutage
	}
	return time.Duration(spec.GetMaxOutageSeconds()) * time.Second
}

// retryTime is the part of the device's longest outage that the host's tries do not take up themselves.
func retryTime(spec *npidv1.PcieSpec, ioTimeout time.Duration) time.Duration {
	return max(maxOutage(spec)-linuxRetries*ioTimeout, 0)
}

// DeviceWarnings says which of a device's settings may trouble its host.
func DeviceWarnings(spec *npidv1.DeviceSpec) []string {
	if spec.GetPcie().GetMaxQueues() == 1 {
		return []string{"UEFI firmware makes two queue pairs, and finds no disk with max_queues 1; to boot from this device, create it with 2 or more"}
	}
	return nil
}

// LimitWarnings says whether the limits of a volume, or with no id of a device, are too low for a host's full queues.
func (m *Model) LimitWarnings(deviceName string, id uuid.UUID, limits *npidv1.Limits) []string {
	d, err := m.findDevice(deviceName)
	if v, absent := m.findVolume(id); absent == nil {
		d, err = v.device, nil
	}
	if err != nil || d.kind != &pcieKind {
		return nil
	}
	return limitWarnings(limits, max(d.status().Queues, 1))
}

func limitWarnings(limits *npidv1.Limits, queues int) []string {
	var slowest float64 // seconds for one command of the largest size
	for unit, rates := range map[float64][]uint64{
		1:                     {limits.GetReadIops(), limits.GetWriteIops(), limits.GetTotalIops()},
		bdev.MaxTransferBytes: {limits.GetReadBytesPerSecond(), limits.GetWriteBytesPerSecond(), limits.GetTotalBytesPerSecond()},
	} {
		for _, rate := range rates {
			if rate != 0 {
				slowest = max(slowest, unit/float64(rate))
			}
		}
	}
	eachEntry := slowest * float64(queues)
	backlog := eachEntry * npi.MaxQueueEntries
	if backlog <= linuxTimeoutSeconds {
		return nil
	}
	advice := fmt.Sprintf("boot it with nvme_core.io_timeout=%.0f", 2*backlog)
	if requests := int(linuxTimeoutSeconds / 2 / eachEntry); requests >= linuxLeastRequests {
		advice = fmt.Sprintf("write %d to its /sys/block/DISK/queue/nr_requests, or %s", requests, advice)
	}
	return []string{fmt.Sprintf("at this limit a host's full queues take %.0f s, and Linux aborts a command after %d s; raise the limit, or in the guest %s",
		backlog, linuxTimeoutSeconds, advice)}
}

func (m *Model) logWarnings(warnings []string, about zap.Field) {
	for _, warning := range warnings {
		m.parts.Log.Warn(warning, about)
	}
}
