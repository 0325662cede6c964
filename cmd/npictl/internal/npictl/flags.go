package npictl

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/reflect/protoreflect"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// setter is a flag that only hands its text on.
type setter struct {
	kind string
	set  func(string) error
}

func (s setter) Set(text string) error { return s.set(text) }
func (s setter) Type() string          { return s.kind }
func (setter) String() string          { return "" }

// enumFlag takes the words of a protobuf enumeration.
func enumFlag[E interface {
	~int32
	protoreflect.Enum
}](cmd *cobra.Command, into *E, name, usage string) {
	var words []string
	values := (*into).Descriptor().Values()
	for i := 1; i < values.Len(); i++ {
		words = append(words, word(E(values.Get(i).Number())))
	}
	cmd.Flags().Var(setter{"name", func(text string) error {
		i := slices.Index(words, strings.ToLower(text))
		if i < 0 {
			return fmt.Errorf("use one of %s", list(words...))
		}
		*into = E(values.Get(i + 1).Number())
		return nil
	}}, name, usage+": "+list(words...))
	completeFlag(cmd, name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
}

// switchFlag is a boolean that is left to the daemon unless it is given.
func switchFlag(cmd *cobra.Command, into **bool, name, usage string) {
	cmd.Flags().BoolFunc(name, usage, func(text string) error {
		value, err := strconv.ParseBool(text)
		if err != nil {
			return errors.New("use true or false")
		}
		*into = &value
		return nil
	})
}

var amountForm = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?([kmgt]?)(i?b?(?:/s)?)$`)

// parseAmount reads a number with an optional k, M, G or T, each step times the one before.
func parseAmount(text string, step float64) (uint64, error) {
	text = strings.ToLower(text)
	if text == "none" || text == "unlimited" {
		return 0, nil
	}
	example := "4096, 128K or 200MiB"
	if step == 1000 {
		example = "500, 20k or 1.5M"
	}
	parts := amountForm.FindStringSubmatch(text)
	if parts == nil || step == 1000 && parts[3] != "" {
		return 0, fmt.Errorf("use a number such as %s", example)
	}
	n, _ := strconv.ParseFloat(parts[1], 64)
	if parts[2] != "" {
		n *= math.Pow(step, float64(1+strings.Index("kmgt", parts[2])))
	}
	if n > 0 && n < 1 || n > 1<<53 { // rounding to 0 would remove a limit
		return 0, errors.New("the number is out of range")
	}
	return uint64(math.Round(n)), nil
}

func completeFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	if err := cmd.RegisterFlagCompletionFunc(name, complete); err != nil {
		panic(err)
	}
}

func (a *app) deviceFlag(cmd *cobra.Command, into *string, usage string) {
	cmd.Flags().StringVarP(into, "device", "d", "", usage)
	completeFlag(cmd, "device", a.completing(a.deviceNames))
}

// completing offers what the daemon lists, or nothing if it does not answer soon.
func (a *app) completing(sources ...func(context.Context) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) (names []string, _ cobra.ShellCompDirective) {
		var err error
		a.connection.timeout = 2 * time.Second
		if a.client, err = a.connection.open(); err == nil {
			for _, source := range sources {
				names = append(names, source(cmd.Context())...)
			}
		}
		return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, prefix) }), cobra.ShellCompDirectiveNoFileComp
	}
}

func (a *app) deviceNames(ctx context.Context) (names []string) {
	reply, _ := a.client.ListDevices(ctx, &npidv1.ListDevicesRequest{})
	for _, d := range reply.GetDevices() {
		names = append(names, d.GetName())
	}
	return names
}

func (a *app) volumeIDs(ctx context.Context) (ids []string) {
	reply, _ := a.client.ListVolumes(ctx, &npidv1.ListVolumesRequest{})
	for _, v := range reply.GetVolumes() {
		ids = append(ids, cobra.CompletionWithDesc(v.GetSpec().GetId(), "on "+v.GetDevice()))
	}
	return ids
}
