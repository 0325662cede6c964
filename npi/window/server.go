package window

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/npi"
)

const (
	defaultMemoryBytes = 128 << 20
	memoryUnitBytes    = 1 << 20

	// offerPause keeps a host that comes and goes in a loop from occupying a core.
	offerPause      = 5 * time.Millisecond
	offerRetryPause = time.Second
)

// Options sets up a server.
type Options struct {
	// MemoryBytes is the size of the DMA area, in whole MiB: 128 MiB by default. Only pages that the host uses take memory.
	MemoryBytes int
}

// Server serves one function to one host at a time.
type Server struct {
	function    *npi.Function
	config      npi.Config
	path        string
	memoryBytes uint64
	log         *zap.Logger

	// These belong to run until that returns.
	store   *store
	session *session // nil between two

	stopping chan struct{}
	stopped  chan struct{}
	ending   sync.Once
}

// Serve offers a window at path, or takes over the one that the function's
// store holds. Unless it fails, the server owns the function from then on.
func Serve(function *npi.Function, path string, options Options) (*Server, error) {
	memoryBytes := cmp.Or(options.MemoryBytes, defaultMemoryBytes)
	if memoryBytes < 0 || memoryBytes%memoryUnitBytes != 0 {
		return nil, fmt.Errorf("a window's memory must be a whole number of MiB, not %d bytes", memoryBytes)
	}
	s := &Server{
		function: function, config: function.Config(), path: path, memoryBytes: uint64(memoryBytes),
		store: newStore(function), stopping: make(chan struct{}), stopped: make(chan struct{}),
	}
	s.log = s.config.Log.With(zap.String("window", path))
	if !inMemory(filepath.Dir(path)) {
		s.log.Warn("the window is not on tmpfs, so the host's plaintext may reach a disk")
	}
	adopted := s.adopt()
	if !adopted {
		s.release()
		if err := s.offer(); err != nil {
			s.store.dropAll()
			return nil, errors.Join(fmt.Errorf("offer a window: %w", err), unpublish(path))
		}
	}
	go s.run(adopted)
	return s, nil
}

func inMemory(directory string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(directory, &stat) != nil || stat.Type == unix.TMPFS_MAGIC || stat.Type == unix.RAMFS_MAGIC
}

// adopt carries on with a predecessor's window, if a host has it.
func (s *Server) adopt() bool {
	f, err := s.store.inherit()
	if f != nil {
		if err = s.begin(f); err == nil {
			s.attach()
			return true
		}
		f.close()
	}
	if err != nil {
		s.log.Error("cannot take over the window: its host must attach again", zap.Error(err))
	}
	return false
}

// offer makes a new window. It is stored before a host can find it.
func (s *Server) offer() error {
	f, err := createFile(s.path, s.memoryBytes, s.config.MaxQueues+1)
	if err != nil {
		return err
	}
	if err = s.store.add(f); err == nil {
		err = publish(s.path)
	}
	if err == nil {
		err = s.begin(f)
	}
	if err != nil {
		s.store.drop(f)
		f.close()
	}
	return err
}

func (s *Server) begin(f *file) (err error) {
	next := newSession(f, s.function)
	if s.config.Home.Call(func() { err = next.listen() }); err == nil {
		s.session = next
		s.store.keepOnly(f)
	}
	return err
}

func (s *Server) attach() {
	if err := s.session.file.hide(s.path); err != nil {
		s.session.end(err)
		return
	}
	s.await(s.session.attach)
}

// await runs start on the home poller, and waits until that calls done.
func (s *Server) await(start func(done func())) {
	finished := make(chan struct{})
	s.config.Home.Post(func() { start(func() { close(finished) }) })
	<-finished
}

func (s *Server) run(attached bool) {
	defer close(s.stopped)
	for {
		reason := s.serve(attached)
		if reason == nil {
			return
		}
		if errors.Is(reason, errHostLeft) {
			s.log.Debug("the host has left the window")
		} else {
			s.log.Warn("withdrawing the window", zap.Error(reason))
		}
		// The old bell stays open, so a host that comes now waits for the next window.
		last := s.session.file
		s.release()
		offered := s.offerAgain()
		last.close()
		if attached = false; !offered {
			return
		}
	}
}

// serve returns why the session must end, or nil if the server is stopping.
func (s *Server) serve(attached bool) error {
	arrived := s.session.arrived
	for {
		if attached {
			arrived = nil
		}
		select {
		case <-arrived:
			s.attach()
			attached = true
		case reason := <-s.session.ended:
			return reason
		case <-s.stopping:
			return nil
		}
	}
}

// release detaches the host. The stored window is dropped first, so after a crash the successor detaches it too.
func (s *Server) release() {
	s.store.dropWindow()
	last := s.session
	s.session = nil
	s.await(func(done func()) {
		if last != nil {
			last.stop()
			last.file.revoke()
		}
		s.function.WhenSettled(func() {
			s.function.Detach()
			s.function.WhenSettled(done)
		})
	})
}

// offerAgain tries until it succeeds or the server stops.
func (s *Server) offerAgain() bool {
	for pause := offerPause; ; pause = offerRetryPause {
		select {
		case <-time.After(pause):
		case <-s.stopping:
			return false
		}
		err := s.offer()
		if err == nil {
			return true
		}
		s.log.Error("cannot offer a window", zap.Error(err))
	}
}

// end stops the server, once, and runs finish before it lets go of the file.
func (s *Server) end(finish func() error) (err error) {
	s.ending.Do(func() {
		close(s.stopping)
		<-s.stopped
		if s.session != nil {
			s.config.Home.Call(s.session.stop)
			defer s.session.file.close()
		}
		err = finish()
	})
	return err
}

// Close ends the server and its function for good, and removes the window.
func (s *Server) Close() error {
	return s.end(func() error {
		s.store.dropAll()
		s.function.Close()
		if s.session != nil {
			s.session.file.revoke()
		}
		return unpublish(s.path)
	})
}

// Suspend ends the server and its function, and leaves both for a successor.
// Commands that have not finished when ctx ends are left for it to run again.
func (s *Server) Suspend(ctx context.Context) error {
	return s.end(func() error { return s.function.Suspend(ctx) })
}

// Status describes the function.
func (s *Server) Status() npi.Status { return s.function.Status() }
