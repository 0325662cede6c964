//go:build system

package container

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/test/internal/rig"
)

var must = daemontest.Must

type container struct {
	Name         string
	Command      []string
	VolumeMounts []struct {
		MountPath string `yaml:"mountPath"`
	} `yaml:"volumeMounts"`
}

// pod is the DaemonSet's template, and a root that has only the image's programs, the volumes, /proc and /dev/null.
type pod struct {
	Security struct {
		User int `yaml:"runAsUser"`
	} `yaml:"securityContext"`
	Init       []container `yaml:"initContainers"`
	Containers []container

	root string
}

func newPod(t *testing.T) *pod {
	var daemonSet struct {
		Spec struct{ Template struct{ Spec pod } }
	}
	text, err := os.ReadFile("../../deploy/kubernetes/daemonset.yaml")
	must(t, errors.Join(err, yaml.Unmarshal(text, &daemonSet)))
	p := &daemonSet.Spec.Template.Spec
	if p.root = rig.Folder(t); p.Security.User == 0 {
		t.Fatal("the pod runs as root")
	}
	must(t, errors.Join(os.Chmod(p.root, 0o755), os.Mkdir(p.root+"/proc", 0o555)))
	null := p.root + "/dev/null"
	must(t, errors.Join(os.Mkdir(p.root+"/dev", 0o755), unix.Mknod(null, unix.S_IFCHR, int(unix.Mkdev(1, 3))), os.Chmod(null, 0o666)))
	for _, mount := range p.Containers[0].VolumeMounts {
		must(t, errors.Join(os.MkdirAll(p.root+mount.MountPath, 0o755), os.Chown(p.root+mount.MountPath, p.Security.User, p.Security.User)))
	}
	build := exec.Command("go", "build", "-o", p.root+"/usr/bin/", "../../cmd/npid", "../../cmd/npictl")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	rig.Output(t, build)
	return p
}

func (p *pod) command(words ...string) *exec.Cmd {
	user := fmt.Sprint(p.Security.User)
	command := exec.Command("unshare", append([]string{"--mount-proc", "--root", p.root, "--setuid", user, "--setgid", user}, words...)...)
	command.Env = []string{"NPID_ADDRESS=unix:/run/npid/npid.sock"}
	return command
}

func (p *pod) start(t *testing.T, words ...string) (stop func()) {
	var log bytes.Buffer
	command := p.command(words...)
	command.Stdout, command.Stderr = &log, &log
	must(t, command.Start())
	stop = func() {
		if command.ProcessState != nil {
			return
		}
		if err := errors.Join(command.Process.Signal(syscall.SIGTERM), command.Wait()); err != nil || t.Failed() {
			t.Errorf("%s: %v\n%s", words, err, &log)
		}
	}
	t.Cleanup(stop)
	return stop
}

func (p *pod) serves() bool { return p.command("/usr/bin/npictl", "device", "list").Run() == nil }

// runs reports whether program is installed, and a daemon runs that file.
func (p *pod) runs(program []byte) bool {
	path := p.root + p.Containers[0].Command[0]
	installed, _ := os.ReadFile(path)
	if !bytes.Equal(installed, program) {
		return false
	}
	stats, _ := filepath.Glob("/proc/[0-9]*")
	want, _ := os.Stat(path)
	for _, process := range stats {
		line, _ := os.ReadFile(process + "/cmdline")
		if exe, err := os.Stat(process + "/exe"); err == nil && os.SameFile(exe, want) && !strings.Contains(string(line), "--preflight") && len(line) > 0 {
			return true
		}
	}
	return false
}

func TestHostKeepsItsDiskWhenTheImageChanges(t *testing.T) {
	p, target := newPod(t), rig.StartTarget(t, 1)
	daemon, release := p.Containers[0], p.Containers[1]
	rig.Output(t, p.command(p.Init[0].Command...))
	p.start(t, append(daemon.Command, "--metrics=off")...)
	stopRelease := p.start(t, release.Command...)
	rig.Eventually(t, "the daemon to serve", p.serves)
	for _, line := range []string{
		"volume new-key /var/lib/npid/disk.key", "device create pf0vf0",
		fmt.Sprintf("volume attach %s -d pf0vf0 --discovery %s --key-file /var/lib/npid/disk.key", target.VolumeIDs[0], target.Address),
	} {
		rig.Output(t, p.command(strings.Fields("/usr/bin/npictl "+line)...))
	}
	load := rig.StartLoad(t, p.root+"/run/npid/pf0vf0/cntrl", host.Options{}, workload.VerifyOptions{})
	load.AwaitProgress(t)

	stopRelease()
	image := p.root + release.Command[0]
	next, err := os.ReadFile(image)
	next = append(next, "another release"...)
	must(t, errors.Join(err, os.Remove(image), os.WriteFile(image, next, 0o755)))
	p.start(t, release.Command...)
	rig.Eventually(t, "the new program to serve", func() bool { return p.runs(next) && p.serves() })
	load.AwaitProgress(t)
	load.Finish(t)
}
