package rig

import (
	"context"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
)

// OpenDisk attaches a host to the drive at path until the test ends, and returns its first disk.
func OpenDisk(t testing.TB, path string) *host.Disk {
	t.Helper()
	controller, err := host.Open(Context(t), path, host.Options{})
	must(t, err)
	t.Cleanup(controller.Abandon)
	disk, err := controller.OpenDisk(Context(t), 0)
	must(t, err)
	return disk
}

// Load is the project's own host, running verified I/O in the background.
type Load struct {
	*workload.Verifier
	controller *host.Controller
	cancel     context.CancelFunc
	ended      chan struct{}
	err        error
}

// StartLoad attaches a host to the drive at path, and returns once its I/O flows.
func StartLoad(t testing.TB, path string, driver host.Options, options workload.VerifyOptions) *Load {
	t.Helper()
	controller, err := host.Open(Context(t), path, driver)
	must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	l := &Load{Verifier: workload.NewVerifier(options), controller: controller, cancel: cancel, ended: make(chan struct{})}
	go func() {
		defer close(l.ended)
		l.err = l.Run(ctx, controller)
	}()
	t.Cleanup(func() {
		cancel()
		<-l.ended
		controller.Abandon()
	})
	l.AwaitProgress(t)
	return l
}

// AwaitProgress returns once more commands have completed than could have been in flight.
func (l *Load) AwaitProgress(t testing.TB) {
	t.Helper()
	const moreThanInFlight = 300
	goal := l.Stats().Commands() + moreThanInFlight
	Eventually(t, "the host's I/O to go on", func() bool {
		select {
		case <-l.ended:
			t.Fatalf("the host's I/O ended: %v", l.err)
		default:
		}
		return l.Stats().Commands() >= goal
	})
}

// Finish ends the load, reads back every block that it wrote, and fails the test if anything was ever wrong.
func (l *Load) Finish(t testing.TB) workload.VerifyStats {
	t.Helper()
	l.cancel()
	<-l.ended
	must(t, l.err)
	must(t, l.Check(Context(t), l.controller))
	must(t, l.controller.Close(Context(t)))
	return l.Stats()
}
