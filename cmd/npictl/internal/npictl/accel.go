package npictl

import (
	"context"
	"errors"
	"math"

	"github.com/spf13/cobra"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (a *app) accelCommand() *cobra.Command {
	return group("accel", "Show or switch what runs copies, ciphers and digests",
		a.setAccelCommand(),
		a.leaf(&cobra.Command{Use: "show", Aliases: []string{"get"}, Short: "Show the driver and the cipher kernel"}, operand{},
			func(ctx context.Context, _ string) error {
				reply, err := a.client.GetAccel(ctx, &npidv1.GetAccelRequest{})
				if err != nil {
					return err
				}
				return a.showAccel(reply.GetAccel())
			}),
	)
}

func (a *app) setAccelCommand() *cobra.Command {
	request := &npidv1.SetAccelRequest{}
	cmd := &cobra.Command{
		Use: "set [inline|lookaside]", Short: "Switch the driver or its threshold, until the daemon restarts",
		Example: "  npictl accel set lookaside --threshold 32K",
	}
	cmd.Flags().Var(setter{"size", func(text string) error {
		size, err := parseAmount(text, 1024)
		if size > math.MaxUint32 {
			return errors.New("the size is too large")
		}
		request.ThresholdBytes = new(uint32(size))
		return err
	}}, "threshold", "with lookaside, shorter transfers still run inline")
	drivers := cobra.FixedCompletions([]string{"inline", "lookaside"}, cobra.ShellCompDirectiveNoFileComp)
	return a.leaf(cmd, operand{what: "a driver", optional: true, complete: drivers}, func(ctx context.Context, driver string) error {
		if driver != "" {
			request.Driver = &driver
		} else if request.ThresholdBytes == nil {
			return usagef("give a driver (inline or lookaside), --threshold, or both")
		}
		reply, err := a.client.SetAccel(ctx, request)
		if err != nil {
			return err
		}
		return a.showAccel(reply.GetAccel())
	})
}

func (a *app) showAccel(accel *npidv1.Accel) error {
	return a.show(accel, func() {
		var t table
		t.field("Driver", accel.GetDriver())
		t.field("Threshold", byteSize(accel.GetThresholdBytes()))
		t.field("Kernel", accel.GetKernel())
		t.print(a.stdout)
	})
}
