//go:build lab

package lab

import (
	"net"
	"regexp"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/control/qmp"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// linuxHost is a guest whose stock nvme driver uses npid's drives.
type linuxHost struct{ *guest }

func vfioUserDevice(socket string) []string {
	return []string{"-device", qmp.NewDrive(socket).String()}
}

// startHost boots a host. When the test ends, its kernel must have had no complaint about NVMe.
func startHost(t *testing.T, qemu ...string) linuxHost {
	t.Helper()
	g, err := startGuest(guestOptions{cpus: 2, qemu: qemu})
	must(t, err)
	t.Cleanup(g.stop)
	h := linuxHost{g}
	h.run(t, "modprobe nvme")
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the host's console:\n%s", h.console())
		} else {
			h.checkKernelLog(t)
		}
	})
	return h
}

var (
	aboutStorage = regexp.MustCompile(`(?i)nvme|I/O error|EXT4|nobody cared`)
	// Linux warns of what its own user did.
	requested = regexp.MustCompile(`resetting controller$|using unchecked data buffer|Compare Failure|LBA Out of Range`)
)

func (h linuxHost) checkKernelLog(t *testing.T) {
	t.Helper()
	for line := range strings.SplitSeq(h.run(t, "dmesg --level=emerg,alert,crit,err,warn"), "\n") {
		if aboutStorage.MatchString(line) && !requested.MatchString(line) {
			t.Errorf("the host's kernel logged: %s", line)
		}
	}
}

// connect reaches an NVMe/TCP device through QEMU's user network, which takes 10.0.2.2 to this machine's loopback.
// Linux fails a keep-alive of its own that falls due during a disconnect, and logs an error. So none falls due
// within a test, and one is sent by hand.
func (h linuxHost) connect(t *testing.T, device *npidv1.TcpSpec, hostID string) {
	t.Helper()
	_, port, err := net.SplitHostPort(device.GetListeners()[0])
	must(t, err)
	h.run(t, `modprobe -a virtio_net nvme-tcp
		ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0
		nvme connect -t tcp -a 10.0.2.2 -s %s -n %s -q %s --hostid %s --hdr-digest --data-digest --keep-alive-tmo=3600
		nvme admin-passthru /dev/$(grep -lx tcp /sys/class/nvme/*/transport | cut -d/ -f5) --opcode=0x18`,
		port, device.GetSubnqn(), hostNQN, hostID)
}

// disk waits for the namespace with a volume's id, and returns its block device.
func (h linuxHost) disk(t *testing.T, volumeID string) string {
	t.Helper()
	h.until(t, "grep -qs %s /sys/block/nvme*/uuid", volumeID)
	name := h.run(t, `for d in $(grep -l %s /sys/block/nvme*/uuid); do d=${d%%/uuid}; [ "$(cat $d/hidden)" = 1 ] || basename $d; done`, volumeID)
	h.until(t, "[ -b /dev/%s ]", name)
	return "/dev/" + name
}

const fioVerified = "fio --name=verified --direct=1 --ioengine=libaio --iodepth=32 --verify=crc32c --verify_fatal=1 --verify_state_save=0"

// startLoad keeps fio writing and verifying a disk. stop fails the test unless every pass succeeded.
func (h linuxHost) startLoad(t *testing.T, disk string) (stop func()) {
	t.Helper()
	h.run(t, "rm -f /tmp/stop")
	wait := h.start(t, `until [ -e /tmp/stop ]; do
		%s --filename=%s --rw=randwrite --bsrange=4k-128k --size=16m --verify_backlog=128 --randseed=$RANDOM >/tmp/fio ||
			{ cat /tmp/fio; exit 1; }
	done`, fioVerified, disk)
	h.awaitWrites(t, disk)
	return func() {
		t.Helper()
		h.run(t, "touch /tmp/stop")
		wait()
	}
}

// awaitWrites returns once a disk has completed some more writes.
func (h linuxHost) awaitWrites(t *testing.T, disk string) {
	t.Helper()
	h.run(t, `count() { read -r _ _ _ _ writes _ </sys/block/%s/stat; }
		count; goal=$((writes + 40))
		until count; [ $writes -ge $goal ]; do [ $SECONDS -lt 90 ]; sleep 0.05; done`, strings.TrimPrefix(disk, "/dev/"))
}
