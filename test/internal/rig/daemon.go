package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
)

// Options says how to run the daemon.
type Options struct {
	Pollers    int // default 1
	Supervised bool
	Config     string  // the text of its configuration file
	Metrics    string  // default: off
	Release    Release // what runs at first; default: this tree

	FoldersInFile bool     // and not in flags, so that Mistakes can change them
	Stderr        *os.File // default: what Log reads
	Shell         string   // commands to run before it, such as ulimit
}

// Daemon is a running "npid serve".
type Daemon struct {
	Control npidv1.ControlServiceClient
	SMA     smapb.StorageManagementAgentClient
	// Socket is where it serves gRPC.
	Socket string

	folder  string
	program string
	options Options
	process *exec.Cmd
}

// StartDaemon runs the daemon until the test ends, with the accel driver that NPID_TEST_ACCEL names.
func StartDaemon(t testing.TB, options Options) *Daemon {
	t.Helper()
	d := &Daemon{folder: Folder(t), options: options}
	d.program, d.Socket = filepath.Join(d.folder, "npid"), filepath.Join(d.folder, "run", "npid.sock")
	d.install(t, options.Release)
	d.start(t)
	t.Cleanup(func() { d.stop(t) })

	conn, err := grpc.NewClient("unix:"+d.Socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 5 * time.Millisecond, Multiplier: 1, MaxDelay: 5 * time.Millisecond},
			MinConnectTimeout: Patience,
		}))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	d.Control, d.SMA = npidv1.NewControlServiceClient(conn), smapb.NewStorageManagementAgentClient(conn)
	d.awaitService(t)
	return d
}

func (d *Daemon) start(t testing.TB) {
	t.Helper()
	d.configure(t, "")
	log, err := os.OpenFile(filepath.Join(d.folder, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	must(t, err)
	defer log.Close()

	d.process = exec.Command(d.program, "serve", "--config", d.Path("npid.yaml"), "--metrics="+d.options.Metrics,
		"--accel", cmp.Or(os.Getenv("NPID_TEST_ACCEL"), "inline"))
	if !d.options.FoldersInFile {
		d.process.Args = append(d.process.Args, "--state-dir", d.Path("state"), "--run-dir", d.Path("run"), "--pollers", strconv.Itoa(max(d.options.Pollers, 1)))
	}
	if d.options.Shell != "" {
		d.process = exec.Command("sh", append([]string{"-ec", d.options.Shell + `; exec "$@"`, "sh"}, d.process.Args...)...)
	}
	if d.options.Supervised {
		d.process.Args = append(d.process.Args, "--supervise")
	}
	d.process.Stdout, d.process.Stderr = log, cmp.Or(d.options.Stderr, log)
	must(t, d.process.Start())
}

// Context bounds one call.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	t.Cleanup(cancel)
	return ctx
}

func (d *Daemon) awaitService(t testing.TB) {
	t.Helper()
	ctx := Context(t)
	Eventually(t, "the daemon to serve", func() bool {
		_, err := d.Control.GetStatus(ctx, &npidv1.GetStatusRequest{})
		return err == nil
	})
}

// install puts a new file at the program's path, as a package manager does.
func (d *Daemon) install(t testing.TB, release Release) {
	t.Helper()
	must(t, exec.Command("cp", release.Program(t, "npid"), d.program+".new").Run())
	must(t, os.Rename(d.program+".new", d.program))
}

func (d *Daemon) stop(t testing.TB) {
	if d.process.Process == nil || d.process.ProcessState != nil {
		return // UpgradeCold failed midway.
	}
	_ = d.process.Process.Signal(syscall.SIGTERM)
	overdue := time.AfterFunc(Patience, func() { _ = d.process.Process.Kill() })
	defer overdue.Stop()
	if err := d.process.Wait(); err != nil {
		t.Errorf("the daemon ended with: %v", err)
	}
	log := d.Log()
	if at := strings.Index(log, "\ngoroutine "); at >= 0 {
		t.Errorf("the daemon panicked:\n%s", log[max(0, at-1000):min(len(log), at+4000)])
	} else if t.Failed() {
		t.Logf("the end of the daemon's log:\n%s", log[max(0, len(log)-4000):])
	}
}

// Log returns what the daemon has logged.
func (d *Daemon) Log() string {
	text, _ := os.ReadFile(filepath.Join(d.folder, "log"))
	return string(text)
}

// PID is the process that was started: the parent, if the daemon is supervised.
func (d *Daemon) PID() int { return d.process.Process.Pid }

// Child returns a supervised daemon's process, or 0 if there is none just now.
func (d *Daemon) Child() int {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats {
		stat, _ := os.ReadFile(path)
		var pid, parent int
		var state string
		if _, err := fmt.Sscanf(string(stat), "%d (npid) %s %d", &pid, &state, &parent); err == nil && parent == d.PID() && state != "Z" && !isPreflight(path) {
			return pid
		}
	}
	return 0
}

func isPreflight(statPath string) bool {
	arguments, _ := os.ReadFile(filepath.Join(filepath.Dir(statPath), "cmdline"))
	return len(arguments) == 0 || strings.Contains(string(arguments), "--preflight") // A process that is ending has none.
}

// Restart has a supervised daemon hand over to a successor, and waits for that to serve.
func (d *Daemon) Restart(t testing.TB) {
	t.Helper()
	d.replace(t, func(int) error { return d.process.Process.Signal(syscall.SIGHUP) })
	d.awaitService(t)
}

// Kill ends a supervised daemon with SIGKILL, and returns as soon as there is a successor.
func (d *Daemon) Kill(t testing.TB) {
	t.Helper()
	d.replace(t, func(child int) error { return syscall.Kill(child, syscall.SIGKILL) })
}

// Crash is Kill that waits for the successor to serve.
func (d *Daemon) Crash(t testing.TB) {
	t.Helper()
	d.Kill(t)
	d.awaitService(t)
}

// Upgrade is Restart into a new file, built from this tree.
func (d *Daemon) Upgrade(t testing.TB) {
	t.Helper()
	d.Install(t, "", d.Restart)
}

// UpgradeByCrash is Crash into such a file.
func (d *Daemon) UpgradeByCrash(t testing.TB) {
	t.Helper()
	d.Install(t, "", d.Crash)
}

// UpgradeCold stops the daemon, and starts such a file with only the state folder, as after a reboot.
func (d *Daemon) UpgradeCold(t testing.TB) {
	t.Helper()
	d.Install(t, "", func(t testing.TB) {
		d.stop(t)
		must(t, os.RemoveAll(filepath.Dir(d.Socket)))
		d.start(t)
		d.awaitService(t)
	})
}

// Install puts a release's file in the program's place, and has replace start it.
func (d *Daemon) Install(t testing.TB, release Release, replace func(testing.TB)) {
	t.Helper()
	d.install(t, release)
	replace(t)
	// Only root may read the daemon's /proc/PID/exe, but nobody may write to a file that runs.
	if file, err := os.OpenFile(d.program, os.O_WRONLY, 0); !errors.Is(err, syscall.ETXTBSY) {
		file.Close()
		t.Fatalf("after the upgrade nothing runs the new file (%v)", err)
	}
}

func (d *Daemon) replace(t testing.TB, end func(child int) error) {
	t.Helper()
	old := d.Child()
	if old == 0 {
		t.Fatal("the supervisor has no child")
	}
	must(t, end(old))
	Eventually(t, "a successor", func() bool {
		child := d.Child()
		return child != 0 && child != old && syscall.Kill(old, 0) != nil
	})
}
