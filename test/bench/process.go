package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// placement says what runs where.
type placement struct {
	load    int
	subject []int // one CPU
	spare   []int // any others, which only the rows that need more than one core use
}

func choosePlacement() (p placement, err error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return p, err
	}
	var cpus []int
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	if len(cpus) < 2 {
		return p, errors.New("the benchmark needs two CPUs")
	}
	return placement{load: cpus[0], subject: cpus[1:2], spare: cpus[2:]}, nil
}

func cpuSet(cpus []int) *unix.CPUSet {
	set := new(unix.CPUSet)
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	return set
}

// confine keeps this process's threads, and so those that they start, on the given CPUs.
func confine(cpus []int) error {
	runtime.GOMAXPROCS(4) // Left alone it would follow the CPUs down, and the load and the floor would take turns.
	threads, err := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		if failure := unix.SchedSetaffinity(id, cpuSet(cpus)); !errors.Is(failure, unix.ESRCH) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// onCPUs calls f on a thread that is confined to the given CPUs meanwhile.
func onCPUs(cpus []int, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before unix.CPUSet
	if err := errors.Join(unix.SchedGetaffinity(0, &before), unix.SchedSetaffinity(0, cpuSet(cpus))); err != nil {
		return fmt.Errorf("move to CPUs %v: %w", cpus, err)
	}
	return errors.Join(f(), unix.SchedSetaffinity(0, &before))
}

// process is a program under test.
type process struct {
	command *exec.Cmd
	log     string
	ended   chan struct{}
}

// startProcess runs a program with all its threads on the given CPUs, and its output in folder.
func startProcess(cpus []int, folder string, arguments ...string) (*process, error) {
	p := &process{command: exec.Command(arguments[0], arguments[1:]...), log: filepath.Join(folder, "log"), ended: make(chan struct{})}
	log, err := os.Create(p.log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p.command.Stdout, p.command.Stderr = log, log
	p.command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := onCPUs(cpus, p.command.Start); err != nil {
		return nil, err
	}
	go func() {
		_ = p.command.Wait() // Its log says more than its status.
		close(p.ended)
	}()
	return p, nil
}

// await retries until the program answers.
func (p *process) await(ctx context.Context, try func() error) error {
	for deadline := time.After(patience); ; {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-ctx.Done():
		case <-p.ended:
		case <-deadline:
		}
		return err
	}
}

// explain adds the end of the program's log to an error.
func (p *process) explain(err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return err
	}
	log, _ := os.ReadFile(p.log)
	return fmt.Errorf("%w\nthe log of %s ends:\n%s", err, filepath.Base(p.command.Path), log[max(0, len(log)-1500):])
}

// signal does nothing to a program that has ended, which the next use of it reveals.
func (p *process) signal(s syscall.Signal) { _ = p.command.Process.Signal(s) }

func (p *process) stop() {
	p.signal(syscall.SIGTERM)
	p.signal(syscall.SIGCONT)
	select {
	case <-p.ended:
	case <-time.After(5 * time.Second):
		p.kill()
	}
}

func (p *process) kill() {
	p.signal(syscall.SIGKILL)
	<-p.ended
}

// cpuTime is what all the program's threads have used, by the scheduler's own clock.
func (p *process) cpuTime() (time.Duration, error) {
	var used unix.Timespec
	err := unix.ClockGettime(^int32(p.command.Process.Pid)<<3|2, &used) // as clock_getcpuclockid(3) does
	return time.Duration(used.Nano()), err
}

// residentBytes includes the few pages of a host's that the program has touched.
func (p *process) residentBytes() (int, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.command.Process.Pid))
	if err != nil {
		return 0, err
	}
	var size, resident int
	_, err = fmt.Fscan(strings.NewReader(string(text)), &size, &resident)
	return resident * os.Getpagesize(), err
}
