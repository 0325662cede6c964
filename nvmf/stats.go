package nvmf

import (
	"time"

	"github.com/npid-project/npid/bdev"
)

// A namespace's statistics are its disk's.
type (
	// Operation is a kind of I/O command.
	Operation = bdev.Operation
	// Stats counts a namespace's commands since it was added, indexed by Operation.
	Stats = bdev.Stats
	// OperationStats counts completed commands of one kind.
	OperationStats = bdev.OperationStats
)

// The operations.
const (
	OperationRead        = bdev.OperationRead
	OperationWrite       = bdev.OperationWrite
	OperationFlush       = bdev.OperationFlush
	OperationCompare     = bdev.OperationCompare
	OperationWriteZeroes = bdev.OperationWriteZeroes
	OperationDeallocate  = bdev.OperationDeallocate
)

// LatencyBuckets is the size of a latency histogram. The last bucket has no upper bound.
const LatencyBuckets = bdev.LatencyBuckets

// LatencyBound is the time that commands in a bucket took less than.
func LatencyBound(bucket int) time.Duration { return bdev.LatencyBound(bucket) }

// Stats returns the statistics of every namespace, by NSID. No poller may call it.
func (s *Subsystem) Stats() map[uint32]*Stats {
	all := make(map[uint32]*Stats)
	for _, ns := range s.active() {
		all[ns.nsid] = ns.disk.Stats()
	}
	return all
}
