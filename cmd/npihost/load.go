package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npihost/internal/report"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
)

// target holds the flags that say which blocks a load may use.
type target struct {
	offset, length size
	force          bool
}

func (t *target) addFlags(cmd *cobra.Command, defaultLength string) {
	cmd.Flags().Var(&t.offset, "offset", "start of the range to use")
	cmd.Flags().Var(&t.length, "length", "length of the range (default, or 0: "+defaultLength+")")
	cmd.Flags().BoolVar(&t.force, "force", false, "write even if the range holds data")
}

func (t *target) span() workload.Range {
	return workload.Range{Offset: int64(t.offset), Length: int64(t.length)}
}

func (t *target) checkScratch(ctx context.Context, c *host.Controller, nsid uint32) error {
	if t.force {
		return nil
	}
	err := workload.CheckScratch(ctx, c, nsid, t.span())
	if errors.Is(err, workload.ErrInUse) {
		return fmt.Errorf("%w, which this would destroy; --force goes ahead", err)
	}
	return err
}

func (d *device) verifyCommand() *cobra.Command {
	var o workload.VerifyOptions
	var t target
	var maxIO size
	cmd := &cobra.Command{Use: "verify DEVICE", Short: "Overwrite a range at random, and check every block that is read back"}
	t.addFlags(cmd, "up to 16MiB")
	flags := cmd.Flags()
	flags.DurationVarP(&o.Duration, "duration", "t", 5*time.Second, "how long to run; 0 is until interrupted")
	flags.Uint64Var(&o.Commands, "commands", 0, "stop after this many commands instead; 0 is no limit")
	flags.IntVar(&o.Queues, "queues", 2, "I/O queues; 0 is the default")
	flags.IntVarP(&o.Depth, "depth", "q", 16, "commands in flight on each queue; 0 is the default")
	flags.Var(&maxIO, "max-size", "largest command (default, or 0: the controller's limit)")
	flags.Uint64Var(&o.Seed, "seed", 0, "seed of the data and the commands (default: random)")
	flags.BoolVar(&o.TolerateFailures, "tolerate-failures", false, "count failed commands instead of stopping; wrong data still stops")
	return d.attachReport(cmd, func(ctx context.Context, c *host.Controller) (report.Report, error) {
		if err := t.checkScratch(ctx, c, d.nsid); err != nil {
			return nil, err
		}
		if !flags.Changed("seed") {
			o.Seed = uint64(rand.Uint32())
		}
		if o.Commands > 0 && !flags.Changed("duration") {
			o.Duration = 0
		}
		o.NSID, o.Range, o.MaxIOBytes = d.nsid, t.span(), int(maxIO)
		stats, err := workload.Verify(ctx, c, o)
		if err != nil && stats.Commands() == 0 {
			return nil, err
		}
		return report.Verify{Passed: err == nil, Seed: o.Seed, VerifyStats: stats}, err
	})
}

func (d *device) perfCommand() *cobra.Command {
	var o workload.PerfOptions
	var t target
	var pattern string
	var quiet bool
	ioBytes := size(4096)
	cmd := &cobra.Command{
		Use:     "perf DEVICE",
		Short:   "Measure throughput and latency",
		Example: "  npihost perf /run/npid/pf0vf0 --pattern randwrite --size 4k --depth 128",
	}
	t.addFlags(cmd, "all the rest")
	flags := cmd.Flags()
	flags.StringVarP(&pattern, "pattern", "w", "randread", "read, write, rw, randread, randwrite or randrw")
	flags.IntVar(&o.WritePercent, "write-percent", 30, "share of writes in rw and randrw")
	flags.VarP(&ioBytes, "size", "s", "bytes in each command")
	flags.IntVar(&o.Queues, "queues", 1, "I/O queues")
	flags.IntVarP(&o.Depth, "depth", "q", 32, "commands in flight on each queue")
	flags.DurationVarP(&o.Duration, "duration", "t", 10*time.Second, "how long to measure; 0 is until interrupted")
	flags.DurationVar(&o.Warmup, "warmup", 0, "how long to run before measuring")
	flags.BoolVar(&quiet, "quiet", false, "show no progress")
	return d.attachReport(cmd, func(ctx context.Context, c *host.Controller) (report.Report, error) {
		err := applyPattern(&o, pattern)
		if err == nil && o.WritePercent > 0 {
			err = t.checkScratch(ctx, c, d.nsid)
		}
		if err != nil {
			return nil, err
		}
		if o.Queues == 0 || o.Depth == 0 || ioBytes == 0 {
			return nil, errors.New("--queues, --depth and --size cannot be 0")
		}
		o.NSID, o.Range, o.IOBytes = d.nsid, t.span(), int(ioBytes)
		o.Spin = d.options.Poll || d.options.Doorbells == host.DoorbellsMapped
		if !quiet {
			o.Progress = func(p workload.Progress) { cmd.PrintErrln(report.Progress(p)) }
		}
		result, err := workload.Perf(ctx, c, o)
		if err != nil {
			return nil, err
		}
		return report.Perf{Pattern: pattern, IOBytes: o.IOBytes, Queues: o.Queues, Depth: o.Depth, PerfResult: result}, nil
	})
}

// applyPattern takes fio's names.
func applyPattern(o *workload.PerfOptions, pattern string) error {
	mix, random := strings.CutPrefix(pattern, "rand")
	percent, known := map[string]int{"read": 0, "write": 100, "rw": o.WritePercent}[mix]
	if !known {
		return fmt.Errorf("--pattern must be read, write, rw, randread, randwrite or randrw, not %q", pattern)
	}
	o.WritePercent, o.Sequential = percent, !random
	return nil
}
