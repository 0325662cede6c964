package accel

import (
	"fmt"

	"github.com/npid-project/npid/internal/list"
)

// Channel is one goroutine's access to a driver and a pool of buffers.
type Channel struct {
	context        Context // nil for the inline driver
	supports       [OpCRC32C + 1]bool
	compresses     bool
	thresholdBytes int
	pending        int // sequences that the context holds

	collecting bool                // the context's Poll or Drain is running
	finished   list.List[Sequence] // those that have run, and await their callbacks
	wake       func()

	stats       []*DriverStats
	driverStats *DriverStats
	inlineStats *DriverStats

	pool     Pool
	software software
}

// NewChannel opens driver, with a pool of at most poolBytes. wake is called,
// from any goroutine, when the owner should call Poll.
func NewChannel(driver Driver, poolBytes int, wake func()) (*Channel, error) {
	if poolBytes < MaxBufferBytes {
		return nil, fmt.Errorf("a pool of %d bytes cannot hold one buffer of %d", poolBytes, MaxBufferBytes)
	}
	if wake == nil {
		wake = func() {}
	}
	c := &Channel{wake: wake, pool: Pool{limitBytes: poolBytes}}
	c.inlineStats = c.statsOf(Inline().Name())
	if err := c.Switch(driver, 0); err != nil {
		return nil, err
	}
	return c, nil
}

// Switch gives later sequences to driver, except that those smaller than
// thresholdBytes run inline. It drains the old driver first, so nothing is lost
// or overtaken. If the new one does not open, the old one stays.
func (c *Channel) Switch(driver Driver, thresholdBytes int) error {
	if thresholdBytes < 0 {
		return fmt.Errorf("accel threshold of %d bytes is negative", thresholdBytes)
	}
	var context Context
	if driver != Inline() {
		var err error
		if context, err = driver.Open(c.wake); err != nil {
			return fmt.Errorf("open accel driver %s: %w", driver.Name(), err)
		}
	}
	c.closeContext()
	c.context, c.thresholdBytes, c.driverStats = context, thresholdBytes, c.statsOf(driver.Name())
	partial, isPartial := driver.(PartialDriver)
	for op := OpCopy; op <= OpCRC32C; op++ {
		c.supports[op] = !isPartial || partial.Supports(op)
	}
	compressing, ok := driver.(CompressingDriver)
	c.compresses = ok && compressing.Compresses()
	return nil
}

// Driver returns the present driver's name, and the size below which sequences run inline.
func (c *Channel) Driver() (name string, thresholdBytes int) {
	return c.driverStats.Driver, c.thresholdBytes
}

// Pool returns the channel's buffers.
func (c *Channel) Pool() *Pool { return &c.pool }

func (c *Channel) submit(s *Sequence) {
	all := s.stages()
	if c.context == nil || s.size < c.thresholdBytes || all == 0 {
		s.deliver(c.runInline(s, all))
		return
	}
	var given stages
	if c.supports[s.moveOp()] && (c.compresses || !s.compresses) {
		given = moveStage
	}
	if c.supports[OpCRC32C] {
		given |= all & digestStage
	}
	if s.after = all &^ given; s.after != 0 {
		rest := s.after
		c.driverStats.Fallbacks += uint64(len(s.stepsOf(rest)))
		if softwareFirst := (rest == digestStage) == s.reversed; given == 0 || softwareFirst {
			s.after = 0
			if err := c.runInline(s, rest); err != nil || given == 0 {
				s.deliver(err)
				return
			}
		}
	}
	c.driverStats.add(s, given)
	s.inFlight = given
	c.pending++
	c.context.Submit(s)
}

func (c *Channel) runInline(s *Sequence, some stages) error {
	c.inlineStats.add(s, some)
	err := c.software.run(s, some)
	if err != nil {
		c.inlineStats.Failures++
	}
	return err
}

// complete takes s back from the context. Any steps left for software run now, so that Drain covers them.
func (c *Channel) complete(s *Sequence, err error) {
	c.pending--
	if err != nil {
		c.driverStats.Failures++
	} else if s.after != 0 {
		err = c.runInline(s, s.after)
	}
	if !c.collecting {
		s.deliver(err)
		return
	}
	s.err = err
	c.finished.Push(&s.node, s)
}

func (s *Sequence) deliver(err error) {
	done := s.done
	s.done, s.err = nil, nil
	done(err)
}

// Poll delivers completions, and resumes those who wait for a buffer. It returns how many of both.
func (c *Channel) Poll() int {
	if c.pending > 0 {
		c.collecting = true
		c.context.Poll()
		c.collecting = false
	}
	return c.deliverAll() + c.pool.resumeWaiters()
}

func (c *Channel) deliverAll() (delivered int) {
	for s := c.finished.Pop(); s != nil; s = c.finished.Pop() {
		s.deliver(s.err)
		delivered++
	}
	return delivered
}

// Drain returns once no finished sequence will touch memory again: call it
// before revoking a Region or unmapping part of a Space. Their callbacks come from a later Poll.
func (c *Channel) Drain() {
	if c.pending == 0 {
		return
	}
	c.collecting = true
	c.context.Drain()
	c.context.Poll()
	c.collecting = false
	c.wake()
}

func (c *Channel) closeContext() {
	for c.pending > 0 {
		c.Drain()
	}
	if c.context != nil {
		c.context.Close()
		c.context = nil
	}
}

// Close completes what the driver still holds, and releases it. Later sequences run inline.
func (c *Channel) Close() {
	c.closeContext()
	c.deliverAll()
}
