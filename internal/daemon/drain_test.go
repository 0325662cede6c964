package daemon_test

import (
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestRestartDoesNotWaitForADeadTarget(t *testing.T) {
	r, doomed := daemontest.New(t, 1), daemontest.New(t, 1)
	r.Options.Store, r.Config.Volumes.IOTimeout = handover.NewMemory(), time.Hour
	r.Config.Fabric.Defaults.FenceTime = time.Hour
	healthy, err := r.Host(r.Start().Create(daemontest.Function(0), r.Volume(0))).OpenDisk(t.Context(), 0)
	must(t, err)
	troubled, err := r.Host(r.Create(daemontest.Function(1), doomed.Volume(0))).OpenDisk(t.Context(), 0)
	must(t, err)
	describe := func() *npidv1.Volume {
		list, err := r.Control.ListVolumes(t.Context(), &npidv1.ListVolumesRequest{Device: "pf1vf0"})
		must(t, err)
		return list.Volumes[0]
	}
	must(t, doomed.Target.Close())
	daemontest.Eventually(t, "the volume is offline", func() bool { return describe().State == npidv1.VolumeState_VOLUME_STATE_OFFLINE })
	var writing sync.WaitGroup
	writing.Go(func() { _ = troubled.WriteAt(t.Context(), make([]byte, 4096), 0) })
	t.Cleanup(writing.Wait) // before the host is closed
	awaitMetric := func(line string) {
		daemontest.Eventually(t, line, func() bool {
			_, text := get(t, r, "/metrics")
			return strings.Contains(text, line)
		})
	}
	awaitMetric(`npid_device_commands_in_flight{device="pf1vf0"} 1`)

	start := time.Now()
	if r.Restart(); time.Since(start) >= r.Config.DrainTimeout {
		t.Error("the restart waited for drain_timeout")
	}
	must(t, healthy.WriteAt(t.Context(), make([]byte, 4096), 0))
	awaitMetric(`npid_device_replayed_commands_total{device="pf1vf0"} 1`)
	if fences := describe().Fences; fences != 0 {
		t.Errorf("a write that was never sent left %d fences", fences)
	}
}
