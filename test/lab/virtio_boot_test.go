//go:build lab

package lab

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// SeaBIOS starts SYSLINUX from an encrypted volume, and that loads Linux from it.
func TestLinuxBootsFromVirtio(t *testing.T) {
	folder := rig.Folder(t)
	rig.Output(t, exec.Command("bin/initrd-fio", folder))
	settings := "default vmlinuz initrd=initrd.cpio " + migrantCommandLine + "\n"
	must(t, os.WriteFile(filepath.Join(folder, "syslinux.cfg"), []byte(settings), 0o644))
	format := exec.Command("sh", "-ec", `mformat -C -i disk -t 96 -h 64 -s 32 ::
		syslinux --install disk
		mcopy -i disk vmlinuz initrd.cpio syslinux.cfg ::`)
	format.Dir = folder
	rig.Output(t, format)
	image, err := os.ReadFile(filepath.Join(folder, "disk"))
	must(t, err)

	target := rig.StartTargetOfBlocks(t, uint64(len(image)), 512) // SeaBIOS takes no other block size.
	device := rig.StartDaemon(t, rig.Options{}).CreateVirtio(t, 0, rig.Volume(target.VolumeIDs[0], target.Address))
	writeImage(t, device, image)

	guest := bootMigrant(t, virtioDevice(device, device.GetPath())...)
	if !guest.succeeds(bootTimeout) {
		t.Fatal("the guest did not boot")
	}
	guest.run(fmt.Sprintf("dd if=/dev/vda bs=1M count=1 | sha256sum | grep -q %x", sha256.Sum256(image[:1<<20])))
}
