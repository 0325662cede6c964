package host

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

// Errors of a controller that misbehaves.
var (
	ErrFatal         = errors.New("the controller reports a fatal error")
	ErrTimeout       = errors.New("the controller did not answer in time")
	ErrLostInterrupt = errors.New("the controller posted a completion and sent no interrupt")
	ErrBadCompletion = errors.New("the controller posted a bad completion")
)

const (
	waitSlice      = 50 * time.Millisecond  // between checks of the context and the transport
	statusInterval = 250 * time.Millisecond // between looks at CSTS
	pollSpin       = 200 * time.Microsecond
	longestNap     = 2 * time.Millisecond
)

// RouteInterrupt gives the ring its interrupt, unless the controller is polled. Call it before CreateCommand.
func (r *CompletionRing) RouteInterrupt(ctx context.Context) error {
	c := r.controller
	if c.options.Poll {
		return nil
	}
	if int(r.ID) >= c.offer.vectors {
		return fmt.Errorf("the device has no interrupt vector for queue %d", r.ID)
	}
	r.interrupts = true
	return c.transport.route(ctx, r.ID)
}

// EventFD returns the descriptor that a vfio-user device signals for this ring, for a caller with an event loop of its own.
func (r *CompletionRing) EventFD() (fd int, ok bool) {
	if r.virtio != nil {
		return r.virtio.ring.CallFD, r.interrupts
	}
	tr, ok := r.controller.transport.(*vfioTransport)
	if !ok || !r.interrupts {
		return 0, false
	}
	return int(tr.eventFDs[r.ID].Fd()), true
}

// Wait returns when there is an entry to pop. With interrupts it looks only
// when one arrives, as a kernel does, so that a lost one is noticed.
func (r *CompletionRing) Wait(ctx context.Context) error {
	if r.Ready() {
		return nil
	}
	c, start, nextStatus := r.controller, time.Now(), statusInterval
	for waited := time.Duration(0); ; waited = time.Since(start) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if r.pause(waited) && r.Ready() {
			return nil
		}
		if waited >= c.options.Timeout {
			return r.giveUp()
		}
		if waited >= nextStatus {
			if err := c.Check(ctx); err != nil {
				return err
			}
			nextStatus = time.Since(start) + statusInterval
		}
	}
}

func (r *CompletionRing) giveUp() error {
	switch {
	case !r.Ready():
		return fmt.Errorf("queue %d: %w (%v)", r.ID, ErrTimeout, r.controller.options.Timeout)
	case r.pause(0): // The entry came at the last moment.
		return nil
	}
	return fmt.Errorf("queue %d: %w", r.ID, ErrLostInterrupt)
}

// pause waits a little, and reports whether the ring is worth checking.
func (r *CompletionRing) pause(waited time.Duration) bool {
	if r.interrupts {
		return r.controller.transport.await(r.ID, waitSlice)
	}
	nap(waited)
	return true
}

// nap is one step of polling that backs off.
func nap(waited time.Duration) {
	if waited < pollSpin {
		Yield()
		return
	}
	length := unix.NsecToTimespec(int64(min(waited/4, longestNap)))
	_ = unix.Nanosleep(&length, nil) // A signal only ends the nap early.
}

// Yield lets other goroutines and processes run. A loop that polls should call it when it finds nothing.
func Yield() {
	runtime.Gosched()
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
}

// Check returns an error if the controller is gone or has failed.
func (c *Controller) Check(ctx context.Context) error {
	status, err := c.ReadRegister(ctx, nvme.RegCSTS, 4)
	if err == nil && uint32(status)&nvme.CSTSFatal != 0 {
		err = ErrFatal
	}
	return err
}

// AwaitStatus waits until the bits of CSTS under mask equal want. A fatal
// error ends the wait, unless it is for bits to clear.
func (c *Controller) AwaitStatus(ctx context.Context, mask, want uint32) error {
	for start := time.Now(); ; nap(time.Since(start)) {
		status, err := c.ReadRegister(ctx, nvme.RegCSTS, 4)
		switch {
		case err != nil:
			return err
		case uint32(status)&mask == want:
			return nil
		case uint32(status)&nvme.CSTSFatal != 0 && want != 0:
			return ErrFatal
		case time.Since(start) > c.options.Timeout:
			return fmt.Errorf("%w: CSTS is still %#x", ErrTimeout, status)
		}
	}
}
