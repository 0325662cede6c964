package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// isolatedVariable tells the benchmark that it has been started in a network namespace of its own.
	isolatedVariable  = "NPID_BENCH_ISOLATED"
	congestionSetting = "/proc/sys/net/ipv4/tcp_congestion_control"
)

// runIsolated runs this program again in a new network namespace, since a Go program cannot move all its threads to one.
func runIsolated(ctx context.Context, arguments []string) error {
	command := exec.CommandContext(ctx, "/proc/self/exe", arguments...)
	command.Env = append(os.Environ(), isolatedVariable+"=1")
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	attributes := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET, Pdeathsig: syscall.SIGTERM}
	if os.Geteuid() != 0 {
		attributes.Cloneflags |= unix.CLONE_NEWUSER
		attributes.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attributes.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	command.SysProcAttr = attributes
	if err := command.Start(); err != nil {
		return fmt.Errorf("make a network namespace, which --host-network does without: %w", err)
	}
	return command.Wait()
}

// prepareNamespace brings loopback up and chooses CUBIC. Linux lets a namespace choose only from
// net.ipv4.tcp_allowed_congestion_control, which always has Reno.
func prepareNamespace() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, _ := unix.NewIfreq("lo") // It refuses only long names.
	request.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request); err != nil {
		return fmt.Errorf("bring loopback up: %w", err)
	}
	if os.WriteFile(congestionSetting, []byte("cubic"), 0) == nil {
		return nil
	}
	return os.WriteFile(congestionSetting, []byte("reno"), 0)
}

func congestionControl() string {
	name, _ := os.ReadFile(congestionSetting)
	return strings.TrimSpace(string(name))
}
