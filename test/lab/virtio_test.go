//go:build lab

package lab

import (
	"bytes"
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/npid-project/npid/internal/control/qmp"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	"github.com/npid-project/npid/test/internal/rig"
)

var virtioRestarts = flag.Int("virtio-restarts", 4, "how often TestVirtioUnderLinux kills or upgrades the daemon")

// The target is on loopback and executes what it reads at once, so its fence can be short.
const loopbackFence = "fabric: {defaults: {fence_time: 50ms}}"

func virtioDevice(device *npidv1.Device, socket string) []string {
	return qmp.VirtioArguments("disk", socket, device.GetSpec().GetVirtioBlk().GetMaxQueues())
}

func TestVirtioUnderLibblkioAndSeaBIOS(t *testing.T) {
	target := rig.StartTargetWith(t, 512) // SeaBIOS takes no other block size.
	daemon := rig.StartDaemon(t, rig.Options{})
	device := daemon.CreateVirtio(t, 0, rig.Volume(target.VolumeIDs[0], target.Address))
	for _, commands := range [][]string{
		{"write -P 0x5a 64k 3m", "write -z 128k 64k", "discard 4m 1m", "flush"},
		{"read -P 0x5a 64k 64k", "read -P 0 128k 64k", "read -P 0x5a 192k 2m"},
	} {
		arguments := []string{device.GetPath()}
		for _, command := range commands {
			arguments = append(arguments, "-c", command)
		}
		output, err := exec.CommandContext(rig.Context(t), "bin/qemu-io", arguments...).CombinedOutput()
		if err != nil || bytes.Contains(output, []byte("failed")) || bytes.Count(output, []byte("bytes at offset")) != 3 {
			t.Errorf("qemu-io: %v\n%s\n%s", err, output, daemon.Log())
		}
	}
	writeBootSector(t, device)
	bootFirmwareWith(t, virtioDevice(device, device.GetPath()))
}

// TestVirtioUnderLinux plugs a disk into a running guest, takes the daemon from under its ext4, and releases the disk.
func TestVirtioUnderLinux(t *testing.T) {
	target, monitor := rig.StartTargetOf(t, 64<<20), filepath.Join(rig.Folder(t), "qmp")
	host := startHost(t, "-qmp", "unix:"+monitor+",server=on,wait=off", "-device", "pci-bridge,id=drives,chassis_nr=1")
	daemon := rig.StartDaemon(t, rig.Options{Pollers: 2, Supervised: true, Config: fmt.Sprintf(
		"%s\nqmp: {address: 'unix:%s', timeout: 50s, buses: [{name: drives, count: 32}]}", loopbackFence, monitor)})
	host.run(t, "modprobe -a virtio_blk ext4")
	device := daemon.CreateVirtio(t, 3, rig.Volume(target.VolumeIDs[0], target.Address))
	host.until(t, "[ -b /dev/vda ]")
	if got, want := host.run(t, "echo $(cat /sys/block/vda/serial) $(ls /sys/block/vda/mq)"), target.VolumeIDs[0][:20]+" 0 1"; got != want {
		t.Errorf("the serial number and the queues are %q, want %q", got, want)
	}
	host.run(t, "blkdiscard -z -l 1m /dev/vda; mkfs.ext4 -q /dev/vda; mkdir /tmp/disk; mount /dev/vda /tmp/disk; cp /usr/bin/bash /tmp/disk")
	wait := host.start(t, `until [ -e /tmp/stop ]; do
		%s --filename=/tmp/disk/file --rw=randwrite --bsrange=4k-128k --size=16m --verify_backlog=128 --fsync=64 --randseed=$RANDOM >/tmp/fio ||
			{ cat /tmp/fio; exit 1; }
	done`, fioVerified)
	host.until(t, "[ -e /tmp/disk/file ]")
	for i := range *virtioRestarts {
		host.awaitWrites(t, "/dev/vda")
		[]func(testing.TB){daemon.Crash, daemon.Upgrade}[i%2](t)
	}
	host.awaitWrites(t, "/dev/vda")
	daemon.UpgradeCold(t) // Nothing is handed over, so QEMU reconnects.
	host.awaitWrites(t, "/dev/vda")
	host.run(t, "touch /tmp/stop")
	wait()
	host.run(t, "umount /tmp/disk; e2fsck -fn /dev/vda; mount /dev/vda /tmp/disk; cmp /usr/bin/bash /tmp/disk/bash; umount /tmp/disk")

	_, err := daemon.SMA.DeleteDevice(rig.Context(t), &smapb.DeleteDeviceRequest{Handle: device.GetHandle()})
	must(t, err)
	host.run(t, "[ ! -e /sys/block/vda ]")
	daemon.CreateVirtio(t, 3, rig.Volume(target.VolumeIDs[0], target.Address))
	host.until(t, "[ -b /dev/vda ]")
}
