package npictl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/npid-project/npid/cmd/npictl/internal/fleet"
	"github.com/npid-project/npid/nvme/auth"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (a *app) exportCommand() *cobra.Command {
	var selected selector
	cmd := &cobra.Command{
		Use: "export", Short: "Print the devices, volumes and limits as a file for apply",
		Long:    "Print the devices, volumes and limits as YAML that `npictl apply` reads. It names the files of keys, and holds no key.",
		Example: "  npictl export > card.yaml",
	}
	selectorFlag(cmd, &selected, "export only devices with these labels")
	return a.leaf(cmd, operand{}, func(ctx context.Context, _ string) error {
		present, err := a.present(ctx)
		if err != nil {
			return err
		}
		present.Devices = slices.DeleteFunc(present.Devices, func(d *npidv1.Device) bool { return !selected.matches(d.GetLabels()) })
		return a.printFile(fleet.Export(present))
	})
}

func (a *app) present(ctx context.Context) (present fleet.Present, err error) {
	if present.Devices, present.Volumes, err = a.listAll(ctx); err != nil {
		return present, err
	}
	reply, err := a.client.ListOrigins(ctx, &npidv1.ListOriginsRequest{}) // last, so that it covers all that was listed
	present.Origins = reply.GetOrigins()
	return present, err
}

func (a *app) printFile(devices []*fleet.Device, warnings []string) error {
	if a.json {
		return usagef("this command prints YAML, so it takes no --json")
	}
	text, err := fleet.Marshal(devices)
	if err != nil {
		return err
	}
	a.warnOf(warnings)
	_, err = a.stdout.Write(text)
	return err
}

// warnOf is warn for sentences that quote a user's files.
func (a *app) warnOf(warnings []string) {
	for _, warning := range warnings {
		a.warn([]string{hideKeys(printable(warning))})
	}
}

func (a *app) applyCommand() *cobra.Command {
	var (
		name     string
		dryRun   bool
		selected selector
	)
	options := fleet.Options{ReadSecret: readSecret, Actions: map[string][]string{}}
	cmd := &cobra.Command{
		Use: "apply -f FILE", Short: "Make the daemon match a file from export or import",
		Long: `Make the daemon's devices, volumes, labels and limits match a file.

The whole file is checked first, so one with a mistake changes nothing. Apply
prints its plan, changes in place what it can, and refuses other changes. It
removes nothing without --prune, and it never erases a volume.`,
		Example: "  npictl apply -f card.yaml --dry-run",
	}
	f := cmd.Flags()
	f.StringVarP(&name, "file", "f", "", "the YAML `file`, or - for standard input")
	f.BoolVar(&dryRun, "dry-run", false, "check the file and print the plan, and change nothing")
	f.BoolVar(&options.Prune, "prune", false, "detach the volumes, and delete the devices, that the file leaves out")
	selectorFlag(cmd, &selected, "of the devices that the file leaves out, prune only those with these labels")
	for action := range fleet.Actions() {
		f.Var(setter{"volume", func(id string) error {
			options.Actions[action] = append(options.Actions[action], strings.ToLower(id))
			return nil
		}}, action, "attach the volume with this id as attach --"+action+" does, unless it is attached (repeatable)")
	}
	return a.leaf(cmd, operand{}, func(ctx context.Context, _ string) error {
		if name == "" {
			return usagef("give the file with -f")
		}
		options.Client, options.Selects = a.client, selected.matches
		plan, err := a.plan(ctx, name, options)
		if err != nil {
			return fmt.Errorf("%w\nNothing was changed", inFile(name, err))
		}
		return inFile(name, a.carryOut(ctx, plan, dryRun))
	})
}

// inFile puts the file's name before each line number.
func inFile(name string, err error) error {
	if several, ok := err.(interface{ Unwrap() []error }); ok { // Only the outermost is taken apart.
		var all []error
		for _, one := range several.Unwrap() {
			all = append(all, inFile(name, one))
		}
		return errors.Join(all...)
	}
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", name, err)
}

// readInput reads a file, or standard input for "-", up to the size of the largest apply file.
func (a *app) readInput(name string) ([]byte, error) {
	source := a.stdin
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return nil, rootCause(err)
		}
		defer file.Close()
		source = file
	}
	text, err := io.ReadAll(io.LimitReader(source, fleet.MaxFileBytes+1))
	if len(text) > fleet.MaxFileBytes {
		return nil, fmt.Errorf("it is larger than %s", byteSize(uint64(fleet.MaxFileBytes)))
	}
	return text, err
}

func (a *app) plan(ctx context.Context, name string, options fleet.Options) (*fleet.Plan, error) {
	text, err := a.readInput(name)
	if err != nil {
		return nil, err
	}
	file, err := fleet.Parse(text)
	if err != nil {
		return nil, err
	}
	if options.Folder, err = filepath.Abs(filepath.Dir(name)); err != nil {
		return nil, err
	}
	present, err := a.present(ctx)
	if err != nil {
		return nil, err
	}
	return fleet.NewPlan(ctx, file, present, options)
}

func (a *app) carryOut(ctx context.Context, plan *fleet.Plan, dryRun bool) error {
	a.warnOf(plan.Warnings)
	steps, say := []string{}, a.printf
	if a.json {
		say = func(string, ...any) {}
	}
	for _, step := range plan.Steps {
		steps = append(steps, step.Text)
		say("%3d. %s", len(steps), step.Text)
	}
	for _, kept := range plan.Kept {
		say("Keeping %s, which is not in the file; --prune removes it.", kept)
	}
	for i, step := range plan.Steps {
		if dryRun {
			break
		}
		warnings, err := step.Run(ctx)
		if err != nil {
			return fmt.Errorf("%w\nStep %d failed, after %s. Apply again to go on from there", err, i+1, plural(i, "change"))
		}
		a.warn(warnings)
	}
	switch {
	case a.json:
		return a.printJSON(map[string]any{"steps": steps, "kept": append([]string{}, plan.Kept...), "dry_run": dryRun})
	case len(steps) == 0:
		say("Nothing to change.")
	case dryRun:
		say("Would make %s.", plural(len(steps), "change"))
	default:
		say("Made %s.", plural(len(steps), "change"))
	}
	return nil
}

// readSecret reads a file as the flag for the same field does. Checks call it in parallel, so it uses no standard input.
func readSecret(path, file string) (value protoreflect.Value, err error) {
	var text string
	switch reader, flag := new(app), secretFlags[path]; flag {
	case "key-file":
		var key *npidv1.Key
		key, err = reader.readVolumeKey(file)
		value = protoreflect.ValueOfMessage(key.ProtoReflect())
	case "host-secret-file", "controller-secret-file":
		text, err = readFabricKey(reader, flag, file, auth.ParseSecret)
		value = protoreflect.ValueOfString(text)
	case "passphrase-file":
		var content []byte
		content, err = reader.readKeyFile(flag, file)
		value = protoreflect.ValueOfBytes(content)
	case "tls-key-file":
		text, err = readFabricKey(reader, flag, file, auth.ParseTLSKey)
		value = protoreflect.ValueOfString(text)
	default:
		return value, errors.New("this secret cannot come from a file")
	}
	return value, cmp.Or(errors.Unwrap(err), err) // without the flag's name
}
