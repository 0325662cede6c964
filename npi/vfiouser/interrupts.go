package vfiouser

import (
	"fmt"
	"sync/atomic"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/poller"
)

// line is one interrupt's eventfd. The number of its descriptor never changes,
// so other pollers can signal it while the home poller replaces it.
type line struct {
	fd    int
	open  bool
	armed atomic.Bool
}

// set makes the line signal a duplicate of fd or, if fd is negative, nothing.
func (l *line) set(fd int) (err error) {
	switch {
	case fd < 0:
	case l.open:
		err = unix.Dup3(fd, l.fd, unix.O_CLOEXEC)
	default:
		l.fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		l.open = err == nil
	}
	l.armed.Store(fd >= 0 && err == nil)
	if err != nil {
		return fmt.Errorf("keep an eventfd: %w", err)
	}
	return nil
}

func (l *line) release() {
	if l.open {
		_ = unix.Close(l.fd)
	}
}

// interrupts is one connection's interrupts. All but raise belongs to the home poller.
//
// The client keeps the MSI-X table and its mask bits to itself: a vector is
// signalled whenever it has an eventfd.
type interrupts struct {
	server      *Server
	vectors     []line
	vectorIndex uint32 // irqMSIX or irqMSI

	intx        line
	intxCheck   *poller.Task
	unmask      line // the client signals it to unmask INTx
	unmaskWatch *poller.Watch
}

func newInterrupts(s *Server) *interrupts {
	i := &interrupts{server: s, vectors: make([]line, s.function.Config().MaxQueues+1), vectorIndex: irqMSIX}
	if s.function.Config().MSI {
		i.vectorIndex = irqMSI
	}
	i.intxCheck = s.home.NewTask(func() int {
		i.updateINTx()
		return 0
	}, nil)
	return i
}

// raise may be called on any poller.
func (i *interrupts) raise(on *poller.Poller, vector int) {
	if vector < len(i.vectors) && i.vectors[vector].armed.Load() {
		on.Signal(i.vectors[vector].fd)
	} else if i.intx.armed.Load() {
		i.intxCheck.Kick()
	}
}

func (i *interrupts) signal(l *line) {
	if l.armed.Load() {
		i.server.home.Signal(l.fd)
	}
}

// updateINTx turns the pin's level into signals. Each signal masks the interrupt, and it fires again if it is
// unmasked while the pin is asserted (vfio-user 0.9, VFIO_USER_DEVICE_GET_IRQ_INFO).
func (i *interrupts) updateINTx() {
	if s := i.server; i.intx.armed.Load() && s.state.intxMasked == 0 && s.function.INTxAsserted() {
		i.signal(&i.intx)
		commit.Store32(&s.state.intxMasked, 1)
	}
}

func (i *interrupts) unmaskINTx() {
	commit.Store32(&i.server.state.intxMasked, 0)
	i.updateINTx()
}

// act masks, unmasks or triggers interrupts at the client's request.
func (i *interrupts) act(r irqRequest) {
	for n := range r.count {
		switch {
		case !r.chooses(n):
		case r.index == i.vectorIndex:
			i.signal(&i.vectors[r.start+n])
		case r.action == irqActionTrigger:
			i.signal(&i.intx)
		case r.action == irqActionMask:
			commit.Store32(&i.server.state.intxMasked, 1)
		default:
			i.unmaskINTx()
		}
	}
}

func (i *interrupts) assign(r irqRequest) (err error) {
	for n := 0; n < r.count && err == nil; n++ {
		fd := -1
		if len(r.fds) > 0 {
			fd = r.fds[n]
		}
		switch {
		case r.index == i.vectorIndex:
			err = i.setVector(r.start+n, fd)
		case r.action == irqActionUnmask:
			err = i.setUnmask(fd)
		default:
			err = i.intx.set(fd)
			i.unmaskINTx()
		}
	}
	return err
}

func (i *interrupts) setVector(vector, fd int) error {
	err := i.vectors[vector].set(fd)
	if i.server.function.Pending(vector) { // Its interrupt may have gone to the old eventfd, or nowhere.
		i.signal(&i.vectors[vector])
	}
	return err
}

func (i *interrupts) setUnmask(fd int) (err error) {
	if i.unmaskWatch != nil {
		i.unmaskWatch.Stop()
		i.unmaskWatch = nil
	}
	if err = i.unmask.set(fd); err != nil || fd < 0 {
		return err
	}
	// Edge-triggered, so that it is never read: the client could make a read block.
	i.unmaskWatch, err = i.server.home.Watch(i.unmask.fd, poller.Readable|unix.EPOLLET, func(poller.Ready) { i.unmaskINTx() })
	return err
}

func (i *interrupts) disable(index uint32) {
	switch index {
	case irqINTx:
		i.intx.armed.Store(false)
		_ = i.setUnmask(-1) // Clearing cannot fail.
	case i.vectorIndex:
		for n := range i.vectors {
			i.vectors[n].armed.Store(false)
		}
	}
}

// adopt takes the eventfds that a predecessor stored.
func (i *interrupts) adopt() {
	take := func(name string, set func(fd int) error) {
		if fd, ok := i.server.store.take(name); ok {
			if err := set(fd); err != nil {
				i.server.log.Error("lost an interrupt of the host", zap.String("name", name), zap.Error(err))
			}
			_ = unix.Close(fd)
		}
	}
	take(nameINTx, i.intx.set)
	take(nameINTxUnmask, i.setUnmask)
	for n := range i.vectors {
		take(nameVector(n), i.vectors[n].set)
	}
}

// stop ends the use of the home poller.
func (i *interrupts) stop() {
	i.disable(irqINTx)
	i.intxCheck.Remove()
}

func (i *interrupts) release() {
	i.intx.release()
	i.unmask.release()
	for n := range i.vectors {
		i.vectors[n].release()
	}
}
