// Package supervise is a small parent for places without systemd. It keeps its
// child's descriptors as systemd's store would, and hands them to the next child.
//
// SIGHUP restarts the child from the same path, which upgrades it if the file
// has been replaced, once a preflight has passed. A child that dies, or stops feeding the watchdog, is
// restarted. SIGTERM and SIGINT end the child and the parent, which releases everything.
package supervise

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
)

const (
	stopTimeout = 20 * time.Second
	firstDelay  = 100 * time.Millisecond
	maxDelay    = 2 * time.Second
	// watchdogTicks and a write fence of 20 s leave a successor 5 s of Linux's 30-second I/O timeout.
	watchdogTicks = 5
	// startTicks is the limit until a child is ready, as in systemd.
	startTicks = 90
)

// tick is the longest that the parent waits before it looks at its child. Tests shorten it.
var tick = time.Second

var errSignal = errors.New("the daemon was ended by a signal")

// IsChild reports whether Run started this process.
func IsChild() bool { return os.Getenv(handover.SupervisorVariable) == strconv.Itoa(os.Getppid()) }

// Options is how to supervise.
type Options struct {
	// Folder is where to make the folder of the notification socket.
	Folder string
	// PreflightFlag, added to the arguments, has the program only check that it could start.
	PreflightFlag string
}

// Run supervises this program, with the same arguments, until it is told to
// stop. It fails if the first child never becomes ready. Later children are
// retried for ever, so that a bad upgrade can be rolled back while hosts wait.
func Run(log *zap.Logger, options Options) error {
	path, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program: %w", err)
	}
	descriptors, err := passOnDescriptorLimit()
	if err != nil {
		return fmt.Errorf("raise the limit on descriptors: %w", err)
	}
	s := &supervisor{path: path, log: log, options: options}
	if s.keeper, err = newKeeper(options.Folder, descriptors); err != nil {
		return err
	}
	defer s.keeper.close()
	if s.signals, err = catchSignals(); err != nil {
		return err
	}
	defer s.signals.close()

	runtime.LockOSThread() // A child's parent-death signal follows the thread that started it.
	defer runtime.UnlockOSThread()
	return s.run()
}

// passOnDescriptorLimit stops Go from giving children the low limit that this process started with.
// A child that inherits more descriptors than that cannot even open its shared libraries.
func passOnDescriptorLimit() (uint64, error) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return 0, err
	}
	return limit.Cur, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit) // Go has raised it already.
}

type supervisor struct {
	path    string
	log     *zap.Logger
	keeper  *keeper
	signals *signalPipe
	options Options
	verdict chan error // of the latest preflight

	stopping  bool
	everReady bool
}

func (s *supervisor) run() error {
	var delay time.Duration
	for !s.stopping {
		started := time.Now()
		err := s.runChild()
		if s.stopping || !s.everReady {
			return err
		}
		delay = nextDelay(delay, s.keeper.ready, time.Since(started), err)
		if err != nil {
			s.log.Warn("restarting the daemon", zap.Error(err), zap.Duration("after", delay))
		}
		s.await(delay)
	}
	return nil
}

// nextDelay backs off while children fail by themselves, before or soon after they are ready.
func nextDelay(last time.Duration, wasReady bool, lived time.Duration, exit error) time.Duration {
	if wasReady && (exit == nil || errors.Is(exit, errSignal) || lived >= maxDelay) {
		return 0
	}
	return min(max(2*last, firstDelay), maxDelay)
}

// runChild starts a child and returns how it ended.
func (s *supervisor) runChild() error {
	s.keeper.ready, s.keeper.silence = false, 0
	environment, files := s.keeper.inheritance()
	pid, err := syscall.ForkExec(s.path, os.Args, &syscall.ProcAttr{
		Env: environment, Files: files,
		// In its own group, a child hears of Ctrl-C from us alone.
		Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM},
	})
	if err != nil {
		return fmt.Errorf("start %s: %w", s.path, err)
	}
	s.log.Info("started the daemon", zap.Int("pid", pid), zap.Int("descriptors", len(s.keeper.stored)))

	var killAt time.Time
	for {
		endChild := s.await(tick)
		var status unix.WaitStatus
		if exited, _ := unix.Wait4(pid, &status, unix.WNOHANG, nil); exited == pid {
			s.receive() // what it sent in its last instant
			return describeExit(status)
		}
		switch ending := !killAt.IsZero(); {
		case ending && time.Now().After(killAt):
			_ = unix.Kill(pid, unix.SIGKILL)
		case ending:
		case endChild:
			killAt = time.Now().Add(stopTimeout)
			_ = unix.Kill(pid, unix.SIGTERM)
		case s.keeper.ready && s.keeper.silence >= watchdogTicks*tick, s.keeper.silence >= startTicks*tick:
			s.log.Error("the daemon hangs; killing it", zap.Int("pid", pid))
			killAt = time.Now()
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
}

// await handles messages and signals as soon as there are any, or returns
// after timeout. It reports whether a signal asked for the child to end.
func (s *supervisor) await(timeout time.Duration) (endChild bool) {
	fds := []unix.PollFd{
		{Fd: int32(s.keeper.socket), Events: unix.POLLIN},
		{Fd: int32(s.signals.readEnd), Events: unix.POLLIN},
	}
	start := time.Now()
	_, _ = unix.Poll(fds, int(timeout.Milliseconds())) // An interruption only makes us look early.
	s.keeper.silence += min(time.Since(start), timeout)
	s.receive()
	for _, received := range s.signals.read() {
		if received == syscall.SIGHUP && s.keeper.ready {
			s.startPreflight()
			continue
		}
		endChild = endChild || received != syscall.SIGCHLD
		s.stopping = s.stopping || received == syscall.SIGTERM || received == syscall.SIGINT
	}
	return s.preflightPassed() || endChild
}

func (s *supervisor) receive() {
	s.keeper.receive()
	if s.keeper.ready && !s.everReady {
		s.everReady = true
		_, _ = daemon.SdNotify(false, daemon.SdNotifyReady) // for a manager above us, if there is one
	}
}

func describeExit(status unix.WaitStatus) error {
	switch {
	case status.Signaled():
		return fmt.Errorf("%w: %v", errSignal, status.Signal())
	case status.ExitStatus() != 0:
		return fmt.Errorf("the daemon exited with status %d", status.ExitStatus())
	}
	return nil
}

// signalPipe makes signals readable, so that one poll waits for them and for messages.
type signalPipe struct {
	readEnd int
	caught  chan os.Signal
}

func catchSignals() (*signalPipe, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, fmt.Errorf("make a pipe: %w", err)
	}
	p := &signalPipe{readEnd: ends[0], caught: make(chan os.Signal, 16)}
	signal.Notify(p.caught, syscall.SIGCHLD, syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM)
	go func() {
		defer unix.Close(ends[1])
		for caught := range p.caught {
			number, _ := caught.(syscall.Signal)
			_, _ = unix.Write(ends[1], []byte{byte(number)})
		}
	}()
	return p, nil
}

func (p *signalPipe) read() (signals []syscall.Signal) {
	var numbers [64]byte
	n, _ := unix.Read(p.readEnd, numbers[:])
	for _, number := range numbers[:max(n, 0)] {
		signals = append(signals, syscall.Signal(number))
	}
	return signals
}

func (p *signalPipe) close() {
	signal.Stop(p.caught)
	close(p.caught)
	_ = unix.Close(p.readEnd)
}
