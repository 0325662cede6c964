package daemon_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func get(t *testing.T, r *daemontest.Rig, path string) (code int, body string) {
	t.Helper()
	response, err := http.Get("http://" + r.Daemon.MetricsAddress() + path)
	must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	return response.StatusCode, string(text)
}

func TestMetricsCountAndGoWithTheirVolume(t *testing.T) {
	r := daemontest.New(t, 1)
	log := captureLog(r)
	device := r.Start().Create(daemontest.Function(0), r.Volume(0))
	id := device.VolumeIds[0]
	disk, err := r.Host(device).OpenDisk(t.Context(), 0)
	must(t, err)
	for range 3 {
		must(t, disk.WriteAt(t.Context(), make([]byte, 8192), 0))
	}

	_, text := get(t, r, "/metrics")
	for _, line := range []string{
		`npid_volume_operations_total{device="pf0vf0",op="write",volume="ID"} 3`,
		`npid_volume_operations_total{device="pf0vf0",op="read",volume="ID"} 0`,
		`npid_volume_bytes_total{device="pf0vf0",op="write",volume="ID"} 24576`,
		`npid_volume_latency_seconds_bucket{device="pf0vf0",op="write",volume="ID",le="+Inf"} 3`,
		`npid_volume_wait_seconds_total{device="pf0vf0",op="read",volume="ID"} 0`,
		`npid_volume_target_seconds_total{device="pf0vf0",op="read",volume="ID"} 0`,
		`npid_volume_state{device="pf0vf0",state="online",volume="ID"} 1`,
		`npid_volume_state{device="pf0vf0",state="offline",volume="ID"} 0`,
		`npid_device_state{device="pf0vf0",state="active"} 1`,
		fmt.Sprintf(`npid_path_up{device="pf0vf0",path=%q,volume="ID"} 1`, r.Target.Address()),
		`npid_pool_limit_bytes{poller="0"} 3.3554432e+07`,
		`npid_grpc_requests_total{code="OK",method="CreateDevice",service="npid.v1.ControlService"} 1`,
	} {
		if line = strings.Replace(line, "ID", id, 1); !strings.Contains(text, "\n"+line+"\n") {
			t.Errorf("no line %s", line)
		}
	}
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 || strings.Contains(log.String(), "gathering") {
		t.Errorf("lint: %v, %v; log: %s", problems, err, log)
	}

	_, err = r.Control.DetachVolume(t.Context(), &npidv1.DetachVolumeRequest{VolumeId: id})
	must(t, err)
	if _, text := get(t, r, "/metrics"); strings.Contains(text, id) {
		t.Error("a detached volume has series")
	}
}

func TestHealthAndPprof(t *testing.T) {
	r := daemontest.New(t, 0).Start()
	for path, want := range map[string]int{"/healthz": http.StatusOK, "/readyz": http.StatusOK, "/debug/pprof/": http.StatusNotFound} {
		if code, _ := get(t, r, path); code != want {
			t.Errorf("%s gave %d", path, code)
		}
	}
	for _, service := range []string{"", "sma.StorageManagementAgent", "npid.v1.ControlService"} {
		health, err := healthpb.NewHealthClient(r.Conn).Check(t.Context(), &healthpb.HealthCheckRequest{Service: service})
		if must(t, err); health.Status != healthpb.HealthCheckResponse_SERVING {
			t.Errorf("%q is %v", service, health.Status)
		}
	}
	r.Config.Metrics.Pprof = true
	r.Restart()
	if code, _ := get(t, r, "/debug/pprof/goroutine"); code != http.StatusOK {
		t.Errorf("pprof gave %d", code)
	}
}
