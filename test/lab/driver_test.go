//go:build lab

package lab

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvmf/tcptarget"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// loneVolume has a target to itself, which can go away.
type loneVolume struct {
	*target.Target
	id, disk string
}

func attachLoneVolume(t *testing.T, daemon *rig.Daemon, device *npidv1.Device, name string) *loneVolume {
	t.Helper()
	running, err := target.Start(target.Config{NQN: "nqn.2026-01.test:" + name, Namespaces: []target.Namespace{{Bytes: 256 << 20, BlockBytes: 512}}})
	must(t, err)
	t.Cleanup(func() { must(t, running.Close()) })
	v := &loneVolume{Target: running, id: running.Namespaces[0].UUID.String()}
	daemon.Attach(t, device, rig.Volume(v.id, running.Address()))
	return v
}

func (v *loneVolume) leave(t *testing.T, daemon *rig.Daemon) {
	t.Helper()
	must(t, v.Server.RemoveSubsystem(v.NQN()))
	rig.Eventually(t, "the volume to be offline", func() bool {
		return daemon.Describe(t, v.id).GetState() != npidv1.VolumeState_VOLUME_STATE_ONLINE
	})
}

func (v *loneVolume) comeBack() error {
	return v.Server.AddSubsystem(v.Subsystem, tcptarget.Access{AnyHost: true, Ports: v.Ports})
}

func TestSeaBIOSWaitsForAVolumeThatIsConnecting(t *testing.T) {
	daemon := rig.StartDaemon(t, rig.Options{})
	device := daemon.CreateDevice(t, rig.Function(0))
	volume := attachLoneVolume(t, daemon, device, "boot")
	writeBootSector(t, device)
	volume.leave(t, daemon)
	back := make(chan error, 1)
	time.AfterFunc(12*time.Second, func() { back <- volume.comeBack() }) // SeaBIOS gives a read 5 s.
	bootFirmware(t, device)
	must(t, <-back)
}

// twoVolumes is a Linux host with one drive.
type twoVolumes struct {
	daemon         *rig.Daemon
	host           linuxHost
	troubled, well *loneVolume
}

// TestDriver runs Debian 12's Linux 6.1, whose driver resets a controller differently from later ones.
func TestDriver(t *testing.T) {
	b := &twoVolumes{daemon: rig.StartDaemon(t, rig.Options{Config: "volumes: {io_timeout: 2s}"})}
	device := b.daemon.CreateDevice(t, &npidv1.PcieSpec{MaxOutageSeconds: new(uint32(40))})
	b.troubled, b.well = attachLoneVolume(t, b.daemon, device, "troubled"), attachLoneVolume(t, b.daemon, device, "well")
	t.Setenv("GUEST_KERNEL", "bookworm")
	b.host = startHost(t, vfioUserDevice(device.GetPath())...)
	b.host.run(t, "[[ $(uname -r) = 6.1.* ]]")
	b.troubled.disk, b.well.disk = b.host.disk(t, b.troubled.id), b.host.disk(t, b.well.id)
	t.Run("tools", b.tools)
	t.Run("reset under load", b.resetUnderLoad)
	t.Run("throttled neighbour", b.throttledNeighbour)
	t.Run("advice for a low limit", b.lowLimit)
	t.Run("outage", b.outage)
}

func (b *twoVolumes) limit(t *testing.T, v *loneVolume, iops, bytes uint64) (warnings []string) {
	t.Helper()
	reply, err := b.daemon.Control.SetLimits(rig.Context(t), &npidv1.SetLimitsRequest{
		VolumeId: v.id, Limits: &npidv1.Limits{TotalIops: &iops, TotalBytesPerSecond: &bytes},
	})
	must(t, err)
	return reply.GetWarnings()
}

// flood keeps reads queued on the first CPU, and returns once half of them are.
func (b *twoVolumes) flood(t *testing.T, v *loneVolume, depth int) (stop func()) {
	t.Helper()
	wait := b.host.start(t, `fio --name=flood --filename=%s --direct=1 --ioengine=libaio --rw=randread --iodepth=%d \
		--cpus_allowed=0 --time_based --runtime=600 --thread >/tmp/%[3]s.out &
		until [ -e /tmp/%[3]s ]; do sleep 0.3; done
		rm /tmp/%[3]s; kill -INT $!; wait $! || true
		grep 'err= 0' /tmp/%[3]s.out`, v.disk, depth, v.id)
	b.host.until(t, `read -r reads _ <%s/inflight; [ $reads -gt %d ]`, v.sysfs(), depth/2)
	return func() {
		t.Helper()
		b.limit(t, v, 0, 0)
		b.host.run(t, "touch /tmp/%s", v.id)
		wait()
	}
}

func (v *loneVolume) sysfs() string { return "/sys/block/" + strings.TrimPrefix(v.disk, "/dev/") }

// readWell takes well under a second, and minutes if each read waits behind the other volume's.
func (b *twoVolumes) readWell(t *testing.T) {
	t.Helper()
	b.host.run(t, "timeout 30 taskset 1 dd if=%s of=/dev/null bs=4k count=40 iflag=direct status=none", b.well.disk)
}

func (b *twoVolumes) tools(t *testing.T) {
	for command, want := range map[string]string{
		"nvme list-ctrl /dev/nvme0":                    `0\]:0x1`,
		"nvme smart-log -n 1 /dev/nvme0":               `host_read_commands\s*: [1-9]`,
		"nvme get-feature -H -f 0xe /dev/nvme0":        `timestamp is : [\d,]{13}`,
		"nvme get-feature -f 0xf /dev/nvme0":           `Keep Alive Timer`,
		"nvme get-feature -H -f 0x16 /dev/nvme0":       `\(ACRE\)\s*: True`,
		"nvme get-log -n 1 -i 0xd0 -l 512 /dev/nvme0":  `4e 50 49 44 01 00 17 00 01 00 00 00`,
		"nvme effects-log /dev/nvme0":                  `Write Zeroes`,
		"cat " + b.well.sysfs() + "/queue/write_cache": `write back`,
	} {
		if got := b.host.run(t, "%s || echo failed", command); !regexp.MustCompile(want).MatchString(got) {
			t.Errorf("%s does not say %q:\n%s", command, want, got)
		}
	}
}

func (b *twoVolumes) resetUnderLoad(t *testing.T) {
	for _, v := range []*loneVolume{b.troubled, b.well} {
		b.limit(t, v, 100, 0)
		defer b.flood(t, v, 64)()
	}
	b.host.run(t, "for _ in 1 2 3; do timeout 25 nvme reset /dev/nvme0; sleep 1; done; [ -b %s ]; [ -b %s ]", b.troubled.disk, b.well.disk)
}

func (b *twoVolumes) throttledNeighbour(t *testing.T) {
	b.limit(t, b.troubled, 100, 0)
	defer b.flood(t, b.troubled, 1000)()
	b.readWell(t)
}

func (b *twoVolumes) lowLimit(t *testing.T) {
	advice := regexp.MustCompile(`write (\d+) to`).FindStringSubmatch(strings.Join(b.limit(t, b.troubled, 0, 1<<20), ""))
	if advice == nil || !strings.Contains(b.daemon.Log(), advice[0]) {
		t.Fatalf("the reply advises %q, and the log says:\n%s", advice, b.daemon.Log())
	}
	b.host.run(t, "echo %s >%s/queue/nr_requests", advice[1], b.troubled.sysfs())
	wait := b.host.start(t, "dd if=/dev/zero of=%s bs=1M count=48 conv=fsync status=none", b.troubled.disk)
	const mostWrites = 15 * 8 // 15 s of 128 KiB each
	b.host.until(t, `read -r _ writes <%s/inflight; [ $writes -gt 8 ]`, b.troubled.sysfs())
	b.host.run(t, `for _ in {1..6}; do read -r _ writes <%s/inflight; echo $writes; [ $writes -le %d ]; sleep 0.5; done`, b.troubled.sysfs(), mostWrites)
	b.limit(t, b.troubled, 0, 0)
	wait()
	b.host.run(t, "echo 1023 >%s/queue/nr_requests", b.troubled.sysfs())
}

// Without retry delays, Linux would give up after six tries of 2 s.
func (b *twoVolumes) outage(t *testing.T) {
	b.troubled.leave(t, b.daemon)
	stop := b.flood(t, b.troubled, 600)
	wait := b.host.start(t, "dd if=/dev/zero of=%s bs=4k count=1 oflag=direct conv=fsync status=none", b.troubled.disk)
	end := time.After(18 * time.Second)
	b.readWell(t)
	<-end
	must(t, b.troubled.comeBack())
	wait()
	stop()
}
