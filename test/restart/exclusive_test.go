package restart

import (
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/test/internal/rig"
)

func TestAnExclusiveVolumeStopsOldWrites(t *testing.T) {
	remote := rig.StartTarget(t, 1)
	rig.CheckExclusive(t, remote.Address, target.DefaultNQN, remote.VolumeIDs[0])
}

// BenchmarkExclusiveFailover reports how long a write in flight takes from the cut of its path, or from the
// SIGKILL of its daemon. The second includes the start of the next process.
func BenchmarkExclusiveFailover(b *testing.B) {
	for _, fault := range []string{"cut", "crash"} {
		b.Run(fault, func(b *testing.B) {
			remote := rig.StartTarget(b, 1)
			card := rig.StartCard(b, remote.Address, target.DefaultNQN, remote.VolumeIDs[0])
			card.Open(b)
			var waits []time.Duration
			for b.Loop() {
				time.Sleep(1100 * time.Millisecond) // Faults in quick succession earn a back-off.
				relay, written := card.StrandWrite(b, 'o')
				start := time.Now()
				if fault == "cut" {
					relay.Cut()
				} else {
					card.Kill(b)
				}
				if err := <-written; err != nil {
					b.Fatal(err)
				}
				waits = append(waits, time.Since(start))
				relay.Deliver()
			}
			slices.Sort(waits)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(waits[len(waits)/2].Seconds()*1000, "median-ms")
			b.ReportMetric(waits[len(waits)-1].Seconds()*1000, "max-ms")
		})
	}
}
