// Npihost is a user-space host for npid's drives, for machines with no VM.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npihost/internal/report"
	"github.com/npid-project/npid/internal/host"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // The first signal stops in good order, and a second at once.
	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "npihost:", err)
		os.Exit(1)
	}
}

// device holds the flags that every command has.
type device struct {
	options host.Options
	memory  size
	nsid    uint32
	json    bool
}

func newRootCommand() *cobra.Command {
	d := &device{memory: 256 << 20}
	root := &cobra.Command{
		Use:   "npihost",
		Short: "Use an npid drive without a VM",
		Long: "npihost is an NVMe driver in user space.\n\n" +
			"DEVICE is a function's folder, such as /run/npid/pf0vf0, or the vfio-user socket\n" +
			"or doorbell window in it. A function serves one host at a time.",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	flags := root.PersistentFlags()
	flags.Uint32VarP(&d.nsid, "nsid", "n", 0, "namespace (default, or 0: the first)")
	flags.Var(doorbells{&d.options.Doorbells}, "doorbells", "vfio-user doorbells: auto (as a VM), trapped, or mapped (as SPDK)")
	flags.BoolVar(&d.options.Poll, "poll", false, "poll for completions instead of taking interrupts")
	flags.Var(&d.memory, "memory", "DMA memory for vfio-user; 0 is 256MiB")
	flags.DurationVar(&d.options.Timeout, "timeout", time.Minute, "how long the device may stay silent")
	root.AddCommand(d.identifyCommand(), d.smartCommand(), d.readCommand(), d.writeCommand(),
		d.verifyCommand(), d.perfCommand(), d.nbdCommand(), d.ublkCommand(),
		d.copyCommand(), d.scrubCommand(), d.sha256Command(), d.crc32cCommand(), d.mapCommand())
	return root
}

func (d *device) checkArguments(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("usage: %s", cmd.UseLine())
	}
	if d.options.Timeout <= 0 {
		return errors.New("--timeout must be positive")
	}
	return nil
}

// attach makes cmd run with the controller that its one argument names.
func (d *device) attach(cmd *cobra.Command, run func(context.Context, *host.Controller) error) *cobra.Command {
	cmd.Args = d.checkArguments
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		ctx := cmd.Context()
		d.options.MemoryBytes = int(d.memory)
		c, err := host.Open(ctx, args[0], d.options)
		if err != nil {
			return err
		}
		if err = run(ctx, c); errors.Is(err, host.ErrTimeout) {
			c.Abandon()
			return err
		}
		if closeErr := c.Close(context.WithoutCancel(ctx)); err == nil && closeErr != nil {
			return fmt.Errorf("shut the controller down: %w", closeErr)
		}
		return err
	}
	return cmd
}

// attachDisk is attach for a command that works on the chosen namespace.
func (d *device) attachDisk(cmd *cobra.Command, run func(context.Context, *host.Controller, *host.Disk) error) *cobra.Command {
	return d.attach(cmd, func(ctx context.Context, c *host.Controller) error {
		disk, err := c.OpenDisk(ctx, d.nsid)
		if err != nil {
			return err
		}
		return run(ctx, c, disk)
	})
}

// attachReport is attach for a command that prints a report. A report that comes with an error is printed too.
func (d *device) attachReport(cmd *cobra.Command, run func(context.Context, *host.Controller) (report.Report, error)) *cobra.Command {
	cmd.Flags().BoolVar(&d.json, "json", false, "print JSON")
	return d.attach(cmd, func(ctx context.Context, c *host.Controller) error {
		r, err := run(ctx, c)
		if r == nil {
			return err
		}
		return errors.Join(err, report.Print(cmd.OutOrStdout(), r, d.json))
	})
}
