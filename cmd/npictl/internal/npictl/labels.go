package npictl

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func labelFlag(cmd *cobra.Command, into *map[string]string) {
	*into = map[string]string{}
	cmd.Flags().Var(setter{"key=value", func(text string) error {
		key, value, ok := strings.Cut(text, "=")
		if !ok {
			return errors.New("use KEY=VALUE")
		}
		(*into)[key] = value
		return nil
	}}, "label", "a label, for selecting and for metrics (repeatable)")
}

// selector is conditions on labels, all of which must hold.
type selector []func(labels map[string]string) bool

func (s selector) matches(labels map[string]string) bool {
	return !slices.ContainsFunc(s, func(holds func(map[string]string) bool) bool { return !holds(labels) })
}

func (s *selector) add(text string) error {
	for term := range strings.SplitSeq(text, ",") {
		key, value, compares := strings.Cut(term, "=")
		key, negated := strings.CutSuffix(strings.TrimSpace(key), "!")
		if !compares {
			key, negated = strings.CutPrefix(key, "!")
		}
		key, value = strings.TrimSpace(key), strings.TrimSpace(strings.TrimPrefix(value, "="))
		if key == "" || strings.ContainsAny(key, "! ") { // A script's unset variable must not select everything.
			return errors.New("use KEY=VALUE, KEY!=VALUE, KEY or !KEY, with commas between")
		}
		*s = append(*s, func(labels map[string]string) bool {
			has, present := labels[key]
			return (present && (!compares || has == value)) != negated
		})
	}
	return nil
}

func selectorFlag(cmd *cobra.Command, into *selector, usage string) {
	cmd.Flags().VarP(setter{"labels", into.add}, "selector", "l", usage+", such as tenant=blue,tier!=test")
}

// selectVolumes keeps those that match. A volume has its device's labels too, unless it has the key itself.
func (a *app) selectVolumes(ctx context.Context, s selector, volumes []*npidv1.Volume) ([]*npidv1.Volume, error) {
	if len(s) == 0 {
		return volumes, nil
	}
	reply, err := a.client.ListDevices(ctx, &npidv1.ListDevicesRequest{})
	inherited := map[string]map[string]string{}
	for _, d := range reply.GetDevices() {
		inherited[d.GetName()] = d.GetLabels()
	}
	return slices.DeleteFunc(volumes, func(v *npidv1.Volume) bool {
		labels := maps.Collect(maps.All(inherited[v.GetDevice()]))
		maps.Copy(labels, v.GetLabels())
		return !s.matches(labels)
	}), err
}

func describeLabels(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return list(pairs...)
}

func (a *app) labelCommand() *cobra.Command {
	request := &npidv1.SetLabelsRequest{Labels: map[string]string{}}
	cmd := a.leaf(&cobra.Command{
		Use: "label DEVICE|VOLUME [KEY=VALUE | KEY-]...", Short: "Set, remove or show the labels of a device or volume",
		Example: "  npictl label pf0vf0 tenant=blue old-key-",
	}, operand{shortID: true, complete: a.completing(a.deviceNames, a.volumeIDs)}, func(ctx context.Context, owner string) error {
		request.Device, request.VolumeId = deviceOrVolume(owner)
		reply, err := a.client.SetLabels(ctx, request)
		if err != nil {
			return err
		}
		return a.show(reply, func() {
			a.printf("Labels of %s: %s.", owner, list(describeLabels(reply.GetLabels()), when(len(reply.GetLabels()) == 0, "none")))
		})
	})
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) == 0 || args[0] == "" {
			return usagef("give a device's name or a volume's UUID")
		}
		for _, change := range args[1:] {
			if key, value, ok := strings.Cut(change, "="); ok {
				request.Labels[key] = value
			} else if key, ok := strings.CutSuffix(change, "-"); ok {
				request.Remove = append(request.Remove, key)
			} else {
				return usagef("%q is neither KEY=VALUE, which sets a label, nor KEY-, which removes one", change)
			}
		}
		return nil
	}
	return cmd
}
