package restart

import (
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/test/internal/rig"
)

// TestKillsWhileQueuesMove verifies I/O while every busy queue changes pollers each few milliseconds.
func TestKillsWhileQueuesMove(t *testing.T) {
	metrics, target := rig.FreeAddress(t), rig.StartTarget(t, 4)
	s := &site{target: target, daemon: rig.StartDaemon(t, rig.Options{
		Pollers: 2, Supervised: true, Config: shortFence, Metrics: metrics, Shell: "export NPID_TEST_SHUFFLE=2ms",
	})}
	virtio := s.daemon.CreateVirtio(t, 0, rig.Volume(target.VolumeIDs[3], target.Address))
	loads := append(s.startHosts(t),
		rig.StartLoad(t, virtio.GetPath(), host.Options{}, workload.VerifyOptions{Seed: *seed, Queues: 3, Depth: 8, MaxIOBytes: 32 << 10}))
	moved := regexp.MustCompile(`npid_poller_queue_moves_total\{poller="1"\} \d\d`)
	for _, replace := range []func(testing.TB){s.daemon.Crash, s.daemon.Upgrade, s.daemon.Crash} {
		rig.Eventually(t, "ten queues to leave the second poller", func() bool {
			reply, err := http.Get("http://" + metrics + "/metrics")
			if err != nil {
				return false
			}
			defer reply.Body.Close()
			text, _ := io.ReadAll(reply.Body) // A part matches nothing.
			return moved.Match(text)
		})
		replace(t)
		for _, load := range loads {
			load.AwaitProgress(t)
		}
	}
	for _, load := range loads {
		load.Finish(t)
	}
}
