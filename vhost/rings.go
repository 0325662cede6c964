package vhost

import (
	"context"
	"errors"
	"fmt"
	"math/bits"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/nvme"
)

const (
	maxRingSize   = 1024
	ringIndexMask = 0xff   // of a message that passes an eventfd
	ringLogsUsed  = 1 << 0 // VHOST_VRING_F_LOG
)

var errRingStarted = errors.New("the ring is started")

func (s *session) ring(index uint32) (*ringRecord, error) {
	if index >= uint32(len(s.rings)) {
		return nil, fmt.Errorf("there is no queue %d: the device has %d", index, len(s.rings))
	}
	return &s.rings[index], nil
}

func (s *session) stoppedRing(index uint32) (*ringRecord, error) {
	ring, err := s.ring(index)
	if err == nil && ring.state != ringStopped {
		err = errRingStarted
	}
	return ring, err
}

func (s *session) startedRings() int { return len(s.queues()) }

func (s *session) queues() (all []*queue) {
	for i := range s.device.queues {
		if q := s.device.queues[i].Load(); q != nil {
			all = append(all, q)
		}
	}
	return all
}

func (s *session) setRingSize(m *message) error {
	ring, err := s.stoppedRing(m.u32(0))
	if size := m.u32(4); size > maxRingSize || bits.OnesCount32(size) != 1 {
		return fmt.Errorf("a queue's size is a power of two up to %d, not %d", maxRingSize, size)
	} else if err == nil {
		ring.size = size
	}
	return err
}

func (s *session) setRingBase(m *message) error {
	ring, err := s.stoppedRing(m.u32(0))
	if err == nil {
		ring.base = m.u32(4)
	}
	return err
}

// setRingAddresses also comes for a started ring, to turn its logging on or off.
func (s *session) setRingAddresses(m *message) error {
	ring, err := s.ring(m.u32(0))
	if err != nil {
		return err
	}
	descriptors, used, available := m.u64(8), m.u64(16), m.u64(24)
	if ring.state != ringStopped && (descriptors != ring.descriptors || used != ring.used || available != ring.available) {
		return errRingStarted
	}
	ring.descriptors, ring.used, ring.available = descriptors, used, available
	ring.logsUsed, ring.usedLog = m.u32(4)&ringLogsUsed, m.u64(32)
	s.updateQueue(int(m.u32(0)))
	return nil
}

func (s *session) enableRing(m *message) error {
	ring, err := s.ring(m.u32(0))
	if err == nil {
		ring.enabled = m.u32(4)
		s.updateQueue(int(m.u32(0)))
	}
	return err
}

func (s *session) setCall(m *message) error {
	index, fd := m.u32(0)&ringIndexMask, -1
	if _, err := s.ring(index); err != nil {
		return err
	}
	if len(m.fds) > 0 {
		fd = m.takeFD()
	}
	s.keep(nameCall(int(index)), fd, func() { s.updateQueue(int(index)) })
	return nil
}

// activate comes before the first ring starts.
func (s *session) activate() {
	if s.record.active == 0 {
		s.device.failure.Store(nil)
		commit.Store32(&s.record.active, 1)
	}
}

// startRing does not wait for a kick, since the guest may have sent its last one to another back end.
func (s *session) startRing(m *message) (err error) {
	index := int(m.u32(0) & ringIndexMask)
	ring, err := s.ring(uint32(index))
	if err != nil {
		return err
	}
	s.keep(nameKick(index), m.takeFD(), func() { s.updateQueue(index) })
	if ring.state != ringStopped {
		return nil
	}
	if s.inflight.bytes == nil { // A successor needs one, though this front end keeps none.
		if err := s.makeOwnInflight(); err != nil {
			return err
		}
	}
	ring.state = ringStarted
	if err := s.startQueue(index); err != nil {
		ring.state = ringStopped
		return err
	}
	if s.startedRings() == 1 {
		s.announceSize()
	}
	return nil
}

func (s *session) startQueue(index int) error {
	d, ring := s.device, &s.rings[index]
	inflight, err := s.inflightOf(index)
	if err != nil {
		return err
	}
	settings := s.settings(index)
	if !settings.ring.mapped() {
		return fmt.Errorf("queue %d has no size, is not aligned, or is not in shared memory", index)
	}
	q := newQueue(s, index, ring.size, inflight)
	q.placement.Call(func() { err = q.start(settings, uint16(ring.base)) })
	if err != nil {
		q.close()
		return fmt.Errorf("queue %d: %w", index, err)
	}
	d.queues[index].Store(q)
	return nil
}

func (s *session) settings(index int) settings {
	ring, features := &s.rings[index], s.record.features
	next := settings{
		features: features, kick: s.fd(nameKick(index)), call: s.fd(nameCall(index)),
		fetches: !s.replaying && ring.state == ringStarted && (ring.enabled != 0 || features&featureProtocol == 0),
		disk:    s.device.disk, diskGone: s.record.diskGone != 0,
		logsUsed: ring.logsUsed != 0, usedLog: ring.usedLog,
	}
	copy(next.serial[:], s.device.serial)
	s.device.logsAll.Store(features&featureLogAll != 0)
	if features&featureLogAll != 0 {
		next.log = s.log.bytes
	}
	if ring.size != 0 {
		size := int(ring.size)
		next.ring = newRing(s.resolve(ring.descriptors, size*descriptorBytes),
			s.resolve(ring.available, availableBytes(size)), s.resolve(ring.used, usedBytes(size)))
	}
	return next
}

// updateQueue returns once a started queue follows the session's records.
func (s *session) updateQueue(index int) {
	if q := s.device.queues[index].Load(); q != nil {
		settings := s.settings(index)
		q.placement.Call(func() { q.update(settings) })
	}
}

func (s *session) updateQueues() {
	for _, q := range s.queues() {
		s.updateQueue(q.index)
	}
}

func (s *session) closeQueue(q *queue) {
	q.close()
	s.device.queues[q.index].Store(nil)
	s.device.interrupts.Add(q.interrupts.Load())
}

func (s *session) closeQueues() {
	for _, q := range s.queues() {
		s.closeQueue(q)
	}
}

// finishRing completes a ring's requests. After the last ring, another back end may take the disk over.
func (s *session) finishRing(index int) error {
	others := s.startedRings()
	if q := s.device.queues[index].Load(); q != nil {
		others--
		s.device.mu.Lock()
		commit.Store32(&s.rings[index].state, ringStopping)
		s.device.mu.Unlock()
		if err := s.patiently(func(ctx context.Context) error { return await(ctx, q.drain()) }); err != nil {
			return err
		}
	}
	if others > 0 || s.record.active == 0 {
		return nil
	}
	if err := s.patiently(s.device.settle); err != nil {
		return fmt.Errorf("stop the device: %w", err)
	}
	s.device.stops.Add(1)
	commit.Store32(&s.record.active, 0)
	return nil
}

func (d *Device) settle(ctx context.Context) error {
	d.mu.Lock()
	disk := d.disk
	d.mu.Unlock()
	unwritten := d.config.Unwritten != nil && d.config.Unwritten()
	for disk != nil && !unwritten && d.unflushed.Load() {
		err := disk.Flush(ctx, d.config.Pollers[0])
		if status, answered := errors.AsType[nvme.StatusError](err); answered && isOutage(status.Status) {
			err = sleep(ctx, retryDelay)
		} else if err == nil || errors.Is(err, bdev.ErrClosed) {
			d.unflushed.Store(false)
			break
		} else if answered {
			d.noteFailedFlush()
		}
		if err != nil {
			return err
		}
	}
	if d.config.Stopped == nil {
		return nil
	}
	return d.config.Stopped(ctx)
}

// stopRing comes after finishRing.
func (s *session) stopRing(m *message) (*reply, error) {
	index := m.u32(0)
	ring, err := s.ring(index)
	if err != nil {
		return nil, err
	}
	if q := s.device.queues[index].Load(); q != nil {
		q.placement.Call(q.retire)
		s.closeQueue(q)
		ring.base, ring.state = uint32(q.nextAvailable), ringStopped
		s.keep(nameKick(int(index)), -1, func() {})
	}
	if s.startedRings() == 0 { // QEMU frees its log now, and gives a new one only after it has started the rings again.
		s.keep(nameLog, -1, func() { s.replaceArea(&s.log, sharedArea{}) })
	}
	return &reply{payload: le.AppendUint32(le.AppendUint32(nil, index), ring.base)}, nil
}
