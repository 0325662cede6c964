//go:build !race

package workload_test

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/host/workload"
)

// It covers the controller too, for that runs in this process.
func TestPerfAllocatesNothingPerCommand(t *testing.T) {
	if testing.Short() {
		t.Skip("it needs thousands of commands")
	}
	for _, way := range hosttest.Ways {
		c := hosttest.Start(t, hosttest.Config{Way: way}).Open()
		ctx, cancel := context.WithCancel(t.Context())
		const warm, measured = 1000, 3000
		var first, last runtime.MemStats
		var start uint64
		_, err := workload.Perf(ctx, c, workload.PerfOptions{
			IOBytes: 512, WritePercent: 50, Depth: 4, ProgressInterval: 5 * time.Millisecond,
			Progress: func(p workload.Progress) {
				if start == 0 && p.IOs > warm {
					runtime.ReadMemStats(&first)
					start = p.IOs
				} else if start != 0 && p.IOs > start+measured && ctx.Err() == nil {
					runtime.ReadMemStats(&last)
					cancel()
				}
			},
		})
		cancel()
		hosttest.Must(t, err)
		if mallocs := last.Mallocs - first.Mallocs; mallocs > measured/10 {
			t.Errorf("%s: %d allocations in %d commands", way.Name, mallocs, measured)
		}
	}
}
