package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// daemon is "npid serve" with its defaults, but for where it runs.
type daemon struct {
	subject
	folder  string
	conn    *grpc.ClientConn
	control npidv1.ControlServiceClient
}

func buildDaemon(ctx context.Context, folder string) (string, error) {
	program := filepath.Join(folder, "npid")
	build := exec.CommandContext(ctx, "go", "build", "-o", program, "github.com/npid-project/npid/cmd/npid")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build npid: %w\n%s", err, output)
	}
	return program, nil
}

// deployment is what a program under test is set up to do.
type deployment struct {
	pollerCPUs   []int
	otherCPUs    []int // for the rest of npid, which also runs on pollerCPUs
	exports      []export
	extraVolumes int  // of each device, beyond its first
	asVM         bool // SPDK offers shadow doorbells only if it offers no mapped ones.
	tls          bool
	compress     bool
	virtio       bool // virtio-blk devices, and not NVMe ones
}

func (b *bench) startDaemon(ctx context.Context, program string, plan deployment, undo *cleanups) (d *daemon, err error) {
	d = new(daemon)
	if d.folder, err = os.MkdirTemp(b.folder, ""); err != nil {
		return nil, err
	}
	config := filepath.Join(d.folder, "npid.yaml")
	settings := fmt.Sprintf("pollers:\n  cpus: %s\nvolumes:\n  max: 4096\n", strings.ReplaceAll(fmt.Sprint(plan.pollerCPUs), " ", ", "))
	if err := os.WriteFile(config, []byte(settings), 0o600); err != nil {
		return nil, err
	}
	d.subject = subject{open: openNVMe, layout: plain64, busy: d.busyTime}
	d.layout.sectorShift, d.layout.compress = plan.exports[0].sectorShift, plan.compress
	profiled := b.profiles != "" && program == b.program
	if profiled {
		d.profile = func(context.Context) error { return d.saveProfile(b.profiles, b.duration) }
	}
	d.process, err = startProcess(slices.Concat(plan.otherCPUs, plan.pollerCPUs), d.folder,
		program, "serve", "--config", config, "--state-dir", filepath.Join(d.folder, "state"), "--run-dir", d.folder,
		"--metrics", "unix:"+d.metricsPath(), fmt.Sprint("--pprof=", profiled))
	if err != nil {
		return nil, err
	}
	undo.add(d.stop)
	return d, d.explain(d.provision(ctx, b.load.target.port, plan))
}

func (d *daemon) devicePath(index int) string {
	return filepath.Join(d.folder, fmt.Sprintf("pf0vf%d", index), "cntrl")
}

func (d *daemon) metricsPath() string { return filepath.Join(d.folder, "metrics.sock") }

func (d *daemon) provision(ctx context.Context, port int, plan deployment) (err error) {
	d.conn, err = grpc.NewClient("unix:"+filepath.Join(d.folder, "npid.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1, MaxDelay: 10 * time.Millisecond}, MinConnectTimeout: patience,
		}))
	if err != nil {
		return err
	}
	d.control = npidv1.NewControlServiceClient(d.conn)
	err = d.await(ctx, func() error {
		_, err := d.control.GetStatus(ctx, &npidv1.GetStatusRequest{})
		return err
	})
	if err != nil {
		return err
	}
	devices := slices.Collect(slices.Chunk(plan.exports, 1+plan.extraVolumes))
	for i := range devices {
		d.paths = append(d.paths, d.devicePath(i))
	}
	if plan.virtio {
		return d.provisionVirtio(ctx, port, plan.exports)
	}
	return severalAtOnce(len(devices), func(i int) error {
		first := devices[i][0].spec(port, plan.tls)
		first.Compress = plan.compress
		_, err := d.control.CreateDevice(ctx, &npidv1.CreateDeviceRequest{
			Spec:   &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: &npidv1.PcieSpec{VirtualId: uint32(i)}}},
			Volume: first,
		})
		for _, e := range devices[i][1:] {
			if err == nil {
				_, err = d.control.AttachVolume(ctx, &npidv1.AttachVolumeRequest{Device: fmt.Sprint("pf0vf", i), Volume: e.spec(port, plan.tls)})
			}
		}
		return err
	})
}

func (e export) spec(port int, tls bool) *npidv1.VolumeSpec {
	volume := rig.Volume(e.id().String())
	volume.Connection = &npidv1.Connection{Paths: []string{fmt.Sprintf("127.0.0.1:%d", port)}, Subnqn: e.nqn}
	if tls {
		volume.Connection.Tls = &npidv1.Tls{Key: tlsKey}
	}
	return volume
}

func (d *daemon) busyTime(ctx context.Context) (busy time.Duration, err error) {
	stats, err := d.control.GetStats(ctx, &npidv1.GetStatsRequest{Device: filepath.Base(filepath.Dir(d.paths[0]))})
	for _, p := range stats.GetPollers() {
		busy += p.GetBusy().AsDuration()
	}
	return busy, err
}

func (d *daemon) stop() {
	if d.conn != nil {
		d.conn.Close()
	}
	d.process.stop()
}
