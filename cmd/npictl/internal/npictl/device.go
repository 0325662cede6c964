package npictl

import (
	"context"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (a *app) deviceCommand() *cobra.Command {
	name := operand{what: "a device's name, such as pf0vf0", complete: a.completing(a.deviceNames)}
	return group("device", "Create, list and delete the drives that hosts see",
		a.createDeviceCommand(),
		a.listDevicesCommand(),
		a.showDeviceCommand(name),
		a.leaf(&cobra.Command{Use: "delete DEVICE", Aliases: []string{"rm"}, Short: "Delete a device that has no volumes"}, name, a.deleteDevice),
	)
}

func (a *app) createDeviceCommand() *cobra.Command {
	pcie, tcp := &npidv1.PcieSpec{}, &npidv1.TcpSpec{}
	cmd := &cobra.Command{
		Use: "create DEVICE", Aliases: []string{"add"}, Short: "Create a PCIe function, a virtio-blk disk or an NVMe/TCP subsystem",
		Long: "Create a device. A name like pf0vf1 makes that PCIe function, virtio0 a virtio-blk disk, and an NQN an NVMe/TCP subsystem.",
		Example: `  npictl device create pf0vf1 --max-queues 4
  npictl device create virtio0 --owner libvirt-qemu
  npictl device create nqn.2026-01.com.example:vm1 --listen 127.0.0.1:4421 --allow-any-host`,
	}
	f := cmd.Flags()
	enumFlag(cmd, &pcie.Transport, "transport", "how a host reaches the function")
	enumFlag(cmd, &pcie.Doorbells, "doorbells", "how a vfio-user client rings doorbells")
	enumFlag(cmd, &pcie.Interrupts, "interrupts", "the interrupts that a vfio-user device offers")
	f.StringVar(&pcie.Owner, "owner", "", "the `user` that may connect, in place of the daemon's group")
	f.StringVar(&pcie.Group, "group", "", "the `group` that may connect, in place of the daemon's")
	f.Uint32Var(&pcie.MaxQueues, "max-queues", 0, "the most I/O queues that the host may make")
	f.BoolVar(&pcie.NoShadowDoorbells, "no-shadow-doorbells", false, "do not offer shadow doorbells to the host")
	request := &npidv1.CreateDeviceRequest{}
	f.StringVar(&request.Serial, "serial", "", "the serial `number` that the host sees, if not a random one")
	f.StringVar(&request.Nqn, "nqn", "", "the subsystem `NQN` that the host sees, if not a random one")
	labelFlag(cmd, &request.Labels)
	outage := f.Duration("max-outage", 10*time.Minute, "the longest outage of a volume that a Linux host waits out")
	f.StringSliceVar(&tcp.Listeners, "listen", nil, "`ip:port` on which the subsystem listens (repeatable)")
	f.StringArrayVar(&tcp.Hosts, "allow-host", nil, "`NQN` of a host that may connect (repeatable)")
	f.BoolVar(&tcp.AllowAnyHost, "allow-any-host", false, "let every host connect")
	return a.leaf(cmd, operand{what: "a name: a function such as pf0vf0, a disk such as virtio0, or an NQN"}, func(ctx context.Context, name string) error {
		if *outage < 0 {
			return usagef("--max-outage cannot be negative")
		}
		if f.Changed("max-outage") {
			pcie.MaxOutageSeconds = new(uint32(min(math.Ceil(outage.Seconds()), math.MaxUint32)))
		}
		spec, err := deviceSpec(name, pcie, tcp)
		if err != nil {
			return err
		}
		request.Spec = spec
		reply, err := a.client.CreateDevice(ctx, request)
		if err != nil {
			return err
		}
		a.warn(reply.GetWarnings())
		d := reply.GetDevice()
		return a.show(d, func() {
			a.printf("Device %s is at %s (%s).", d.GetName(), deviceAddress(d), deviceKind(d))
			if tcp := d.GetSpec().GetTcp(); tcp != nil && !tcp.GetAllowAnyHost() && len(tcp.GetHosts()) == 0 {
				a.printf("No host may connect: it has neither --allow-host nor --allow-any-host.")
			}
		})
	})
}

var functionForm = regexp.MustCompile(`^pf(0|[1-9]\d{0,8})vf(0|[1-9]\d{0,8})$`)

func deviceSpec(name string, pcie *npidv1.PcieSpec, tcp *npidv1.TcpSpec) (*npidv1.DeviceSpec, error) {
	if strings.HasPrefix(name, "nqn.") {
		if proto.Size(pcie) > 0 {
			return nil, usagef("--transport, --owner, --group, --interrupts, --doorbells, --no-shadow-doorbells, --max-outage and --max-queues are for PCIe functions, not subsystems")
		}
		if len(tcp.GetListeners()) == 0 {
			return nil, usagef("a subsystem needs --listen")
		}
		tcp.Subnqn = name
		return &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Tcp{Tcp: tcp}}, nil
	}
	if parts := virtioForm.FindStringSubmatch(name); parts != nil {
		return virtioSpec(parts[1], pcie, tcp)
	}
	parts := functionForm.FindStringSubmatch(name)
	if parts == nil {
		return nil, usagef("%q is neither a function, such as pf0vf1, nor a disk, such as virtio0, nor an NQN", name)
	}
	if proto.Size(tcp) > 0 {
		return nil, usagef("--listen, --allow-host and --allow-any-host are for subsystems, not PCIe functions")
	}
	physical, _ := strconv.Atoi(parts[1])
	virtual, _ := strconv.Atoi(parts[2])
	pcie.PhysicalId, pcie.VirtualId = uint32(physical), uint32(virtual)
	return &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: pcie}}, nil
}

func deviceKind(d *npidv1.Device) string {
	if d.GetSpec().GetTcp() != nil {
		return "nvme-tcp"
	}
	if d.GetSpec().GetVirtioBlk() != nil {
		return "virtio-blk"
	}
	return word(d.GetSpec().GetPcie().GetTransport())
}

func deviceAddress(d *npidv1.Device) string {
	return d.GetPath() + strings.Join(d.GetSpec().GetTcp().GetListeners(), ",")
}

// deviceState spells out the states whose one word says little.
func deviceState(d *npidv1.Device) string {
	switch d.GetState() {
	case npidv1.DeviceState_DEVICE_STATE_WAITING:
		return "waiting for a host"
	case npidv1.DeviceState_DEVICE_STATE_ACTIVE:
		return list("active", when(d.GetQueues() > 0, plural(d.GetQueues(), "queue")))
	}
	return word(d.GetState())
}

func (a *app) listDevicesCommand() *cobra.Command {
	var selected selector
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List devices"}
	selectorFlag(cmd, &selected, "list only those with these labels")
	return a.leaf(cmd, operand{}, func(ctx context.Context, _ string) error { return a.listDevices(ctx, selected) })
}

func (a *app) listDevices(ctx context.Context, selected selector) error {
	reply, err := a.client.ListDevices(ctx, &npidv1.ListDevicesRequest{})
	if err != nil {
		return err
	}
	reply.Devices = slices.DeleteFunc(reply.Devices, func(d *npidv1.Device) bool { return !selected.matches(d.GetLabels()) })
	return a.show(reply, func() {
		t := newTable("DEVICE", "KIND", "STATE", "QUEUES", "VOLUMES", "ADDRESS")
		for _, d := range reply.GetDevices() {
			t.row(d.GetName(), deviceKind(d), word(d.GetState()), d.GetQueues(), len(d.GetVolumeIds()), deviceAddress(d))
		}
		t.print(a.stdout)
	})
}

func (a *app) showDevice(ctx context.Context, name string) error {
	reply, err := a.client.GetDevice(ctx, &npidv1.GetDeviceRequest{Device: name})
	if err != nil {
		return err
	}
	d := reply.GetDevice()
	return a.show(d, func() {
		var t table
		t.field("Device", d.GetName())
		t.field("Kind", deviceKind(d))
		t.field("Address", deviceAddress(d))
		t.field("State", deviceState(d))
		t.field("Last error", d.GetLastError())
		if pcie := d.GetSpec().GetPcie(); pcie != nil {
			t.field("Most queues", fmt.Sprint(pcie.GetMaxQueues()))
			t.field("Doorbells", word(pcie.GetDoorbells()))
			t.field("Interrupts", when(pcie.GetInterrupts() != 0, word(pcie.GetInterrupts())))
			t.field("Owner", pcie.GetOwner())
			t.field("Group", pcie.GetGroup())
		}
		if virtio := d.GetSpec().GetVirtioBlk(); virtio != nil {
			t.field("Most queues", fmt.Sprint(virtio.GetMaxQueues()))
			t.field("Owner", virtio.GetOwner())
			t.field("Group", virtio.GetGroup())
		}
		tcp := d.GetSpec().GetTcp()
		t.field("Hosts", list(when(tcp.GetAllowAnyHost(), "any"), list(tcp.GetHosts()...)))
		t.field("NQN", d.GetNqn())
		t.field("Serial", d.GetSerial())
		t.field("SMA handle", d.GetHandle())
		t.field("Labels", describeLabels(d.GetLabels()))
		t.field("Limits", describeLimits(d.GetLimits()))
		for _, id := range d.GetVolumeIds() {
			t.field("Volume", id)
		}
		t.print(a.stdout)
	})
}

func (a *app) deleteDevice(ctx context.Context, name string) error {
	_, missing := a.client.GetDevice(ctx, &npidv1.GetDeviceRequest{Device: name})
	reply, err := a.client.DeleteDevice(ctx, &npidv1.DeleteDeviceRequest{Device: name})
	if err != nil {
		return err
	}
	if missing != nil {
		a.warn([]string{"nothing was deleted; compare the name with `npictl device list`"})
	}
	return a.show(reply, func() {
		if missing != nil { // success all the same, but a typo should show
			a.printf("There is no device %s.", name)
		} else {
			a.printf("Deleted %s.", name)
		}
	})
}
