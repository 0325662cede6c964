package ublk

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host"
)

// disk is a volume's block device, for as long as one session serves it.
type disk struct {
	session *session
	volume  uuid.UUID
	queue   *queue
	cancel  context.CancelFunc // ends a wait for the last server

	// bringUp sets these, and then closes settled.
	id      uint32
	shown   params
	live    bool
	settled chan struct{}

	stopping atomic.Bool
	ended    chan struct{} // closed when the queue has no thread and will get none
}

// newDisk returns at once, so that a volume whose first read is slow delays no other.
func (s *session) newDisk(ns *host.Namespace) (*disk, error) {
	q, err := newQueue(s.ctx, s.controller, ns)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(s.ctx)
	d := &disk{session: s, volume: ns.UUID, queue: q, cancel: cancel, settled: make(chan struct{}), ended: make(chan struct{})}
	go func() {
		defer close(d.settled)
		if err := d.bringUp(ctx, describe(s.controller, ns)); err != nil && ctx.Err() == nil {
			s.warn(d.volume, err)
		}
	}()
	return d, nil
}

func (d *disk) bringUp(ctx context.Context, wanted params) error {
	s := d.session
	inherited, err := d.claim(ctx, wanted)
	if err == nil {
		err = s.links.set(d.volume, d.id)
	}
	if err != nil {
		close(d.ended)
		return err
	}
	if err := d.startThread(); err != nil {
		return err
	}
	if inherited {
		err = s.kernel.resume(d.id)
	} else {
		err = d.withIO(s.kernel.start)
	}
	if err != nil {
		return fmt.Errorf("start %s: %w", diskPath(d.id), err)
	}
	d.live = true
	d.update(wanted)
	s.Changed(d.volume, diskPath(d.id), true)
	return nil
}

// claim takes the device that the volume has already, or else adds one.
func (d *disk) claim(ctx context.Context, wanted params) (inherited bool, err error) {
	s := d.session
	info, shown, err := s.kernel.find(s.mark(d.volume))
	switch {
	case err != nil:
		return false, err
	case info == nil:
	case info.state == stateDead || shown.logicalShift != wanted.logicalShift:
		if err := s.removeDevice(d.volume); err != nil {
			return false, err
		}
	case info.queues != 1 || info.depth != depth || info.bufferBytes != bufferBytes:
		return false, fmt.Errorf("%s was made by another version of npihost, with other queues", diskPath(info.id))
	default:
		d.id, d.shown = info.id, *shown
		if err := s.kernel.reclaim(ctx, d.id); err != nil {
			return false, fmt.Errorf("take over %s: %w", diskPath(d.id), err)
		}
		return true, nil
	}
	d.shown = wanted
	d.id, err = s.kernel.add(s.mark(d.volume), wanted)
	return false, err
}

func (d *disk) startThread() error {
	opened := make(chan error, 1)
	onOwnThread(func() {
		defer close(d.ended)
		running := false
		err := d.queue.run(d.session.kernel, d.id, func() {
			running = true
			opened <- nil
		})
		if !running {
			opened <- err
		} else if err != nil && !d.stopping.Load() {
			d.session.end(fmt.Errorf("%s: %w", diskPath(d.id), err))
		}
	})
	return <-opened
}

// onOwnThread runs work on a thread that ends with it, which is how older kernels tell that a server has gone.
func onOwnThread(work func()) {
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			work()
			return
		}
		// Go never ends the main thread. Occupy it until the work has another.
		defer runtime.UnlockOSThread()
		placed := make(chan struct{})
		onOwnThread(func() {
			close(placed)
			work()
		})
		<-placed
	}()
}

// withIO runs a command that waits for the disk's own I/O. If the controller is lost meanwhile, that I/O must fail:
// the kernel lets no session take over until the command has returned.
func (d *disk) withIO(command func(id uint32) error) error {
	given := make(chan struct{})
	stop := context.AfterFunc(d.session.ctx, func() {
		d.queue.give(orderFail)
		close(given)
	})
	err := command(d.id)
	if !stop() {
		<-given
	}
	return err
}

// pause returns once the controller has none of the disk's commands, and will get none.
func (d *disk) pause() error {
	select {
	case <-d.queue.pause():
	case <-d.ended:
	case <-d.session.ctx.Done():
	}
	return d.session.ctx.Err()
}

// update follows a change in the volume, as far as the kernel allows.
func (d *disk) update(wanted params) {
	s := d.session
	if wanted.sectors != d.shown.sectors {
		if err := s.kernel.resize(d.id, wanted.sectors); err != nil {
			s.warn(d.volume, fmt.Errorf("resize %s: %w", diskPath(d.id), err))
		} else {
			d.shown.sectors = wanted.sectors
		}
	}
	switch {
	case wanted.attributes&^d.shown.attributes&attrReadOnly != 0:
		s.warn(d.volume, fmt.Errorf("it has become read-only, so writes to %s fail", diskPath(d.id)))
	case d.shown.attributes&^wanted.attributes&attrReadOnly != 0:
		s.warn(d.volume, fmt.Errorf("it has become writable, but %s stays read-only until npihost is stopped and started", diskPath(d.id)))
	}
}

// remove takes the disk away. The order says what becomes of the I/O that it still gets.
func (d *disk) remove(order uint32) error {
	d.stopping.Store(true)
	d.queue.give(order)
	d.cancel()
	<-d.settled
	var err error
	if d.live && order != orderFail {
		err = d.withIO(d.session.kernel.writeBack)
	}
	if d.live {
		err = errors.Join(err, d.withIO(d.session.kernel.stop))
	}
	d.leave()
	return errors.Join(err, d.session.removeDevice(d.volume))
}

// leave ends the thread, and leaves the device as it is.
func (d *disk) leave() {
	d.cancel()
	<-d.settled
	d.queue.give(orderQuit)
	<-d.ended
	_ = unix.Close(d.queue.wakeFD)
}
