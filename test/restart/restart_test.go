package restart

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

var (
	kills    = flag.Int("kills", 25, "how often TestKills kills the daemon")
	restarts = flag.Int("restarts", 10, "how often TestRestarts restarts the daemon")
	seed     = flag.Uint64("seed", 1, "chooses the instants and the I/O")
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

// The target is on loopback and executes what it reads at once, so its fence can be short.
const shortFence = "fabric: {defaults: {fence_time: 50ms}}"

type site struct {
	daemon *rig.Daemon
	target *rig.Target
	drives int
}

func newSite(t testing.TB, config string, volumes int) *site {
	t.Helper()
	target := rig.StartTarget(t, volumes)
	return &site{target: target, daemon: rig.StartDaemon(t, rig.Options{Pollers: 2, Supervised: true, Config: config})}
}

// addDrive returns the path of a new function with a volume of its own.
func (s *site) addDrive(t testing.TB, transport npidv1.Transport, doorbells npidv1.Doorbells) string {
	t.Helper()
	function := rig.Function(s.drives)
	function.Transport, function.Doorbells = transport, doorbells
	device := s.daemon.CreateDevice(t, function)
	s.daemon.Attach(t, device, rig.Volume(s.target.VolumeIDs[s.drives], s.target.Address))
	s.drives++
	return device.GetPath()
}

// startHosts puts a host at depth 64 on each way in.
func (s *site) startHosts(t *testing.T) []*rig.Load {
	t.Helper()
	options := workload.VerifyOptions{Seed: *seed, Queues: 3, Depth: 64, MaxIOBytes: 32 << 10}
	return []*rig.Load{
		rig.StartLoad(t, s.addDrive(t, npidv1.Transport_TRANSPORT_VFIO_USER, 0), host.Options{}, options),
		rig.StartLoad(t, s.addDrive(t, npidv1.Transport_TRANSPORT_VFIO_USER, 0), host.Options{Doorbells: host.DoorbellsTrapped}, options),
		rig.StartLoad(t, s.addDrive(t, npidv1.Transport_TRANSPORT_WINDOW, 0), host.Options{}, options),
	}
}

// startChurn has a host come and go without a pause, so that the daemon also
// dies while it maps memory, enables a controller and makes queues.
func startChurn(t *testing.T, path string) (stop func() (visits int)) {
	t.Helper()
	var stopping atomic.Bool
	visits, ended := 0, make(chan error, 1)
	verifier := workload.NewVerifier(workload.VerifyOptions{Seed: *seed, Queues: 4, Depth: 2, Commands: 4, Range: workload.Range{Length: 1 << 20}})
	visit := func() error {
		ctx, cancel := context.WithTimeout(context.Background(), rig.Patience)
		defer cancel()
		controller, err := host.Open(ctx, path, host.Options{})
		if err != nil && strings.Contains(err.Error(), "one host at a time") {
			// A crash just after accept loses a client that has had no reply. Twice in a row is something else.
			controller, err = host.Open(ctx, path, host.Options{})
		}
		if err != nil {
			return err
		}
		if err := verifier.Run(ctx, controller); err != nil {
			controller.Abandon()
			return err
		}
		return controller.Close(ctx)
	}
	go func() {
		var err error
		for ; err == nil && !stopping.Load(); visits++ {
			err = visit()
		}
		ended <- err
	}()
	t.Cleanup(func() { stopping.Store(true) })
	return func() int {
		t.Helper()
		stopping.Store(true)
		if err := <-ended; err != nil {
			t.Fatalf("visit %d of a host to %s: %v", visits, path, err)
		}
		return visits
	}
}

func TestKills(t *testing.T) {
	s := newSite(t, shortFence, 7)
	loads, stopCopier := s.startHosts(t), s.startCopier(t)
	churns := []func() int{
		startChurn(t, s.addDrive(t, npidv1.Transport_TRANSPORT_VFIO_USER, 0)),
		startChurn(t, s.addDrive(t, npidv1.Transport_TRANSPORT_WINDOW, 0)),
	}
	random := rand.New(rand.NewPCG(*seed, 0))
	for range *kills {
		if random.IntN(4) > 0 { // Otherwise the successor dies while it adopts or replays.
			for _, load := range loads {
				load.AwaitProgress(t)
			}
		}
		time.Sleep(time.Duration(random.Int64N(int64(80 * time.Millisecond))))
		s.daemon.Kill(t)
	}
	t.Logf("a host copied %d times", stopCopier())
	for _, stop := range churns {
		t.Logf("a host came and went %d times", stop())
	}
	for _, load := range loads {
		load.AwaitProgress(t)
		t.Logf("%+v", load.Finish(t))
	}
}

func TestRestarts(t *testing.T) {
	s := newSite(t, "", 5)
	loads, stopCopier := s.startHosts(t), s.startCopier(t)
	restart := func() {
		s.daemon.Restart(t)
		for _, load := range loads {
			load.AwaitProgress(t)
		}
	}
	s.daemon.Upgrade(t)
	restart()
	kept := descriptors(t, s.daemon.PID())
	for range *restarts {
		restart()
	}
	rig.Eventually(t, fmt.Sprint("no more than ", kept, " stored descriptors"), func() bool { return descriptors(t, s.daemon.PID()) <= kept })
	t.Logf("a host copied %d times", stopCopier())
	for _, load := range loads {
		t.Logf("%+v", load.Finish(t))
	}
}

func descriptors(t *testing.T, pid int) int {
	t.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	if err != nil {
		t.Fatal(err)
	}
	return len(entries)
}
