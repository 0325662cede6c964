//go:build !race

// The race detector makes the buffers of system calls escape.

package remote

import (
	"runtime"
	"testing"

	"github.com/npid-project/npid/bdev"
)

func TestIOAllocatesNothing(t *testing.T) {
	config := targetConfig(1, "127.0.0.1:0", "127.0.0.1:0")
	remote := startTarget(t, config)
	v, err := startFabric(t, Config{}, patient).Attach(t.Context(), Spec{
		ID: volumeID(1), HostNQN: hostNQN, Discovery: []Endpoint{{Address: remote.Address()}}, Policy: RoundRobin,
	})
	must(t, err)
	eventually(t, "both paths", func() bool { return len(*v.routes.Load()) == 2 })
	c, data := newClient(v, 0), make([]byte, 64<<10)
	mallocs := func(rounds int) uint64 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range rounds {
			must(t, c.do(bdev.OpWrite, 0, data[:4096]))
			must(t, c.do(bdev.OpWrite, 0, data))
			must(t, c.do(bdev.OpRead, 0, data))
			must(t, c.do(bdev.OpDeallocate, 0, data))
			must(t, c.do(bdev.OpFlush, 0, nil))
		}
		runtime.ReadMemStats(&after)
		return after.Mallocs - before.Mallocs
	}
	// The count is of the whole process, so pools that are still growing, and timers, can spoil an attempt.
	var count uint64
	for range 10 {
		if count = mallocs(20); count == 0 {
			return
		}
	}
	t.Errorf("100 requests made %d allocations", count)
}
