//go:build lab

package lab

import (
	"fmt"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// TestDataPath runs Linux's nvme driver against Linux's target, through encryption and both digests.
func TestDataPath(t *testing.T) {
	target := newNvmet(t)
	volumes := []*nvmetVolume{target.addVolume(t, 4096, 96), target.addVolume(t, 512, 32)}
	address := target.listen(t, 1)
	daemon := rig.StartDaemon(t, rig.Options{})
	device := daemon.CreateDevice(t, rig.Function(0))
	for _, v := range volumes {
		daemon.AttachOverSMA(t, device, v.id, address)
	}
	host := startHost(t, vfioUserDevice(device.GetPath())...)
	disk := host.disk(t, volumes[0].id)

	t.Run("fio", func(t *testing.T) {
		for _, size := range []string{"--bs=4k --size=4m", "--bs=1m --size=36m", "--bsrange=4k-1m --size=24m"} {
			host.run(t, "%s --filename=%s --rw=randwrite %s", fioVerified, disk, size)
		}
		// Buffers that start mid-page cut cipher blocks in two.
		host.run(t, "%s --filename=%s --rw=randwrite --bsrange=512-256k --iomem_align=512 --size=8m", fioVerified, host.disk(t, volumes[1].id))
	})

	t.Run("ext4 survives a reset", func(t *testing.T) {
		host.run(t, `mkfs.ext4 -qF %[1]s; mkdir /tmp/fs; mount %[1]s /tmp/fs
			head -c 2M /dev/urandom >/tmp/data
			(for i in $(seq 12); do dd if=/tmp/data of=/tmp/fs/$i bs=256k conv=fsync status=none; done) &
			until [ -e /tmp/fs/3 ]; do sleep 0.05; done
			nvme reset /dev/nvme0
			wait $!
			umount /tmp/fs
			fsck.ext4 -fn %[1]s
			mount -o ro %[1]s /tmp/fs
			for i in $(seq 12); do cmp /tmp/data /tmp/fs/$i; done
			umount /tmp/fs`, disk)
	})

	for _, v := range volumes {
		t.Run(fmt.Sprint("cryptsetup with blocks of ", v.blockBytes), func(t *testing.T) {
			target.openPlain(t, v)
			defer target.run(t, "cryptsetup close plain")

			hostEnd := end{host.guest, host.disk(t, v.id)}
			targetEnd := end{target.guest, "/dev/mapper/plain"}
			written := hostEnd.write(t, v.blockBytes, 1001)
			if read := targetEnd.read(t, v.blockBytes, 1001); read != written {
				t.Errorf("the host wrote %s, and cryptsetup read %s", written, read)
			}
			if raw := (end{target.guest, v.disk}).read(t, v.blockBytes, 1001); raw == written {
				t.Error("the target holds plaintext")
			}
			written = targetEnd.write(t, v.blockBytes, 4099)
			if read := hostEnd.read(t, v.blockBytes, 4099); read != written {
				t.Errorf("cryptsetup wrote %s, and the host read %s", written, read)
			}
		})
	}
}

// openPlain has cryptsetup decrypt a volume at the target, as /dev/mapper/plain.
func (n *nvmet) openPlain(t *testing.T, v *nvmetVolume) {
	t.Helper()
	largeSectors := ""
	if v.blockBytes > 512 {
		largeSectors = "--iv-large-sectors"
	}
	n.run(t, `echo %s | busybox xxd -r -p >/tmp/key
		cryptsetup open --type plain --cipher aes-xts-plain64 --key-size 512 --key-file /tmp/key --sector-size %d %s %s plain`,
		rig.Key+rig.Key2, v.blockBytes, largeSectors, v.disk)
}

// end is one guest's view of a volume. Its methods move 300 blocks, and return their hash.
type end struct {
	*guest
	disk string
}

func (e end) write(t *testing.T, blockBytes, lba int) string {
	t.Helper()
	return e.run(t, `head -c %d /dev/urandom >/tmp/blocks
		dd if=/tmp/blocks of=%s bs=1M seek=%dB oflag=direct conv=fsync status=none
		sha256sum </tmp/blocks`, 300*blockBytes, e.disk, lba*blockBytes)
}

func (e end) read(t *testing.T, blockBytes, lba int) string {
	t.Helper()
	return e.run(t, "dd if=%s bs=%d skip=%dB count=1 iflag=direct status=none | sha256sum", e.disk, 300*blockBytes, lba*blockBytes)
}
