package vhost

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"unsafe"

	"go.uber.org/zap"

	"github.com/npid-project/npid/handover"
)

// The names of stored descriptors, after the device's prefix.
const (
	nameListener   = "listener"
	nameConnection = "connection"
	nameBlock      = "block"
	nameInflight   = "inflight"
	nameLog        = "log"
	nameBackend    = "backend"
)

func nameKick(index int) string   { return "kick." + strconv.Itoa(index) }
func nameCall(index int) string   { return "call." + strconv.Itoa(index) }
func nameFile(file uint64) string { return "memory." + strconv.FormatUint(file, 10) }

// store is one device's part of the descriptor store.
type store struct {
	all    handover.Store
	prefix string
}

func (s store) put(name string, fd int) error      { return s.all.Put(s.prefix+name, fd) }
func (s store) take(name string) (fd int, ok bool) { return s.all.Take(s.prefix + name) }
func (s store) remove(name string)                 { s.all.Remove(s.prefix + name) }

// The records of the state block are a stored format: see docs/internals/vhost.md.
const blockMagic = "npidvblk"

type sessionRecord struct {
	inMessage uint32 // a message has been taken from the socket, and is not answered
	active    uint32 // a ring has started since Config.Stopped was last called
	diskGone  uint32
	_         uint32

	offered, features, protocol uint64
	sectorsRead                 uint64 // the size that the front end last read
	lastFile                    uint64
	log, inflight               area
	inflightQueueSize           uint64
	config                      configSpace
}

// area is a part of a file.
type area struct{ size, offset uint64 }

// The states of a ring.
const (
	ringStopped = iota
	ringStarted
	ringStopping
)

type ringRecord struct {
	state, enabled, size, base uint32
	// The first three addresses are the front end's own.
	descriptors, used, available, usedLog uint64
	logsUsed, _                           uint32
}

// regionRecord is unused if its size is zero.
type regionRecord struct{ guest, size, user, offset, file uint64 }

func section[T any](tag string, records int) handover.Section {
	return handover.Section{Tag: tag, Version: 1, RecordBytes: int(unsafe.Sizeof(*new(T))), Records: records}
}

func (s *session) openBlock(fd int, saved []handover.Section) (err error) {
	layout := []handover.Section{
		section[sessionRecord]("session", 1), section[ringRecord]("rings", MaxQueues), section[regionRecord]("regions", maxRegions),
	}
	if s.block, err = handover.OpenBlock(blockMagic, layout, fd, saved); err != nil {
		return err
	}
	s.record = &handover.Records[sessionRecord](s.block, "session")[0]
	s.rings = handover.Records[ringRecord](s.block, "rings")[:s.device.config.MaxQueues]
	s.regions = handover.Records[regionRecord](s.block, "regions")
	if s.block.IsNew {
		s.put(nameBlock, s.block.FD)
	}
	return nil
}

// put stores a descriptor. If the store is full, the front end is served all the same, but is not handed over.
func (s *session) put(name string, fd int) {
	if s.unstored {
		return
	}
	if err := s.device.store.put(name, fd); err != nil {
		s.unstored = true
		s.device.store.remove(nameConnection)
		s.device.config.Log.Error("the front end will have to reconnect after a restart", zap.Error(err))
	}
}

// keep owns fd under a name, or nothing if fd is negative. It calls use, and then closes the one that had the name.
func (s *session) keep(name string, fd int, use func()) {
	old, had := s.fds[name]
	if fd >= 0 {
		s.fds[name] = fd
		s.put(name, fd)
	} else if had {
		delete(s.fds, name)
		s.device.store.remove(name)
	}
	if use(); had {
		closeAll(old)
	}
}

func (s *session) fd(name string) int {
	if fd, ok := s.fds[name]; ok {
		return fd
	}
	return -1
}

// adopt returns the predecessor's session, if it left one, with its queues running.
func (d *Device) adopt(ctx context.Context) (*session, error) {
	s := d.emptySession(ctx)
	for _, stored := range d.store.all.Names(d.store.prefix) {
		if fd, ok := d.store.all.Take(stored); ok {
			s.fds[stored[len(d.store.prefix):]] = fd
		}
	}
	var err error
	if s.fd(nameConnection) >= 0 {
		if err = s.restore(); err == nil {
			return s, nil
		}
	}
	s.close()
	return nil, err
}

func (s *session) restore() error {
	file := os.NewFile(uintptr(s.fds[nameConnection]), nameConnection)
	delete(s.fds, nameConnection)
	conn, err := net.FileConn(file)
	_ = file.Close()
	if s.conn, _ = conn.(*net.UnixConn); s.conn == nil {
		return fmt.Errorf("its connection is no socket: %w", err)
	}
	saved, err := handover.ReadSections(s.fd(nameBlock), blockMagic)
	if err == nil {
		err = s.openBlock(s.fd(nameBlock), saved)
	}
	if err != nil {
		return fmt.Errorf("its state block: %w", err)
	}
	if s.record.inMessage != 0 {
		return errors.New("the last process ended within a message")
	}
	if err := s.restoreMemory(); err != nil {
		return err
	}
	// No queue fetches until all have replayed, so that no new write overtakes an old one.
	s.replaying = true
	for index := range s.rings {
		if s.rings[index].state != ringStopped {
			if err := s.startQueue(index); err != nil {
				return err
			}
		}
	}
	s.replaying = false
	s.followDisk()
	return nil
}
