package datapath

import (
	"math"
	"os"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/npi"
)

// heapPercent is the Go heap's part of a memory limit. The rest is for the program's text, state blocks, zero-copy
// buffers and the kernel's socket buffers.
const heapPercent = 60

// respectMemoryLimit has the collector work harder near the cgroup's memory limit. It would otherwise let the heap
// grow to twice what is in use. GOMEMLIMIT overrides it.
func respectMemoryLimit(pollers config.Pollers, log *zap.Logger) {
	limit, err := memlimit.FromCgroup()
	if err != nil || limit > math.MaxInt64 || os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	pools := int64(pollers.PoolSize) * int64(pollers.Number())
	heap, fits := heapLimit(int64(limit), pools)
	if !fits {
		log.Warn("the buffer pools are too large for the memory limit; lower pollers.pool_size, or raise the limit",
			zap.Int64("pool_bytes", pools), zap.Uint64("limit_bytes", limit))
	}
	debug.SetMemoryLimit(heap)
}

// heapLimit leaves room beside the pools even if they do not fit. A soft limit below what is in use would only keep
// the collector running.
func heapLimit(limitBytes, poolBytes int64) (heapBytes int64, fits bool) {
	heapBytes = limitBytes / 100 * heapPercent
	return max(heapBytes, poolBytes+heapBytes/2), poolBytes <= heapBytes/2
}

// commandBudget gives fetched commands half of what the pools leave of Go's soft memory limit. Without a limit it
// returns nil, and every queue is fetched whole.
func commandBudget(pollers config.Pollers) *npi.Budget {
	heap := debug.SetMemoryLimit(-1)
	if heap == math.MaxInt64 {
		return nil
	}
	left := max(heap-int64(pollers.PoolSize)*int64(pollers.Number()), heap/4)
	return npi.NewBudget(int(left / 2 / npi.CommandBytes))
}
