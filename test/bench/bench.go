package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"
)

// settings are the command line's.
type settings struct {
	spdkTree string
	program  string // npid
	baseline string // another npid to compare with
	profiles string // a folder
	runs     int
	duration time.Duration
	shrink   int
	asVM     bool
	noFloor  bool
	progress io.Writer
}

// build is a program that is npid.
type build struct{ name, program string }

func (s *settings) builds() []build {
	if s.baseline == "" {
		return []build{{nameNpid, s.program}}
	}
	return []build{{nameNpid, s.program}, {nameBaseline, s.baseline}}
}

// shrunk is a row's number of tenants, or of something else that takes long to set up.
func (s *settings) shrunk(count int) int { return max(count/s.shrink, 1) }

// bench owns the load and the programs under test.
type bench struct {
	settings
	folder string
	cpus   placement
	load   *load
	fleet  fleet
	undo   cleanups
}

// subject is a program that presents devices.
type subject struct {
	*process
	paths   []string
	open    func(ctx context.Context, path string, o guestOptions) (guest, error)
	layout  layout
	pauses  bool                                         // It is never idle, so it is stopped between its runs.
	busy    func(context.Context) (time.Duration, error) // by its own account
	profile func(context.Context) error                  // saves a profile of one run, or is nil
}

// contender is one of the things that a row compares.
type contender struct {
	name    string
	measure func(context.Context) (sample, error)
	count   func(context.Context) (sample, error) // if set, measures with system calls counted, which spoils the timing
}

func (b *bench) start() (err error) {
	if b.cpus, err = choosePlacement(); err != nil {
		return err
	}
	// Go raises its own limit, but hands that to the programs that it starts only if it is set outright.
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	if err := errors.Join(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files), confine(b.cpus.control())); err != nil {
		return err
	}
	if b.load, err = startLoad(b.cpus.load); err != nil {
		return err
	}
	b.undo.add(b.load.stop)
	b.undo.add(func() { b.fleet.undo.unwind(0) })
	return nil
}

// startMembers starts npid, and whichever of the baseline and SPDK were asked for.
func (b *bench) startMembers(ctx context.Context, plan deployment, undo *cleanups) (members []member, err error) {
	for _, build := range b.builds() {
		d, err := b.startDaemon(ctx, build.program, plan, undo)
		if err != nil {
			return nil, err
		}
		members = append(members, member{name: build.name, subject: &d.subject})
	}
	if b.hasSPDK(plan) && !plan.tls { // SPDK's handshake with the target fails, for a reason not yet known.
		s, err := b.startSPDK(ctx, plan, undo)
		if err != nil {
			return nil, err
		}
		members = append(members, member{name: nameSPDK, subject: &s.subject})
	}
	return members, nil
}

// control is where the benchmark's own odd jobs run.
func (p placement) control() []int {
	if len(p.spare) > 0 {
		return p.spare
	}
	return []int{p.load}
}

type cleanups []func()

func (c *cleanups) add(cleanup func()) { *c = append(*c, cleanup) }

// unwind undoes all but the first steps.
func (c *cleanups) unwind(steps int) {
	for last := len(*c) - 1; last >= steps; last-- {
		(*c)[last]()
	}
	*c = (*c)[:steps]
}

// measureRow interleaves the contenders' runs, and lets each go first in turn.
func (b *bench) measureRow(ctx context.Context, r row) (result, error) {
	defer b.undo.unwind(len(b.undo))
	defer func(before settings) { b.settings = before }(b.settings)
	b.duration, b.runs = b.duration*time.Duration(r.stretch), (b.runs+r.stretch-1)/r.stretch
	fmt.Fprint(b.progress, r.name, " ")
	defer func(start time.Time) { fmt.Fprintf(b.progress, " %.1f s\n", time.Since(start).Seconds()) }(time.Now())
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
		f := summarize(c.name, samples[i])
		if i > 0 {
			f.Paired = compare(samples[0], samples[i])
		}
		if c.count != nil {
			counted, err := c.count(ctx)
			if err != nil {
				return result{}, fmt.Errorf("%s, %s: %w", r.name, c.name, err)
			}
			f.addSyscalls(counted)
		}
		measured.add(f)
	}
	return measured, nil
}

// trial is a run of guests against a subject.
type trial struct {
	*subject
	// Without a drive, one guest is attached for each run, so that a subject has nothing to poll during another's.
	drive *drive
	shape
	queues    int
	meanwhile func(context.Context) error // runs beside the load, until its context ends
	syscalls  syscallCounter
}

func (b *bench) contend(name string, t trial) contender {
	measure := func(ctx context.Context) (sample, error) {
		s, err := b.try(ctx, t)
		return s, t.explain(err)
	}
	return contender{name, measure, func(ctx context.Context) (sample, error) {
		var err error
		if t.syscalls, err = countSyscalls(t.command.Process.Pid); err != nil {
			return sample{}, nil //nolint:nilerr // The results then have no count.
		}
		defer t.syscalls.close()
		return measure(ctx)
	}}
}

// wake lets a subject that pauses have its core, until the result is called.
func (s *subject) wake() (rest func()) {
	if !s.pauses {
		return func() {}
	}
	s.signal(syscall.SIGCONT)
	return func() { s.signal(syscall.SIGSTOP) }
}

func (b *bench) try(ctx context.Context, t trial) (s sample, err error) {
	defer t.wake()()
	if t.drive != nil {
		return b.runTrial(ctx, t)
	}
	g, err := t.open(ctx, t.paths[0], guestOptions{asVM: b.asVM, queues: t.queues, memoryBytes: t.memoryBytes()})
	if err != nil {
		return s, err
	}
	defer g.abandon()
	t.drive = b.load.newDrive(t.shape, t.layout, g)
	if s, err = b.runTrial(ctx, t); err != nil {
		return s, err
	}
	return s, g.close(ctx)
}

func (b *bench) runTrial(ctx context.Context, t trial) (sample, error) {
	d := t.drive
	var used sample
	d.takeInterrupts()
	traps := d.traps()
	s, err := b.load.measure(d.workload, func() error {
		before, err := t.busy(ctx)
		if err != nil {
			return err
		}
		calls, polls := t.syscalls.read()
		used, err = t.observe(func(*sample) error {
			return beside(ctx, t.profile, func() error {
				return beside(ctx, t.meanwhile, func() error { return d.run(ctx, b.duration) })
			})
		})
		callsAfter, pollsAfter := t.syscalls.read()
		after, errAfter := t.busy(ctx)
		used.busy, used.syscalls, used.polls = after-before, callsAfter-calls, pollsAfter-polls
		return errors.Join(err, errAfter)
	})
	s.elapsed, s.busy, s.cpu, s.residentBytes = used.elapsed, used.busy, used.cpu, used.residentBytes
	s.syscalls, s.polls, s.traps, s.interrupts = used.syscalls, used.polls, d.traps()-traps, d.takeInterrupts()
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
