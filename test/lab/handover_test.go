//go:build lab

package lab

import (
	"fmt"
	"os/exec"
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// card is a daemon whose virtio-blk device has an exclusive volume.
type card struct {
	*rig.Daemon
	t        *testing.T
	device   *npidv1.Device
	volumeID string
}

func (c card) await(state npidv1.VolumeState, incoming bool) {
	c.t.Helper()
	rig.Eventually(c.t, "a volume that is "+state.String(), func() bool {
		v := c.Describe(c.t, c.volumeID)
		if v.GetState() == npidv1.VolumeState_VOLUME_STATE_LOST && v.GetState() != state || incoming && !v.GetIncoming() {
			c.t.Fatalf("the volume has been taken over: %v", v)
		}
		return v.GetState() == state && v.GetIncoming() == incoming
	})
}

func (c card) awaitDevice(state npidv1.DeviceState) {
	c.t.Helper()
	rig.Eventually(c.t, "a device that is "+state.String(), func() bool {
		reply, err := c.Control.GetDevice(rig.Context(c.t), &npidv1.GetDeviceRequest{Device: c.device.GetName()})
		return err == nil && reply.GetDevice().GetState() == state
	})
}

// quit ends QEMU in order, which stops its devices.
func (m *migrant) quit() {
	m.execute("quit", object{})
	_ = m.qemu.Wait()
}

func TestMigrationOfAnExclusiveVolume(t *testing.T) {
	const online, lost = npidv1.VolumeState_VOLUME_STATE_ONLINE, npidv1.VolumeState_VOLUME_STATE_LOST
	target, image := rig.StartTargetOf(t, fioMiB<<20), rig.Folder(t)
	volume := func(incoming bool) *npidv1.VolumeSpec {
		spec := rig.Volume(target.VolumeIDs[0], target.Address)
		spec.Exclusive, spec.Incoming = new(true), incoming
		return spec
	}
	startCard := func(incoming bool) card {
		daemon := rig.StartDaemon(t, rig.Options{Supervised: true, Config: loopbackFence})
		return card{daemon, t, daemon.CreateVirtio(t, 0, volume(incoming)), target.VolumeIDs[0]}
	}
	startOn := func(c card, arguments ...string) *migrant {
		return startMigrant(t, image, append(virtioDevice(c.device, c.device.GetPath()), arguments...)...)
	}
	from, to := startCard(false), startCard(true)
	rig.Output(t, exec.Command("bin/initrd-fio", image))
	guest := startOn(from)
	if !guest.succeeds(bootTimeout) {
		t.Fatal("the guest did not boot")
	}
	for _, c := range []card{to, from} { // A guest that has not written can go back as it came.
		guest = guest.migrate(startOn(c, "-incoming", "defer"), nil)
		guest.run(fmt.Sprintf(readMiB, 0) + " iflag=direct of=/dev/null")
	}
	to.await(online, true)
	guest.run(startFio)
	guest.run(awaitFio)
	goesOnAtTheSource := func() {
		t.Helper()
		to.awaitDevice(npidv1.DeviceState_DEVICE_STATE_WAITING)
		to.await(online, true)
		guest.run(awaitFio)
		from.await(online, false)
	}

	cancelled := startOn(to, "-incoming", "defer")
	guest.cancelAtSwitchover(cancelled)
	cancelled.stop()
	goesOnAtTheSource()

	// This one has the whole VM, and is never let run. QEMU starts the device all the same when it reconnects.
	paused := startOn(to, "-incoming", "defer", "-S")
	guest.beginMigration(paused.expectGuest(), anyDowntimeMS, false)
	guest.awaitStatus("completed")
	paused.awaitStatus("completed")
	to.UpgradeCold(t)
	to.awaitDevice(npidv1.DeviceState_DEVICE_STATE_ACTIVE)
	paused.quit()
	guest.execute("cont", object{})
	goesOnAtTheSource()

	for range 2 * *migrationTrips {
		guest = guest.migrate(startOn(to, "-incoming", "defer"), func() { from.Crash(t); to.Crash(t) })
		guest.run(awaitFio)
		to.await(online, false)
		from.await(lost, false)
		from.Detach(t, from.volumeID)
		from.awaitDevice(npidv1.DeviceState_DEVICE_STATE_WAITING)
		from.Attach(t, from.device, volume(true))
		from, to = to, from
	}
	goesOnAtTheSource()
}
