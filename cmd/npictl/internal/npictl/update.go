package npictl

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/nvme/auth"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// updateFlags is a request in the making, and the files that hold its secrets.
type updateFlags struct {
	request *npidv1.UpdateVolumeRequest
	tls     *npidv1.TlsChange

	paths, discovery                                 []string
	noPaths, noDiscovery                             bool
	hostSecretFile, controllerSecretFile, tlsKeyFile string
}

func (a *app) updateCommand(id operand) *cobra.Command {
	cmd := &cobra.Command{
		Use: "update VOLUME", Short: "Change a volume's paths, multipath policy or secrets, under I/O",
		Long: `Change a volume's paths, discovery endpoints, multipath policy or secrets, under I/O.

--path and --discovery each replace the whole list. What is left out stays as it
is. The daemon connects first, and changes nothing if that fails. Then it drains
the paths that go.`,
		Example: `  npictl volume update UUID --path 192.0.2.20 --path 192.0.2.21
  npictl volume update UUID --disable-path 192.0.2.20
  npictl volume update UUID --host-secret-file new.secret`,
	}
	o := addUpdateFlags(cmd)
	return a.leaf(cmd, id, func(ctx context.Context, id string) error {
		if err := refuseEmpty(cmd, "path", "discovery", "disable-path", "enable-path", "host-secret-file", "controller-secret-file", "tls-key-file"); err != nil {
			return err
		}
		if err := a.completeUpdate(cmd, o); err != nil {
			return err
		}
		o.request.VolumeId = id
		reply, err := a.client.UpdateVolume(ctx, o.request)
		if err != nil {
			return err
		}
		a.noteSecretFiles(ctx, cmd, id)
		v := reply.GetVolume()
		return a.show(v, func() { a.printf("Updated %s: %s, %s paths live.", id, summarizeVolume(v), livePaths(v)) })
	})
}

func addUpdateFlags(cmd *cobra.Command) *updateFlags {
	r := &npidv1.UpdateVolumeRequest{}
	o := &updateFlags{request: r, tls: &npidv1.TlsChange{IdentityVersion: new(uint32), Identity: new(string)}}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringSliceVar(&o.paths, "path", nil, "`host[:port]` of each direct path that the volume is to have (repeatable)")
	f.StringSliceVar(&o.discovery, "discovery", nil, "`host[:port]` of each discovery controller that it is to have (repeatable)")
	f.BoolVar(&o.noPaths, "no-paths", false, "remove every direct path")
	f.BoolVar(&o.noDiscovery, "no-discovery", false, "remove every discovery controller, and the paths that they list")
	f.StringSliceVar(&r.DisablePaths, "disable-path", nil, "drain the path at `host[:port]`, and leave it unconnected (repeatable)")
	f.StringSliceVar(&r.EnablePaths, "enable-path", nil, "use the disabled path at `host[:port]` again (repeatable)")
	enumFlag(cmd, &r.Multipath, "multipath", "how to use several paths")

	f.StringVar(&o.hostSecretFile, "host-secret-file", "", "`file` with the new DHHC-1 secret of the host")
	f.StringVar(&o.controllerSecretFile, "controller-secret-file", "", "`file` with the new DHHC-1 secret of the target")
	f.BoolVar(&r.ClearAuthentication, "clear-authentication", false, "forget the volume's present DHHC-1 secrets")
	f.StringVar(&o.tlsKeyFile, "tls-key-file", "", "`file` with the new NVMeTLSkey-1 key")
	f.Uint32Var(o.tls.IdentityVersion, "tls-identity-version", 0, "PSK identity `version`: 0 or 1")
	switchFlag(cmd, &o.tls.LegacyLabels, "tls-legacy-labels", "derive the TLS key as libnvme did before 1.16; =false turns it off")
	f.StringVar(o.tls.Identity, "tls-identity", "", "the whole PSK `identity` of a key that is already derived")
	f.BoolVar(&r.ClearTls, "clear-tls", false, "forget the volume's present TLS key and settings")
	return o
}

// completeUpdate reads the secrets, and sets only those fields of the request that a flag asked for.
func (a *app) completeUpdate(cmd *cobra.Command, o *updateFlags) error {
	r := o.request
	if o.noPaths && len(o.paths) > 0 || o.noDiscovery && len(o.discovery) > 0 {
		return usagef("--no-paths cannot go with --path, nor --no-discovery with --discovery")
	}
	if o.noPaths || len(o.paths) > 0 {
		r.Paths = &npidv1.AddressList{Addresses: o.paths}
	}
	if o.noDiscovery || len(o.discovery) > 0 {
		r.Discovery = &npidv1.AddressList{Addresses: o.discovery}
	}
	if !cmd.Flag("tls-identity-version").Changed {
		o.tls.IdentityVersion = nil
	}
	if !cmd.Flag("tls-identity").Changed {
		o.tls.Identity = nil
	}
	secrets := &npidv1.Authentication{}
	var hostErr, controllerErr, tlsErr error
	secrets.HostSecret, hostErr = readFabricKey(a, "host-secret-file", o.hostSecretFile, auth.ParseSecret)
	secrets.ControllerSecret, controllerErr = readFabricKey(a, "controller-secret-file", o.controllerSecretFile, auth.ParseSecret)
	o.tls.Key, tlsErr = readFabricKey(a, "tls-key-file", o.tlsKeyFile, auth.ParseTLSKey)
	if err := errors.Join(hostErr, controllerErr, tlsErr); err != nil {
		return err
	}
	if proto.Size(secrets) > 0 {
		r.Authentication = secrets
	}
	if proto.Size(o.tls) > 0 {
		r.Tls = o.tls
	}
	if proto.Size(r) == 0 {
		return usagef("say what to change; `npictl volume update --help` lists the flags")
	}
	return nil
}

// refuseEmpty keeps a script's unset variable from turning protection off, or from passing for a change.
func refuseEmpty(cmd *cobra.Command, flags ...string) error {
	at := slices.IndexFunc(flags, func(name string) bool {
		given := cmd.Flag(name)
		return given.Changed && strings.Trim(given.Value.String(), "[]") == ""
	})
	if at >= 0 {
		return usagef("--%s is empty", flags[at])
	}
	return nil
}

func (a *app) rescanVolume(ctx context.Context, id string) error {
	reply, err := a.client.RescanVolume(ctx, &npidv1.RescanVolumeRequest{VolumeId: id})
	if err != nil {
		return err
	}
	return a.show(reply.GetVolume(), func() { a.printf("Rescanned %s: %s.", id, summarizeVolume(reply.GetVolume())) })
}
