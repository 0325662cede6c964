package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

const syscallTracepoint = "/sys/kernel/tracing/events/raw_syscalls/sys_enter/id"

// syscallCounter counts a process's system calls. It needs root and tracefs, and slows every system call on the machine.
type syscallCounter struct {
	all, polls []int // a perf event for each thread
}

// pollFilter picks out the calls that wait on epoll, which a loop repeats for as long as it spins.
func pollFilter() string {
	filter := fmt.Sprint("id == ", unix.SYS_EPOLL_PWAIT)
	if runtime.GOARCH == "amd64" {
		filter += " || id == 232" // epoll_wait, which newer architectures lack
	}
	return filter
}

func countSyscalls(pid int) (c syscallCounter, err error) {
	text, err := os.ReadFile(syscallTracepoint)
	if err != nil {
		return c, err
	}
	event := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{}))}
	if event.Config, err = strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err != nil {
		return c, err
	}
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		for _, events := range []*[]int{&c.all, &c.polls} {
			fd, failure := unix.PerfEventOpen(&event, id, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
			if failure == nil {
				*events = append(*events, fd)
			}
			err = errors.Join(err, failure)
		}
	}
	for _, fd := range c.polls {
		err = errors.Join(err, unix.IoctlSetString(fd, unix.PERF_EVENT_IOC_SET_FILTER, pollFilter()))
	}
	if err != nil {
		c.close()
		return syscallCounter{}, err
	}
	return c, nil
}

// read returns the counts so far.
func (c syscallCounter) read() (all, polls uint64) {
	sum := func(events []int) (total uint64) {
		var count [8]byte
		for _, fd := range events {
			if _, err := unix.Read(fd, count[:]); err == nil {
				total += binary.NativeEndian.Uint64(count[:])
			}
		}
		return total
	}
	polls = sum(c.polls)
	return sum(c.all), polls
}

func (c syscallCounter) close() {
	for _, fd := range append(c.all, c.polls...) {
		unix.Close(fd)
	}
}
