package handover

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Memory is a Store within one process, so that tests can play predecessor and successor.
type Memory struct {
	inheritance

	keptMu sync.Mutex
	kept   map[string]int // nil once this store has a successor or is closed
}

// NewMemory returns an empty store.
func NewMemory() *Memory { return &Memory{kept: map[string]int{}} }

// Put implements Store.
func (m *Memory) Put(name string, fd int) error {
	kept, err := duplicate(fd)
	if err != nil {
		return err
	}
	m.Remove(name)
	m.keptMu.Lock()
	defer m.keptMu.Unlock()
	if m.kept == nil {
		return unix.Close(kept)
	}
	m.kept[name] = kept
	return nil
}

// Remove implements Store.
func (m *Memory) Remove(name string) {
	m.discard(name)
	m.keptMu.Lock()
	defer m.keptMu.Unlock()
	if fd, ok := m.kept[name]; ok {
		_ = unix.Close(fd)
		delete(m.kept, name)
	}
}

// Len is the number of descriptors that a successor would get.
func (m *Memory) Len() int {
	m.keptMu.Lock()
	defer m.keptMu.Unlock()
	return len(m.kept)
}

// Successor returns the store as the next process would find it. From now on m
// changes nothing, as if its process had died.
func (m *Memory) Successor() (*Memory, error) {
	next := &Memory{inheritance: inheritance{fds: map[string]int{}}, kept: m.retire()}
	for name, kept := range next.kept {
		fd, err := duplicate(kept)
		if err != nil {
			next.Close()
			return nil, err
		}
		next.fds[name] = fd
	}
	return next, nil
}

// Close drops every descriptor.
func (m *Memory) Close() {
	for _, fd := range m.retire() {
		_ = unix.Close(fd)
	}
}

func (m *Memory) retire() map[string]int {
	for _, name := range m.Names("") {
		m.discard(name)
	}
	m.keptMu.Lock()
	defer m.keptMu.Unlock()
	kept := m.kept
	m.kept = nil
	return kept
}
