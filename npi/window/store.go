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

// linkState is what a successor must not have to learn from the host's file.
type linkState struct{ Version, MemoryBytes, BellInode uint64 }

// bequest is what a server leaves for a successor: a window, if that may be
// carried on, and bells. A bell stays stored for as long as it may be the one at
// the path, because a host takes a bell with no reader to mean that the daemon has stopped.
type bequest struct {
	store handover.Store
	state []byte
	name  string
	bells []string
}

func newBequest(function *npi.Function) *bequest {
	config := function.Config()
	b := &bequest{store: config.Store, state: function.LinkState(), name: config.Name + ".window"}
	b.bells = b.store.Names(b.name + "-bell.")
	return b
}

func (b *bequest) bellName(inode uint64) string { return fmt.Sprintf("%s-bell.%d", b.name, inode) }

// inherit returns a predecessor's window, or nil if it left none that has a host.
func (b *bequest) inherit() (*file, error) {
	fd, ok := b.store.Take(b.name)
	if !ok {
		return nil, nil
	}
	var state linkState
	_, _ = binary.Decode(b.state, binary.LittleEndian, &state) // The block has room for it.
	f := &file{fd: fd, bell: -1, memoryBytes: state.MemoryBytes, bellInode: state.BellInode}
	var err error
	if state.Version != windowfile.Version {
		err = fmt.Errorf("its saved state is of version %d, not %d", state.Version, windowfile.Version)
	} else if bell, ok := b.store.Take(b.bellName(state.BellInode)); ok {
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
func (b *bequest) add(f *file) error {
	_, _ = binary.Encode(b.state, binary.LittleEndian, linkState{windowfile.Version, f.memoryBytes, f.bellInode})
	bell := b.bellName(f.bellInode)
	b.bells = append(b.bells, bell)
	return errors.Join(b.store.Put(bell, f.bell), b.store.Put(b.name, f.fd))
}

// dropWindow makes a successor offer a new one.
func (b *bequest) dropWindow() { b.store.Remove(b.name) }

// drop undoes add.
func (b *bequest) drop(f *file) {
	b.dropWindow()
	b.dropBells(func(name string) bool { return name == b.bellName(f.bellInode) })
}

// keepOnly drops all bells but that of a window which is at the path.
func (b *bequest) keepOnly(f *file) {
	b.dropBells(func(name string) bool { return name != b.bellName(f.bellInode) })
}

func (b *bequest) dropAll() {
	b.dropWindow()
	b.dropBells(func(string) bool { return true })
}

func (b *bequest) dropBells(chosen func(name string) bool) {
	for _, name := range b.bells {
		if chosen(name) {
			b.store.Remove(name)
		}
	}
	b.bells = slices.DeleteFunc(b.bells, chosen)
}
