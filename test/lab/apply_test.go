//go:build lab

package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// TestExportWipeAndApplyUnderLinux gives a second daemon, with no state, only the first one's export.
func TestExportWipeAndApplyUnderLinux(t *testing.T) {
	target, folder := rig.StartTarget(t, 2), rig.Folder(t)
	key, file := filepath.Join(folder, "disk.key"), filepath.Join(folder, "card.yaml")
	npictl := func(d *rig.Daemon, line string) string {
		return rig.Output(t, exec.Command(rig.Program(t, "npictl"), append(strings.Fields(line), "--address", d.Socket)...))
	}
	// look boots a guest, runs prepare on each disk, and returns the disks' names and digests.
	look := func(t *testing.T, d *rig.Daemon, prepare string) (seen string) {
		host := startHost(t, vfioUserDevice(filepath.Join(filepath.Dir(d.Socket), "pf0vf0", "cntrl"))...)
		for _, id := range target.VolumeIDs {
			seen += host.run(t, `disk=%s; %s; cd /sys/block/${disk#/dev/}
				echo $(cat wwid nsid size device/serial device/subsysnqn) $(dd if=$disk bs=1M count=1 iflag=direct status=none | md5sum)`,
				host.disk(t, id), prepare) + "\n"
		}
		return seen
	}
	var before string
	t.Run("export", func(t *testing.T) {
		d := rig.StartDaemon(t, rig.Options{})
		npictl(d, "volume new-key "+key)
		npictl(d, "device create pf0vf0")
		npictl(d, "volume attach -d pf0vf0 --discovery "+target.Address+" "+target.VolumeIDs[0]+" --nsid 5 --key-file "+key)
		npictl(d, "volume attach -d pf0vf0 --discovery "+target.Address+" "+target.VolumeIDs[1])
		before = look(t, d, "dd if=/dev/urandom of=$disk bs=1M count=1 iflag=fullblock oflag=direct conv=fsync status=none")
		must(t, os.WriteFile(file, []byte(npictl(d, "export")), 0o600))
	})
	d := rig.StartDaemon(t, rig.Options{})
	npictl(d, "apply -f "+file)
	after := look(t, d, "true")
	if t.Log(after); after != before || len(strings.Fields(after)) != 14 {
		t.Errorf("the guest had\n%s", before)
	}
}
