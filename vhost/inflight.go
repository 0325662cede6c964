package vhost

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/commit"
)

// inflightHeader and inflightEntry are QueueRegionSplit and DescStateSplit (vhost-user, Inflight I/O tracking).
// Fields that change together are one word.
type inflightHeader struct {
	features uint64
	layout   uint32 // version, and the number of entries above it
	progress uint32 // last_batch_head, and used_idx above it
}

type inflightEntry struct {
	marked  uint32
	_       uint16
	next    uint16
	counter uint64
}

const inflightVersion = 1

// inflight says which of one queue's requests are unfinished. The front end can change it, so nothing in it is trusted.
type inflight struct {
	header  *inflightHeader
	entries []inflightEntry
	counter uint64
}

func inflightStride(queueSize uint64) uint64 { return (16 + 16*queueSize + 63) &^ 63 }

func newInflightFile(queues, queueSize uint64) (fd int, a area, err error) {
	a.size = queues * inflightStride(queueSize)
	fd, err = handover.NewFile(nil, int(a.size))
	return fd, a, err
}

func parseInflightShape(m *message) (queues, queueSize uint64, err error) {
	queues, queueSize = uint64(le.Uint16(m.payload[16:])), uint64(le.Uint16(m.payload[18:]))
	if queues == 0 || queues > MaxQueues || queueSize == 0 || queueSize > maxRingSize {
		err = fmt.Errorf("cannot track %d queues of size %d", queues, queueSize)
	}
	return queues, queueSize, err
}

func (*session) getInflight(m *message) (*reply, error) {
	queues, queueSize, err := parseInflightShape(m)
	if err != nil {
		return nil, err
	}
	fd, a, err := newInflightFile(queues, queueSize)
	if err != nil {
		return nil, err
	}
	le.PutUint64(m.payload, a.size)
	le.PutUint64(m.payload[8:], a.offset)
	return &reply{payload: m.payload, fds: []int{fd}}, nil
}

func (s *session) setInflight(m *message) error {
	_, queueSize, err := parseInflightShape(m)
	if err != nil {
		return err
	}
	if s.startedRings() > 0 {
		return errRingStarted
	}
	return s.useInflight(m.takeFD(), area{m.u64(0), m.u64(8)}, queueSize)
}

func (s *session) makeOwnInflight() error {
	fd, a, err := newInflightFile(uint64(len(s.rings)), maxRingSize)
	if err != nil {
		return err
	}
	return s.useInflight(fd, a, maxRingSize)
}

func (s *session) useInflight(fd int, a area, queueSize uint64) error {
	err := s.shareArea(nameInflight, &s.inflight, &s.record.inflight, fd, a)
	if err == nil {
		s.record.inflightQueueSize = queueSize
	}
	return err
}

func (s *session) inflightOf(index int) (inflight, error) {
	stride, size := inflightStride(s.record.inflightQueueSize), uint64(s.rings[index].size)
	if size > s.record.inflightQueueSize || uint64(index+1)*stride > uint64(len(s.inflight.bytes)) {
		return inflight{}, fmt.Errorf("the inflight region has no room for queue %d: %w", index, unix.ENOSPC)
	}
	region := s.inflight.bytes[uint64(index)*stride:]
	return inflight{
		header:  (*inflightHeader)(unsafe.Pointer(&region[0])),
		entries: unsafe.Slice((*inflightEntry)(unsafe.Pointer(&region[16])), size),
	}, nil
}

// recover returns the unfinished heads, in the order in which they were taken. fresh says that no back end has
// left any record here. That starts from the ring's own index, which is not zero after a migration.
func (f *inflight) recover(used uint16) (heads []uint16, fresh bool, err error) {
	if uint16(f.header.layout) == 0 {
		clear(f.entries)
		f.header.progress = uint32(used) << 16
		commit.Store32(&f.header.layout, inflightVersion|uint32(len(f.entries))<<16)
		return nil, true, nil
	}
	progress := f.header.progress
	head, batch := uint16(progress), int(used-uint16(progress>>16))
	for ; batch > 0 && batch <= len(f.entries) && int(head) < len(f.entries); batch-- {
		f.unmark(head)
		head = f.entries[head].next
	}
	if batch > 0 || uint16(f.header.layout) != inflightVersion {
		return nil, false, errors.New("its inflight region does not match its used ring")
	}
	f.noteUsed(used)
	entries := slices.Clone(f.entries)
	for head, entry := range entries {
		if entry.marked != 0 {
			heads, f.counter = append(heads, uint16(head)), max(f.counter, entry.counter+1)
		}
	}
	slices.SortFunc(heads, func(a, b uint16) int { return cmp.Compare(entries[a].counter, entries[b].counter) })
	return heads, false, nil
}

func (f *inflight) mark(head uint16) {
	f.entries[head].counter = f.counter
	f.counter++
	commit.Store32(&f.entries[head].marked, 1)
}

// link adds a head to the batch that is about to be published.
func (f *inflight) link(head uint16) {
	progress := f.header.progress
	f.entries[head].next = uint16(progress)
	commit.Store32(&f.header.progress, progress&^0xffff|uint32(head))
}

func (f *inflight) unmark(head uint16) { commit.Store32(&f.entries[head].marked, 0) }

func (f *inflight) noteUsed(used uint16) {
	commit.Store32(&f.header.progress, f.header.progress&0xffff|uint32(used)<<16)
}

// forget is for a ring that has stopped with nothing in flight. Its next start is from the front end's base.
func (f *inflight) forget() { commit.Store32(&f.header.layout, 0) }
