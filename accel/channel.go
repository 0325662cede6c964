package accel

import "fmt"

// Channel is one goroutine's access to a driver and a pool of buffers.
type Channel struct {
	context Context
	pool    Pool
	pending int
}

// NewChannel opens driver, with a pool of at most poolBytes. wake is called,
// from any goroutine, when the owner should call Poll.
func NewChannel(driver Driver, poolBytes int, wake func()) (*Channel, error) {
	if poolBytes < MaxBufferBytes {
		return nil, fmt.Errorf("a pool of %d bytes cannot hold one buffer of %d", poolBytes, MaxBufferBytes)
	}
	context, err := driver.Open(wake)
	if err != nil {
		return nil, fmt.Errorf("open accel driver %s: %w", driver.Name(), err)
	}
	return &Channel{context: context, pool: Pool{limitBytes: poolBytes}}, nil
}

// Pool returns the channel's buffers.
func (c *Channel) Pool() *Pool { return &c.pool }

func (c *Channel) submit(s *Sequence) {
	c.pending++
	c.context.Submit(s)
}

// Poll delivers completions, and resumes those who wait for a buffer. It returns how many of both.
func (c *Channel) Poll() int {
	work := 0
	if c.pending > 0 {
		work = c.context.Poll()
	}
	return work + c.pool.resumeWaiters()
}

// Drain returns once no finished sequence will touch memory again: call it
// before revoking a Region or unmapping part of a Space. Their callbacks come from a later Poll.
func (c *Channel) Drain() {
	if c.pending > 0 {
		c.context.Drain()
	}
}

// Close completes what the driver still holds, and releases it.
func (c *Channel) Close() {
	for c.pending > 0 {
		c.context.Drain()
		c.context.Poll()
	}
	c.context.Close()
}
