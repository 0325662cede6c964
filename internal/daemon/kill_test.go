package daemon_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// childVariable makes the test binary a daemon, with the configuration file that it names.
const childVariable = "NPID_TEST_DAEMON"

func TestMain(m *testing.M) {
	path := os.Getenv(childVariable)
	if path == "" {
		os.Exit(m.Run())
	}
	c, err := config.Load(path)
	if err == nil {
		err = daemon.Run(context.Background(), func() (*config.Config, error) { return c, nil }, daemon.OpenLogs())
	}
	fmt.Fprintln(os.Stderr, err)
	os.Exit(1)
}

// spawn runs r's daemon as a process, until kill.
func spawn(t *testing.T, r *daemontest.Rig) (pid int, kill func()) {
	t.Helper()
	if testing.Short() {
		t.Skip("runs a second process")
	}
	dir := filepath.Dir(r.Config.RunDir)
	path, notify := filepath.Join(dir, "npid.yaml"), filepath.Join(dir, "notify")
	must(t, os.WriteFile(path, []byte(`{state_dir: state, run_dir: run, metrics: {listen: off}, log: {level: error},
volumes: {attach_timeout: 1m}, fabric: {defaults: {fence_time: 1h, admin_timeout: 1m, keep_alive_timeout: 1m}}}`), 0o600))
	manager, err := net.ListenPacket("unixgram", notify)
	must(t, err)
	defer os.Remove(notify)
	defer manager.Close()

	var log bytes.Buffer
	child := exec.Command(os.Args[0])
	child.Env, child.Stderr = append(os.Environ(), childVariable+"="+path, "NOTIFY_SOCKET="+notify), &log
	must(t, child.Start())
	ended := make(chan struct{})
	go func() {
		_ = child.Wait()
		manager.Close()
		close(ended)
	}()
	conn, err := grpc.NewClient(r.Config.GRPCAddresses()[0], grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	r.Control = npidv1.NewControlServiceClient(conn)
	kill = sync.OnceFunc(func() {
		_ = child.Process.Kill()
		<-ended
		conn.Close()
		if log.Len() > 0 {
			t.Errorf("the daemon said:\n%s", &log)
		}
	})
	t.Cleanup(kill)

	message := make([]byte, 64)
	if n, _, err := manager.ReadFrom(message); string(message[:n]) != "READY=1" {
		t.Fatalf("the daemon did not become ready: %v", err)
	}
	return child.Process.Pid, kill
}

// tenant is one device and one volume, which a single caller changes.
type tenant struct {
	index int
	// A call that got no answer may have happened or not.
	acknowledged, attempted holdings
	serial                  string
}

type holdings struct {
	device, volume bool
	limit          uint64
}

// step makes one random change.
func (n *tenant) step(ctx context.Context, r *daemontest.Rig, random *rand.Rand) (err error) {
	now, name, volume := n.acknowledged, fmt.Sprintf("pf%dvf0", n.index), r.Volume(n.index)
	switch either := random.IntN(2) == 0; {
	case !now.device:
		if n.attempted, n.serial = (holdings{device: true, volume: either}), ""; !either {
			volume = nil
		}
		var response *npidv1.CreateDeviceResponse
		response, err = r.Control.CreateDevice(ctx, &npidv1.CreateDeviceRequest{Spec: daemontest.Function(uint32(n.index)), Volume: volume})
		n.serial = response.GetDevice().GetSerial()
	case !now.volume && either:
		n.attempted = holdings{}
		_, err = r.Control.DeleteDevice(ctx, &npidv1.DeleteDeviceRequest{Device: name})
	case !now.volume:
		n.attempted = holdings{device: true, volume: true}
		_, err = r.Control.AttachVolume(ctx, &npidv1.AttachVolumeRequest{Device: name, Volume: volume})
	case either:
		n.attempted = holdings{device: true}
		_, err = r.Control.DetachVolume(ctx, &npidv1.DetachVolumeRequest{VolumeId: volume.Id})
	default:
		n.attempted = holdings{true, true, now.limit + 1}
		_, err = r.Control.SetLimits(ctx, &npidv1.SetLimitsRequest{VolumeId: volume.Id, Limits: &npidv1.Limits{TotalIops: new(now.limit + 1)}})
	}
	if err == nil {
		n.acknowledged = n.attempted
	}
	return err
}

func (n *tenant) check(t *testing.T, r *daemontest.Rig) {
	t.Helper()
	var volume *npidv1.GetVolumeResponse
	daemontest.Eventually(t, "a detach that was cut short is finished", func() bool {
		volume, _ = r.Control.GetVolume(t.Context(), &npidv1.GetVolumeRequest{VolumeId: r.IDs[n.index].String()})
		return volume.GetVolume().GetState() != npidv1.VolumeState_VOLUME_STATE_DETACHING
	})
	device, _ := r.Control.GetDevice(t.Context(), &npidv1.GetDeviceRequest{Device: fmt.Sprintf("pf%dvf0", n.index)})
	found := holdings{device != nil, volume != nil, volume.GetVolume().GetLimits().GetTotalIops()}
	if found != n.acknowledged && found != n.attempted {
		t.Fatalf("found %+v for %+v", found, *n)
	}
	if found.device && (n.serial != "" && n.serial != device.Device.Serial || device.Device.LastError != "") ||
		volume.GetVolume().GetState() == npidv1.VolumeState_VOLUME_STATE_LOCKED {
		t.Fatalf("found %v and %v for %+v", device, volume, *n)
	}
	n.acknowledged, n.attempted = found, found
}

func TestKillDuringProvisioningKeepsWhatWasAcknowledged(t *testing.T) {
	const kills = 30
	tenants := make([]tenant, 6)
	r, random := daemontest.New(t, len(tenants)), rand.New(rand.NewPCG(5, 5))
	for round := range uint64(kills + 1) {
		_, kill := spawn(t, r)
		var calling sync.WaitGroup
		var calls atomic.Int64
		var killing atomic.Bool
		for i := range tenants {
			n := &tenants[i]
			n.index = i
			n.check(t, r)
			calling.Go(func() {
				random := rand.New(rand.NewPCG(round, uint64(i)))
				for ; ; calls.Add(1) {
					if err := n.step(t.Context(), r, random); err != nil {
						if code := status.Code(err); !killing.Load() || code != codes.Unavailable && code != codes.Canceled {
							t.Error(err)
						}
						return
					}
				}
			})
		}
		enough := random.Int64N(30)
		daemontest.Eventually(t, "some calls are done", func() bool { return calls.Load() >= enough })
		time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
		killing.Store(true)
		kill()
		calling.Wait()
	}
}

// With no descriptor store, nothing tells which writes the dead process had sent.
func TestKillHoldsOnlyVolumesThatWereWritten(t *testing.T) {
	r := daemontest.New(t, 2)
	_, kill := spawn(t, r)
	r.Create(daemontest.Function(0), r.Volume(0))
	controller := r.Host(r.Create(daemontest.Function(0), r.Volume(1)))
	for nsid, use := range []func(*host.Disk, context.Context, []byte, int64) error{(*host.Disk).ReadAt, (*host.Disk).WriteAt} {
		disk, err := controller.OpenDisk(t.Context(), uint32(nsid+1))
		must(t, err)
		must(t, use(disk, t.Context(), make([]byte, 4096), 0))
	}
	kill()
	spawn(t, r)
	list, err := r.Control.ListVolumes(t.Context(), &npidv1.ListVolumesRequest{})
	if must(t, err); list.Volumes[0].Fences != 0 || list.Volumes[1].Fences == 0 {
		t.Errorf("got %v", list)
	}
}

func TestDaemonDumpsNoCore(t *testing.T) {
	pid, _ := spawn(t, daemontest.New(t, 0))
	limits, err := os.ReadFile(fmt.Sprintf("/proc/%d/limits", pid))
	if must(t, err); !regexp.MustCompile(`core file size +0 +0 `).Match(limits) {
		t.Errorf("its limits are:\n%s", limits)
	}
}
