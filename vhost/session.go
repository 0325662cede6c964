package vhost

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
)

const (
	// hangUpInterval is how soon a long wait notices that nobody wants its outcome.
	hangUpInterval = 200 * time.Millisecond
	// lastMessageTime is what a message that is half read still gets once the session ends.
	lastMessageTime = 100 * time.Millisecond
)

// session is one connection of a front end. The device's lock guards it.
type session struct {
	device *Device
	conn   *net.UnixConn
	ctx    context.Context //nolint:containedctx // It is the session's lifetime.
	cancel context.CancelCauseFunc

	block   *handover.Block
	record  *sessionRecord
	rings   []ringRecord
	regions []regionRecord

	fds       map[string]int
	unstored  bool // the descriptor store lacks something
	replaying bool

	memory        *hostmem.Space
	files         hostmem.Files
	log, inflight sharedArea
}

func (d *Device) emptySession(ctx context.Context) *session {
	s := &session{device: d, fds: map[string]int{}}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	s.memory = hostmem.NewSpace(func() { s.cancel(errors.New("the front end has truncated memory that it shares")) })
	s.files.Limit = maxFiles
	s.files.Keep = func(file uint64, fd int) error { s.put(nameFile(file), fd); return nil }
	s.files.Drop = func(file uint64) { d.store.remove(nameFile(file)) }
	return s
}

func (d *Device) newSession(ctx context.Context, conn *net.UnixConn) (*session, error) {
	s := d.emptySession(ctx)
	s.conn = conn
	err := s.openBlock(-1, nil)
	if err == nil {
		err = withFD(conn, func(fd int) error { s.put(nameConnection, fd); return nil })
	}
	if err != nil {
		s.close()
		return nil, err
	}
	s.followDisk()
	return s, nil
}

// run handles messages until the session must end, and returns why.
func (s *session) run() error {
	defer context.AfterFunc(s.ctx, func() { _ = s.conn.SetDeadline(time.Now().Add(lastMessageTime)) })()
	for s.ctx.Err() == nil {
		if err := s.serveMessage(); err != nil {
			s.cancel(err)
		}
	}
	return context.Cause(s.ctx)
}

// serveMessage does all its waiting while the message is still in the socket, where a successor would find it.
func (s *session) serveMessage() error {
	var start [headerBytes + 4]byte
	n, err := peek(s.conn, start[:])
	if err == nil && n == len(start) || n >= headerBytes && le.Uint32(start[8:]) == 0 {
		err = s.prepare(le.Uint32(start[:]), le.Uint32(start[headerBytes:]))
	}
	if err != nil || s.ctx.Err() != nil {
		return err
	}
	commit.Store32(&s.record.inMessage, 1)
	limit := time.AfterFunc(messageTimeout, func() { s.cancel(errors.New("the front end has stalled within a message")) })
	m, err := receive(s.conn)
	if limit.Stop(); err != nil {
		return err
	}
	answer, err := s.handle(m)
	if answer != nil {
		limit.Reset(messageTimeout)
		err = errors.Join(err, send(s.conn, m.request, answer))
		limit.Stop()
	}
	if err == nil {
		commit.Store32(&s.record.inMessage, 0)
	}
	return err
}

// prepare waits for what a request needs. Calling it again costs nothing. first is the start of the payload.
func (s *session) prepare(request, first uint32) error {
	switch {
	case request == getFeatures, request == getConfig:
		return s.awaitDescription()
	case request == setVringKick && int(first&ringIndexMask) < len(s.rings):
		s.activate()
	case request == getVringBase && first < uint32(len(s.rings)):
		return s.finishRing(int(first))
	}
	return nil
}

// patiently runs a wait that ends if the front end disconnects.
func (s *session) patiently(wait func(context.Context) error) error {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	go func() {
		for sleep(ctx, hangUpInterval) == nil {
			if hasHungUp(s.conn) {
				s.cancel(errHungUp)
			}
		}
	}()
	return wait(ctx)
}

func (s *session) awaitDescription() error {
	s.device.mu.Lock()
	described, came := s.record.offered != 0, s.device.diskCame
	s.device.mu.Unlock()
	if described {
		return nil
	}
	if err := s.patiently(func(ctx context.Context) error { return await(ctx, came) }); err != nil {
		return err
	}
	return s.awaitDescription()
}

func await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// followDisk brings the configuration and the queues up to date with the device's disk.
func (s *session) followDisk() {
	if d := s.device; d.disk != nil {
		s.record.offered, s.record.config = describe(d.disk.Info(), d.config.MaxQueues)
		s.record.diskGone = 0
		d.knowsDisk.Store(true)
	}
	s.updateQueues()
	s.announceSize()
}

// announceSize has the front end read the configuration again. A stopped device must send nothing (vhost-user,
// Suspended device state), so a start calls this too.
func (s *session) announceSize() {
	if fd := s.fd(nameBackend); fd >= 0 && s.startedRings() > 0 && s.record.config.sectors() != s.record.sectorsRead {
		// If the channel is full, the front end has such a message waiting.
		_ = unix.Send(fd, encodeMessage(backendConfigChange, 0, nil), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	}
}

// suspend lets go of the session, and leaves all that is stored.
func (s *session) suspend(ctx context.Context) {
	defer s.release()
	if s.record.features&featureLogAll != 0 && s.log.bytes == nil {
		return // What completed now would never be logged, so the successor runs it again.
	}
	var draining sync.WaitGroup
	for _, q := range s.queues() {
		draining.Go(func() { _ = await(ctx, q.drain()) }) // What is left stays marked as in flight.
	}
	draining.Wait()
}

// close disconnects the front end. Its unfinished requests stay marked in its inflight region.
func (s *session) close() {
	store := s.device.store
	s.closeQueues() // First, since that fences the writes which a successor will no longer replay.
	store.remove(nameConnection)
	if s.conn != nil {
		_ = withFD(s.conn, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) }) // The peer may have gone.
	}
	store.remove(nameBlock)
	for name := range s.fds {
		store.remove(name)
	}
	for _, file := range s.release() {
		store.remove(nameFile(file))
	}
}

func (s *session) release() (files []uint64) {
	s.cancel(errEnding)
	s.closeQueues()
	if s.conn != nil {
		_ = s.conn.Close()
	}
	for _, fd := range s.fds {
		closeAll(fd)
	}
	s.log.unmap()
	s.inflight.unmap()
	if s.block != nil {
		s.block.Close()
	}
	return s.files.Close()
}

func refusal(m *message, err error) error {
	return fmt.Errorf("vhost-user request %d: %w", m.request, err)
}
