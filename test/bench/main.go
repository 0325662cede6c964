// Bench measures npid against SPDK doing the same job, and against a floor.
//
// The program under test has one CPU. One thread on another is both its host
// and its target. docs/reference/performance.md describes the method and the rows.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"syscall"
	"time"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, arguments []string, output, progress io.Writer) error {
	b := &bench{settings: settings{progress: progress}}
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	flags.StringVar(&b.spdkTree, "spdk", "", "also measure the SPDK tree in `DIR`, built with --with-vfio-user")
	flags.StringVar(&b.program, "npid", "", "measure this `PROGRAM`, and do not build one")
	flags.StringVar(&b.baseline, "baseline", "", "also measure another build of npid, this `PROGRAM`")
	flags.StringVar(&b.profiles, "profiles", "", "save a CPU profile of each of npid's runs in `DIR`, which spoils the figures")
	flags.IntVar(&b.runs, "runs", 61, "measure everything `N` times")
	flags.DurationVar(&b.duration, "duration", 40*time.Millisecond, "the length of one run, after its warm-up")
	flags.IntVar(&b.shrink, "shrink", 1, "divide the numbers of tenants and volumes by `N`, to try the benchmark out")
	flags.BoolVar(&b.asVM, "vm", false, "in the rows that have one polling host, make it a VM")
	hostNetwork := flags.Bool("host-network", false, "do not make a network namespace")
	flags.BoolVar(&b.noFloor, "no-floor", false, "leave the floor out")
	pattern := flags.String("rows", "", "measure only the rows whose names match `REGEXP`")
	asJSON := flags.Bool("json", false, "print JSON, and not a table")
	chartFile := flags.String("chart", "", "draw the results in this SVG `FILE`")
	_ = flags.Parse(arguments) // It exits on an error.

	chosen, err := chooseRows(*pattern)
	switch {
	case err != nil:
		return err
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case b.runs < 1 || b.duration <= 0 || b.shrink < 1:
		return errors.New("--runs, --duration and --shrink must be positive")
	}
	if b.folder, err = os.MkdirTemp("", "npid"); err != nil {
		return err
	}
	defer os.RemoveAll(b.folder)
	if b.program == "" {
		if b.program, err = buildDaemon(ctx, b.folder); err != nil {
			return err
		}
	}
	if os.Getenv(isolatedVariable) != "" {
		if err := prepareNamespace(); err != nil {
			return err
		}
	} else if !*hostNetwork {
		return runIsolated(ctx, append(arguments, "--npid", b.program))
	}
	fmt.Fprintln(progress, "congestion control:", congestionControl())
	results, failure := b.measure(ctx, chosen) // The rows before a failure are still worth having.
	if *asJSON {
		err = writeJSON(output, results)
	} else {
		err = writeTable(output, results)
	}
	if err == nil && *chartFile != "" {
		err = os.WriteFile(*chartFile, []byte(chart(results)), 0o644)
	}
	return errors.Join(failure, err)
}

func chooseRows(pattern string) ([]row, error) {
	wanted, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("--rows: %w", err)
	}
	var names []string
	chosen := slices.DeleteFunc(slices.Clone(rows), func(r row) bool {
		names = append(names, r.name)
		return !wanted.MatchString(r.name)
	})
	if len(chosen) == 0 {
		return nil, fmt.Errorf("--rows: %q matches none of %v", pattern, names)
	}
	return chosen, nil
}

func (b *bench) measure(ctx context.Context, chosen []row) (results []result, err error) {
	defer b.undo.unwind(0)
	if err := b.start(); err != nil {
		return nil, err
	}
	for _, r := range chosen {
		measured, err := b.measureRow(ctx, r)
		if err != nil {
			return results, err
		}
		results = append(results, measured)
	}
	return results, nil
}
