package window

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/windowfile"
	"github.com/npid-project/npid/npi"
)

// linkState is the link's section of the state block. The window's header has the same numbers, but the host can change those.
type linkState struct{ Version, MemoryBytes, BellInode uint64 }

// store is one server's part of the descriptor store: its window and its bells.
// A bell stays stored while it may be the one at the path, because a host
// that finds a bell with no reader concludes that the daemon has stopped.
type store struct {
	all   handover.Store
	state []byte
	name  string
	bells []string
}

func newStore(function *npi.Function) *store {
	config := function.Config()
	s := &store{all: config.Store, state: function.LinkState(), name: config.Name + ".window"}
	s.bells = s.all.Names(s.name + "-bell.")
	return s
}

func (s *store) bellName(inode uint64) string { return fmt.Sprintf("%s-bell.%d", s.name, inode) }

// inherit returns a predecessor's window, or nil if it left none that has a host.
func (s *store) inherit() (*file, error) {
	fd, ok := s.all.Take(s.name)
	if !ok {
		return nil, nil
	}
	var state linkState
	_, _ = binary.Decode(s.state, binary.LittleEndian, &state) // The block has room for it.
	f := &file{fd: fd, bell: -1, memoryBytes: state.MemoryBytes, bellInode: state.BellInode}
	var err error
	if state.Version != windowfile.Version {
		err = fmt.Errorf("its saved state is of version %d, not %d", state.Version, windowfile.Version)
	} else if bell, ok := s.all.Take(s.bellName(state.BellInode)); ok {
		if f.bell = bell; f.hasHost() {
			if err = f.mapControl(); err == nil {
				return f, nil
			}
		}
	}
	f.close()
	return nil, err
}

// add stores a new window.
func (s *store) add(f *file) error {
	_, _ = binary.Encode(s.state, binary.LittleEndian, linkState{windowfile.Version, f.memoryBytes, f.bellInode})
	bell := s.bellName(f.bellInode)
	s.bells = append(s.bells, bell)
	return errors.Join(s.all.Put(bell, f.bell), s.all.Put(s.name, f.fd))
}

// dropWindow makes a successor offer a new one.
func (s *store) dropWindow() { s.all.Remove(s.name) }

// drop undoes add.
func (s *store) drop(f *file) {
	s.dropWindow()
	s.dropBells(func(name string) bool { return name == s.bellName(f.bellInode) })
}

// keepOnly drops every bell but that of f, once f is at the path.
func (s *store) keepOnly(f *file) {
	s.dropBells(func(name string) bool { return name != s.bellName(f.bellInode) })
}

func (s *store) dropAll() {
	s.dropWindow()
	s.dropBells(func(string) bool { return true })
}

func (s *store) dropBells(chosen func(name string) bool) {
	for _, name := range s.bells {
		if chosen(name) {
			s.all.Remove(name)
		}
	}
	s.bells = slices.DeleteFunc(s.bells, chosen)
}
