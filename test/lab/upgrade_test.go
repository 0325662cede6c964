//go:build lab

package lab

import (
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// TestUpgradeUnderLinux boots a host on a release, with two drives from two
// daemons. One is upgraded by a restart and the other by a crash, each under fio.
func TestUpgradeUnderLinux(t *testing.T) {
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		type drive struct {
			upgrade  func(*rig.Daemon, testing.TB)
			daemon   *rig.Daemon
			volumeID string
		}
		drives := []*drive{{upgrade: (*rig.Daemon).Upgrade}, {upgrade: (*rig.Daemon).UpgradeByCrash}}
		target := newNvmet(t)
		for _, d := range drives {
			d.volumeID = target.addVolume(t, 4096, 64).id
		}
		address := target.listen(t, 1)
		var qemu []string
		for _, d := range drives {
			d.daemon = rig.StartDaemon(t, rig.Options{Release: release, Pollers: 2, Supervised: true})
			device := d.daemon.CreateDevice(t, rig.Function(0))
			d.daemon.Attach(t, device, rig.Volume(d.volumeID, address))
			qemu = append(qemu, vfioUserDevice(device.GetPath())...)
		}
		host := startHost(t, qemu...)

		// This lies beyond the load's blocks, so only the release writes it.
		const archive = fioVerified + " --rw=write --bs=64k --offset=32m --size=2m --filename="
		for _, d := range drives {
			disk := host.disk(t, d.volumeID)
			host.run(t, "%s%s", archive, disk)
			stop := host.startLoad(t, disk)
			d.upgrade(d.daemon, t)
			host.awaitWrites(t, disk)
			d.daemon.Restart(t) // What was adopted must be fit to hand on.
			host.awaitWrites(t, disk)
			d.daemon.Install(t, release, d.daemon.Restart) // The release needs a descriptor for each of QEMU's mappings.
			host.awaitWrites(t, disk)
			stop()
			host.run(t, "%s%s --verify_only", archive, disk)
		}
		if log := host.run(t, "dmesg"); strings.Contains(log, "resetting controller") {
			t.Errorf("Linux reset a controller:\n%s", log)
		}
	})
}
