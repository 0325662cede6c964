package daemon

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"strconv"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/control/config"
)

// leavePinnedCPUs keeps the control plane and the collector off the CPUs of pinned pollers and accel workers.
// allowed is where the process could run before any thread was pinned.
func (d *Daemon) leavePinnedCPUs(allowed unix.CPUSet) {
	pinned, spare := []int(d.config.Pollers.CPUs), allowed
	if d.config.Accel.Driver == config.DriverLookaside {
		pinned = slices.Concat(pinned, d.config.Accel.CPUs)
	}
	for _, cpu := range pinned {
		spare.Clear(cpu)
	}
	switch {
	case spare == allowed:
	case spare.Count() == 0:
		d.log.Warn("API calls and scrapes will delay I/O, since every CPU has a pinned thread; leave one out of pollers.cpus and accel.cpus")
	default:
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0)) // Left alone it would follow the CPUs down, and the pollers would take turns.
		if err := moveThreads(allowed, spare); err != nil {
			d.log.Warn("cannot keep other threads off the pollers' CPUs", zap.Error(err))
		}
	}
}

// moveThreads changes the CPUs of the threads that have exactly from. A new thread has its
// maker's, and Go lets no pinned thread make one, so this ends when a pass finds none.
func moveThreads(from, to unix.CPUSet) error {
	for moved := true; moved; {
		moved = false
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name()) // Every name there is a number.
			var cpus unix.CPUSet
			if err = unix.SchedGetaffinity(id, &cpus); err == nil && cpus == from {
				moved, err = true, unix.SchedSetaffinity(id, &to)
			}
			if err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return nil
}
