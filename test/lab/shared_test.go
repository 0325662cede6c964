//go:build lab

package lab

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// The ioctls of linux/pr.h, which reach the driver's pr_ops. Type 1 is Write Exclusive.
const (
	prRegister     = `0x401870c8, pack("QQLL", 0, %d, 0, 0)`
	prReserve      = `0x401070c9, pack("QLL", %d, 1, 0)`
	prPreemptAbort = `0x401870cc, pack("QQLL", %d, %d, 1, 0)`
)

// sharingHost is a guest and its name for a shared volume.
type sharingHost struct {
	*guest
	path string
}

func (h sharingHost) ioctl(t *testing.T, call string, args ...any) {
	t.Helper()
	h.run(t, `perl -e 'open(my $f, "+<", "%s") or die $!; my ($op, $arg) = (%s); my $r = ioctl($f, $op, $arg); defined $r && $r == 0 or die "$r $!"'`,
		h.path, fmt.Sprintf(call, args...))
}

// writes reports whether the host could put a word in the first block. Only a conflict may stop it.
func (h sharingHost) writes(t *testing.T, word string) bool {
	t.Helper()
	output := h.run(t, "echo %s | dd of=%s bs=4096 conv=sync oflag=direct status=none 2>&1 || true", word, h.path)
	if output != "" && !strings.Contains(output, "Invalid exchange") {
		t.Fatalf("the write gave %s", output)
	}
	return output == ""
}

func (h sharingHost) shutsOut(t *testing.T, victim sharingHost, word string) {
	t.Helper()
	if !h.writes(t, word) || victim.writes(t, "stale") {
		t.Fatalf("%s: want only the holder to write", word)
	}
	if found := victim.run(t, "dd if=%s bs=4096 count=1 iflag=direct status=none | tr -d '\\0'", victim.path); found != word {
		t.Fatalf("the block has %q, want %q", found, word)
	}
}

// TestSharedVolumeUnderLinux has two guests of one card preempt each other at Linux's target.
func TestSharedVolumeUnderLinux(t *testing.T) {
	t.Setenv("GUEST_KERNEL", "trixie-backports")
	booted, ports, err := startNvmetGuest()
	must(t, err)
	t.Cleanup(booted.stop)
	target := prepareNvmet(t, booted, ports)
	volume := target.addVolume(t, 4096, 8)
	target.configfs(t, "cd $subsystem/namespaces/%d; echo 0 >enable; echo 1 >resv_enable; echo 1 >enable", volume.nsid)
	daemon, spec := rig.StartDaemon(t, rig.Options{}), rig.Volume(volume.id, target.listen(t, 1), target.listen(t, 2))
	spec.Shared = true

	t.Setenv("GUEST_KERNEL", "")
	var hosts [2]sharingHost
	for i := range hosts {
		device := daemon.CreateDevice(t, rig.Function(i))
		daemon.Attach(t, device, spec)
		g, err := startGuest(guestOptions{cpus: 1, qemu: vfioUserDevice(device.GetPath())})
		must(t, err)
		t.Cleanup(g.stop)
		g.run(t, "modprobe nvme") // Not startHost, since these kernels are meant to log failed writes.
		hosts[i] = sharingHost{g, linuxHost{g}.disk(t, volume.id)}
	}
	a, b := hosts[0], hosts[1]

	a.ioctl(t, prRegister, 10)
	b.ioctl(t, prRegister, 11)
	a.ioctl(t, prReserve, 10)
	a.shutsOut(t, b, "reserved")
	b.ioctl(t, prPreemptAbort, 11, 10)
	b.shutsOut(t, a, "ioctl")

	a.run(t, "nvme resv-register %[1]s --nrkey=12 --rrega=0; nvme resv-acquire %[1]s --crkey=12 --prkey=11 --rtype=1 --racqa=2", a.path)
	a.shutsOut(t, b, "nvme-cli")
	for _, flag := range []string{"", "--eds"} {
		var report struct {
			Regctl             int
			Regctls, Regctlext []struct{ Rkey uint64 }
		}
		b.runJSON(t, &report, "nvme resv-report %s --numd=255 %s -o json", b.path, flag)
		if all := slices.Concat(report.Regctls, report.Regctlext); report.Regctl != 1 || len(all) != 1 || all[0].Rkey != 12 {
			t.Errorf("resv-report %s gives %+v", flag, report)
		}
	}
	for _, h := range hosts { // Each was preempted once, and has two paths.
		const nextType = "$(nvme get-log /dev/nvme0 --log-id=0x80 --log-len=64 -b | od -An -tu1 -j8 -N1)"
		h.until(t, "[ %s = 1 ]", nextType)
		if again := h.run(t, "echo %s", nextType); again == "1" {
			t.Error("a host heard twice that it was preempted")
		}
	}
}
