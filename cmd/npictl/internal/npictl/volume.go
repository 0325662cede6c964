package npictl

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (a *app) volumeCommand() *cobra.Command {
	id := operand{what: "the volume's UUID", shortID: true, complete: a.completing(a.volumeIDs)}
	volume := group("volume", "Attach, list, change and detach remote volumes",
		a.attachCommand(), a.listVolumesCommand(), a.updateCommand(id), a.unlockCommand(id), a.newKeyCommand(),
		a.leaf(&cobra.Command{Use: "rescan VOLUME", Short: "Ask the target for a volume's size now, and tell the host"}, id, a.rescanVolume),
		a.leaf(&cobra.Command{Use: "release VOLUME", Short: "Connect a held volume, and show it to its host"}, id, a.releaseVolume),
		a.leaf(&cobra.Command{Use: "show VOLUME", Aliases: []string{"get"}, Short: "Describe a volume and its paths"}, id, a.showVolume),
		a.leaf(&cobra.Command{
			Use: "detach VOLUME", SuggestFor: []string{"delete", "rm", "remove"},
			Short: "Take a volume from its device, and wait until no write can still land",
		}, id, a.detachVolume),
	)
	volume.AddCommand(a.jobCommands(id)...)
	return volume
}

// shortIDForm matches no device's name.
var shortIDForm = regexp.MustCompile(`^[0-9a-fA-F]{4,8}$`)

// expandID turns the start of an id, as top shows it, into the whole. It leaves any other name alone.
func (a *app) expandID(ctx context.Context, name string) (string, error) {
	if !shortIDForm.MatchString(name) {
		return name, nil
	}
	reply, err := a.client.ListVolumes(ctx, &npidv1.ListVolumesRequest{})
	if err != nil {
		return "", err
	}
	var found []string
	for _, v := range reply.GetVolumes() {
		if id := v.GetSpec().GetId(); strings.HasPrefix(id, strings.ToLower(name)) {
			found = append(found, id)
		}
	}
	if len(found) != 1 {
		return "", fmt.Errorf("the ids of %d volumes start with %s; `npictl volume list` shows the whole ids", len(found), name)
	}
	return found[0], nil
}

func volumeSize(v *npidv1.Volume) string {
	return when(v.GetBlocks() > 0, byteSize(float64(v.GetBlocks())*float64(v.GetBlockBytes())))
}

func cipher(v *npidv1.Volume) string {
	if v.GetKeyBits() == 0 {
		return "unencrypted"
	}
	return list(fmt.Sprintf("AES-%d-XTS", v.GetKeyBits()), when(v.GetSpec().GetCompress(), "compressed"))
}

func summarizeVolume(v *npidv1.Volume) string {
	return list(word(v.GetState()), volumeSize(v), cipher(v), when(v.GetSpec().GetReadOnly(), "read-only"),
		when(v.GetSpec().GetExclusive(), "exclusive"), when(v.GetSpec().GetShared(), "shared"), fenceNote(v))
}

func fenceNote(v *npidv1.Volume) string {
	return when(v.GetFences() > 0, "waiting out "+plural(v.GetFences(), "write")+" of unknown fate")
}

func summarizePath(p *npidv1.Path) string {
	return list(word(p.GetState()), p.GetAnaState(), when(p.GetReconnects() > 0, plural(p.GetReconnects(), "reconnect")))
}

func livePaths(v *npidv1.Volume) string {
	live := 0
	for _, p := range v.GetPaths() {
		if p.GetState() == npidv1.PathState_PATH_STATE_LIVE {
			live++
		}
	}
	return fmt.Sprintf("%d/%d", live, len(v.GetPaths()))
}

func (a *app) listVolumesCommand() *cobra.Command {
	request := &npidv1.ListVolumesRequest{}
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List volumes"}
	a.deviceFlag(cmd, &request.Device, "list only this device's")
	var selected selector
	selectorFlag(cmd, &selected, "list only those that have these labels, or whose device has")
	return a.leaf(cmd, operand{}, func(ctx context.Context, _ string) error {
		reply, err := a.client.ListVolumes(ctx, request)
		if err == nil {
			reply.Volumes, err = a.selectVolumes(ctx, selected, reply.Volumes)
		}
		if err != nil {
			return err
		}
		return a.show(reply, func() {
			t := newTable("VOLUME", "DEVICE", "NSID", "STATE", "SIZE", "CIPHER", "PATHS")
			for _, v := range reply.GetVolumes() {
				t.row(v.GetSpec().GetId(), v.GetDevice(), v.GetNsid(), list(word(v.GetState()), jobNote(v.GetJob())), volumeSize(v), cipher(v), livePaths(v))
			}
			t.print(a.stdout)
		})
	})
}

func (a *app) showVolume(ctx context.Context, id string) error {
	reply, err := a.client.GetVolume(ctx, &npidv1.GetVolumeRequest{VolumeId: id})
	if err != nil {
		return err
	}
	return a.show(reply.GetVolume(), func() { describeVolume(reply.GetVolume()).print(a.stdout) })
}

func describeVolume(v *npidv1.Volume) *table {
	spec, t := v.GetSpec(), &table{}
	t.field("Volume", spec.GetId())
	t.field("Device", fmt.Sprintf("%s, namespace %d", v.GetDevice(), v.GetNsid()))
	t.field("State", list(word(v.GetState()), fenceNote(v)))
	t.field("Job", describeJob(v.GetJob()))
	t.field("Remote id", spec.GetRemoteId())
	t.field("Last error", v.GetLastError())
	for _, warning := range v.GetWarnings() {
		t.field("Warning", warning)
	}
	t.field("Size", list(volumeSize(v), fmt.Sprintf("%d blocks of %d bytes", v.GetBlocks(), v.GetBlockBytes())))
	t.field("Access", list(cmp.Or(when(spec.GetReadOnly(), "read-only"), "read-write"), when(spec.GetShared(), "shared"), when(spec.GetDeallocate(), "deallocate")))
	t.field("Exclusive", describeReservation(v))
	if e := spec.GetEncryption(); e != nil {
		t.field("Encryption", list(cipher(v), cmp.Or(when(e.GetLuks2() != nil, "LUKS2"), "layout "+word(e.GetLayout())), "key storage "+word(e.GetKeyStorage())))
		t.field("Key reference", e.GetKeyRef())
		t.field("Key check", v.GetKeyCheck())
	} else {
		t.field("Encryption", "none")
	}
	t.field("Labels", describeLabels(v.GetLabels()))
	t.field("Limits", describeLimits(v.GetLimits()))

	c := cmp.Or(spec.GetConnection(), &npidv1.Connection{})
	t.field("Subsystem", v.GetSubnqn())
	t.field("Host NQN", c.GetHostnqn())
	t.field("Digests", describeDigests(v))
	t.field("Security", describeSecurity(v))
	t.field("Multipath", word(c.GetMultipath()))
	for _, p := range v.GetDiscovery() {
		t.field("Discovery", describePath(p))
	}
	for _, p := range v.GetPaths() {
		t.field("Path", describePath(p))
	}
	return t
}

func describePath(p *npidv1.Path) string {
	return p.GetAddress() + "  " + list(summarizePath(p), describeTraffic(p), when(p.GetLastError() != "", "last error: "+p.GetLastError()))
}

func (a *app) detachVolume(ctx context.Context, id string) error {
	before, missing := a.client.GetVolume(ctx, &npidv1.GetVolumeRequest{VolumeId: id})
	reply, err := a.client.DetachVolume(ctx, &npidv1.DetachVolumeRequest{VolumeId: id})
	if err != nil {
		return err
	}
	if missing != nil {
		a.warn([]string{"nothing was detached; compare the id with `npictl volume list`"})
	}
	return a.show(reply, func() {
		if missing != nil { // success all the same, but a typo should show
			a.printf("Volume %s is not attached.", id)
		} else {
			a.printf("Detached %s from %s.", id, before.GetVolume().GetDevice())
		}
	})
}

func (a *app) unlockCommand(id operand) *cobra.Command {
	var keyFile, passphraseFile string
	cmd := &cobra.Command{Use: "unlock VOLUME (--key-file FILE | --passphrase-file FILE)", Short: "Give a locked volume its key"}
	cmd.Flags().StringVar(&keyFile, "key-file", "", "`file` with the AES-XTS key, or - for standard input")
	cmd.Flags().StringVar(&passphraseFile, passphraseFlag, "", "`file` with the passphrase of a LUKS2 volume")
	return a.leaf(cmd, id, func(ctx context.Context, id string) (err error) {
		request := &npidv1.UnlockVolumeRequest{VolumeId: id}
		switch {
		case (keyFile == "") == (passphraseFile == ""):
			return usagef("give --key-file or --passphrase-file")
		case keyFile != "":
			request.Key, err = a.readVolumeKey(keyFile)
		default:
			request.Passphrase, err = a.readPassphrase(passphraseFlag, passphraseFile)
		}
		if err != nil {
			return err
		}
		reply, err := a.client.UnlockVolume(ctx, request)
		if err != nil {
			return err
		}
		return a.show(reply.GetVolume(), func() { a.printf("Unlocked %s: %s.", id, summarizeVolume(reply.GetVolume())) })
	})
}
