//go:build lab

package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

const corpusBytes = 8 << 20

// corpus lays files of the lab's root end to end in whole blocks, as a file system would, and samples that evenly.
func corpus(t *testing.T, pattern string) (sample []byte) {
	t.Helper()
	root, err := exec.Command("bash", "-c", `. bin/paths.sh; echo -n "$root"`).Output()
	must(t, err)
	names, err := filepath.Glob(filepath.Join(string(root), pattern))
	must(t, err)
	var all []byte
	for _, name := range names {
		if info, err := os.Lstat(name); err == nil && info.Mode().IsRegular() {
			data, err := os.ReadFile(name)
			must(t, err)
			all = append(append(all, data...), make([]byte, -len(data)&4095)...)
		}
	}
	const pieceBytes = 16 << 10
	const pieces = corpusBytes / pieceBytes
	for i := range pieces {
		sample = append(sample, all[len(all)/pieceBytes*i/pieces*pieceBytes:][:pieceBytes]...)
	}
	return sample
}

// addVDO exports a volume of dm-vdo that compresses, and does not deduplicate.
func (n *nvmet) addVDO(t *testing.T) *nvmetVolume {
	t.Helper()
	v := &nvmetVolume{id: uuid.NewString(), nsid: len(n.volumes) + 1, disk: "/dev/mapper/vdo", blockBytes: 4096}
	n.run(t, `modprobe dm-vdo
		truncate -s 4G /tmp/disk-vdo
		disk=$(losetup --find --show /tmp/disk-vdo)
		vdoformat --logical-size=1G --slab-bits=15 --uds-memory-size=0.25 $disk
		dmsetup create vdo --noudevsync --table "0 2097152 vdo V4 $disk 1048576 4096 8192 16380 compression on deduplication off"
		dmsetup mknodes`)
	n.volumes = append(n.volumes, v)
	n.export(t, v)
	t.Cleanup(func() {
		n.configfs(t, "echo 0 >$subsystem/namespaces/%d/enable; dmsetup remove --noudevsync vdo", v.nsid)
	})
	return v
}

func (n *nvmet) blocksUsedByVDO(t *testing.T) int {
	t.Helper()
	count, err := strconv.Atoi(n.run(t, `dmsetup message vdo 0 stats | sed -E 's/.*dataBlocksUsed : ([0-9]+).*/\1/'`))
	must(t, err)
	return count
}

func TestCompressOnVDO(t *testing.T) {
	target := newNvmet(t)
	volume := target.addVDO(t)
	address, daemon := target.listen(t, 1), rig.StartDaemon(t, rig.Options{})
	device := daemon.CreateDevice(t, rig.Function(0))

	var offset int64
	blocksFor := func(data []byte, change func(*npidv1.VolumeSpec)) int {
		ctx, spec, before := rig.Context(t), rig.Volume(volume.id, address), target.blocksUsedByVDO(t)
		change(spec)
		daemon.Attach(t, device, spec)
		defer daemon.Detach(t, volume.id)
		controller, err := host.Open(ctx, device.GetPath(), host.Options{})
		must(t, err)
		defer controller.Abandon()
		disk, err := controller.OpenDisk(ctx, 1)
		must(t, err)
		offset += corpusBytes
		must(t, disk.WriteAt(ctx, data, offset))
		must(t, disk.Flush(ctx))
		got := make([]byte, len(data))
		if must(t, disk.ReadAt(ctx, got, offset)); string(got) != string(data) {
			t.Error("the data does not read back")
		}
		return target.blocksUsedByVDO(t) - before
	}
	for pattern, mostPercent := range map[string]int{"usr/bin/*": 75, "usr/lib/x86_64-linux-gnu/*.so*": 90} {
		data := corpus(t, pattern)
		plain := blocksFor(data, func(spec *npidv1.VolumeSpec) { spec.Encryption = nil })
		without := blocksFor(data, func(*npidv1.VolumeSpec) {})
		with := blocksFor(data, func(spec *npidv1.VolumeSpec) { spec.Compress = true })
		t.Logf("%s takes %d blocks with compress, %d without, and %d unencrypted", pattern, with, without, plain)
		if with <= 0 || 100*with > mostPercent*without {
			t.Errorf("that is not within %d%%", mostPercent)
		}
	}
}

func TestCryptsetupRefusesACompressedVolume(t *testing.T) {
	target, daemon := newNvmet(t), rig.StartDaemon(t, rig.Options{})
	volume := target.addVolume(t, 4096, 17)
	spec := rig.LUKSVolume(volume.id, target.listen(t, 1), true)
	spec.Compress = true
	daemon.Attach(t, daemon.CreateDevice(t, rig.Function(0)), spec)
	daemon.Detach(t, volume.id)
	target.run(t, "printf %%s '%s' >/tmp/passphrase; cryptsetup luksDump %s | grep npid-compress-v1", rig.Passphrase, volume.disk)
	for _, command := range []string{"open " + volume.disk + " refused", "reencrypt " + volume.disk} {
		if output := target.run(t, "cryptsetup -q --key-file /tmp/passphrase %s 2>&1 || true", command); !strings.Contains(output, "requirements") {
			t.Errorf("cryptsetup %s said %q", command, output)
		}
	}
}
