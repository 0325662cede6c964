package ublk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

// maxNamespaces bounds the NSIDs that a session looks at. npid has no more.
const maxNamespaces = 64

// session keeps the disks in step with a controller's namespaces, for as long as one connection lasts.
type session struct {
	*server
	controller *host.Controller
	ctx        context.Context // ends with the connection
	end        context.CancelCauseFunc
	disks      map[uint32]*disk // by NSID
}

// runSession removes the disks when stop ends, and leaves them if the controller is lost. Either way it detaches.
func (s *server) runSession(stop context.Context, c *host.Controller) error {
	ss := &session{server: s, controller: c, disks: map[uint32]*disk{}}
	ss.ctx, ss.end = context.WithCancelCause(context.WithoutCancel(stop))
	notices := make(chan struct{}, 1)
	var watcher sync.WaitGroup
	watcher.Go(func() { ss.end(ss.watch(notices)) })
	defer func() {
		ss.end(nil)
		watcher.Wait()
		for _, d := range ss.disks {
			d.leave()
		}
		c.Abandon()
	}()

	if err := ss.follow(stop, notices); err != nil {
		ss.end(err)
		return context.Cause(ss.ctx)
	}
	return ss.shutDown()
}

func (s *session) follow(stop context.Context, notices <-chan struct{}) error {
	_, err := s.controller.Admin(s.ctx, nvme.Command{
		Opcode: nvme.AdminSetFeatures, CDW10: uint32(nvme.FeatureAsyncEventConfig), CDW11: nvme.NoticeNamespaceChanged,
	}, nil)
	if err != nil {
		return fmt.Errorf("ask for namespace notices: %w", err)
	}
	if err := s.scan(); err != nil {
		return err
	}
	s.announceReady()
	for {
		select {
		case <-stop.Done():
			return nil
		case <-s.ctx.Done():
			return s.ctx.Err()
		case <-notices:
			if err := s.scan(); err != nil {
				return err
			}
		}
	}
}

// watch keeps an event request outstanding. Waiting for it also notices a controller that has gone or failed.
func (s *session) watch(notices chan<- struct{}) error {
	for {
		pending, err := s.controller.StartAdmin(s.ctx, nvme.Command{Opcode: nvme.AdminAsyncEvent})
		if err == nil {
			_, err = pending.Wait(s.ctx)
		}
		if err != nil {
			return err
		}
		select {
		case notices <- struct{}{}:
		default:
		}
	}
}

func (s *session) announceReady() {
	var starts []<-chan struct{}
	for _, d := range s.disks {
		starts = append(starts, d.settled)
	}
	go func() {
		for _, settled := range starts {
			<-settled
		}
		s.ready()
	}()
}

// scan checks the disks whose namespaces have changed, and then looks for new namespaces.
func (s *session) scan() error {
	var changed [1024]uint32 // Reading the list also allows the next notice (NVMe 1.4, 5.14.1.4).
	if err := s.controller.Log(s.ctx, nvme.LogChangedNamespaces, &changed); err != nil {
		return err
	}
	for nsid, d := range s.disks {
		if changed[0] == nvme.AllNamespaces || slices.Contains(changed[:], nsid) {
			if err := s.recheck(nsid, d); err != nil {
				return err
			}
		}
	}
	var found []*host.Namespace
	for nsid := uint32(1); nsid <= min(s.controller.Identity().NN, maxNamespaces); nsid++ {
		if s.disks[nsid] != nil {
			continue
		}
		ns, err := s.identify(nsid)
		if err != nil {
			return err
		}
		if ns != nil {
			found = append(found, ns)
		}
	}
	for _, ns := range found {
		s.add(ns)
	}
	s.warnOf(s.removeDevicesExcept(func(volume uuid.UUID) bool {
		return s.serves(volume) || slices.ContainsFunc(found, func(ns *host.Namespace) bool { return ns.UUID == volume })
	}))
	return nil
}

// identify returns nil for an inactive NSID.
func (s *session) identify(nsid uint32) (ns *host.Namespace, err error) {
	for range 3 { // A detach between two of the commands fails the later one.
		var data []byte
		if data, err = s.controller.Identify(s.ctx, nvme.CNSNamespace, nsid); err != nil || slices.Max(data) == 0 {
			return nil, err
		}
		if ns, err = s.controller.Namespace(s.ctx, nsid); err == nil {
			break
		}
	}
	return ns, err
}

func (s *session) recheck(nsid uint32, d *disk) error {
	if err := d.pause(); err != nil {
		return err
	}
	ns, err := s.identify(nsid)
	if err != nil {
		return err
	}
	if ns != nil && ns.UUID == d.volume && ns.BlockBytes == d.queue.ns.BlockBytes {
		d.queue.withdraw(orderPause)
		if <-d.settled; d.live {
			d.update(describe(s.controller, ns))
		}
		return nil
	}
	delete(s.disks, nsid)
	s.warnOf(d.remove(orderFail))
	if err := d.queue.commands.Close(s.ctx); err != nil {
		return err
	}
	s.controller.Free(d.queue.buffers)
	return nil
}

func (s *session) serves(volume uuid.UUID) bool {
	for _, d := range s.disks {
		if d.volume == volume {
			return true
		}
	}
	return false
}

func (s *session) add(ns *host.Namespace) {
	switch {
	case ns.UUID == uuid.Nil:
		s.Warn(fmt.Errorf("namespace %d gets no disk: it has no UUID by which to recognise it", ns.ID))
	case s.serves(ns.UUID): // It has moved here since the list was read, and the next scan will see that.
	default:
		d, err := s.newDisk(ns)
		if err != nil {
			s.warn(ns.UUID, fmt.Errorf("it gets no disk: %w", err))
			return
		}
		s.disks[ns.ID] = d
	}
}

// shutDown lets the kernel write back what it has cached, removes the disks, and has the controller flush.
func (s *session) shutDown() error {
	var removals sync.WaitGroup
	for _, d := range s.disks {
		removals.Go(func() { s.warnOf(d.remove(orderNoRetry)) })
	}
	removals.Wait()
	clear(s.disks)
	if err := s.controller.Shutdown(s.ctx); err != nil {
		return errors.Join(errUnflushed, err)
	}
	return nil
}

var errUnflushed = errors.New("the last writes may not have been flushed")
