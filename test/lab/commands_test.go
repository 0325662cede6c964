//go:build lab

package lab

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// cardRecipes are those of docs/reference/commands.md. They work on $disk.
const cardRecipes = `
	vendor() { nvme io-passthru $disk --namespace-id=$(cat /sys/block/${disk#/dev/}/nsid) "$@"; }
	result() { vendor "$@" 2>&1 | grep -o '0x[0-9a-f]*$'; }
	digest() { vendor --opcode=0x82 --read --raw-binary --data-len=32 "$@" 2>/dev/null | od -An -v -tx1 | tr -d ' \n'; }
`

// copyBetweenNamespaces copies 300 blocks from namespace 1 to block 7 of namespace 2, and returns their sha256sum.
// It uses the project's own driver, since Linux does not let even root enable that format.
func copyBetweenNamespaces(t *testing.T, path string) string {
	t.Helper()
	ctx, data := rig.Context(t), make([]byte, 300*4096)
	_, _ = rand.Read(data)
	controller, err := host.Open(ctx, path, host.Options{})
	must(t, err)
	source, err := controller.OpenDisk(ctx, 1)
	must(t, err)
	destination, err := controller.OpenDisk(ctx, 2)
	must(t, err)
	must(t, source.WriteAt(ctx, data, 0))
	_, err = destination.Copy(ctx, 7*4096, source.Namespace, host.Span{Length: int64(len(data))})
	must(t, err)
	must(t, controller.Close(ctx))
	return fmt.Sprintf("%x  -", sha256.Sum256(data))
}

// TestCommandsOnTheCard has nvme-cli send Copy, Verify and the vendor commands, over PCIe and NVMe/TCP.
func TestCommandsOnTheCard(t *testing.T) {
	const nqn = "nqn.2026-12.test:commands"
	target := newNvmet(t)
	first, second, remote := target.addVolume(t, 4096, 16), target.addVolume(t, 4096, 16), target.addVolume(t, 512, 16)
	address := target.listen(t, 1)
	daemon := rig.StartDaemon(t, rig.Options{})
	device := daemon.CreateDevice(t, rig.Function(0))
	daemon.AttachOverSMA(t, device, first.id, address)
	daemon.AttachOverSMA(t, device, second.id, address)
	exported, err := daemon.Control.CreateDevice(rig.Context(t), &npidv1.CreateDeviceRequest{Spec: &npidv1.DeviceSpec{
		Kind: &npidv1.DeviceSpec_Tcp{Tcp: &npidv1.TcpSpec{Subnqn: nqn, Listeners: []string{"127.0.0.1:0"}, Hosts: []string{hostNQN}}},
	}})
	must(t, err)
	daemon.AttachOverSMA(t, exported.GetDevice(), remote.id, address)
	copied := copyBetweenNamespaces(t, device.GetPath())
	host := startHost(t, append(vfioUserDevice(device.GetPath()), "-netdev", "user,id=net", "-device", "virtio-net-pci,netdev=net,romfile=")...)
	disk, other := host.disk(t, first.id), host.disk(t, second.id)
	on := func(t *testing.T, disk, script string) string {
		t.Helper()
		return host.run(t, "disk=%s%s%s", disk, cardRecipes, script)
	}
	same := func(t *testing.T, what, got, want string) {
		t.Helper()
		if got != strings.TrimSuffix(want, "  -") {
			t.Errorf("%s is %q, want %q", what, got, want)
		}
	}
	// checkCopy looks for 300 blocks as the host sees them, and as cryptsetup decrypts them at the target.
	checkCopy := func(t *testing.T, v *nvmetVolume, lba int, want string) {
		t.Helper()
		target.openPlain(t, v)
		defer target.run(t, "cryptsetup close plain")
		for _, e := range []end{{host.guest, host.disk(t, v.id)}, {target.guest, "/dev/mapper/plain"}} {
			if got := e.read(t, v.blockBytes, lba); got != want {
				t.Errorf("%s has %s, want %s", e.disk, got, want)
			}
		}
	}
	written := end{host.guest, disk}.write(t, 4096, 1001)

	t.Run("copy", func(t *testing.T) {
		host.run(t, `nvme id-ctrl %[1]s | grep -E '^ocfs +: 0x5$'
			nvme id-ns %[1]s | grep -cE '^(mssrl +: 4096|mcl +: 4096|msrc +: 127)$' | grep -x 3
			nvme copy %[1]s --sdlba=2003 --slbs=1001,1008,1201 --blocks=6,192,99
			nvme verify %[1]s --start-block=0 --block-count=4095
			{ nvme copy %[1]s --sdlba=1002 --slbs=1001 --blocks=1 2>&1 || true; } | grep -i 'overlap\|0x.187'`, disk)
		checkCopy(t, first, 2003, written)
	})

	t.Run("copy between namespaces", func(t *testing.T) {
		checkCopy(t, second, 7, copied)
		host.run(t, "{ nvme copy %s --format=2 --sdlba=2000 --snsids=1 --slbs=0 --blocks=0 2>&1 || true; } | grep 'Invalid Field'", other)
	})

	t.Run("computations", func(t *testing.T) {
		same(t, "the digest", on(t, disk, "digest --cdw10=1001 --cdw12=299"), written)
		same(t, "the digest of two commands", on(t, disk, `
			vendor --opcode=0x82 --cdw10=1001 --cdw12=99 --cdw15=1 --read --raw-binary --data-len=104 >/tmp/state 2>/dev/null
			handle=$(result --opcode=0x81 --write --data-len=104 --input-file=/tmp/state)
			digest --cdw10=1101 --cdw12=199 --cdw14=$handle`), written)
		host.run(t, `printf 123456789 | dd of=%[1]s bs=4k seek=3 conv=sync oflag=direct status=none
			dd if=/dev/zero of=%[1]s bs=4k seek=4 count=1 oflag=direct status=none`, other)
		same(t, "the CRC", on(t, other, "result --opcode=0x80 --cdw10=3 --cdw13=$(((4096-9)<<16))"),
			fmt.Sprintf("0x%08x", crc32.Checksum([]byte("123456789"), crc32.MakeTable(crc32.Castagnoli))))
		same(t, "the map", on(t, other, "vendor --opcode=0x86 --cdw12=9 --read --raw-binary --data-len=4 2>/dev/null | od -An -tx1"), "88 03 00 00")
	})

	t.Run("over NVMe/TCP", func(t *testing.T) {
		host.connect(t, exported.GetDevice().GetSpec().GetTcp(), remote.id)
		defer host.run(t, "nvme disconnect -n %s", nqn)
		disk := host.disk(t, remote.id)
		written := end{host.guest, disk}.write(t, 512, 1001)
		host.run(t, "nvme copy %s --sdlba=20003 --slbs=1001 --blocks=299", disk)
		checkCopy(t, remote, 20003, written)

		lines := strings.Fields(on(t, disk, `
			moved() { echo $(($(cat /sys/class/net/eth0/statistics/rx_bytes) + $(cat /sys/class/net/eth0/statistics/tx_bytes))); }
			before=$(moved); digest --cdw12=32767; echo " $(($(moved) - before))"
			dd if=$disk bs=1M iflag=direct status=none | sha256sum`))
		same(t, "the digest of 16 MiB", lines[0], lines[2])
		t.Logf("its network traffic was %s bytes", lines[1])
		if moved, err := strconv.Atoi(lines[1]); err != nil || moved < sha256.Size || moved > 4096 {
			t.Error("that is more than a command and its result")
		}
	})
}
