//go:build lab

package lab

import (
	"fmt"
	"path/filepath"
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	nvmepb "github.com/npid-project/npid/proto/sma/nvme"
	"github.com/npid-project/npid/test/internal/rig"
)

// TestOrchestration gives a running guest its drives, in the two ways that spdk-csi uses.
func TestOrchestration(t *testing.T) {
	target := newNvmet(t)
	address := target.listen(t, 1)
	qmp := filepath.Join(rig.Folder(t), "qmp")
	host := startHost(t, "-qmp", "unix:"+qmp+",server=on,wait=off",
		"-device", "pci-bridge,id=drives,chassis_nr=1",
		"-object", "memory-backend-memfd,id=private,size=128M,share=off",
		"-netdev", "user,id=net", "-device", "virtio-net-pci,netdev=net,romfile=")
	daemon := rig.StartDaemon(t, rig.Options{Supervised: true, Config: fmt.Sprintf("qmp: {address: 'unix:%s', timeout: 50s, buses: [{name: drives, count: 32}]}", qmp)})

	t.Run("hot-plug", func(t *testing.T) {
		for range 2 { // in the same slot
			created, err := daemon.SMA.CreateDevice(rig.Context(t), &smapb.CreateDeviceRequest{
				Params: &smapb.CreateDeviceRequest_Nvme{Nvme: &nvmepb.DeviceParameters{PhysicalId: 3}},
			})
			must(t, err)
			volume := target.addVolume(t, 4096, 16)
			daemon.AttachOverSMA(t, &npidv1.Device{Handle: created.GetHandle()}, volume.id, address)
			host.until(t, "grep -qs %s /sys/bus/pci/devices/*/nvme/*/*/uuid", volume.id)
			host.run(t, "grep MSI.*nvme /proc/interrupts")
			daemon.Crash(t)
			host.run(t, "%s --filename=%s --rw=randwrite --bs=16k --size=4m", fioVerified, host.disk(t, volume.id))

			daemon.Detach(t, volume.id)
			host.until(t, "! grep -qs %s /sys/block/nvme*/uuid", volume.id)
			_, err = daemon.SMA.DeleteDevice(rig.Context(t), &smapb.DeleteDeviceRequest{Handle: created.GetHandle()})
			must(t, err)
			host.run(t, "! grep -x 0x010802 /sys/bus/pci/devices/*/class") // spdk-csi takes a slot that is empty here.
		}
		awaitProblem(t, daemon, `"private" lacks share=on`)
	})

	t.Run("nvme connect", func(t *testing.T) {
		const nqn = "nqn.2026-12.test:exported"
		created, err := daemon.Control.CreateDevice(rig.Context(t), &npidv1.CreateDeviceRequest{Spec: &npidv1.DeviceSpec{
			Kind: &npidv1.DeviceSpec_Tcp{Tcp: &npidv1.TcpSpec{Subnqn: nqn, Listeners: []string{"127.0.0.1:0"}, Hosts: []string{hostNQN}}},
		}})
		must(t, err)
		volume := target.addVolume(t, 512, 16)
		daemon.AttachOverSMA(t, created.GetDevice(), volume.id, address)
		host.connect(t, created.GetDevice().GetSpec().GetTcp(), volume.id)
		host.run(t, "%s --filename=%s --rw=randwrite --bsrange=512-512k --size=12m", fioVerified, host.disk(t, volume.id))
		host.run(t, "nvme disconnect -n %s", nqn)
	})
}
