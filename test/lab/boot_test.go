//go:build lab

package lab

import (
	"bytes"
	"errors"
	"os/exec"
	"testing"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// bootSector has the BIOS load the next sector, writes that sector's text to the serial port, and ends QEMU with status 85.
var bootSector = []byte{
	0x31, 0xc0, //       xor  ax, ax
	0x8e, 0xd8, //       mov  ds, ax
	0x8e, 0xc0, //       mov  es, ax
	0xb8, 0x01, 0x02, // mov  ax, 0x0201    ; read one sector
	0xb9, 0x02, 0x00, // mov  cx, 2         ; cylinder 0, sector 2
	0x30, 0xf6, //       xor  dh, dh        ; head 0 of the boot drive
	0xbb, 0x00, 0x80, // mov  bx, 0x8000
	0xcd, 0x13, //       int  0x13
	0xbe, 0x00, 0x80, // mov  si, 0x8000
	0xba, 0xf8, 0x03, // mov  dx, 0x3f8
	0xb9, 0x10, 0x00, // mov  cx, 16
	0xfc,       //       cld
	0xf3, 0x6e, //       rep  outsb
	0xb0, 0x2a, //       mov  al, 42
	0xe6, 0xf4, //       out  0xf4, al      ; QEMU exits with 2*42+1
	0xf4, //             hlt
}

func TestSeaBIOSBootsFromAnEncryptedVolume(t *testing.T) {
	target := newNvmet(t)
	volume := target.addVolume(t, 512, 16)
	daemon := rig.StartDaemon(t, rig.Options{})
	device := daemon.CreateDevice(t, rig.Function(0))
	daemon.AttachOverSMA(t, device, volume.id, target.listen(t, 1))

	writeBootSector(t, device)
	bootFirmware(t, device)
}

const greeting = "booted from npid"

func writeBootSector(t *testing.T, device *npidv1.Device) {
	t.Helper()
	image := make([]byte, 1024)
	copy(image, bootSector)
	copy(image[510:], "\x55\xaa"+greeting)
	writeImage(t, device, image)
}

func writeImage(t *testing.T, device *npidv1.Device, image []byte) {
	t.Helper()
	ctx := rig.Context(t)
	controller, err := host.Open(ctx, device.GetPath(), host.Options{})
	must(t, err)
	disk, err := controller.OpenDisk(ctx, 0)
	must(t, err)
	must(t, disk.WriteAt(ctx, image, 0))
	must(t, controller.Close(ctx))
}

func bootFirmware(t *testing.T, device *npidv1.Device) {
	t.Helper()
	bootFirmwareWith(t, vfioUserDevice(device.GetPath()))
}

func bootFirmwareWith(t *testing.T, qemu []string) {
	t.Helper()
	qemu = append(qemu, "-device", "isa-debug-exit,iobase=0xf4")
	t.Setenv("GUEST_SECONDS", "90")
	console, err := exec.Command("bin/qemu", qemu...).CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 85 || !bytes.Contains(console, []byte(greeting)) {
		t.Errorf("QEMU ended with %v, and its console says %q", err, console)
	}
}
