package npictl

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const passphraseFlag = "passphrase-file"

// luksFlags are the part of attachFlags that is about a LUKS2 header.
type luksFlags struct {
	on             bool
	passphraseFile string
	options        npidv1.Luks2
}

func (l *luksFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.BoolVar(&l.on, "luks2", false, "take the key from the volume's LUKS2 header")
	f.StringVar(&l.passphraseFile, passphraseFlag, "", "`file` with the LUKS2 passphrase, in which every byte counts")
	f.BoolVar(&l.options.Format, "format", false, "write a new LUKS2 header, which destroys the volume's data")
	f.Uint32Var(&l.options.SectorBytes, "sector-size", 0, "with --format: 512 or 4096 `bytes`, if not the volume's block size")
	f.BoolVar(&l.options.RandomPassphrase, "random-passphrase", false, "with --format: it cannot be guessed, so skip the slow key derivation")
	f.BoolVar(&l.options.ResumeRekey, "resume-rekey", false, "carry on an unfinished rekey; no other card may have the volume")
}

func (l *luksFlags) check(o *attachFlags) error {
	switch {
	case !l.options.Format && (l.options.SectorBytes != 0 || l.options.RandomPassphrase):
		return usagef("--sector-size and --random-passphrase need --format")
	case !l.on && (l.passphraseFile != "" || l.options.Format):
		return usagef("--passphrase-file and --format need --luks2")
	case !l.on && l.options.ResumeRekey:
		return usagef("--resume-rekey needs --luks2")
	case l.on && (o.keyFile != "" || (l.passphraseFile == "") == (o.encryption.KeyRef == "")):
		return usagef("--luks2 needs one of --passphrase-file and --key-ref, and no --key-file")
	}
	return nil
}

func (a *app) readLUKS(o *attachFlags) (err error) {
	if o.luks.on {
		o.spec.Encryption, o.encryption.Luks2 = o.encryption, &o.luks.options
		o.luks.options.Passphrase, err = a.readPassphrase(passphraseFlag, o.luks.passphraseFile)
	}
	return err
}

// readPassphrase keeps every byte, as cryptsetup does with a key file. It returns nil for no path.
func (a *app) readPassphrase(flag, path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	content, err := a.readKeyFile(flag, path)
	if err == nil && len(content) == 0 {
		err = fmt.Errorf("--%s: the file is empty", flag)
	}
	return content, err
}

func (a *app) addPassphraseCommand(id operand) *cobra.Command {
	var presentFile, newFile string
	request := new(npidv1.AddPassphraseRequest)
	cmd := &cobra.Command{Use: "add-passphrase VOLUME --new-passphrase-file FILE", Short: "Let one more passphrase open a LUKS2 volume"}
	cmd.Flags().StringVar(&presentFile, passphraseFlag, "", "`file` with a present passphrase; not needed if the volume has a key reference")
	cmd.Flags().StringVar(&newFile, "new-passphrase-file", "", "`file` with the new one")
	cmd.Flags().BoolVar(&request.RandomPassphrase, "random-passphrase", false, "the new one cannot be guessed, so skip the slow key derivation")
	return a.leaf(cmd, id, func(ctx context.Context, id string) error {
		if newFile == "" {
			return usagef("give --new-passphrase-file")
		}
		var presentErr, newErr error
		request.VolumeId = id
		request.Passphrase, presentErr = a.readPassphrase(passphraseFlag, presentFile)
		request.NewPassphrase, newErr = a.readPassphrase("new-passphrase-file", newFile)
		if err := errors.Join(presentErr, newErr); err != nil {
			return err
		}
		reply, err := a.client.AddPassphrase(ctx, request)
		return a.showChange(reply.GetVolume(), err, "The new passphrase opens %s.", id)
	})
}

func (a *app) removePassphraseCommand(id operand) *cobra.Command {
	var file string
	cmd := &cobra.Command{Use: "remove-passphrase VOLUME --passphrase-file FILE", Short: "Stop a passphrase from opening a LUKS2 volume"}
	cmd.Flags().StringVar(&file, passphraseFlag, "", "`file` with the passphrase to remove")
	return a.leaf(cmd, id, func(ctx context.Context, id string) error {
		if file == "" {
			return usagef("give --passphrase-file")
		}
		passphrase, err := a.readPassphrase(passphraseFlag, file)
		if err != nil {
			return err
		}
		reply, err := a.client.RemovePassphrase(ctx, &npidv1.RemovePassphraseRequest{VolumeId: id, Passphrase: passphrase})
		return a.showChange(reply.GetVolume(), err, "That passphrase no longer opens %s.", id)
	})
}

func (a *app) showChange(v *npidv1.Volume, err error, format string, arguments ...any) error {
	if err != nil {
		return err
	}
	return a.show(v, func() { a.printf(format, arguments...) })
}
