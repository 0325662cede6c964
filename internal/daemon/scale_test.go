package daemon_test

import (
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// BenchmarkScale provisions devices of four encrypted volumes, one call at a
// time and by discovery, and then restarts the daemon.
func BenchmarkScale(b *testing.B) {
	const volumesEach = 4
	for _, devices := range []int{26, 256} {
		b.Run(fmt.Sprintf("devices=%d", devices), func(b *testing.B) {
			var provision, restore, online time.Duration
			var memory int
			for b.Loop() {
				r := daemontest.New(b, devices*volumesEach).Start()
				before, began := residentBytes(b), time.Now()
				for i := range devices {
					device := r.Create(daemontest.Function(uint32(i)), nil)
					for j := range volumesEach {
						_, err := r.Control.AttachVolume(b.Context(), &npidv1.AttachVolumeRequest{Device: device.Name, Volume: r.Volume(i*volumesEach + j)})
						must(b, err)
					}
				}
				provision += time.Since(began)
				memory += residentBytes(b) - before

				r.Stop()
				began = time.Now()
				r.Start()
				restore += time.Since(began)
				daemontest.Eventually(b, "every volume is online", func() bool {
					list, err := r.Control.ListVolumes(b.Context(), &npidv1.ListVolumesRequest{})
					must(b, err)
					return len(list.Volumes) == devices*volumesEach && !slices.ContainsFunc(list.Volumes, func(v *npidv1.Volume) bool {
						return v.State != npidv1.VolumeState_VOLUME_STATE_ONLINE
					})
				})
				online += time.Since(began)
				r.Stop()
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(provision.Seconds()/float64(b.N), "provision-s")
			b.ReportMetric(restore.Seconds()/float64(b.N), "restore-s")
			b.ReportMetric(online.Seconds()/float64(b.N), "online-s")
			b.ReportMetric(float64(memory)/float64(b.N)/(1<<20), "MiB")
		})
	}
}

// residentBytes includes the target, which shares the process.
func residentBytes(b *testing.B) int {
	debug.FreeOSMemory()
	statm, err := os.ReadFile("/proc/self/statm")
	must(b, err)
	var size, resident int
	_, err = fmt.Sscan(string(statm), &size, &resident)
	must(b, err)
	return resident * os.Getpagesize()
}
