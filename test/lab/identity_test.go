//go:build lab

package lab

import (
	"strings"
	"testing"

	"github.com/google/uuid"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func TestHostSeesThePhysicalBlockSize(t *testing.T) {
	target := newNvmet(t)
	// A loop device takes its physical block size from its logical one, so a RAM disk stands in for a 512e drive.
	v := &nvmetVolume{id: uuid.NewString(), nsid: 1, disk: "/dev/ram0"}
	target.run(t, "modprobe brd rd_nr=1 rd_size=8192")
	target.export(t, v)
	daemon := rig.StartDaemon(t, rig.Options{})
	device := daemon.CreateDevice(t, rig.Function(0))
	daemon.AttachOverSMA(t, device, v.id, target.listen(t, 1))
	host := startHost(t, vfioUserDevice(device.GetPath())...)
	const sizes = "cd /sys/block/$(basename %s)/queue; echo $(cat logical_block_size physical_block_size minimum_io_size)"
	if got := host.run(t, sizes, host.disk(t, v.id)); got != "512 4096 4096" {
		t.Errorf("the host has the sizes %s, and the target's disk %s", got, target.run(t, sizes, v.disk))
	}
}

func TestNamespaceIsOneVolume(t *testing.T) {
	f := newFabric(t)
	nguid := uuid.NewString()
	f.target.configfs(t, "cd $subsystem/namespaces/1; echo 0 >enable; echo %s >device_nguid; echo 1 >enable", nguid)
	spec := f.spec(f.target.listen(t, 1))
	f.daemon.Attach(t, f.device, spec)
	spec.Id = nguid
	f.expectRefusal(t, spec, "another id of volume "+f.volume.id)
}

func TestPathWithAnotherSerialNumberIsRefused(t *testing.T) {
	f := newFabric(t)
	spec := f.spec()
	spec.Connection.Subnqn = f.target.nqn
	spec.Connection.Paths = []string{f.target.listen(t, 1), f.target.listen(t, 2)}
	f.target.configfs(t, "rm ports/2/subsystems/*")
	f.daemon.Attach(t, f.device, spec)
	restart := func(serial string, port int) {
		f.target.unconfigure(t)
		f.target.configure(t)
		f.target.configfs(t, "echo %s >$subsystem/attr_serial", serial)
		f.target.listen(t, port)
	}

	restart("copy", 2)
	rig.Eventually(t, "the status to name the copy", func() bool {
		status, err := f.daemon.Control.GetStatus(rig.Context(t), new(npidv1.GetStatusRequest))
		must(t, err)
		return strings.Contains(strings.Join(status.GetProblems(), "\n"), `serial numbers "copy" and`)
	})

	restart("rebooted", 1) // The target at the volume's own address may change its serial number.
	f.target.listen(t, 2)
	rig.Eventually(t, "both paths to be live", func() bool {
		return f.daemon.Describe(t, f.volume.id).GetState() == npidv1.VolumeState_VOLUME_STATE_ONLINE
	})
}
