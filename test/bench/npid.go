package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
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

// startDaemon runs a poller on each of pollerCPUs, and the rest of the daemon there and on otherCPUs.
func (b *bench) startDaemon(ctx context.Context, program string, pollerCPUs, otherCPUs []int, devices int) (d *daemon, err error) {
	d = new(daemon)
	if d.folder, err = os.MkdirTemp(b.folder, ""); err != nil {
		return nil, err
	}
	config := filepath.Join(d.folder, "npid.yaml")
	settings := "pollers:\n  cpus: " + strings.ReplaceAll(fmt.Sprint(pollerCPUs), " ", ", ") + "\n"
	if err := os.WriteFile(config, []byte(settings), 0o600); err != nil {
		return nil, err
	}
	d.subject = subject{path: d.devicePath(0), layout: plain64, busy: d.busyTime}
	d.process, err = startProcess(append(otherCPUs[:len(otherCPUs):len(otherCPUs)], pollerCPUs...), d.folder,
		program, "serve", "--config", config, "--state-dir", filepath.Join(d.folder, "state"), "--run-dir", d.folder,
		"--metrics", "unix:"+d.metricsPath())
	if err != nil {
		return nil, err
	}
	if err := d.provision(ctx, b.load.target.port, devices); err != nil {
		defer d.stop()
		return nil, d.explain(err)
	}
	return d, nil
}

func (d *daemon) devicePath(index int) string {
	return filepath.Join(d.folder, fmt.Sprintf("pf0vf%d", index), "cntrl")
}

func (d *daemon) metricsPath() string { return filepath.Join(d.folder, "metrics.sock") }

func (d *daemon) provision(ctx context.Context, port, devices int) (err error) {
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
	for i := uint32(0); err == nil && int(i) < devices; i++ {
		volume := rig.Volume(namespaceID(i + 1).String())
		volume.Connection = &npidv1.Connection{Paths: []string{fmt.Sprintf("127.0.0.1:%d", port)}, Subnqn: targetNQN}
		_, err = d.control.CreateDevice(ctx, &npidv1.CreateDeviceRequest{
			Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: &npidv1.PcieSpec{VirtualId: i}}}, Volume: volume,
		})
	}
	return err
}

func (d *daemon) busyTime(ctx context.Context) (busy time.Duration, err error) {
	stats, err := d.control.GetStats(ctx, &npidv1.GetStatsRequest{})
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
