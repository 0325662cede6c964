package npictl

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// rates is what happened between two readings of the counters.
type rates struct {
	Interval time.Duration `json:"interval_ns"`
	Volumes  []volumeRates `json:"volumes"`
	Pollers  []pollerRates `json:"pollers"`
}

type volumeRates struct {
	ID        string         `json:"volume_id"`
	Device    string         `json:"device"`
	Read      operationRates `json:"read"`
	Write     operationRates `json:"write"`
	Errors    uint64         `json:"errors"`
	Throttled uint64         `json:"throttled"`
	InFlight  uint32         `json:"in_flight"`
	Oldest    time.Duration  `json:"oldest_ns"`
}

type operationRates struct {
	IOPS           float64       `json:"iops"`
	BytesPerSecond float64       `json:"bytes_per_second"`
	MeanLatency    time.Duration `json:"mean_latency_ns"`
	// P99Latency is the upper bound of a histogram's bucket, or the last bound for what lies beyond it.
	P99Latency time.Duration `json:"p99_latency_ns"`
}

type pollerRates struct {
	Index         uint32  `json:"index"`
	Busy          float64 `json:"busy"` // from 0 to 1
	PoolUsedBytes uint64  `json:"pool_used_bytes"`
	PoolWaits     uint64  `json:"pool_waits"`
}

// growth takes a counter that fell to have started again from zero.
func growth[N uint64 | time.Duration](before, after N) N {
	if after < before {
		return after
	}
	return after - before
}

// stallTime is the age from which a command in flight makes its volume stand out.
const stallTime = time.Second

// ratesBetween lists stalled volumes first, and then the busiest.
func ratesBetween(before, after *npidv1.GetStatsResponse) rates {
	if after.GetUptime().AsDuration() < before.GetUptime().AsDuration() {
		before = nil // the daemon restarted
	}
	r := rates{Interval: max(after.GetUptime().AsDuration()-before.GetUptime().AsDuration(), 1), Volumes: []volumeRates{}}
	earlier := map[string]*npidv1.VolumeStats{}
	for _, v := range before.GetVolumes() {
		earlier[v.GetVolumeId()] = v
	}
	for _, v := range after.GetVolumes() {
		old := earlier[v.GetVolumeId()]
		r.Volumes = append(r.Volumes, volumeRates{
			ID: v.GetVolumeId(), Device: v.GetDevice(),
			Read:      r.operation(old.GetRead(), v.GetRead(), after.GetLatencyBounds()),
			Write:     r.operation(old.GetWrite(), v.GetWrite(), after.GetLatencyBounds()),
			Errors:    growth(errorCount(old), errorCount(v)),
			Throttled: growth(old.GetThrottled(), v.GetThrottled()),
			InFlight:  v.GetInFlight(), Oldest: v.GetOldestInFlight().AsDuration(),
		})
	}
	slices.SortStableFunc(r.Volumes, func(a, b volumeRates) int {
		return cmp.Or(cmp.Compare(b.Oldest/stallTime, a.Oldest/stallTime), cmp.Compare(b.Read.IOPS+b.Write.IOPS, a.Read.IOPS+a.Write.IOPS))
	})
	for i, p := range after.GetPollers() {
		old := at(before.GetPollers(), i)
		busy := growth(old.GetBusy().AsDuration(), p.GetBusy().AsDuration())
		r.Pollers = append(r.Pollers, pollerRates{
			Index: p.GetIndex(), Busy: min(busy.Seconds()/r.Interval.Seconds(), 1),
			PoolUsedBytes: p.GetPoolUsedBytes(), PoolWaits: growth(old.GetPoolWaits(), p.GetPoolWaits()),
		})
	}
	return r
}

func at[T any](items []T, i int) (item T) {
	if i < len(items) {
		item = items[i]
	}
	return item
}

func errorCount(v *npidv1.VolumeStats) uint64 {
	return v.GetRead().GetErrors() + v.GetWrite().GetErrors() + v.GetOther().GetErrors()
}

func (r rates) operation(before, after *npidv1.OperationStats, bounds []*durationpb.Duration) operationRates {
	if after.GetOperations() < before.GetOperations() {
		before = nil // the volume was attached again
	}
	operations := after.GetOperations() - before.GetOperations()
	if operations == 0 {
		return operationRates{}
	}
	o := operationRates{
		IOPS:           float64(operations) / r.Interval.Seconds(),
		BytesPerSecond: float64(growth(before.GetBytes(), after.GetBytes())) / r.Interval.Seconds(),
		MeanLatency:    growth(before.GetLatency().AsDuration(), after.GetLatency().AsDuration()) / time.Duration(operations),
	}
	var seen uint64
	for i := 0; i < len(bounds) && seen*100 < operations*99; i++ {
		seen += growth(at(before.GetLatencyCounts(), i), at(after.GetLatencyCounts(), i))
		o.P99Latency = bounds[i].AsDuration()
	}
	return o
}
