package sma

import (
	"context"
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/npid-project/npid/internal/control/metrics"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Measure reads the counters of every device and volume.
func (m *Model) Measure() []metrics.Device { return m.measure(m.allDevices()) }

func (m *Model) measure(devices []*device) (all []metrics.Device) {
	seen := map[uuid.UUID]bool{} // A volume may move to a later device meanwhile.
	for _, d := range devices {
		message, host := m.inspectDevice(d)
		measured := metrics.Device{Name: d.name, State: stateName(message.State), Host: host, Throttling: d.limiter.Stats()}
		volumes := m.volumesOf(d)
		namespaces := d.subsystem.Stats()
		for _, v := range volumes {
			if seen[v.id] {
				continue
			}
			seen[v.id] = true
			message, fabric := m.inspectVolume(v)
			measured.Volumes = append(measured.Volumes, metrics.Volume{
				ID: v.id.String(), State: stateName(message.State), Bytes: message.Blocks * uint64(message.BlockBytes),
				Commands: namespaces[v.nsid], Fabric: fabric, Throttling: v.limiter.Stats(),
			})
		}
		all = append(all, measured)
	}
	return all
}

func (c *control) GetStats(_ context.Context, r *npidv1.GetStatsRequest) (*npidv1.GetStatsResponse, error) {
	m := c.model
	devices, err := c.selectDevices(r.Device)
	if err != nil {
		return nil, err
	}
	id, err := optionalID(r.VolumeId)
	if err != nil {
		return nil, err
	}
	if id != uuid.Nil {
		v, err := m.findVolume(id)
		if err != nil {
			return nil, err
		}
		if r.Device == "" {
			devices = []*device{v.device}
		}
	}

	response := new(npidv1.GetStatsResponse)
	for _, d := range m.measure(devices) {
		for _, v := range d.Volumes {
			if id == uuid.Nil || v.ID == id.String() {
				response.Volumes = append(response.Volumes, volumeStats(d, v))
			}
		}
	}
	for i, p := range m.parts.DataPath.Stats() {
		response.Pollers = append(response.Pollers, &npidv1.PollerStats{
			Index: uint32(i), Busy: durationpb.New(p.Busy), Turns: p.Turns, Sleeps: p.Sleeps, PoolWaits: p.Pool.Waits,
			PoolLimitBytes: uint64(p.Pool.LimitBytes), PoolUsedBytes: uint64(p.Pool.UsedBytes), PoolPeakBytes: uint64(p.Pool.PeakBytes),
		})
	}
	for bucket := range nvmf.LatencyBuckets - 1 {
		response.LatencyBounds = append(response.LatencyBounds, durationpb.New(nvmf.LatencyBound(bucket)))
	}
	response.Uptime = durationpb.New(time.Since(m.started))
	return response, nil
}

func volumeStats(d metrics.Device, v metrics.Volume) *npidv1.VolumeStats {
	var commands nvmf.Stats
	if v.Commands != nil {
		commands = *v.Commands
	}
	return &npidv1.VolumeStats{
		VolumeId: v.ID, Device: d.Name,
		Read:  sumOperations(commands[nvmf.OperationRead]),
		Write: sumOperations(commands[nvmf.OperationWrite]),
		Other: sumOperations(commands[nvmf.OperationWrite+1:]...),

		Throttled: v.Throttling.Delays, FencedWrites: v.Fabric.FencedWrites, DigestErrors: v.Fabric.DigestErrors,
	}
}

func sumOperations(parts ...nvmf.OperationStats) *npidv1.OperationStats {
	sum := &npidv1.OperationStats{LatencyCounts: make([]uint64, nvmf.LatencyBuckets)}
	var latency time.Duration
	for _, part := range parts {
		sum.Operations += part.Commands
		sum.Bytes += part.Bytes
		sum.Errors += part.Errors
		latency += part.Time
		for bucket, count := range part.Latency {
			sum.LatencyCounts[bucket] += count
		}
	}
	sum.Latency = durationpb.New(latency)
	return sum
}
