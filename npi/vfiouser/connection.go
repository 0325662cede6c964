package vfiouser

import (
	"errors"
	"fmt"
	"io"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// connection is one client. It belongs to the home poller.
type connection struct {
	stream
	server     *Server
	function   *npi.Function
	watch      *poller.Watch
	interrupts *interrupts
	page       doorbellPage
	passed     []int // the descriptors that the state counts
	lingering  lingering
	loggedLoss bool

	request       header // being handled
	waits         int    // for the store or the function
	running       bool
	disconnecting bool
}

func newConnection(s *Server, socket int) *connection {
	c := &connection{
		stream: stream{state: s.state, socket: socket},
		server: s, function: s.function,
		page: doorbellPage{fd: -1},
	}
	c.interrupts = newInterrupts(s)
	c.lingering.timer = s.home.NewTimer(func() {
		c.lingering.expired = true
		c.run()
	})
	return c
}

// adopt takes up a predecessor's connection, given the outcome of mapping its doorbell page.
func (c *connection) adopt(page doorbellPage, pageErr error) error {
	c.page = page
	if c.magic == stateMagic && c.phase == phaseNone {
		return io.EOF // The predecessor was disconnecting it.
	}
	if !c.resumable() {
		return errors.New("its state is missing, damaged or of an unknown version")
	}
	store := c.server.store
	if c.passedAreUsed() {
		commit.Store32(&c.passedCount, 0)
	}
	for i := range int(c.passedCount) {
		fd, ok := store.take(namePassed(i))
		if !ok {
			return errors.New("a descriptor of the last message is missing")
		}
		c.passed = append(c.passed, fd)
	}
	if pageErr != nil {
		return pageErr
	}
	c.interrupts.adopt()
	if err := c.listen(); err != nil {
		return err
	}
	if c.phase != phaseAccepted {
		c.attach()
	}
	c.afterSettling(c.interrupts.updateINTx)
	return nil
}

func (c *connection) listen() (err error) {
	c.watch, err = c.server.home.Watch(c.socket, poller.Readable, func(poller.Ready) { c.run() })
	return err
}

func (c *connection) attach() {
	host := npi.Host{Interrupt: c.interrupts.raise, Lost: c.isLost}
	if c.phase == phaseMapped {
		host.Doorbells = c.page.memory[nvme.RegDoorbells:][:npi.DoorbellBytes]
	}
	c.function.Attach(host)
}

// run handles messages until it must wait. It reads the socket once, so a flood cannot hold up the turn.
func (c *connection) run() {
	if c.running {
		return
	}
	c.running = true
	want, err := c.advance()
	if err != nil {
		c.disconnect(err)
	}
	c.running = false
	if c.watch != nil {
		c.watch.Want(want)
	}
	if c.waits == 0 {
		c.server.connectionIdle()
	}
}

func (c *connection) advance() (poller.Ready, error) {
	mayRead := true
	for c.waits == 0 && !c.disconnecting {
		if c.unsent() > 0 {
			if err := c.sendReply(); err != nil || c.unsent() > 0 {
				return poller.Writable, err
			}
		}
		if c.server.stopped != nil {
			break
		}
		if len(c.surplus) > 0 {
			c.closeSurplus()
			continue
		}
		if len(c.passed) > 0 && c.passedAreUsed() || len(c.passed) == 0 && c.lingering.expired {
			c.dropPassed()
			continue
		}
		message, missing, err := c.next()
		switch {
		case err != nil:
		case message != nil:
			c.handle(message)
		case mayRead:
			mayRead = false
			err = c.receive(missing)
		default:
			return poller.Readable, nil
		}
		if err != nil {
			return 0, err
		}
	}
	return 0, nil
}

// receive fills the inbox. Descriptors are stored before they leave the socket.
func (c *connection) receive(missing int) error {
	if len(c.passed) > 0 {
		// There is a place for one message's descriptors, so read no further than that message.
		limit := max(missing, int(int32(c.passedPosition+1-c.in.position())))
		n, fds, err := c.peek(c.message[:min(limit, readBytes)])
		c.surplus = append(c.surplus, fds...)
		if n == 0 {
			return err
		}
		return c.consume(n)
	}
	n, fds, err := c.peekAll()
	if n == 0 {
		return err
	}
	if len(fds) == 0 {
		return c.consume(n)
	}
	c.storePassed(fds, n)
	return nil
}

// offload runs work, which may block, off the poller, and passes its result to then. No message is handled meanwhile.
func (c *connection) offload(work func() error, then func(error)) {
	c.waits++
	go func() {
		err := work()
		c.server.home.Post(func() {
			crash.Point()
			then(err)
			c.resume()
		})
	}()
}

// afterSettling calls then once the function has settled. No message is handled meanwhile.
func (c *connection) afterSettling(then func()) {
	c.waits++
	c.function.WhenSettled(func() {
		then()
		c.resume()
	})
}

func (c *connection) resume() {
	c.waits--
	c.run()
}

// hasHungUp reports whether the client is gone, even if its last messages are unread.
func (c *connection) hasHungUp() bool {
	fds := []unix.PollFd{{Fd: int32(c.socket), Events: unix.POLLRDHUP}}
	n, _ := unix.Poll(fds, 0)
	return c.disconnecting || n > 0
}

// disconnect ends the connection, and drops the client's memory and eventfds (vfio-user 0.9, Client Disconnection).
func (c *connection) disconnect(reason error) {
	if c.disconnecting {
		return
	}
	c.disconnecting = true
	c.logDisconnect(reason)
	commit.Store32(&c.phase, phaseNone)
	crash.Point()
	c.stopWatching()
	_ = unix.Shutdown(c.socket, unix.SHUT_RDWR) // Closing is not enough while the store has a copy.
	c.function.Detach()
	c.afterSettling(func() {
		c.interrupts.stop()
		c.offload(func() error {
			c.release()
			c.server.store.removeConnection()
			return nil
		}, func(error) { c.server.connection = nil })
	})
}

func (c *connection) logDisconnect(reason error) {
	switch {
	case reason == nil:
	case errors.Is(reason, io.EOF), errors.Is(reason, unix.EPIPE), errors.Is(reason, unix.ECONNRESET):
		c.server.log.Info("host left")
	default:
		c.server.log.Warn("dropped the host's connection", zap.Error(reason))
	}
}

func (c *connection) stopWatching() {
	c.lingering.timer.Stop()
	if c.watch != nil {
		c.watch.Stop()
		c.watch = nil
	}
}

// release closes this process's descriptors, once no poller can use them.
func (c *connection) release() {
	c.interrupts.release()
	c.page.release()
	closeAll(c.passed)
	closeAll(c.surplus)
	_ = unix.Close(c.socket)
}

// doorbellPage is a file the size of BAR0, whose doorbells the client maps.
type doorbellPage struct {
	fd     int
	memory []byte
}

func (p *doorbellPage) create(s store) (err error) {
	if p.fd, err = unix.MemfdCreate("npid-doorbells", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING); err != nil {
		return fmt.Errorf("create the doorbell page: %w", err)
	}
	if err := unix.Ftruncate(p.fd, npi.BAR0Bytes); err != nil {
		return fmt.Errorf("size the doorbell page: %w", err)
	}
	if _, err := unix.FcntlInt(uintptr(p.fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		return fmt.Errorf("seal the doorbell page: %w", err)
	}
	if err := p.mapMemory(); err != nil {
		return err
	}
	return s.put(namePage, p.fd)
}

func (p *doorbellPage) adopt(s store) error {
	fd, ok := s.take(namePage)
	if !ok {
		return errors.New("the doorbell page is missing")
	}
	p.fd = fd
	return p.mapMemory()
}

func (p *doorbellPage) mapMemory() (err error) {
	if p.memory, err = unix.Mmap(p.fd, 0, npi.BAR0Bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return fmt.Errorf("map the doorbell page: %w", err)
	}
	return nil
}

func (p *doorbellPage) release() {
	if p.memory != nil {
		_ = unix.Munmap(p.memory)
	}
	if p.fd >= 0 {
		_ = unix.Close(p.fd)
	}
}
