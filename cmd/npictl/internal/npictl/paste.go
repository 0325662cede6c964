package npictl

import (
	"context"
	"encoding/xml"
	"fmt"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/internal/control/qmp"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// pasteFormats turn a device into what a VM's definition needs, given the size of the VM's memory.
var pasteFormats = map[string]func(d *npidv1.Device, memory string) string{"qemu": qemuArguments, "libvirt": libvirtElements}

var memoryForm = regexp.MustCompile(`^[1-9]\d*[MGT]$`)

func (a *app) showDeviceCommand(name operand) *cobra.Command {
	var format, memory string
	cmd := &cobra.Command{
		Use: "show DEVICE", Aliases: []string{"get"}, Short: "Describe a device, or print what gives it to a VM",
		Example: `  npictl device show pf0vf0 --format qemu --memory 8G
  npictl device show pf0vf0 --format libvirt`,
	}
	cmd.Flags().StringVar(&format, "format", "", "print what to paste into a VM's definition: qemu or libvirt")
	cmd.Flags().StringVar(&memory, "memory", "4G", "the VM's memory `size`, for --format qemu")
	_ = cmd.RegisterFlagCompletionFunc("format", cobra.FixedCompletions([]string{"qemu", "libvirt"}, cobra.ShellCompDirectiveNoFileComp))
	return a.leaf(cmd, name, func(ctx context.Context, name string) error {
		render := pasteFormats[strings.ToLower(format)]
		switch memory = strings.ToUpper(memory); {
		case format == "":
			return a.showDevice(ctx, name)
		case render == nil:
			return usagef("--format is qemu or libvirt, not %q", format)
		case a.json:
			return usagef("give --format or --json, not both")
		case !memoryForm.MatchString(memory):
			return usagef("--memory is a size such as 512M or 8G, not %q", memory)
		}
		reply, err := a.client.GetDevice(ctx, &npidv1.GetDeviceRequest{Device: name})
		if err != nil {
			return err
		}
		d := reply.GetDevice()
		if d.GetSpec().GetVirtioBlk() == nil && d.GetSpec().GetPcie().GetTransport() != npidv1.Transport_TRANSPORT_VFIO_USER {
			return fmt.Errorf("%s is a %s device, and QEMU takes only vfio-user and virtio-blk ones", d.GetName(), deviceKind(d))
		}
		_, err = fmt.Fprintln(a.stdout, render(d, memory))
		return err
	})
}

func driveOf(d *npidv1.Device) qmp.Drive {
	drive := qmp.NewDrive(d.GetPath())
	drive.ID = qmp.DriveID(d.GetName())
	return drive
}

func qemuArguments(d *npidv1.Device, memory string) string {
	device := "-device " + driveOf(d).ShellWord()
	if d.GetSpec().GetVirtioBlk() != nil {
		device = virtioArguments(d)
	}
	return fmt.Sprintf("-m %[1]s -object memory-backend-memfd,id=ram,size=%[1]s,share=on -machine memory-backend=ram \\\n%[2]s", memory, device)
}

const sharedMemoryElements = `<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
`

func libvirtElements(d *npidv1.Device, _ string) string {
	if d.GetSpec().GetVirtioBlk() != nil {
		return sharedMemoryElements + virtioElements(d)
	}
	var value strings.Builder
	_ = xml.EscapeText(&value, []byte(driveOf(d).String())) // A Builder cannot fail.
	// Within single quotes, JSON's double ones can stay readable.
	return sharedMemoryElements + fmt.Sprintf(`<qemu:commandline xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <qemu:arg value='-device'/>
  <qemu:arg value='%s'/>
</qemu:commandline>`, strings.ReplaceAll(value.String(), "&#34;", `"`))
}
