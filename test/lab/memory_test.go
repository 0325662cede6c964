//go:build lab

package lab

import (
	"strings"
	"syscall"
	"testing"

	"github.com/npid-project/npid/internal/control/qmp"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func awaitProblem(t *testing.T, daemon *rig.Daemon, words string) {
	t.Helper()
	rig.Eventually(t, "a problem with "+words, func() bool {
		status, err := daemon.Control.GetStatus(rig.Context(t), &npidv1.GetStatusRequest{})
		must(t, err)
		return strings.Contains(strings.Join(status.GetProblems(), "\n"), words)
	})
}

// TestGuestIOMMU has QEMU map and unmap each page of each command.
func TestGuestIOMMU(t *testing.T) {
	other := rig.StartDaemon(t, rig.Options{})
	impatient := qmp.NewDrive(other.CreateDevice(t, rig.Function(0)).GetPath())
	impatient.Addr, impatient.TimeoutMS = "0x10", 5000 // QEMU's default
	b := newBench(t, rig.Options{Pollers: 2, Supervised: true}, "-device", "intel-iommu,caching-mode=on", "-device", impatient.String())

	t.Run("ext4", func(t *testing.T) {
		b.host.run(t, "grep -q DMA /sys/block/%s/device/device/iommu_group/type || grep -q DMA /sys/bus/pci/drivers/nvme/*/iommu_group/type",
			strings.TrimPrefix(b.disk, "/dev/"))
		b.host.run(t, `modprobe ext4; mkfs.ext4 -q %[1]s; mkdir /tmp/fs; mount %[1]s /tmp/fs
			head -c 8M /dev/urandom >/tmp/data`, b.disk)
		wait := b.host.start(t, `until [ -e /tmp/stop ]; do
				dd if=/tmp/data of=/tmp/fs/copy bs=1M conv=fsync status=none
				dd if=/tmp/fs/copy bs=1M iflag=direct status=none | cmp - /tmp/data
			done`)
		b.host.awaitWrites(t, b.disk)
		b.daemon.Crash(t)
		b.daemon.Restart(t)
		b.host.awaitWrites(t, b.disk)
		b.host.run(t, "touch /tmp/stop")
		wait()
		b.host.run(t, "umount /tmp/fs; e2fsck -fn %s", b.disk)
	})

	t.Run("a message times out", func(t *testing.T) {
		must(t, syscall.Kill(other.PID(), syscall.SIGSTOP))
		defer syscall.Kill(other.PID(), syscall.SIGCONT) //nolint:errcheck // It is for a test that has failed.
		b.host.run(t, "setpci -s 00:10.0 8.l")
		must(t, syscall.Kill(other.PID(), syscall.SIGCONT))
		awaitProblem(t, other, "x-msg-timeout")
	})
}

// TestVirtioMem gives the device a mapping for each 2 MiB.
func TestVirtioMem(t *testing.T) {
	b := newBench(t, rig.Options{Supervised: true}, "-m", "1G,maxmem=4G",
		"-object", "memory-backend-memfd,id=more,size=3G,share=on,reserve=off",
		"-device", "virtio-mem-pci,memdev=more,requested-size=3G")
	// Programs get movable memory first, so fio's buffers are there.
	b.host.run(t, "echo online_movable >/sys/devices/system/memory/auto_online_blocks; modprobe virtio_mem")
	b.host.until(t, `[ "$(awk '/MemTotal/ {print $2}' /proc/meminfo)" -gt 3900000 ]`)
	b.daemon.Crash(t)
	b.host.run(t, "%s --filename=%s --rw=randwrite --bs=64k --size=8m", fioVerified, b.disk)
}
