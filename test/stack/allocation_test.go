//go:build !race

package stack

import (
	"runtime"
	"strings"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

// pollerAllocations counts what the pollers have allocated, the target's among them. The host and keep-alives run elsewhere.
func pollerAllocations() (count int64) {
	runtime.GC() // The profile is up to two collections old.
	runtime.GC()
	n, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, n+100)
	n, _ = runtime.MemProfile(records, true)
	for _, record := range records[:n] {
		for _, pc := range record.Stack() {
			if strings.Contains(runtime.FuncForPC(pc).Name(), "/poller.") {
				count += record.AllocObjects
				break
			}
		}
	}
	return count
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	s := newStack(t, accel.Inline())
	measure := func() int64 {
		before := pollerAllocations()
		for range 25 {
			for _, size := range sizes {
				s.transfer(t, nvme.OpWrite, size)
				s.transfer(t, nvme.OpRead, size)
			}
		}
		return pollerAllocations() - before
	}
	if measure() == 0 {
		t.Fatal("the first I/O's buffers were not counted")
	}
	// Lists grow to their final size at first, and a keep-alive may fall in a round.
	var counts []int64
	for range 5 {
		if counts = append(counts, measure()); counts[len(counts)-1] == 0 {
			return
		}
	}
	t.Errorf("rounds of 100 I/Os allocated %v times", counts)
}
