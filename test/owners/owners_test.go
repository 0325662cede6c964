//go:build system

package owners

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOnlyItsOwnerReachesADevice(t *testing.T) {
	var (
		daemon    = syscall.Credential{Uid: 61000, Gid: 61000}
		colleague = syscall.Credential{Uid: 61001, Gid: 61000}
		first     = syscall.Credential{Uid: 61002, Gid: 61002}
		second    = syscall.Credential{Uid: 61003, Gid: 61003}
	)
	folder := rig.Folder(t)
	must(t, os.Chmod(folder, 0o755))
	must(t, os.Chown(folder, int(daemon.Uid), int(daemon.Gid)))
	for _, name := range []string{"npid", "npictl", "npihost"} {
		rig.Output(t, exec.Command("install", "-m755", rig.Program(t, name), folder))
	}
	run := filepath.Join(folder, "run")
	as := func(who syscall.Credential, line string) *exec.Cmd {
		words := strings.Fields(line)
		command := exec.Command(filepath.Join(folder, words[0]), words[1:]...)
		command.Dir, command.Env = folder, []string{"NPID_ADDRESS=unix:" + run + "/npid.sock"}
		command.SysProcAttr = &syscall.SysProcAttr{Credential: &who}
		return command
	}
	must(t, os.WriteFile(filepath.Join(folder, "npid.yaml"), nil, 0o644))
	defer syscall.Umask(syscall.Umask(0o007)) // as the unit's
	serve := func() (stop func()) {
		server := as(daemon, "npid serve --config npid.yaml --metrics= --pollers 1 --run-dir "+run+" --state-dir "+folder+"/state")
		server.Stderr = t.Output()
		must(t, server.Start())
		stop = func() {
			_ = server.Process.Signal(os.Interrupt)
			_ = server.Wait()
		}
		t.Cleanup(stop)
		rig.Eventually(t, "the daemon", func() bool { return as(daemon, "npictl device list").Run() == nil })
		return stop
	}

	devices := []struct {
		name, flags, file string
		allowed           uint32
	}{
		{"pf0vf0", "", "cntrl", colleague.Uid},
		{"pf0vf1", "--owner 61002", "cntrl", first.Uid},
		{"pf0vf2", "--group 61003", "cntrl", second.Uid},
		{"pf0vf3", "--transport window --owner 61003", "window", second.Uid},
		{"pf0vf4", "--transport window --group 61002", "window", first.Uid},
	}
	check := func() {
		for _, who := range []syscall.Credential{colleague, first, second} {
			for _, d := range devices {
				output, err := as(who, "npihost identify "+filepath.Join(run, d.name, d.file)).CombinedOutput()
				if who.Uid == d.allowed && err != nil || who.Uid != d.allowed && !strings.Contains(string(output), "permission denied") {
					t.Errorf("user %d at %s %s: %v\n%s", who.Uid, d.name, d.flags, err, output)
				}
			}
		}
		if as(first, "npictl device list").Run() == nil {
			t.Error("a tenant reached the control socket")
		}
	}

	stop := serve()
	for _, d := range devices {
		rig.Output(t, as(daemon, "npictl device create "+d.name+" "+d.flags))
	}
	for line, want := range map[string]string{"pf0vf9 --owner no-such-user": "neither a numeric id", "pf0vf1 --owner 61003": "another owner"} {
		if output, _ := as(daemon, "npictl device create "+line).CombinedOutput(); !strings.Contains(string(output), want) {
			t.Errorf("creating %s gave %s", line, output)
		}
	}
	check()
	stop()
	must(t, os.RemoveAll(run)) // as a reboot does
	serve()
	check()
}
