package restart

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// startBusySite has a host under verified I/O on each transport.
func startBusySite(t *testing.T, options rig.Options) (s *site, awaitProgress func(testing.TB)) {
	t.Helper()
	options.Supervised, options.FoldersInFile, options.Config = true, true, shortFence
	s = &site{target: rig.StartTarget(t, 2), daemon: rig.StartDaemon(t, options)}
	var loads []*rig.Load
	for _, transport := range []npidv1.Transport{npidv1.Transport_TRANSPORT_VFIO_USER, npidv1.Transport_TRANSPORT_WINDOW} {
		load := rig.StartLoad(t, s.addDrive(t, transport, 0), host.Options{}, workload.VerifyOptions{Seed: *seed, Depth: 2, MaxIOBytes: 8 << 10})
		t.Cleanup(func() { load.Finish(t) })
		loads = append(loads, load)
	}
	return s, func(t testing.TB) {
		for _, load := range loads {
			load.AwaitProgress(t)
		}
	}
}

func expectMetric(t *testing.T, address, pattern string) {
	t.Helper()
	response, err := http.Get("http://" + address + "/metrics")
	check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	check(t, err)
	if !regexp.MustCompile("(?m)^" + pattern + "$").Match(text) {
		t.Errorf("no metric matches %s", pattern)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func create(t *testing.T, d *rig.Daemon, id int) (*npidv1.Device, error) {
	spec := &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: rig.Function(id)}}
	response, err := d.Control.CreateDevice(rig.Context(t), &npidv1.CreateDeviceRequest{Spec: spec})
	return response.GetDevice(), err
}

func TestHostsOutliveMistakes(t *testing.T) {
	metrics := rig.FreeAddress(t)
	s, awaitProgress := startBusySite(t, rig.Options{Metrics: metrics})
	for i, mistake := range rig.Mistakes {
		t.Log(mistake.Name)
		s.daemon.Survive(t, mistake, func() {
			awaitProgress(t)
			expectMetric(t, metrics, "npid_config_fallback 1")
			if _, err := create(t, s.daemon, 10+i); (err != nil) != mistake.OfDisk {
				t.Errorf("%s: a change gave %v", mistake.Name, err)
			}
		})
		expectMetric(t, metrics, "npid_config_fallback 0")
	}
	awaitProgress(t)

	check(t, os.Remove(s.daemon.Path("state/state.db")))
	s.daemon.Crash(t)
	if problems := s.daemon.Problems(t); strings.Contains(problems, "npid runs on") {
		t.Errorf("a state file that was moved away is not written again: %s", problems)
	}
	awaitProgress(t)
}

func TestNobodyReadsStandardError(t *testing.T) {
	reader, writer, err := os.Pipe()
	check(t, err)
	defer writer.Close()
	size, err := unix.FcntlInt(writer.Fd(), unix.F_GETPIPE_SZ, 0)
	check(t, err)
	_, err = writer.Write(make([]byte, size))
	check(t, err)

	metrics := rig.FreeAddress(t)
	s, awaitProgress := startBusySite(t, rig.Options{Stderr: writer, Metrics: metrics})
	for _, replace := range []func(testing.TB){s.daemon.Restart, s.daemon.Crash} {
		replace(t)
		awaitProgress(t)
	}
	reader.Close()
	s.daemon.Crash(t)
	awaitProgress(t)
	expectMetric(t, metrics, `npid_log_dropped_lines_total [1-9]\d*`)
}

func TestOnlyWhatCanBeHandedOverIsAccepted(t *testing.T) {
	s, awaitProgress := startBusySite(t, rig.Options{Shell: "ulimit -n 1024; export TMPDIR=/absent"})
	hosts := 2
	for ; ; hosts++ {
		device, err := create(t, s.daemon, hosts)
		if err != nil {
			if !strings.Contains(err.Error(), "raise ulimit -n") {
				t.Fatalf("device %d: %v", hosts, err)
			}
			break
		}
		if controller, err := host.Open(rig.Context(t), device.GetPath(), host.Options{}); err == nil {
			t.Cleanup(controller.Abandon)
		} else if t.Logf("host %d: %v", hosts, err); errors.Is(err, context.DeadlineExceeded) {
			t.Fatal("the host was left waiting")
		}
	}
	attached := func() (count int) {
		list, err := s.daemon.Control.ListDevices(rig.Context(t), &npidv1.ListDevicesRequest{})
		check(t, err)
		for _, device := range list.GetDevices() {
			if device.GetState() == npidv1.DeviceState_DEVICE_STATE_ACTIVE {
				count++
			}
		}
		return count
	}
	before := attached()
	t.Logf("%d hosts on %d devices", before, hosts)
	for _, replace := range []func(testing.TB){s.daemon.Restart, s.daemon.Crash} {
		replace(t)
		if problems := s.daemon.Problems(t); strings.Contains(problems, "failed") {
			t.Fatal(problems)
		}
		awaitProgress(t)
		if after := attached(); after != before || after < 50 {
			t.Errorf("%d hosts are left of %d", after, before)
		}
	}
}

func TestCheckConfigBesideARunningDaemon(t *testing.T) {
	d := rig.StartDaemon(t, rig.Options{FoldersInFile: true, Supervised: true, Config: "metrics: {listen: 'off'}"})
	target := rig.StartTarget(t, 1)
	d.Attach(t, d.CreateDevice(t, rig.Function(0)), rig.Volume(target.VolumeIDs[0], target.Address))
	checkConfig := func() (string, error) {
		output, err := exec.Command(rig.Program(t, "npid"), "check-config", d.Path("npid.yaml")).CombinedOutput()
		return string(output), err
	}
	for _, mistake := range rig.Mistakes {
		if mistake.Name == "state file that hangs" {
			continue // It takes seconds, and TestHostsOutliveMistakes has it.
		}
		mend := mistake.Make(t, d)
		if said, err := checkConfig(); (err == nil) != mistake.OfDisk || !strings.Contains(said, mistake.Cause) {
			t.Errorf("%s: %v: %s", mistake.Name, err, said)
		}
		mend()
	}
	if said, err := checkConfig(); err != nil {
		t.Errorf("%v: %s", err, said)
	}
}
