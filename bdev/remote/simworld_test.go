package remote

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	hostNQN = "nqn.2026-01.test:host"
	subNQN  = "nqn.2026-01.test:one"

	blockBytes = 512
	diskBlocks = 512

	// tick is how late the world may notice a message that a timer posted to a poller.
	tick = 25 * time.Millisecond
	// fenceTime follows from the default keep-alive timeout.
	fenceTime = 10 * time.Second
)

// world is a fabric, its pollers and a target, in a synctest bubble. Time is
// simulated, and the test's goroutine turns the pollers and plays the target.
type world struct {
	t        *testing.T
	random   *rand.Rand // nil unless transfers are cut at random
	pollers  []*poller.Poller
	fabric   *Fabric
	settings Settings
	activity signal

	subsystem  *simSubsystem
	disk       *simNamespace // NSID 1 of subsystem
	agenda     []appointment
	landed     int // writes
	afterWrite func()
	cards      []*simCard

	mu    sync.Mutex // guards these against dial
	ports map[string]*simPort
	names map[string]string
	conns []*simConn
}

type appointment struct {
	at time.Time
	do func()
}

type driverMaker func(testing.TB) accel.Driver

func inline(testing.TB) accel.Driver { return accel.Inline() }

func simulate(t *testing.T, test func(*testing.T, *world)) { simulateWith(t, inline, test) }

func simulateWith(t *testing.T, newDriver driverMaker, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, activity: newSignal(), ports: map[string]*simPort{}, names: map[string]string{}, disk: newSimNamespace(1)}
		w.subsystem = &simSubsystem{nqn: subNQN, namespaces: map[uint32]*simNamespace{1: w.disk}}
		start, driver := time.Now(), newDriver(t)
		for index := range 2 {
			p, err := poller.New(poller.Config{Index: index, Driver: driver, Clock: func() time.Duration { return time.Since(start) }})
			if err != nil {
				t.Fatal(err)
			}
			defer p.Close()
			w.pollers = append(w.pollers, p)
		}
		w.startFabric()
		defer func() {
			for _, c := range w.cards {
				w.call(c.fabric.Close)
			}
			w.call(w.fabric.Close)
		}()
		test(t, w)
	})
}

func (w *world) startFabric() {
	w.fabric = NewFabric(Config{Pollers: w.pollers, Settings: func(Target) Settings { return w.settings }})
	w.fabric.dial, w.fabric.jitterSeed = w.dial, 1
}

func volumeID(number int) (id [16]byte) {
	binary.BigEndian.PutUint64(id[8:], uint64(number))
	return id
}

func newSimNamespace(number int) *simNamespace {
	ns := &simNamespace{nguid: volumeID(number), uuid: volumeID(number), format: nvme.LBAFormat{LBADS: 9}, data: make([]byte, diskBlocks*blockBytes)}
	ns.uuid[0] = 0xff
	return ns
}

// newPort adds an address that serves the world's subsystem.
func (w *world) newPort() *simPort {
	w.mu.Lock()
	defer w.mu.Unlock()
	p := &simPort{address: fmt.Sprintf("192.0.2.%d:4420", len(w.ports)+1), subsystems: []*simSubsystem{w.subsystem}}
	p.firstID = uint16(len(w.ports) * 2000)
	w.ports[p.address] = p
	return p
}

func (w *world) cutAnywhere(size int) int {
	if w.random == nil || w.random.IntN(4) != 0 {
		return size
	}
	return 1 + w.random.IntN(min(size, 6000))
}

// after has the world's loop call do after delay. Calls that are due together keep their order.
func (w *world) after(delay time.Duration, do func()) {
	next := appointment{time.Now().Add(delay), do}
	at, _ := slices.BinarySearchFunc(w.agenda, next, func(a, b appointment) int { return cmp.Or(a.at.Compare(b.at), -1) })
	w.agenda = slices.Insert(w.agenda, at, next)
}

// whenHeard delays a send until the port is no longer silent.
func (w *world) whenHeard(p *simPort, send func()) {
	if p.silent {
		w.after(time.Second, func() { w.whenHeard(p, send) })
	} else {
		send()
	}
}

// cut breaks the port's connections. Its controllers live on until their keep-alive timers expire.
func (w *world) cut(p *simPort) {
	for _, c := range w.connections() {
		if c.port == p {
			c.cut()
		}
	}
	synctest.Wait()
}

// connections returns those that still matter, in an order that does not depend on how goroutines ran.
func (w *world) connections() []*simConn {
	w.mu.Lock()
	defer w.mu.Unlock()
	rank := func(c *simConn) int {
		if c.controller == nil {
			return -1
		}
		return int(c.controller.hostID[0])<<32 | int(c.controller.id)<<16 | int(c.qid)
	}
	w.conns = slices.DeleteFunc(w.conns, func(c *simConn) bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.closed && (len(c.toTarget) == 0 || c.controller == nil || !c.controller.alive())
	})
	slices.SortStableFunc(w.conns, func(a, b *simConn) int {
		return cmp.Or(cmp.Compare(a.port.address, b.port.address), rank(a)-rank(b))
	})
	return slices.Clone(w.conns)
}

// onPoller runs poller code with the fabric's mutex held. That keeps the
// fabric's goroutines from racing it, and shows that it never takes that mutex.
func (w *world) onPoller(do func() bool) bool {
	synctest.Wait()
	w.fabric.mu.Lock()
	defer w.fabric.mu.Unlock()
	for _, c := range w.cards {
		c.fabric.mu.Lock()
	}
	defer func() {
		for _, c := range w.cards {
			c.fabric.mu.Unlock()
		}
	}()
	return do()
}

// step does what can be done without time passing, and reports whether there was any.
func (w *world) step() (busy bool) {
	for _, p := range w.pollers {
		busy = w.onPoller(p.Turn) || busy
	}
	synctest.Wait()
	for _, c := range w.connections() {
		if !c.port.silent && c.controller != nil && !c.controller.alive() && c.open() {
			c.cut()
			busy = true
		}
		for !c.port.silent && (c.card == nil || !c.card.frozen) && (c.controller == nil || c.controller.alive()) && c.receive() {
			busy = true
			synctest.Wait()
		}
		if c.ready != nil && w.onPoller(c.notify) {
			busy = true
		}
	}
	for len(w.agenda) > 0 && !w.agenda[0].at.After(time.Now()) {
		due := w.agenda[0]
		w.agenda = w.agenda[1:]
		synctest.Wait()
		due.do()
		busy = true
	}
	return busy
}

func (w *world) settle() {
	for steps := 0; w.step(); steps++ {
		if steps == 1_000_000 {
			w.t.Fatal("the world never comes to rest")
		}
	}
}

// runUntil lets time pass until done, or for at most limit. It reports whether it is done.
func (w *world) runUntil(limit time.Duration, done func() bool) bool {
	for end := time.Now().Add(limit); ; {
		w.settle()
		pause := min(tick, time.Until(end))
		if finished := done(); finished || pause <= 0 {
			return finished
		}
		if len(w.agenda) > 0 {
			pause = min(pause, time.Until(w.agenda[0].at))
		}
		w.activity.clear()
		select {
		case <-time.After(pause):
		case <-w.activity:
		}
	}
}

func (w *world) run(span time.Duration) { w.runUntil(span, func() bool { return false }) }

// await fails the test unless done comes true within limit.
func (w *world) await(what string, limit time.Duration, done func() bool) {
	w.t.Helper()
	if !w.runUntil(limit, done) {
		w.t.Fatalf("waited %v for %s", limit, what)
	}
}

// call runs a function that blocks, and returns how long it took.
func (w *world) call(blocking func()) time.Duration {
	w.t.Helper()
	start, done := time.Now(), make(chan struct{}, 1)
	go func() {
		blocking()
		done <- struct{}{}
		w.activity.raise()
	}()
	w.await("a call to return", 5*time.Minute, func() bool { return len(done) > 0 })
	<-done
	return time.Since(start)
}

func directSpec(ports ...*simPort) Spec {
	spec := Spec{ID: volumeID(1), HostNQN: hostNQN, SubNQN: subNQN}
	for _, p := range ports {
		spec.Paths = append(spec.Paths, Endpoint{Address: p.address})
	}
	return spec
}

func discoverySpec(p *simPort) Spec {
	return Spec{ID: volumeID(1), HostNQN: hostNQN, Discovery: []Endpoint{{Address: p.address}}}
}

func (w *world) tryAttach(spec Spec) (v *Volume, err error) {
	w.call(func() { v, err = w.fabric.Attach(context.Background(), spec) })
	return v, err
}

// attach returns a volume with a channel on each poller.
func (w *world) attach(spec Spec) *drive {
	w.t.Helper()
	v, err := w.tryAttach(spec)
	if err != nil {
		w.t.Fatal(err)
	}
	return w.open(v, v)
}

// restart replaces the fabric, as if its process had died, and restores the volume.
func (w *world) restart(spec Spec, identity Identity, fenced bool) *Volume {
	w.t.Helper()
	w.call(w.fabric.Close)
	w.startFabric()
	v, err := w.fabric.Restore(spec, identity, fenced)
	if err != nil {
		w.t.Fatal(err)
	}
	return v
}

// drive is a volume as a host uses it.
type drive struct {
	*Volume
	world    *world
	channels []bdev.Channel
}

func (w *world) open(v *Volume, top bdev.Device) *drive {
	d := &drive{Volume: v, world: w}
	for _, p := range w.pollers {
		d.channels = append(d.channels, top.Open(p))
	}
	return d
}

// hostIO is one request, with its memory and its outcome.
type hostIO struct {
	bdev.Request
	poller   int
	memory   accel.Region
	expected accel.Region // of a Compare and Write
	done     bool
	status   nvme.Status
	took     time.Duration
	then     func()
}

func newIO(op bdev.Op, lba uint64, blocks uint32) *hostIO {
	io := &hostIO{Request: bdev.Request{Op: op, LBA: lba, Blocks: blocks}}
	if op == bdev.OpRead || op == bdev.OpWrite || op == bdev.OpCompareAndWrite {
		io.memory.Bytes = make([]byte, blocks*blockBytes)
	}
	return io
}

func read(lba uint64, blocks uint32) *hostIO { return newIO(bdev.OpRead, lba, blocks) }

func write(lba uint64, blocks uint32, fill byte) *hostIO {
	io := newIO(bdev.OpWrite, lba, blocks)
	io.memory.Bytes = bytes.Repeat([]byte{fill}, len(io.memory.Bytes))
	return io
}

func flush() *hostIO { return newIO(bdev.OpFlush, 0, 0) }

func (io *hostIO) on(poller int) *hostIO {
	io.poller = poller
	return io
}

func (d *drive) submit(io *hostIO) *hostIO {
	start, p := time.Now(), d.world.pollers[io.poller]
	io.Done = func(status nvme.Status) {
		if io.done {
			d.world.t.Fatal("a request was completed twice")
		}
		io.done, io.status, io.took = true, status, time.Since(start)
		if io.then != nil {
			io.then()
		}
	}
	if io.memory.Bytes != nil {
		io.Data.Begin(p.Accel(), len(io.memory.Bytes))
		io.Data.AppendCopy(&io.memory)
	}
	if io.Op == bdev.OpCompareAndWrite {
		io.Comparison = new(bdev.Comparison)
		io.Comparison.Expected.Begin(p.Accel(), len(io.memory.Bytes))
		io.Comparison.Expected.AppendCopy(&io.expected)
	}
	p.Post(func() { d.channels[io.poller].Submit(&io.Request) })
	return io
}

// start submits a request, and lets it get as far as it can at once.
func (d *drive) start(io *hostIO) *hostIO {
	d.submit(io)
	d.world.settle()
	return io
}

func (d *drive) cancel(io *hostIO) {
	d.world.t.Helper()
	d.world.onPoller(func() bool {
		d.channels[io.poller].Cancel(&io.Request)
		return true
	})
	if !io.done {
		d.world.t.Fatal("a cancelled request did not complete at once")
	}
}

// expect waits for a request, which must end with status and take between from and limit.
func (d *drive) expect(io *hostIO, status nvme.Status, from, limit time.Duration) *hostIO {
	d.world.t.Helper()
	d.world.await("a request", time.Minute, func() bool { return io.done })
	if io.status != status || io.took < from || io.took > limit {
		d.world.t.Fatalf("request ended with %v after %v, want %v after %v to %v", io.status, io.took, status, from, limit)
	}
	return io
}

// atOnce runs a request, which must succeed with no real wait.
func (d *drive) atOnce(io *hostIO) *hostIO {
	d.world.t.Helper()
	return d.expect(d.start(io), nvme.Success, 0, 200*time.Millisecond)
}

func (d *drive) close() time.Duration {
	for _, c := range d.channels {
		c.Close()
	}
	return d.world.call(func() {
		if err := d.Close(context.Background()); err != nil {
			d.world.t.Error(err)
		}
	})
}

func (d *drive) awaitState(state State, limit time.Duration) {
	d.world.t.Helper()
	d.world.await("the volume to be "+string(state), limit, func() bool { return d.Status().State == state })
}

func wantFilled(t *testing.T, data []byte, fill byte) {
	t.Helper()
	if count := bytes.Count(data, []byte{fill}); count != len(data) {
		t.Fatalf("only %d of %d bytes are %#x", count, len(data), fill)
	}
}

// once applies fate to the next I/O command that has the opcode.
func (p *simPort) once(opcode uint8, fate func(*simCommand)) {
	p.intercept = func(c *simCommand) {
		if c.Opcode == opcode {
			p.intercept = nil
			fate(c)
		}
	}
}
