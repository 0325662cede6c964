package vfiouser

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/poller"
)

// Doorbells says how a host rings doorbells.
type Doorbells string

// The choices. The empty string means DoorbellsAuto.
const (
	// DoorbellsAuto is DoorbellsMapped for SPDK's client, and DoorbellsTrapped for any other.
	DoorbellsAuto Doorbells = "auto"
	// DoorbellsTrapped has doorbells come as messages, so that an idle function costs nothing.
	DoorbellsTrapped Doorbells = "trapped"
	// DoorbellsMapped gives the client a page to write them to, which is polled.
	DoorbellsMapped Doorbells = "mapped"
)

const acceptRetry = 100 * time.Millisecond

// Options sets up a server.
type Options struct {
	Doorbells Doorbells
}

// Server serves one function to one client at a time. No poller may call its methods.
type Server struct {
	function *npi.Function
	home     *poller.Poller
	log      *zap.Logger
	options  Options
	path     string
	store    store
	listener int
	end      sync.Once

	// The rest belongs to the home poller.
	state       *state
	watch       *poller.Watch
	acceptTimer *poller.Timer
	connection  *connection
	stopped     func() // if set, no more messages are handled, and it is called whenever nothing is under way
}

// Serve listens at path, in a folder that exists. If the function's store holds
// a predecessor's listener and connection, it carries on with those. Unless
// Serve fails, the server owns the function from then on.
func Serve(f *npi.Function, path string, options Options) (*Server, error) {
	options.Doorbells = cmp.Or(options.Doorbells, DoorbellsAuto)
	if d := options.Doorbells; d != DoorbellsAuto && d != DoorbellsTrapped && d != DoorbellsMapped {
		return nil, fmt.Errorf("doorbells must be auto, trapped or mapped, not %q", d)
	}
	config := f.Config()
	s := &Server{
		function: f, home: config.Home, log: config.Log, options: options, path: path,
		store: store{all: config.Store, prefix: config.Name + ".vfio-user."},
		state: stateOf(f),
	}
	var err error
	if s.listener, err = openListener(path, s.store); err != nil {
		return nil, fmt.Errorf("listen at %s: %w", path, err)
	}
	failure := s.home.PrepareSignals()
	for _, p := range config.Pollers {
		failure = cmp.Or(failure, p.PrepareSignals())
	}
	if failure != nil {
		s.log.Warn("signalling interrupts with plain writes, which a hostile client could block", zap.Error(failure))
	}
	s.home.Call(func() {
		s.acceptTimer = s.home.NewTimer(func() { s.watch.Want(poller.Readable) })
		s.watch, err = s.home.Watch(s.listener, 0, func(poller.Ready) { s.accept() })
	})
	if err != nil {
		_ = unix.Close(s.listener)
		return nil, fmt.Errorf("listen at %s: %w", path, err)
	}
	s.adopt()
	return s, nil
}

// adopt carries on with a predecessor's client, or else clears up after it.
func (s *Server) adopt() {
	socket, ok := s.store.take(nameSocket)
	page, pageErr := doorbellPage{fd: -1}, error(nil)
	if ok && s.state.phase == phaseMapped {
		pageErr = page.adopt(s.store) // Here, since mmap can block.
	}
	settled := make(chan struct{})
	s.home.Call(func() {
		if ok {
			c := newConnection(s, socket)
			s.connection = c
			c.waits++ // Nothing new is stored until the leftovers are gone.
			if err := c.adopt(page, pageErr); err != nil {
				c.disconnect(fmt.Errorf("cannot take it over: %w", err))
			}
		} else {
			s.function.Detach()
		}
		s.function.WhenSettled(func() { close(settled) })
	})
	<-settled
	s.store.removeUnclaimed()
	s.home.Call(func() {
		s.watch.Want(poller.Readable)
		if c := s.connection; c != nil {
			c.resume()
		}
	})
}

func (s *Server) accept() {
	switch {
	case s.connection == nil:
		s.admit()
	case s.connection.hasHungUp():
		s.acceptLater(time.Millisecond) // The new client waits until the old connection is released.
	default:
		socket, err := acceptFrom(s.listener)
		if err != nil {
			s.acceptFailed(err)
			return
		}
		s.log.Warn("refused a second host: the device has one")
		_ = unix.Close(socket)
	}
}

// admit accepts and stores a client in one go, since a crash between the two disconnects it.
func (s *Server) admit() {
	*s.state = state{magic: stateMagic}
	commit.Store32(&s.state.phase, phaseAccepted)
	c, socket := newConnection(s, -1), -1
	s.connection = c
	s.watch.Want(0)
	c.offload(func() (err error) {
		if socket, err = acceptFrom(s.listener); err != nil {
			return err
		}
		return s.store.put(nameSocket, socket)
	}, func(err error) {
		s.watch.Want(poller.Readable)
		if c.socket = socket; socket < 0 {
			s.acceptFailed(err)
			c.disconnect(nil)
		} else if err = cmp.Or(err, c.listen()); err != nil {
			c.disconnect(err)
		}
	})
}

func (s *Server) acceptFailed(err error) {
	if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
		s.log.Error("cannot accept a host", zap.Error(err))
		s.acceptLater(acceptRetry)
	}
}

func (s *Server) acceptLater(delay time.Duration) {
	s.watch.Want(0)
	s.acceptTimer.Reset(delay)
}

func (s *Server) connectionIdle() {
	if s.stopped != nil {
		s.stopped()
	}
}

// stop returns once no message is being handled, and none will be.
func (s *Server) stop() {
	s.untilIdle(func() {
		s.watch.Stop()
		s.acceptTimer.Stop()
	})
}

func (s *Server) untilIdle(first func()) {
	idle := make(chan struct{})
	s.home.Call(func() {
		s.stopped = sync.OnceFunc(func() { close(idle) })
		first()
		if s.connection == nil {
			s.stopped()
		} else {
			s.connection.run()
		}
	})
	<-idle
}

// Close disconnects the client, and ends the server and its function for good.
func (s *Server) Close() (err error) {
	s.end.Do(func() {
		s.stop()
		s.untilIdle(func() {
			if s.connection != nil {
				s.connection.disconnect(nil)
			}
		})
		s.function.Close()
		if err = os.Remove(s.path); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
		s.store.remove(nameListener)
		_ = unix.Shutdown(s.listener, unix.SHUT_RDWR)
		_ = unix.Close(s.listener)
	})
	return err
}

// Suspend ends the server and its function, and leaves both for a successor.
// The client notices only a pause. See [npi.Function.Suspend] for ctx and the error.
func (s *Server) Suspend(ctx context.Context) (err error) {
	s.end.Do(func() {
		s.stop()
		var c *connection
		s.home.Call(func() {
			if c = s.connection; c != nil {
				c.stopWatching()
				c.interrupts.stop()
			}
		})
		err = s.function.Suspend(ctx)
		if c != nil {
			c.release()
		}
		_ = unix.Close(s.listener)
	})
	return err
}

// Status describes the function.
func (s *Server) Status() npi.Status { return s.function.Status() }
