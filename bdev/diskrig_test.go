package bdev

import (
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// seen is a request that a device got.
type seen struct {
	op        Op
	lba       uint64
	blocks    uint32
	unbounded bool
}

// stalling is memory that records requests, and can keep them in flight.
type stalling struct {
	*Memory
	stalled  bool
	extents  bool // it claims to take them
	seen     []seen
	inFlight map[*Request]Channel
	channels int
}

func newStalling(t testing.TB) *stalling {
	d := &stalling{Memory: newTestMemory(t), inFlight: map[*Request]Channel{}}
	t.Cleanup(func() { equal(t, "channels left open", d.channels, 0) })
	return d
}

func (d *stalling) Info() Info {
	info := d.Memory.Info()
	info.DeallocateExtents = d.extents
	return info
}

func (d *stalling) Open(p *poller.Poller) Channel {
	d.channels++
	return &stallingChannel{d.Memory.Open(p), d, p}
}

type stallingChannel struct {
	below  Channel
	device *stalling
	poller *poller.Poller
}

func (c *stallingChannel) Submit(r *Request) {
	c.device.seen = append(c.device.seen, seen{r.Op, r.LBA, r.Blocks, r.Unbounded})
	if c.device.stalled {
		c.device.inFlight[r] = c.below
	} else {
		c.below.Submit(r)
	}
}

// Cancel ends a stalled request in a later turn.
func (c *stallingChannel) Cancel(r *Request) {
	c.poller.Post(func() {
		if c.device.inFlight[r] != nil {
			delete(c.device.inFlight, r)
			r.Done(nvme.AbortRequested)
		}
	})
}

func (c *stallingChannel) Close() {
	for _, below := range c.device.inFlight {
		if below == c.below {
			panic("channel closed with a request in flight")
		}
	}
	c.device.channels--
}

// diskRig is a disk on three pollers that the test turns, under a clock that it sets.
type diskRig struct {
	*testing.T
	now     time.Duration
	pollers [3]*poller.Poller
	device  *stalling
	other   *stalling // to swap to
	disk    *Disk
}

func newDiskRig(t *testing.T, options DiskOptions) *diskRig {
	g := &diskRig{T: t, device: newStalling(t), other: newStalling(t)}
	for i := range g.pollers {
		var err error
		g.pollers[i], err = poller.New(poller.Config{Driver: pollertest.SteppedDriver(t), Clock: func() time.Duration { return g.now }})
		must(t, err)
		t.Cleanup(g.pollers[i].Close)
	}
	g.disk = NewDisk(g.device, options)
	t.Cleanup(func() { g.whileTurning(g.disk.Close) })
	return g
}

// inBubble runs a test that has control-plane calls waiting while it goes on.
func inBubble(t *testing.T, options DiskOptions, test func(*diskRig)) {
	synctest.Test(t, func(t *testing.T) { test(newDiskRig(t, options)) })
}

func (g *diskRig) turn() (worked bool) {
	for _, p := range g.pollers {
		worked = p.Turn() || worked
	}
	return worked
}

func (g *diskRig) settle() {
	for g.turn() {
		continue
	}
}

func (g *diskRig) whileTurning(call func()) {
	done := make(chan error, 1)
	go func() {
		call()
		done <- nil
	}()
	for len(done) == 0 {
		g.turn()
		runtime.Gosched()
	}
	<-done
	g.settle()
}

// start makes a control-plane call, and lets it get as far as it can. It needs a bubble.
func (g *diskRig) start(call func() error) chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- call() }()
	g.returned(outcome)
	return outcome
}

func (g *diskRig) returned(outcome chan error) bool {
	for synctest.Wait(); g.turn(); {
		synctest.Wait()
	}
	return len(outcome) > 0
}

func (g *diskRig) result(outcome chan error) error {
	if !g.returned(outcome) {
		g.Helper()
		g.Fatal("the call is still waiting")
	}
	return <-outcome
}

// command is an IO with its data and its outcomes.
type command struct {
	IO
	data     accel.Region
	outcomes []nvme.Status
}

func (g *diskRig) submit(on int, op Operation, lba uint64, data []byte, edits ...func(*IO)) *command {
	p, x := g.pollers[on], &command{data: accel.Region{Bytes: data}}
	x.Op, x.LBA, x.Blocks, x.Fetched = op, lba, uint32(len(data)/testBlockBytes), p.Now()
	x.Done = func(status nvme.Status) { x.outcomes = append(x.outcomes, status.Code()) }
	x.Data().Begin(p.Accel(), len(data))
	x.Data().AppendCopy(&x.data)
	for _, edit := range edits {
		edit(&x.IO)
	}
	g.disk.Channel(p).Submit(&x.IO)
	g.settle()
	return x
}

func (g *diskRig) write(on int, lba uint64, blocks int) *command {
	return g.submit(on, OperationWrite, lba, filled(1, blocks))
}

// complete lets the stalled request of x run.
func (g *diskRig) complete(x *command) {
	below := g.device.inFlight[&x.request]
	delete(g.device.inFlight, &x.request)
	below.Submit(&x.request)
	g.settle()
}

// expect with no status says that x is still waiting.
func (g *diskRig) expect(x *command, want ...nvme.Status) {
	if g.settle(); !slices.Equal(x.outcomes, want) {
		g.Helper()
		g.Errorf("%v at %d ended with %v, want %v", x.Op, x.LBA, x.outcomes, want)
	}
}

func (g *diskRig) expectSeen(device *stalling, want ...seen) {
	if g.settle(); !slices.Equal(device.seen, want) {
		g.Helper()
		g.Errorf("the device got %+v, want %+v", device.seen, want)
	}
	device.seen = nil
}
