package bdev

import (
	"math/bits"
	"time"
)

// Operation is what an IO does.
type Operation uint8

// The operations. Those up to OperationCompare, but for a flush, have data.
const (
	OperationRead Operation = iota
	OperationWrite
	OperationFlush
	OperationCompare
	OperationWriteZeroes
	OperationDeallocate
	operations
)

// requestOps are the requests that carry the operations out.
var requestOps = [operations]Op{OpRead, OpWrite, OpFlush, OpRead, OpWriteZeroes, OpDeallocate}

// Modifies reports whether the operation changes blocks.
func (op Operation) Modifies() bool { return op == OperationWrite || op >= OperationWriteZeroes }

func (op Operation) String() string {
	return [operations]string{"read", "write", "flush", "compare", "write_zeroes", "deallocate"}[op]
}

// LatencyBuckets is the size of a latency histogram. The last bucket has no upper bound.
const LatencyBuckets = 23

const firstLatencyBound = 8 * time.Microsecond

// LatencyBound is the time that IOs in a bucket took less than: 8 µs, doubling up to 17 s.
func LatencyBound(bucket int) time.Duration { return firstLatencyBound << bucket }

// Stats counts a disk's IOs, indexed by Operation.
type Stats [operations]OperationStats

// OperationStats counts completed IOs of one kind.
type OperationStats struct {
	Commands uint64 // including those that failed
	Errors   uint64
	Bytes    uint64        // of those that succeeded
	Time     time.Duration // the sum of the latencies, each from the fetch, measured between turns of the poller
	AtTarget time.Duration // the part of Time that was spent at a remote target; the rest was spent waiting here
	Latency  [LatencyBuckets]uint64
}

func (s *OperationStats) record(bytes uint64, latency, atTarget time.Duration, succeeded bool) {
	s.Commands++
	if succeeded {
		s.Bytes += bytes
	} else {
		s.Errors++
	}
	s.Time += latency
	s.AtTarget += min(atTarget, latency) // An IO may have several commands there at once.
	s.Latency[min(bits.Len64(uint64(latency/firstLatencyBound)), LatencyBuckets-1)]++
}

func addStats(sums, parts []OperationStats) {
	for op := range sums {
		sum, part := &sums[op], &parts[op]
		sum.Commands += part.Commands
		sum.Errors += part.Errors
		sum.Bytes += part.Bytes
		sum.Time += part.Time
		sum.AtTarget += part.AtTarget
		for bucket, count := range part.Latency {
			sum.Latency[bucket] += count
		}
	}
}

// Stats waits for the pollers, and returns the sum of their counters.
func (d *Disk) Stats() *Stats { return &d.Activity().Stats }
