//go:build lab

package lab

import (
	"encoding/json"
	"strings"
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// bench is a Linux host with one drive, whose first namespace has 64 MiB in blocks of 4096.
type bench struct {
	target  *nvmet
	address string
	volume  *nvmetVolume
	daemon  *rig.Daemon
	device  *npidv1.Device
	host    linuxHost
	disk    string
}

func newBench(t *testing.T, options rig.Options, qemu ...string) *bench {
	t.Helper()
	b := &bench{target: newNvmet(t)}
	b.volume = b.target.addVolume(t, 4096, 64)
	b.address = b.target.listen(t, 1)
	b.daemon = rig.StartDaemon(t, options)
	b.device = b.daemon.CreateDevice(t, rig.Function(0))
	spec := rig.Volume(b.volume.id, b.address)
	spec.Deallocate = new(true)
	b.daemon.Attach(t, b.device, spec)
	b.host = startHost(t, append(vfioUserDevice(b.device.GetPath()), qemu...)...)
	b.disk = b.host.disk(t, b.volume.id)
	return b
}

// TestController asks Linux's tools about the drive, and does to it what Linux can.
func TestController(t *testing.T) {
	b := newBench(t, rig.Options{Pollers: 2}, "-action", "reboot=reset")
	t.Run("identify", b.identify)
	t.Run("counters", b.counters)
	t.Run("error log", b.errorLog)
	t.Run("zeroes, compare and deallocate", b.optionalCommands)
	t.Run("attach, resize and detach", b.namespaceEvents)
	t.Run("PCI reset", b.pciReset)
	t.Run("driver reload", b.driverReload)
	t.Run("reboot", b.reboot)
}

func (b *bench) identify(t *testing.T) {
	var controller struct {
		SN, SubNQN     string
		Ver, MDTS, VWC int
	}
	b.host.runJSON(t, &controller, "nvme id-ctrl -o json /dev/nvme0")
	if strings.TrimSpace(controller.SN) != b.device.GetSerial() || controller.SubNQN != b.device.GetNqn() ||
		controller.Ver != 0x10400 || 4096<<controller.MDTS < 128<<10 || controller.VWC&1 == 0 {
		t.Errorf("id-ctrl gave %+v for %v", controller, b.device)
	}

	var namespace struct {
		NSZE  int
		NGUID string
		LBAFs []struct{ DS int }
	}
	b.host.runJSON(t, &namespace, "nvme id-ns -o json %s", b.disk)
	if namespace.NSZE != 64<<20/4096 || namespace.LBAFs[0].DS != 12 || namespace.NGUID != strings.ReplaceAll(b.volume.id, "-", "") {
		t.Errorf("id-ns gave %+v for volume %s", namespace, b.volume.id)
	}

	report := b.host.run(t, "smartctl -a %s", b.disk)
	for _, want := range []string{"self-assessment test result: PASSED", b.device.GetSerial(), "67,108,864"} {
		if !strings.Contains(strings.ReplaceAll(report, ",", ""), strings.ReplaceAll(want, ",", "")) {
			t.Errorf("smartctl does not say %q:\n%s", want, report)
		}
	}
}

type smartLog struct {
	Reads, Writes, UnitsRead, UnitsWritten, Errors int64
}

func (b *bench) smartLog(t *testing.T) smartLog {
	t.Helper()
	var fields map[string]json.Number
	b.host.runJSON(t, &fields, "nvme smart-log -o json /dev/nvme0")
	get := func(name string) int64 {
		value, err := fields[name].Int64()
		must(t, err)
		return value
	}
	return smartLog{get("host_read_commands"), get("host_write_commands"), get("data_units_read"), get("data_units_written"), get("num_err_log_entries")}
}

func (b *bench) counters(t *testing.T) {
	want := b.smartLog(t)
	// 125 blocks of 4096 bytes make one data unit.
	b.host.run(t, `dd if=/dev/zero of=%[1]s bs=20k count=75 oflag=direct status=none
		dd if=%[1]s of=/dev/null bs=20k count=50 iflag=direct status=none`, b.disk)
	want.Writes += 75
	want.UnitsWritten += 3
	want.Reads += 50
	want.UnitsRead += 2
	if got := b.smartLog(t); got != want {
		t.Errorf("the SMART log has %+v, want %+v", got, want)
	}
}

func (b *bench) errorLog(t *testing.T) {
	before := b.smartLog(t).Errors
	if output := b.host.run(t, "! nvme read %s -s 999999 -c 0 -z 4096", b.disk); !strings.Contains(output, "LBA Out of Range") {
		t.Errorf("a read past the end gave: %s", output)
	}
	var log struct {
		Errors []struct {
			Count  int64 `json:"error_count"`
			Status int   `json:"status_field"`
			LBA    int
			NSID   int
		}
	}
	b.host.runJSON(t, &log, "nvme error-log -o json -e 1 /dev/nvme0")
	if e := log.Errors[0]; e.Count != before+1 || e.Status&0x7ff != 0x80 || e.LBA != 999999 || e.NSID != 1 {
		t.Errorf("after %d errors the newest entry is %+v", before, e)
	}
}

func (b *bench) optionalCommands(t *testing.T) {
	b.host.run(t, `disk=%s
		head -c 1M /dev/urandom >/tmp/random
		fill() { dd if=/tmp/random of=$disk bs=1M seek=1 oflag=direct status=none; }
		expect_zeroes_in_the_middle() {
			cmp <(dd if=$disk bs=1M skip=1 count=1 iflag=direct status=none) \
				<(head -c 4k /tmp/random; head -c $((254 * 4096)) /dev/zero; tail -c 4k /tmp/random)
		}
		fill
		nvme compare $disk -s 256 -c 7 -z 32768 -d /tmp/random
		(nvme compare $disk -s 257 -c 7 -z 32768 -d /tmp/random 2>&1 || true) | grep 'Compare Failure'
		nvme write-zeroes $disk -s 257 -c 253
		expect_zeroes_in_the_middle
		fill
		nvme dsm $disk --ad -s 257,300 -b 43,211
		expect_zeroes_in_the_middle`, b.disk)
	b.target.run(t, "cmp -n 4096 <(dd if=%s bs=4k skip=300 count=1 iflag=direct status=none) /dev/zero", b.volume.disk)
}

func (b *bench) namespaceEvents(t *testing.T) {
	volume := b.target.addVolume(t, 512, 8)
	b.daemon.AttachOverSMA(t, b.device, volume.id, b.address)
	disk := b.host.disk(t, volume.id)

	b.target.resize(t, volume, 12)
	b.host.until(t, "[ $(blockdev --getsize64 %s) = %d ]", disk, 12<<20)
	b.host.run(t, "%s --filename=%s --rw=write --bs=64k --offset=11m --size=1m", fioVerified, disk)

	b.daemon.Detach(t, volume.id)
	b.host.until(t, "[ ! -e %s ]", disk)
}

func (b *bench) pciReset(t *testing.T) {
	stop := b.host.startLoad(t, b.disk)
	for range 2 {
		b.host.run(t, "echo flr >/sys/class/nvme/nvme0/device/reset_method; echo 1 >/sys/class/nvme/nvme0/device/reset")
		b.host.awaitWrites(t, b.disk)
	}
	stop()
}

// interrupt writes a pattern, and calls act while fio writes to other blocks. Afterwards the pattern must be there.
func (b *bench) interrupt(t *testing.T, act func()) {
	t.Helper()
	const pattern = fioVerified + " --filename=%s --rw=randwrite --bs=32k --offset=32m --size=4m %s"
	b.host.run(t, pattern, b.disk, "--do_verify=0")
	b.host.checkKernelLog(t)
	b.host.start(t, "fio --name=load --filename=%s --direct=1 --ioengine=libaio --iodepth=32 --rw=randwrite --bs=64k --size=24m --time_based --runtime=60", b.disk)
	b.host.awaitWrites(t, b.disk)
	act()
	b.disk = b.host.disk(t, b.volume.id)
	b.host.run(t, pattern, b.disk, "--verify_only")
}

func (b *bench) driverReload(t *testing.T) {
	b.interrupt(t, func() {
		// Linux itself fails what fio submits to a disk that it has removed, so its log is cleared of that.
		b.host.run(t, `echo 1 >/sys/class/nvme/nvme0/device/remove
			until modprobe -r nvme 2>/dev/null; do [ $SECONDS -lt 60 ]; sleep 0.2; done
			if dmesg -c | grep -i "nvme.*timeout"; then exit 1; fi
			echo 1 >/sys/bus/pci/rescan
			modprobe nvme`)
	})
}

func (b *bench) reboot(t *testing.T) {
	b.interrupt(t, func() {
		b.host.start(t, "echo b >/proc/sysrq-trigger")
		_, err := b.host.await(b.host.boots, bootTimeout)
		must(t, err)
		b.host.run(t, "modprobe nvme")
	})
}
