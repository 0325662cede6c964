package npictl

import (
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// newHostRig has a host on a provisioned device, and serves metrics.
func newHostRig(t *testing.T) (*rig, *host.Disk) {
	r := newRig(t, func(r *rig) { r.config.Metrics.Listen = "127.0.0.1:0" })
	r.provision()
	controller, err := host.Open(t.Context(), r.expand("$DIR/pf0vf1"), host.Options{})
	r.must(err)
	t.Cleanup(controller.Abandon)
	disk, err := controller.OpenDisk(t.Context(), 0)
	r.must(err)
	return r, disk
}

// awaitPositive waits until a metric has a series above zero.
func (r *rig) awaitPositive(name string) {
	r.Helper()
	daemontest.Eventually(r.T, name+" is above zero", func() bool {
		reply, err := http.Get("http://" + r.daemon.MetricsAddress() + "/metrics")
		r.must(err)
		defer reply.Body.Close()
		text, err := io.ReadAll(reply.Body)
		r.must(err)
		for line := range strings.Lines(string(text)) {
			if strings.HasPrefix(line, name+"{") && !strings.HasSuffix(line, " 0\n") {
				return true
			}
		}
		return false
	})
}

func TestAHungVolumeDoesNotLookIdle(t *testing.T) {
	r, disk := newHostRig(t)
	r.must(r.target.Server.RemoveSubsystem(r.target.NQN()))
	ended := make(chan error)
	go func() { ended <- disk.ReadAt(t.Context(), make([]byte, 4096), 0) }()
	r.awaitPositive("npid_volume_commands_in_flight")
	r.awaitPositive("npid_volume_oldest_command_seconds")
	var got rates
	if r.decode("top -n 1 -i 50ms", &got); got.Volumes[0].InFlight != 1 || got.Volumes[0].Oldest < 10*time.Millisecond {
		t.Errorf("top shows %+v", got.Volumes[0])
	}
	r.await("top -n 1 -i 50ms", 0, "IN FLIGHT OLDEST", "stalled")
	r.expect("volume detach $V1", 0)
	<-ended
}

func TestADevicesLimitCountsForItsVolume(t *testing.T) {
	r, disk := newHostRig(t)
	r.expect("qos set pf0vf1 --read-iops 10", 0)
	daemontest.Eventually(t, "the volume is throttled", func() bool {
		r.must(disk.ReadAt(t.Context(), make([]byte, 4096), 0))
		_, out := r.run("stats")
		columns := strings.Fields(out)
		return columns[len(columns)-2] != "0"
	})
	r.awaitPositive("npid_volume_throttled_seconds_total")
}

func TestShowGivesEachPathsTraffic(t *testing.T) {
	r, disk := newHostRig(t)
	r.await("volume list", 0, "2/2")
	daemontest.Eventually(t, "a path is in use", func() bool {
		r.must(disk.ReadAt(t.Context(), make([]byte, 4096), 0))
		return r.matches("volume show $V1", 0, []string{"optimized, in use, latency ", "optimized, idle, 0 commands", "header on, data on"})
	})
	r.awaitPositive("npid_path_bytes_total")
	r.expect("volume update $V1 --multipath latency", 0)
	r.expect("volume show $V1", 0, "Multipath: latency")
	r.must(disk.ReadAt(t.Context(), make([]byte, 4096), 0))
}

// lateWriter waits before each write, once it is told to.
type lateWriter struct {
	io.Writer
	delay *atomic.Int64
}

func (w lateWriter) Write(data []byte) (int, error) {
	time.Sleep(time.Duration(w.delay.Load()))
	return w.Writer.Write(data)
}

// slowRelay returns another address of the target, whose answers come late by delay.
func (r *rig) slowRelay(delay *atomic.Int64) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	r.must(err)
	r.Cleanup(func() { listener.Close() })
	forward := func(to io.Writer, from, other net.Conn) {
		_, _ = io.Copy(to, from)
		other.Close()
	}
	go func() {
		for card, err := listener.Accept(); err == nil; card, err = listener.Accept() {
			if target, err := net.Dial("tcp", r.target.Address()); err == nil {
				go forward(target, card, target)
				go forward(lateWriter{card, delay}, target, card)
			}
		}
	}()
	return listener.Addr().String()
}

func TestASlowPathGetsAWarning(t *testing.T) {
	r, disk := newHostRig(t)
	var delay atomic.Int64
	slow := r.slowRelay(&delay)
	r.expect("volume update $V1 --no-discovery --path "+slow, 0, "1/1 paths live")
	r.expect("volume update $V1 --path "+slow+" --path $TARGET", 0, "2/2 paths live")
	delay.Store(int64(200 * time.Millisecond))
	defer delay.Store(0)
	daemontest.Eventually(t, "status warns", func() bool {
		r.must(disk.ReadAt(t.Context(), make([]byte, 4096), 0))
		return r.matches("status", exitProblems, []string{"volume $V1 on pf0vf1: path " + slow + " is slow"})
	})
	r.awaitPositive("npid_path_slow")
}

func TestSecurityNamesPathsThatDiffer(t *testing.T) {
	v := &npidv1.Volume{Paths: []*npidv1.Path{
		{Address: "a", Negotiated: &npidv1.Negotiated{Authenticated: true}}, {Address: "b", Negotiated: &npidv1.Negotiated{}}, {Address: "down"},
	}}
	if got := describeSecurity(v); got != "DH-HMAC-CHAP on a, none on b" {
		t.Error(got)
	}
}

func TestLikelyMistakesGetAWarning(t *testing.T) {
	r := newRig(t)
	r.provision()
	r.expect("qos set $V1 --write-bandwidth 200", 0, "warning: --write-bandwidth 200 is 200 bytes a second", "200MiB")
	if _, out := r.run("qos set $V1 --write-bandwidth 200MiB --read-bandwidth 0 --read-iops 200"); strings.Contains(out, "bytes a second") {
		t.Error("a limit with a unit got the warning")
	}
	r.expect("volume detach $V2 --json", 0, "warning: nothing was detached")
	r.expect("device delete pf0vf7 --json", 0, "warning: nothing was deleted")
}
