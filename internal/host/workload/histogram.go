package workload

import (
	"math"
	"math/bits"
	"time"
)

// Each power of two has 2^precisionBits buckets, so a percentile is within 1%.
const precisionBits = 6

// histogram counts latencies.
type histogram struct {
	buckets  [(64 - precisionBits) << precisionBits]uint64
	count    uint64
	sum, max time.Duration
}

func (h *histogram) add(latency time.Duration) {
	shift := max(bits.Len64(uint64(latency))-precisionBits-1, 0)
	h.buckets[shift<<precisionBits+int(latency>>shift)]++
	h.count++
	h.sum += latency
	h.max = max(h.max, latency)
}

func (h *histogram) merge(other *histogram) {
	for i, n := range other.buckets {
		h.buckets[i] += n
	}
	h.count += other.count
	h.sum += other.sum
	h.max = max(h.max, other.max)
}

// quantile returns the middle of the bucket that holds the given share of the samples.
func (h *histogram) quantile(share float64) time.Duration {
	rank := uint64(math.Ceil(share * float64(h.count)))
	var seen uint64
	for i, n := range h.buckets {
		if seen += n; seen >= rank {
			shift := max(i>>precisionBits-1, 0)
			lowest := time.Duration(i-shift<<precisionBits) << shift
			return min(lowest+1<<shift/2, h.max)
		}
	}
	return h.max
}

// Latency summarises the times from submission to completion.
type Latency struct {
	Mean  time.Duration `json:"mean_ns"`
	P50   time.Duration `json:"p50_ns"`
	P90   time.Duration `json:"p90_ns"`
	P99   time.Duration `json:"p99_ns"`
	P999  time.Duration `json:"p99_9_ns"`
	P9999 time.Duration `json:"p99_99_ns"`
	Max   time.Duration `json:"max_ns"`
}

func (h *histogram) summary() Latency {
	return Latency{
		Mean: h.sum / time.Duration(max(h.count, 1)), Max: h.max,
		P50: h.quantile(0.5), P90: h.quantile(0.9), P99: h.quantile(0.99), P999: h.quantile(0.999), P9999: h.quantile(0.9999),
	}
}
