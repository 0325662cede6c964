//go:build lab

package lab

import (
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/npid-project/npid/test/internal/rig"
)

// TestGuestKeepsItsDiskWhileTheDaemonIsAway runs fio through each mistake, a watchdog kill and a long absence.
func TestGuestKeepsItsDiskWhileTheDaemonIsAway(t *testing.T) {
	target := rig.StartTargetOf(t, 16<<20)
	daemon := rig.StartDaemon(t, rig.Options{Supervised: true, FoldersInFile: true, Config: "fabric: {defaults: {fence_time: 50ms}}"})
	device := daemon.CreateDevice(t, rig.Function(0))
	daemon.Attach(t, device, rig.Volume(target.VolumeIDs[0], target.Address))

	line := rig.Output(t, exec.Command(rig.Program(t, "npictl"), "--address", "unix:"+daemon.Socket, "device", "show", device.GetName(), "--format", "qemu", "--memory", "1G"))
	words := rig.Output(t, exec.Command("sh", "-c", `printf '%s\n' `+line)) // as if pasted into a shell
	arguments := strings.Split(words, "\n")
	host := startHost(t, arguments[slices.Index(arguments, "-device"):]...) // The lab's QEMU has that memory already.
	disk := host.disk(t, target.VolumeIDs[0])
	stop := host.startLoad(t, disk)

	for _, mistake := range rig.Mistakes {
		t.Log(mistake.Name)
		daemon.Survive(t, mistake, func() { host.awaitWrites(t, disk) })
	}

	hung, since := daemon.Child(), time.Now()
	must(t, syscall.Kill(hung, syscall.SIGSTOP))
	rig.Eventually(t, "the watchdog", func() bool { return daemon.Child() != hung })
	host.awaitWrites(t, disk)
	t.Logf("a hang paused I/O for %v", time.Since(since))
	host.checkKernelLog(t)

	child := daemon.Child()
	must(t, syscall.Kill(daemon.PID(), syscall.SIGSTOP))
	must(t, syscall.Kill(child, syscall.SIGKILL))
	registerRead := host.start(t, "od -An -tx1 -j9 -N3 /sys/class/nvme/nvme0/device/config; nvme show-regs /dev/nvme0")
	time.Sleep(time.Minute)
	must(t, syscall.Kill(daemon.PID(), syscall.SIGCONT))
	if registers := registerRead(); !strings.HasPrefix(registers, "02 08 01") || !strings.Contains(registers, "10400") {
		t.Errorf("during the absence, the guest read:\n%s", registers)
	}
	host.awaitWrites(t, disk)
	stop()
	// Linux may report timeouts after so long. fio has shown that no I/O failed.
	t.Log(host.run(t, "dmesg --read-clear | grep nvme | tail -n 8"))
}
