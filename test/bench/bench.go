package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/npid-project/npid/internal/host"
)

// settings are the command line's.
type settings struct {
	spdkTree string
	program  string // npid; built if empty
	baseline string // another npid to compare with
	runs     int
	duration time.Duration
	asVM     bool
	noFloor  bool
	progress io.Writer
}

// bench owns the load and the programs under test.
type bench struct {
	settings
	folder   string
	cpus     placement
	load     *load
	npid     *daemon
	previous *daemon // the baseline, or nil
	spdk     *spdk   // or nil
	cleanups []func()
}

// subject is a program that presents a drive.
type subject struct {
	*process
	path   string
	layout layout
	spins  bool
	busy   func(context.Context) (time.Duration, error) // by its own account
}

// contender is one of the things that a row compares.
type contender struct {
	name    string
	measure func(context.Context) (sample, error)
}

func (b *bench) start(ctx context.Context) (err error) {
	if b.folder, err = os.MkdirTemp("", "npid"); err != nil {
		return err
	}
	b.onStop(func() { os.RemoveAll(b.folder) })
	if b.program == "" {
		if b.program, err = buildDaemon(ctx, b.folder); err != nil {
			return err
		}
	}
	if b.cpus, err = choosePlacement(); err != nil {
		return err
	}
	if err := confine(b.cpus.control()); err != nil {
		return err
	}
	if b.load, err = startLoad(b.cpus.load); err != nil {
		return err
	}
	b.onStop(b.load.stop)
	if b.npid, err = b.startDaemon(ctx, b.program, b.cpus.subject, nil, 1); err != nil {
		return err
	}
	b.onStop(b.npid.stop)
	if b.baseline != "" {
		if b.previous, err = b.startDaemon(ctx, b.baseline, b.cpus.subject, nil, 1); err != nil {
			return err
		}
		b.onStop(b.previous.stop)
	}
	if b.spdkTree != "" {
		if b.spdk, err = b.startSPDK(ctx); err != nil {
			return err
		}
		b.onStop(b.spdk.stop)
	}
	return nil
}

// control is where the benchmark's own odd jobs run.
func (p placement) control() []int {
	if len(p.spare) > 0 {
		return p.spare
	}
	return []int{p.load}
}

func (b *bench) onStop(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

// unwind undoes all but the first steps.
func (b *bench) unwind(steps int) {
	for last := len(b.cleanups) - 1; last >= steps; last-- {
		b.cleanups[last]()
	}
	b.cleanups = b.cleanups[:steps]
}

// measureRow interleaves the contenders' runs, and lets each go first in turn.
func (b *bench) measureRow(ctx context.Context, r row) (result, error) {
	defer b.unwind(len(b.cleanups))
	fmt.Fprint(b.progress, r.name, " ")
	defer fmt.Fprintln(b.progress)
	contenders, err := r.prepare(b, ctx, r.shape)
	if err != nil {
		return result{}, fmt.Errorf("%s: %w", r.name, err)
	}
	samples := make([][]sample, len(contenders))
	for run := range b.runs {
		for turn := range contenders {
			i := (run + turn) % len(contenders)
			s, err := contenders[i].measure(ctx)
			if err != nil {
				return result{}, fmt.Errorf("%s, %s: %w", r.name, contenders[i].name, err)
			}
			samples[i] = append(samples[i], s)
		}
		fmt.Fprint(b.progress, ".")
	}
	measured := result{Name: r.name, ioBytes: r.ioBytes}
	for i, c := range contenders {
		measured.add(summarize(c.name, samples[i]))
	}
	return measured, nil
}

// trial is a run of the host against a subject.
type trial struct {
	*subject
	shape
	queues    int
	meanwhile func(context.Context) error // runs beside the load, until its context ends
}

func (b *bench) contend(name string, t trial) contender {
	return contender{name, func(ctx context.Context) (sample, error) {
		s, err := b.try(ctx, t)
		return s, t.explain(err)
	}}
}

// wake lets a subject that spins have its core, until the result is called.
func (s *subject) wake() (rest func()) {
	if !s.spins {
		return func() {}
	}
	s.signal(syscall.SIGCONT)
	return func() { s.signal(syscall.SIGSTOP) }
}

// try attaches the host only for the run, so that a subject has nothing to poll during another's.
func (b *bench) try(ctx context.Context, t trial) (sample, error) {
	defer t.wake()()
	options := host.Options{Doorbells: host.DoorbellsMapped}
	if b.asVM {
		options.Doorbells = host.DoorbellsAuto
	}
	d, err := b.load.attach(ctx, t.path, options, t.shape, max(t.queues, 1))
	if err != nil {
		return sample{}, err
	}
	defer d.controller.Abandon()
	var before, after time.Duration
	if before, err = t.busy(ctx); err != nil {
		return sample{}, err
	}
	s, err := b.load.measure(d.workload, t.layout, func() error {
		return beside(ctx, t.meanwhile, func() error { return b.load.run(ctx, d, b.duration) })
	})
	if err == nil {
		after, err = t.busy(ctx)
		s.busy = after - before
	}
	if err == nil {
		s.residentBytes, err = t.residentBytes()
	}
	if err == nil {
		err = d.controller.Close(ctx)
	}
	return s, err
}

func beside(ctx context.Context, background func(context.Context) error, foreground func() error) error {
	if background == nil {
		return foreground()
	}
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan error)
	go func() { ended <- background(ctx) }()
	err := foreground()
	cancel()
	return errors.Join(err, <-ended)
}
