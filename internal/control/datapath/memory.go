package datapath

import (
	"math"
	"os"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/config"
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
