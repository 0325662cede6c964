package npictl

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/google/uuid"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// limit is one of the six, within a message.
type limit struct {
	direction string
	bytes     bool
	value     **uint64
}

func limitsOf(l *npidv1.Limits) []limit {
	l = cmp.Or(l, &npidv1.Limits{})
	return []limit{
		{"read", false, &l.ReadIops}, {"write", false, &l.WriteIops}, {"total", false, &l.TotalIops},
		{"read", true, &l.ReadBytesPerSecond}, {"write", true, &l.WriteBytesPerSecond}, {"total", true, &l.TotalBytesPerSecond},
	}
}

func (l limit) String() string {
	switch value := *l.value; {
	case value == nil || *value == 0:
		return ""
	case l.bytes:
		return byteSize(*value) + "/s"
	default:
		return count(*value) + " IOPS"
	}
}

func describeLimits(limits *npidv1.Limits) string {
	var parts []string
	for _, l := range limitsOf(limits) {
		parts = append(parts, when(l.String() != "", l.direction+" "+l.String()))
	}
	return list(parts...)
}

// leastUsualBandwidth is the rate below which a bare number has probably lost its unit.
const leastUsualBandwidth = 100_000

func (l limit) addFlag(cmd *cobra.Command, warn func([]string)) {
	name, usage, step := l.direction+"-iops", l.direction+" operations per second, such as 20k", 1000.0
	if l.bytes {
		name, usage, step = l.direction+"-bandwidth", l.direction+" bytes per second, such as 200MiB", 1024
	}
	cmd.Flags().Var(setter{"rate", func(text string) error {
		rate, err := parseAmount(text, step)
		*l.value = &rate
		if l.bytes && err == nil && 0 < rate && rate < leastUsualBandwidth && text == strconv.FormatUint(rate, 10) {
			warn([]string{fmt.Sprintf("--%s %[2]s is %[2]s bytes a second; for mebibytes, write %[2]sMiB", name, text)})
		}
		return err
	}}, name, usage)
}

func (a *app) qosCommand() *cobra.Command {
	owner := operand{what: "a device's name or a volume's UUID", shortID: true, complete: a.completing(a.deviceNames, a.volumeIDs)}
	return group("qos", "Limit the rates of volumes and devices",
		a.setLimitsCommand(owner),
		a.leaf(&cobra.Command{Use: "list", Aliases: []string{"ls", "show"}, Short: "List the limits in force"}, operand{}, a.listLimits),
		a.leaf(&cobra.Command{Use: "clear DEVICE|VOLUME", Short: "Remove all limits of a device or volume"}, owner,
			func(ctx context.Context, owner string) error {
				none := &npidv1.Limits{}
				for _, l := range limitsOf(none) {
					*l.value = new(uint64)
				}
				return a.setLimits(ctx, owner, none)
			}),
	)
}

func (a *app) setLimitsCommand(owner operand) *cobra.Command {
	cmd := &cobra.Command{
		Use: "set DEVICE|VOLUME", Short: "Change the limits of a volume, or those that a device's volumes share",
		Long:    "Change the limits of a volume, or those that a device's volumes share.\n\nLimits that are left out stay as they are; 0 or none removes one.",
		Example: "  npictl qos set pf0vf0 --total-iops 20k --write-bandwidth 200MiB",
	}
	cmd.Flags().SortFlags = false
	limits := &npidv1.Limits{}
	for _, l := range limitsOf(limits) {
		l.addFlag(cmd, a.warn)
	}
	return a.leaf(cmd, owner, func(ctx context.Context, owner string) error {
		if proto.Size(limits) == 0 {
			return usagef("give at least one limit, such as --total-iops 20k")
		}
		return a.setLimits(ctx, owner, limits)
	})
}

// deviceOrVolume sorts a name into the field where it belongs.
func deviceOrVolume(name string) (device, volumeID string) {
	if uuid.Validate(name) == nil {
		return "", name
	}
	return name, ""
}

func (a *app) setLimits(ctx context.Context, owner string, limits *npidv1.Limits) error {
	request := &npidv1.SetLimitsRequest{Limits: limits}
	request.Device, request.VolumeId = deviceOrVolume(owner)
	reply, err := a.client.SetLimits(ctx, request)
	if err != nil {
		return err
	}
	a.warn(reply.GetWarnings())
	return a.show(reply.GetLimits(), func() {
		a.printf("Limits of %s: %s.", owner, cmp.Or(describeLimits(reply.GetLimits()), "none"))
	})
}

func (a *app) listLimits(ctx context.Context, _ string) error {
	devices, volumes, err := a.listAll(ctx)
	if err != nil {
		return err
	}
	t := newTable("DEVICE", "VOLUME", "READ IOPS", "WRITE IOPS", "TOTAL IOPS", "READ", "WRITE", "TOTAL")
	entries := []map[string]any{}
	add := func(device, volumeID string, limits *npidv1.Limits) {
		if describeLimits(limits) == "" {
			return
		}
		entries = append(entries, map[string]any{"device": device, "volume_id": volumeID, "limits": asJSON(limits)})
		row := []any{device, cmp.Or(volumeID, "(shared)")}
		for _, l := range limitsOf(limits) {
			row = append(row, strings.TrimSuffix(l.String(), " IOPS"))
		}
		t.row(row...)
	}
	for _, d := range devices {
		add(d.GetName(), "", d.GetLimits())
		for _, v := range volumes[d.GetName()] {
			add(d.GetName(), v.GetSpec().GetId(), v.GetLimits())
		}
	}
	if a.json {
		return a.printJSON(entries)
	}
	t.print(a.stdout)
	return nil
}
