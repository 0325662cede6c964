package vfiouser

import (
	"fmt"
	"strconv"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/npi"
)

// Names of stored descriptors.
const (
	nameListener   = "listener"
	nameSocket     = "socket"
	namePage       = "doorbells"
	nameINTx       = "intx"
	nameINTxUnmask = "intx-unmask"
)

func namePassed(i int) string { return "passed." + strconv.Itoa(i) }
func nameVector(i int) string { return "vector." + strconv.Itoa(i) }

// store is one server's part of the descriptor store. Only take may be called on a poller.
type store struct {
	all    handover.Store
	prefix string
}

func (s store) take(name string) (fd int, ok bool) { return s.all.Take(s.prefix + name) }

func (s store) remove(name string) { s.all.Remove(s.prefix + name) }

func (s store) put(name string, fd int) error {
	if err := s.all.Put(s.prefix+name, fd); err != nil {
		return fmt.Errorf("store descriptor %s: %w", s.prefix+name, err)
	}
	return nil
}

func (s store) putAll(name func(int) string, first int, fds []int) error {
	for i, fd := range fds {
		if err := s.put(name(first+i), fd); err != nil {
			return err
		}
	}
	return nil
}

func (s store) removeAll(name func(int) string, first, count int) {
	for i := range count {
		s.remove(name(first + i))
	}
}

// removeConnection drops everything but the listener.
func (s store) removeConnection() {
	for _, name := range []string{nameSocket, namePage, nameINTx, nameINTxUnmask} {
		s.remove(name)
	}
	s.removeAll(namePassed, 0, maxMessageFDs)
	s.removeAll(nameVector, 0, npi.MaxQueues+1)
}

// removeUnclaimed drops what a predecessor left and nothing refers to.
func (s store) removeUnclaimed() {
	for _, name := range s.all.Names(s.prefix) {
		s.all.Remove(name)
	}
}
