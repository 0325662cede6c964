package restart

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// BenchmarkPause reports the longest wait of any host's command while the
// daemon is replaced: its median over the iterations, and its maximum.
func BenchmarkPause(b *testing.B) {
	for _, devices := range []int{1, 64} {
		b.Run(fmt.Sprint("restart/devices=", devices), func(b *testing.B) { measurePause(b, devices, true, (*rig.Daemon).Restart) })
		b.Run(fmt.Sprint("crash/devices=", devices), func(b *testing.B) { measurePause(b, devices, false, (*rig.Daemon).Crash) })
	}
}

// probe is a host that keeps one command going, and times it.
type probe struct {
	longest  atomic.Int64
	commands atomic.Int64
}

func (p *probe) run(ctx context.Context, disk *host.Disk, writes bool) error {
	block := make([]byte, 4096)
	for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		transfer := disk.ReadAt
		if writes && p.commands.Load()%2 == 0 {
			transfer = disk.WriteAt
		}
		start := time.Now()
		if err := transfer(context.WithoutCancel(ctx), block, 0); err != nil {
			return err
		}
		p.longest.Store(max(p.longest.Load(), int64(time.Since(start))))
		p.commands.Add(1)
	}
	return nil
}

func measurePause(b *testing.B, devices int, writes bool, replace func(*rig.Daemon, testing.TB)) {
	s := newSite(b, "", devices)
	probes := make([]probe, devices)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	for i := range probes {
		disk := rig.OpenDisk(b, s.addDrive(b, npidv1.Transport_TRANSPORT_VFIO_USER, 0))
		running.Go(func() {
			if err := probes[i].run(ctx, disk, writes); err != nil {
				b.Error(err)
			}
		})
	}
	// collect waits for every host to be served afresh, and returns the longest wait since the last call.
	collect := func() (longest time.Duration) {
		for i := range probes {
			goal := probes[i].commands.Load() + 2
			rig.Eventually(b, "a host to be served", func() bool { return probes[i].commands.Load() >= goal })
			longest = max(longest, time.Duration(probes[i].longest.Swap(0)))
		}
		return longest
	}

	collect()
	var pauses []time.Duration
	for b.Loop() {
		replace(s.daemon, b)
		pauses = append(pauses, collect())
	}
	slices.Sort(pauses)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(pauses[len(pauses)/2].Seconds()*1e3, "median-ms")
	b.ReportMetric(pauses[len(pauses)-1].Seconds()*1e3, "max-ms")
}
