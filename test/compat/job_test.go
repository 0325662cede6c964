//go:build compat

package compat

import (
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// The first release would write over a LUKS2 header, and would not mirror a moving volume's writes. It would also
// make one host of a shared volume's devices, and read compressed blocks as noise.
func TestFirstReleaseRefusesLUKSMovesSharingAndCompression(t *testing.T) {
	for _, field := range []string{"luks2", "remoteId", "shared", "compress"} {
		target, daemon := rig.StartTargetSized(t, 17<<20, 17<<20), rig.StartDaemon(t, rig.Options{})
		id, device := target.VolumeIDs[0], daemon.CreateDevice(t, rig.Function(0))
		switch spec := rig.Volume(id, target.Address); field {
		case "luks2":
			daemon.Attach(t, device, rig.LUKSVolume(id, target.Address, true))
		case "shared":
			spec.Shared = true
			daemon.Attach(t, device, spec)
		case "compress":
			spec.Compress = true
			daemon.Attach(t, device, spec)
		default:
			daemon.Attach(t, device, spec)
			daemon.Move(t, id, rig.Volume(target.VolumeIDs[1], target.Address), new(uint64(1)))
		}
		must(t, syscall.Kill(daemon.PID(), syscall.SIGSTOP))
		folder := rig.Folder(t)
		err := exec.Command("cp", "-a", daemon.Path("state"), folder).Run()
		must(t, syscall.Kill(daemon.PID(), syscall.SIGCONT))
		must(t, err)
		output, err := exec.CommandContext(rig.Context(t), rig.Release("ebb7979").Program(t, "npid"), "serve",
			"--config", daemon.Path("npid.yaml"), "--metrics=", "--state-dir", folder+"/state", "--run-dir", folder+"/run").CombinedOutput()
		if err == nil || !strings.Contains(string(output), field) {
			t.Errorf("with %s the release ended with %v:\n%s", field, err, output)
		}
	}
}
