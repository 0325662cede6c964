package npictl

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (a *app) discoverCommand() *cobra.Command {
	var direct bool
	cmd := &cobra.Command{
		Use: "discover ADDRESS", Short: "List a target's subsystems and volumes",
		Long: "List the subsystems and volumes that the discovery controller at ADDRESS, a host[:port], offers to the daemon.",
		Example: `  npictl discover 192.0.2.10
  npictl discover 192.0.2.10:4420 --direct --subnqn NQN`,
	}
	attach := new(cobra.Command)
	o := a.addAttachFlags(attach)
	for _, name := range []string{
		"subnqn", "hostnqn", "header-digest", "data-digest", "allow-declined-digests", "host-secret-file", "controller-secret-file",
		"tls-key-file", "tls-identity-version", "tls-legacy-labels", "tls-identity",
	} {
		cmd.Flags().AddFlag(attach.Flag(name))
	}
	cmd.Flag("subnqn").Usage = "list only the subsystem with this `NQN`"
	cmd.Flags().BoolVar(&direct, "direct", false, "ADDRESS is a path to the subsystem of --subnqn, not a discovery controller")
	return a.leaf(cmd, operand{what: "the address of a discovery controller"}, func(ctx context.Context, address string) error {
		c := o.spec.Connection
		if c.Discovery = []string{address}; direct {
			c.Discovery, c.Paths = nil, c.Discovery
		}
		if err := refuseEmpty(cmd, "host-secret-file", "controller-secret-file", "tls-key-file"); err != nil {
			return err
		}
		o.device = "none" // The other checks of an attach apply.
		if err := o.check(); err != nil {
			return err
		}
		if err := a.readKeys(o); err != nil {
			return err
		}
		reply, err := a.client.Discover(ctx, &npidv1.DiscoverRequest{Connection: c})
		if err != nil {
			return err
		}
		return a.show(reply, func() { a.printSubsystems(reply.GetSubsystems()) })
	})
}

func (a *app) printSubsystems(subsystems []*npidv1.RemoteSubsystem) {
	for i, s := range subsystems {
		if i > 0 {
			a.printf("")
		}
		var head table
		head.field("Subsystem", s.GetNqn())
		head.field("Paths", list(s.GetPaths()...))
		head.field("Error", s.GetError())
		head.print(a.stdout)
		t := newTable("NSID", "VOLUME", "SIZE", "BLOCK", "NOTE")
		for _, v := range s.GetVolumes() {
			t.row(v.GetNsid(), v.GetId(), byteSize(float64(v.GetBlocks())*float64(v.GetBlockBytes())), v.GetBlockBytes(),
				list(when(v.GetDevice() != "", "attached to "+v.GetDevice()), when(v.GetEui64() != "", "eui."+v.GetEui64()), v.GetError()))
		}
		if s.GetError() == "" {
			t.print(a.stdout)
		}
	}
}

// volumeNamed returns the id to attach by, from the argument or from --remote-nsid.
func volumeNamed(id string, remoteNSID uint32) (string, error) {
	switch {
	case (id == "") == (remoteNSID == 0):
		return "", usagef("give the volume's UUID, or else --subnqn and --remote-nsid; `npictl discover` lists them")
	case id == "":
		return fmt.Sprint("nsid.", remoteNSID), nil
	}
	return id, nil
}
