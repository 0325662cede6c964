package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/model"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/dirlock"
)

// stateFolder is the value of --state-dir.
type stateFolder struct{ dir string }

func newStateCommand() *cobra.Command {
	folder := new(stateFolder)
	command := &cobra.Command{
		Use: "state", Short: "Back up, list and edit the stored state, without the API", Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	command.PersistentFlags().StringVar(&folder.dir, "state-dir", config.Default().StateDir, "the state folder, or a backup, in `DIR`")
	command.AddCommand(folder.backupCommand(), folder.readdressCommand(),
		&cobra.Command{Use: "list", Short: "List the stored devices and volumes", Args: cobra.NoArgs, RunE: folder.list},
		&cobra.Command{
			Use: "remove DEVICE|VOLUME", Short: "Forget a volume and its stored keys, or a device that has none, while the daemon is stopped",
			Args: cobra.ExactArgs(1), RunE: folder.remove,
		})
	return command
}

func (f *stateFolder) backupCommand() *cobra.Command {
	var withoutKey bool
	command := &cobra.Command{
		Use: "backup FOLDER", Short: "Copy the state into a new folder, even while the daemon runs", Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, arguments []string) error {
			state, keyCopied, err := store.Backup(f.dir, arguments[0], !withoutKey)
			if err != nil {
				return fmt.Errorf("back up %s: %w", f.dir, err)
			}
			advice := "It has no master key, and its stored keys open only with that."
			if keyCopied {
				advice = "It has the folder's master key, so guard it as you would the volumes' keys."
			}
			fmt.Fprintf(command.OutOrStdout(), "Wrote %s (devices: %d, volumes: %d). %s\n", arguments[0], len(state.Devices), len(state.Volumes), advice)
			return nil
		},
	}
	command.Flags().BoolVar(&withoutKey, "without-master-key", false, "leave master.key out")
	return command
}

func (f *stateFolder) list(command *cobra.Command, _ []string) error {
	if _, err := os.Stat(filepath.Join(f.dir, store.FileName)); err != nil { // A mistyped folder is not an empty state.
		return err
	}
	state, err := store.Inspect(f.dir)
	if err != nil {
		return err
	}
	columns := tabwriter.NewWriter(command.OutOrStdout(), 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "DEVICE\tSERIAL\tNQN")
	for _, d := range state.Devices {
		fmt.Fprintf(columns, "%s\t%s\t%s\n", d.Name, d.Serial, d.NQN)
	}
	fmt.Fprintln(columns, "\nVOLUME\tDEVICE\tNSID\tENCRYPTED\tDETACHING\tPATHS\tDISCOVERY")
	for _, v := range state.Volumes {
		c := v.Spec.GetConnection()
		fmt.Fprintf(columns, "%s\t%s\t%d\t%t\t%t\t%s\t%s\n", v.Spec.GetId(), v.Device, v.NSID, v.Spec.GetEncryption() != nil, v.Detaching,
			cmp.Or(strings.Join(c.GetPaths(), ","), "-"), cmp.Or(strings.Join(c.GetDiscovery(), ","), "-"))
	}
	return columns.Flush()
}

func (f *stateFolder) edit(out io.Writer, done string, change func(*store.State) (store.Change, error)) error {
	err := store.Edit(f.dir, func(state *store.State) ([]store.Change, error) {
		one, err := change(state)
		return []store.Change{one}, err
	})
	if errors.Is(err, dirlock.ErrHeld) {
		return fmt.Errorf("%w; while the daemon runs, make changes with npictl", err)
	}
	if err == nil {
		fmt.Fprintln(out, done)
	}
	return err
}

func findVolume(state *store.State, id string) (*store.Volume, error) {
	at := slices.IndexFunc(state.Volumes, func(v store.Volume) bool { return strings.EqualFold(v.Spec.GetId(), id) })
	if at < 0 {
		return nil, fmt.Errorf("the state has no %q; `npid state list` shows what it has", id)
	}
	return &state.Volumes[at], nil
}

func (f *stateFolder) remove(command *cobra.Command, arguments []string) error {
	name := arguments[0]
	return f.edit(command.OutOrStdout(), "Removed "+name+".", func(state *store.State) (store.Change, error) {
		if slices.ContainsFunc(state.Volumes, func(v store.Volume) bool { return v.Device == name }) {
			return store.Change{}, fmt.Errorf("device %s has volumes; remove those first", name)
		}
		if slices.ContainsFunc(state.Devices, func(d store.Device) bool { return d.Name == name }) {
			return store.DeleteDevice(name), nil
		}
		v, err := findVolume(state, name)
		if err != nil {
			return store.Change{}, err
		}
		return store.DeleteVolume(v.Spec.GetId()), nil
	})
}

func (f *stateFolder) readdressCommand() *cobra.Command {
	var paths, discovery []string
	command := &cobra.Command{
		Use: "set-addresses VOLUME", Short: "Replace all of a volume's addresses while the daemon is stopped", Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, arguments []string) error {
			return f.edit(command.OutOrStdout(), "Changed "+arguments[0]+".", func(state *store.State) (store.Change, error) {
				v, err := findVolume(state, arguments[0])
				if err != nil {
					return store.Change{}, err
				}
				err = model.Readdress(v, paths, discovery)
				return store.PutVolume(*v), err
			})
		},
	}
	command.Flags().StringSliceVar(&paths, "path", nil, "`host[:port]` of a direct path (repeatable)")
	command.Flags().StringSliceVar(&discovery, "discovery", nil, "`host[:port]` of a discovery controller (repeatable)")
	return command
}
