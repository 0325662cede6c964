package npictl

import (
	"context"
	"errors"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/nvme/auth"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// attachFlags is a request in the making, and the files that hold its keys.
type attachFlags struct {
	device     string
	spec       *npidv1.VolumeSpec
	encryption *npidv1.Encryption
	tls        *npidv1.Tls
	luks       luksFlags

	keyFile, hostSecretFile, controllerSecretFile, tlsKeyFile string
}

// attachFileFlags must not be empty, as an unset shell variable would leave them.
var attachFileFlags = []string{"key-file", "key-ref", "key-check", passphraseFlag, "host-secret-file", "controller-secret-file", "tls-key-file"}

func (a *app) attachCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "attach VOLUME --device DEVICE", Aliases: []string{"add"}, Short: "Connect a remote volume and show it on a device",
		Long: `Connect a remote volume and show it as a namespace of a device.

VOLUME is the remote namespace's NGUID or UUID, or its wwid, as in uuid.ID or eui.ID.
Without --key-file, --key-ref or --luks2,
data is stored as the host writes it. A key's file may be - for standard input. Settings that
are left out come from the daemon's configuration.`,
		Example: `  npictl volume attach UUID -d pf0vf0 --discovery 192.0.2.10 --key-file disk.key
  npictl volume attach UUID -d pf0vf0 --subnqn NQN --path 192.0.2.10 --path 192.0.2.11`,
	}
	o := a.addAttachFlags(cmd)
	request := &npidv1.AttachVolumeRequest{Volume: o.spec}
	remoteNSID := cmd.Flags().Uint32("remote-nsid", 0, "in place of VOLUME, its `NSID` in the subsystem of --subnqn")
	cmd.Flags().Uint32Var(&request.Nsid, "nsid", 0, "the `NSID` that the host sees, if not the lowest free one")
	labelFlag(cmd, &request.Labels)
	return a.leaf(cmd, operand{what: "the volume's UUID", optional: true}, func(ctx context.Context, id string) error {
		id, err := volumeNamed(id, *remoteNSID)
		if err != nil {
			return err
		}
		if err := refuseEmpty(cmd, attachFileFlags...); err != nil {
			return err
		}
		if err := o.check(); err != nil {
			return err
		}
		if err := a.readKeys(o); err != nil {
			return err
		}
		o.spec.Id = id
		request.Device, request.SecretFiles = o.device, secretFiles(cmd)
		reply, err := a.client.AttachVolume(ctx, request)
		if err != nil {
			return err
		}
		v := reply.GetVolume()
		a.warn(v.GetWarnings())
		return a.show(v, func() {
			a.printf("Volume %s is namespace %d of %s: %s.", v.GetSpec().GetId(), v.GetNsid(), v.GetDevice(), summarizeVolume(v))
		})
	})
}

func (a *app) addAttachFlags(cmd *cobra.Command) *attachFlags {
	o := new(attachFlags)
	a.deviceFlag(cmd, &o.device, "the device that shows the volume")
	o.addSpecFlags(cmd)
	cmd.Flags().BoolVar(&o.spec.ReadOnly, "read-only", false, "refuse writes")
	switchFlag(cmd, &o.spec.Deallocate, "deallocate", "pass deallocations on, which shows the target what is unused")
	return o
}

// addSpecFlags adds those that a move's destination has too.
func (o *attachFlags) addSpecFlags(cmd *cobra.Command) {
	c := &npidv1.Connection{}
	o.spec, o.encryption, o.tls = &npidv1.VolumeSpec{Connection: c}, &npidv1.Encryption{}, &npidv1.Tls{}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringSliceVar(&c.Discovery, "discovery", nil, "`host[:port]` of a discovery controller (repeatable)")
	f.StringSliceVar(&c.Paths, "path", nil, "`host[:port]` of a path to use without discovery (repeatable)")
	f.StringVar(&c.Subnqn, "subnqn", "", "`NQN` of the volume's subsystem; needed with --path")
	f.StringVar(&c.Hostnqn, "hostnqn", "", "`NQN` to connect as")
	enumFlag(cmd, &c.Multipath, "multipath", "how to use several paths")

	f.StringVar(&o.keyFile, "key-file", "", "encrypt with the AES-XTS key in this `file`")
	f.StringVar(&o.encryption.KeyRef, "key-ref", "", "encrypt with the key that a key service holds at `SERVICE:PATH[#FIELD]`")
	f.StringVar(&o.encryption.KeyCheck, "key-check", "", "refuse a key whose check value does not start with these `digits`")
	enumFlag(cmd, &o.encryption.Layout, "layout", "tweak layout")
	enumFlag(cmd, &o.encryption.KeyStorage, "key-storage", "how the daemon keeps the key")
	o.luks.add(cmd)
	f.BoolVar(&o.spec.Compress, "compress", false, "compress each block before it is encrypted, which shows the target how well it compresses")
	exclusiveFlags(cmd, o.spec)

	switchFlag(cmd, &c.HeaderDigest, "header-digest", "check headers with CRC-32C; =false turns it off")
	switchFlag(cmd, &c.DataDigest, "data-digest", "check data with CRC-32C; =false turns it off")
	switchFlag(cmd, &c.AllowDeclinedDigests, "allow-declined-digests", "go on if the target declines a digest")

	f.StringVar(&o.hostSecretFile, "host-secret-file", "", "authenticate with the DHHC-1 secret in this `file`")
	f.StringVar(&o.controllerSecretFile, "controller-secret-file", "", "make the target prove the DHHC-1 secret in this `file`")
	f.StringVar(&o.tlsKeyFile, "tls-key-file", "", "use TLS with the NVMeTLSkey-1 key in this `file`")
	f.Uint32Var(&o.tls.IdentityVersion, "tls-identity-version", 0, "PSK identity `version`: 0 (default) or 1")
	f.BoolVar(&o.tls.LegacyLabels, "tls-legacy-labels", false, "derive the TLS key as libnvme did before 1.16")
	f.StringVar(&o.tls.Identity, "tls-identity", "", "the whole PSK `identity` of a key that is already derived")
}

func (o *attachFlags) check() error {
	if o.device == "" {
		return usagef("give --device; `npictl device list` shows them")
	}
	return o.checkSpec()
}

func (o *attachFlags) checkSpec() error {
	c := o.spec.GetConnection()
	switch {
	case len(c.GetDiscovery()) == 0 && len(c.GetPaths()) == 0:
		return usagef("say where the volume is: give --discovery, or --path and --subnqn")
	case len(c.GetPaths()) > 0 && c.GetSubnqn() == "":
		return usagef("--path needs --subnqn")
	case o.keyFile != "" && o.encryption.KeyRef != "":
		return usagef("give only one of --key-file and --key-ref")
	case o.keyFile == "" && o.encryption.KeyRef == "" && !o.luks.on && proto.Size(o.encryption) > 0:
		return usagef("--layout, --key-check and --key-storage need --key-file or --key-ref")
	case o.keyFile == "" && o.encryption.KeyRef == "" && !o.luks.on && o.spec.Compress:
		return usagef("--compress needs --key-file, --key-ref or --luks2, since a target can compress plaintext by itself")
	case o.hostSecretFile == "" && o.controllerSecretFile != "":
		return usagef("--controller-secret-file needs --host-secret-file")
	case o.tlsKeyFile == "" && proto.Size(o.tls) > 0:
		return usagef("the other --tls flags need --tls-key-file")
	}
	return o.luks.check(o)
}

func (a *app) readKeys(o *attachFlags) error {
	var keyErr, hostErr, controllerErr, tlsErr error
	if o.encryption.KeyRef != "" {
		o.spec.Encryption = o.encryption
	}
	if o.keyFile != "" {
		o.spec.Encryption = o.encryption
		o.encryption.Key, keyErr = a.readVolumeKey(o.keyFile)
	}
	if o.hostSecretFile != "" {
		secrets := &npidv1.Authentication{}
		o.spec.Connection.Authentication = secrets
		secrets.HostSecret, hostErr = readFabricKey(a, "host-secret-file", o.hostSecretFile, auth.ParseSecret)
		secrets.ControllerSecret, controllerErr = readFabricKey(a, "controller-secret-file", o.controllerSecretFile, auth.ParseSecret)
	}
	if o.tlsKeyFile != "" {
		o.spec.Connection.Tls = o.tls
		o.tls.Key, tlsErr = readFabricKey(a, "tls-key-file", o.tlsKeyFile, auth.ParseTLSKey)
	}
	return errors.Join(keyErr, a.readLUKS(o), hostErr, controllerErr, tlsErr)
}
