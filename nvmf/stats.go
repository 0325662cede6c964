package nvmf

import (
	"math/bits"
	"time"
)

// Operation is a kind of I/O command.
type Operation uint8

// The operations.
const (
	OperationRead Operation = iota
	OperationWrite
	OperationFlush
	OperationCompare
	OperationWriteZeroes
	OperationDeallocate
	operations
)

func (op Operation) String() string {
	return [operations]string{"read", "write", "flush", "compare", "write_zeroes", "deallocate"}[op]
}

// LatencyBuckets is the size of a latency histogram. The last bucket has no upper bound.
const LatencyBuckets = 23

const firstLatencyBound = 8 * time.Microsecond

// LatencyBound is the time that commands in a bucket took less than: 8 µs, doubling up to 17 s.
func LatencyBound(bucket int) time.Duration { return firstLatencyBound << bucket }

// Stats counts a namespace's commands since it was added, indexed by Operation.
type Stats [operations]OperationStats

// OperationStats counts completed commands of one kind.
type OperationStats struct {
	Commands uint64 // including those that failed
	Errors   uint64
	Bytes    uint64        // of those that succeeded
	Time     time.Duration // the sum of the latencies, each measured between turns of the poller
	Latency  [LatencyBuckets]uint64
}

func (s *OperationStats) record(bytes uint64, latency time.Duration, succeeded bool) {
	s.Commands++
	if succeeded {
		s.Bytes += bytes
	} else {
		s.Errors++
	}
	s.Time += latency
	s.Latency[min(bits.Len64(uint64(latency/firstLatencyBound)), LatencyBuckets-1)]++
}

func (s *Stats) add(other *Stats) {
	for op := range s {
		sum, part := &s[op], &other[op]
		sum.Commands += part.Commands
		sum.Errors += part.Errors
		sum.Bytes += part.Bytes
		sum.Time += part.Time
		for bucket, count := range part.Latency {
			sum.Latency[bucket] += count
		}
	}
}

// Stats returns the statistics of every namespace, by NSID. No poller may call it.
func (s *Subsystem) Stats() map[uint32]*Stats {
	s.changing.Lock() // A removal under way would make counters fall.
	defer s.changing.Unlock()
	all := make(map[uint32]*Stats)
	for _, ns := range s.active() {
		all[ns.nsid] = new(Stats)
	}
	for _, g := range s.allGroups() {
		g.poller.Call(func() {
			for nsid, sum := range all {
				if ch := g.channels[nsid-1]; ch != nil {
					sum.add(&ch.stats)
				}
			}
		})
	}
	return all
}
