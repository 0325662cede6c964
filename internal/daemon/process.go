package daemon

import (
	"context"
	"fmt"
	"runtime"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
)

// heapFloorBytes spaces collections out. Each one stops the pollers twice, and with
// a heap as small as ours every few scrapes would cause one.
const heapFloorBytes = 8 << 20

// Run makes this process the daemon until ctx ends, and reports to the service manager if it has one.
func Run(ctx context.Context, load func() (*config.Config, error), logs *Logs) error {
	if err := forbidCoreDumps(); err != nil {
		return fmt.Errorf("turn core dumps off: %w", err)
	}
	defer runtime.KeepAlive(make([]byte, heapFloorBytes)) // It is never touched, so never resident.
	descriptors, err := handover.FromEnvironment()
	if err != nil {
		logs.Logger(config.Default().Log).Warn("some of what the last process left is lost", zap.Error(err))
	}
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // Zero errs on the safe side.
	var cpus unix.CPUSet
	_ = unix.SchedGetaffinity(0, &cpus) // With none, no thread is moved.
	d, err := startFiltered(load, Options{logs: logs, Store: descriptors, Uptime: time.Duration(uptime.Nano())})
	if err != nil {
		return err
	}
	d.leavePinnedCPUs(cpus) // Only now, since hosts wait for the start and it can use every CPU.
	d.notify(systemd.SdNotifyReady)
	if limit, _ := systemd.SdWatchdogEnabled(false); limit > 0 {
		d.feedWatchdog(ctx, limit/4)
		// After a reload's signal, the watchdog still runs while commands drain.
		d.notify(fmt.Sprint("WATCHDOG_USEC=", (limit + commitPatience + d.config.DrainTimeout).Microseconds()))
	}
	<-ctx.Done()
	d.log.Info("stopping", zap.Bool("hosts_left_with_keeper", descriptors != handover.None))
	return d.Close()
}

// forbidCoreDumps keeps keys off the disk. The limit alone does not stop a dump that is piped to a program.
func forbidCoreDumps() error {
	if err := unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}); err != nil {
		return err
	}
	return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

func (d *Daemon) notify(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		d.log.Warn("cannot notify the service manager", zap.Error(err))
	}
}

// feedWatchdog feeds it only while every poller turns.
func (d *Daemon) feedWatchdog(ctx context.Context, period time.Duration) {
	for d.liveness.alive(ctx) {
		d.notify(systemd.SdNotifyWatchdog)
		select {
		case <-ctx.Done():
			return
		case <-time.After(period):
		}
	}
}
