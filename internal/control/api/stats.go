package api

import (
	"context"
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/metrics"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (c *control) GetStats(_ context.Context, r *npidv1.GetStatsRequest) (*npidv1.GetStatsResponse, error) {
	id, err := optionalID(r.VolumeId)
	if err != nil {
		return nil, err
	}
	devices, err := c.model.MeasureSome(deviceName(r.Device), id)
	if err != nil {
		return nil, err
	}
	response := new(npidv1.GetStatsResponse)
	for _, d := range devices {
		for _, v := range d.Volumes {
			if id == uuid.Nil || v.ID == id.String() {
				response.Volumes = append(response.Volumes, volumeStats(d, v))
			}
		}
	}
	for i, p := range c.model.DataPath().Stats() {
		response.Pollers = append(response.Pollers, &npidv1.PollerStats{
			Index: uint32(i), Busy: durationpb.New(p.Busy), Turns: p.Turns, Sleeps: p.Sleeps, PoolWaits: p.Pool.Waits,
			PoolLimitBytes: uint64(p.Pool.LimitBytes), PoolUsedBytes: uint64(p.Pool.UsedBytes), PoolPeakBytes: uint64(p.Pool.PeakBytes),
		})
	}
	for bucket := range bdev.LatencyBuckets - 1 {
		response.LatencyBounds = append(response.LatencyBounds, durationpb.New(bdev.LatencyBound(bucket)))
	}
	response.Uptime = durationpb.New(c.model.Uptime())
	return response, nil
}

func volumeStats(d metrics.Device, v metrics.Volume) *npidv1.VolumeStats {
	var commands bdev.Stats
	if v.Commands != nil {
		commands = *v.Commands
	}
	other := commands[bdev.OperationWrite+1:]
	if v.Offloads != nil {
		other = append(other, v.Offloads[:]...)
	}
	return &npidv1.VolumeStats{
		VolumeId: v.ID, Device: d.Name,
		Read:  sumOperations(commands[bdev.OperationRead]),
		Write: sumOperations(commands[bdev.OperationWrite]),
		Other: sumOperations(other...),

		Throttled: v.Throttling.Delays, FencedWrites: v.Fabric.FencedWrites, DigestErrors: v.Fabric.DigestErrors,
		ThrottledTime: durationpb.New(v.Throttling.Delayed), InFlight: uint32(v.InFlight), OldestInFlight: durationpb.New(v.Oldest),
	}
}

func sumOperations(parts ...bdev.OperationStats) *npidv1.OperationStats {
	sum := &npidv1.OperationStats{LatencyCounts: make([]uint64, bdev.LatencyBuckets)}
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
