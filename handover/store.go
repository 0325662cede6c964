// Package handover keeps descriptors alive while the daemon is restarted, in
// systemd's file descriptor store or in a parent that speaks its protocol.
//
// The store's copy of a descriptor outlives Remove by a moment, so shut a
// socket down rather than rely on closing it.
//
// State that is not a descriptor goes in a [Block] of shared memory, whose file is stored too.
package handover

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Store holds descriptors for a successor. Any goroutine may use it.
type Store interface {
	// Put keeps a duplicate of fd, in place of any other of that name. Once it
	// returns, a successor will find it, however this process ends.
	Put(name string, fd int) error
	// Remove drops a descriptor, if it is there.
	Remove(name string)
	// Take hands over a descriptor that a predecessor left. The caller closes
	// it. It stays stored, for the next successor, until Remove.
	Take(name string) (fd int, ok bool)
	// Names lists, in order, what a predecessor left under prefix and nobody has taken or removed.
	Names(prefix string) []string
}

// None is the Store of a process that has no successor.
var None Store = none{}

type none struct{}

func (none) Put(string, int) error   { return nil }
func (none) Remove(string)           {}
func (none) Take(string) (int, bool) { return -1, false }
func (none) Names(string) []string   { return nil }

// inheritance is the descriptors of a predecessor that are yet to be taken.
type inheritance struct {
	mu  sync.Mutex
	fds map[string]int
}

func (i *inheritance) Take(name string) (int, bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	fd, ok := i.fds[name]
	if !ok {
		return -1, false
	}
	delete(i.fds, name)
	return fd, true
}

func (i *inheritance) Names(prefix string) []string {
	i.mu.Lock()
	defer i.mu.Unlock()
	var names []string
	for name := range i.fds {
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (i *inheritance) discard(name string) {
	if fd, ok := i.Take(name); ok {
		_ = unix.Close(fd)
	}
}

func duplicate(fd int) (int, error) {
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("duplicate descriptor: %w", err)
	}
	return duplicate, nil
}
