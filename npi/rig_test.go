package npi

import (
	"cmp"
	"context"
	"encoding/binary"
	"math"
	"runtime"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

const (
	page     = nvme.PageBytes
	ramBase  = 0x100000
	ramBytes = 4 << 20
	patience = time.Minute
)

var le = binary.LittleEndian

// rig is a host, and a daemon whose pollers turn only when the test says so.
type rig struct {
	testing.TB
	device *npitest.Device
	driver accel.Driver
	logs   *observer.ObservedLogs
	log    *zap.Logger
	now    time.Duration

	storeLimit int           // if not zero
	shuffle    time.Duration // if not zero, how often queues move

	// These are replaced when the daemon restarts.
	store   *handover.Memory
	pollers []*poller.Poller
	f       *Function

	host       Host
	ram        *file
	allocated  int
	interrupts [queueIDs]int
	shadow     []byte // and then the event indexes, once configured
	admin      *hostSQ
	lastCID    uint16

	// died, if set, is called with a panic of the daemon.
	died func(any)
	// cleanups release the daemons that were killed.
	cleanups []func()
}

type file struct {
	fd    int
	bytes []byte
}

func newFile(t testing.TB, size int) *file {
	t.Helper()
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	check(t, err)
	check(t, unix.Ftruncate(fd, int64(size)))
	bytes, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	check(t, err)
	t.Cleanup(func() {
		_ = unix.Munmap(bytes)
		_ = unix.Close(fd)
	})
	return &file{fd, bytes}
}

func (f *file) at(address uint64) Mapping {
	return Mapping{Address: address, Size: uint64(len(f.bytes)), FD: f.fd, Readable: true, Writable: true}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// newRig returns a host that has mapped its memory and enabled the controller.
func newRig(t testing.TB, options ...func(*rig)) *rig {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	r := &rig{TB: t, device: npitest.NewDevice(t), logs: logs, log: zap.New(core), store: handover.NewMemory(), ram: newFile(t, ramBytes)}
	r.host.Interrupt = func(_ *poller.Poller, vector int) { r.interrupts[vector]++ }
	for _, option := range options {
		option(r)
	}
	t.Cleanup(func() {
		r.await(r.f.Close)
		for _, p := range r.pollers {
			p.Close()
		}
		if !t.Failed() {
			equal(t, "the number of descriptors left in the store", r.store.Len(), 0)
		}
		r.store.Close()
		for _, cleanup := range r.cleanups {
			cleanup()
		}
	})
	r.start()
	check(t, r.mapMemory(r.ram.at(ramBase)))
	r.enable()
	return r
}

func (r *rig) start() {
	r.open()
	r.do(func() { r.f.Attach(r.host) })
}

func (r *rig) open() {
	r.pollers = make([]*poller.Poller, 2)
	for i := range r.pollers {
		var err error
		r.pollers[i], err = poller.New(poller.Config{Index: i, Driver: r.driver, Clock: func() time.Duration { return r.now }})
		check(r, err)
	}
	subsystem, err := r.device.Subsystem()
	check(r, err)
	store := fullStore{r.store, cmp.Or(r.storeLimit, math.MaxInt)}
	var balancer *balance.Balancer
	if r.shuffle != 0 {
		balancer = balance.New(balance.Config{Pollers: r.pollers, Shuffle: r.shuffle})
	}
	r.await(func() {
		r.f, err = NewFunction(Config{Name: "f", Subsystem: subsystem, Pollers: r.pollers, Balancer: balancer, Store: store, Log: r.log})
	})
	check(r, err)
}

// kill abandons the daemon as it stands.
func (r *rig) kill() {
	var err error
	r.store, err = r.store.Successor()
	check(r, err)
	r.device.Forget()
	if f, pollers := r.f, r.pollers; r.died == nil { // One that died within a turn cannot be cleared away.
		r.cleanups = append(r.cleanups, func() {
			for _, p := range pollers {
				p.Close()
			}
			f.release()
		})
	}
	r.pollers = nil
}

func (r *rig) restart() {
	r.kill()
	r.start()
}

func (r *rig) suspend(ctx context.Context) (err error) {
	r.await(func() { err = r.f.Suspend(ctx) })
	r.succeed()
	return err
}

// succeed clears away a daemon that has been suspended.
func (r *rig) succeed() {
	for _, p := range r.pollers {
		p.Close()
	}
	var err error
	r.store, err = r.store.Successor()
	check(r, err)
}

// survives runs daemon code, and reports whether the daemon lived through it.
func (r *rig) survives(code func()) (lived bool) {
	defer func() {
		if r.died != nil && !lived {
			if p := recover(); p != nil {
				r.died(p)
			}
		}
	}()
	code()
	return true
}

func (r *rig) turn() (worked bool) {
	r.now += 60 * time.Microsecond
	r.survives(func() {
		for _, p := range r.pollers {
			worked = p.Turn() || worked
		}
	})
	return worked
}

func (r *rig) until(what string, condition func() bool) {
	r.Helper()
	for deadline := time.Now().Add(patience); !condition(); {
		if time.Now().After(deadline) {
			r.Fatalf("waited in vain for %s", what)
		}
		if !r.turn() {
			runtime.Gosched()
		}
	}
}

// await turns the pollers while a call that no poller may make is running.
func (r *rig) await(call func()) {
	done := make(chan struct{}, 1)
	go func() {
		call()
		done <- struct{}{}
	}()
	r.until("a call to return", func() bool { return len(done) > 0 })
	<-done
}

// settle turns the pollers until every queue has parked.
func (r *rig) settle() {
	r.Helper()
	deadline := time.Now().Add(patience)
	for quiet := 0; quiet < 4; {
		if quiet++; r.turn() || r.f.Busy() {
			quiet = 0
			runtime.Gosched()
		}
		if time.Now().After(deadline) {
			r.Fatal("the pollers never came to rest")
		}
	}
}

// do calls the function as a link does: again, if the daemon dies before it has settled.
func (r *rig) do(call func()) {
	for {
		f := r.f
		r.survives(call)
		r.until("the device to settle", func() bool { return !r.f.Busy() })
		if r.f == f {
			return
		}
	}
}

func (r *rig) mapMemory(m Mapping) (err error) {
	r.do(func() { r.f.Map(m, func(e error) { err = e }) })
	return err
}

func (r *rig) unmap(address, size uint64) (err error) {
	r.do(func() { err = r.f.Unmap(address, size) })
	return err
}

func (r *rig) write(offset uint64, value uint32) {
	r.do(func() { r.f.WriteBAR0(offset, le.AppendUint32(nil, value)) })
}

func (r *rig) read(offset uint64) uint32 {
	var data [4]byte
	r.f.ReadBAR0(offset, data[:])
	return le.Uint32(data[:])
}

func (r *rig) writeConfig(offset uint64, value uint16) {
	r.do(func() { r.f.WriteConfig(offset, le.AppendUint16(nil, value)) })
}

func (r *rig) readConfig(offset uint64) uint32 {
	var data [4]byte
	r.f.ReadConfig(offset, data[:])
	return le.Uint32(data[:])
}

func (r *rig) alloc(size int) (address uint64, bytes []byte) {
	start := r.allocated
	r.allocated += (size + page - 1) / page * page
	bytes = r.ram.bytes[start : start+size]
	clear(bytes)
	return ramBase + uint64(start), bytes
}

// enable brings the controller up from any state, and takes back all memory from alloc.
func (r *rig) enable() {
	r.Helper()
	r.write(nvme.RegCC, 0)
	equal(r, "CSTS when disabled", r.read(nvme.RegCSTS), 0)
	r.allocated, r.shadow = 0, nil
	r.writeConfig(configCommand, commandMemory|commandBusMaster)
	r.admin = r.newSQ(0, 16, r.newCQ(0, 16))
	r.write(nvme.RegAQA, 15<<16|15)
	r.write(nvme.RegASQ, uint32(r.admin.address))
	r.write(nvme.RegASQ+4, 0)
	r.write(nvme.RegACQ, uint32(r.admin.cq.address))
	r.write(nvme.RegACQ+4, 0)
	r.write(nvme.RegCC, nvme.CCEnable|nvme.CCEntrySizes)
	equal(r, "CSTS when enabled", r.read(nvme.RegCSTS), nvme.CSTSReady)
}

// ringBell follows the rules of whichever kind of doorbell is in use.
func (r *rig) ringBell(index int, old, value uint32) {
	passes := func(events []byte) bool { return uint16(value-wordAt(events[4*index:]).Load()-1) < uint16(value-old) }
	if r.shadow != nil && index > 1 {
		wordAt(r.shadow[4*index:]).Store(value)
		if !passes(r.shadow[page:]) {
			return
		}
	}
	if r.host.Doorbells == nil {
		var data [4]byte
		le.PutUint32(data[:], value)
		r.f.WriteBAR0(nvme.RegDoorbells+4*uint64(index), data[:])
		return
	}
	wordAt(r.host.Doorbells[4*index:]).Store(value)
	if r.host.EventIndexes != nil && passes(r.host.EventIndexes) {
		r.f.Ring(index)
	}
}

func (r *rig) useShadow() {
	address, pages := r.alloc(2 * page)
	r.mustAdmin(nvme.Command{Opcode: nvme.AdminDoorbellBufferConfig, PRP1: address, PRP2: address + page})
	r.shadow = pages
}

// doorbellKinds are the ways in which a host can ring.
var doorbellKinds = map[string]func(testing.TB, ...func(*rig)) *rig{
	"trapped": newRig,
	"shadow": func(t testing.TB, options ...func(*rig)) *rig {
		r := newRig(t, options...)
		r.useShadow()
		return r
	},
	"polled page": func(t testing.TB, options ...func(*rig)) *rig {
		return newRig(t, append(options, func(r *rig) { r.host.Doorbells = newFile(t, page).bytes })...)
	},
	"page with event indexes": func(t testing.TB, options ...func(*rig)) *rig {
		return newRig(t, append(options, func(r *rig) {
			r.host.Doorbells, r.host.EventIndexes = newFile(t, page).bytes, newFile(t, page).bytes
		})...)
	},
}

type hostCQ struct {
	ring
	rig         *rig
	bytes       []byte
	head, phase uint32
	outstanding map[uint16]bool
	completed   map[uint16]nvme.Completion
}

type hostSQ struct {
	ring
	cq    *hostCQ
	bytes []byte
	tail  uint32
	rung  uint32
}

func (r *rig) newCQ(id uint16, size uint32) *hostCQ {
	address, bytes := r.alloc(int(size) * nvme.CompletionBytes)
	return &hostCQ{
		ring: ring{id, size, address}, rig: r, bytes: bytes, phase: 1,
		outstanding: map[uint16]bool{}, completed: map[uint16]nvme.Completion{},
	}
}

func (r *rig) newSQ(id uint16, size uint32, cq *hostCQ) *hostSQ {
	address, bytes := r.alloc(int(size) * nvme.CommandBytes)
	return &hostSQ{ring: ring{id, size, address}, cq: cq, bytes: bytes}
}

func (q *ring) creation(opcode uint8, cdw11 uint32) nvme.Command {
	return nvme.Command{Opcode: opcode, PRP1: q.address, CDW10: (q.size-1)<<16 | uint32(q.id), CDW11: cdw11 | createContiguous}
}

func (r *rig) createCQ(id uint16, size uint32) *hostCQ {
	cq := r.newCQ(id, size)
	r.mustAdmin(cq.creation(nvme.AdminCreateCQ, uint32(id)<<16|createInterrupts))
	return cq
}

func (r *rig) createSQ(id uint16, size uint32, cq *hostCQ) *hostSQ {
	sq := r.newSQ(id, size, cq)
	r.mustAdmin(sq.creation(nvme.AdminCreateSQ, uint32(cq.id)<<16))
	return sq
}

// createPair makes queues on the home poller if id is odd, and otherwise on the other.
func (r *rig) createPair(id uint16, size uint32) *hostSQ {
	return r.createSQ(id, size, r.createCQ(id, size))
}

func (r *rig) mustAdmin(command nvme.Command) nvme.Completion {
	r.Helper()
	completion := r.admin.run(command)
	equal(r, "the admin command's status", completion.Status(), nvme.Success)
	return completion
}

func (sq *hostSQ) push(command nvme.Command) (cid uint16) {
	r := sq.cq.rig
	r.lastCID++
	command.CID = r.lastCID
	sq.cq.outstanding[command.CID] = true
	copy(sq.bytes[sq.tail*nvme.CommandBytes:], command.Bytes()[:])
	sq.tail = sq.after(sq.tail)
	return command.CID
}

func (sq *hostSQ) ringBell() {
	sq.cq.rig.ringBell(sqDoorbell(sq.id), sq.rung, sq.tail)
	sq.rung = sq.tail
}

func (sq *hostSQ) submit(command nvme.Command) (cid uint16) {
	cid = sq.push(command)
	sq.ringBell()
	return cid
}

func (sq *hostSQ) run(command nvme.Command) nvme.Completion { return sq.cq.wait(sq.submit(command)) }

func (sq *hostSQ) status(command nvme.Command) nvme.Status {
	completion := sq.run(command)
	return completion.Status().Code()
}

func (cq *hostCQ) pop() (c nvme.Completion, ok bool) {
	copy(c.Bytes()[:], cq.bytes[cq.head*nvme.CompletionBytes:])
	if uint32(c.StatusPhase&1) != cq.phase {
		return c, false
	}
	old := cq.head
	if cq.head = cq.after(old); cq.head == 0 {
		cq.phase ^= 1
	}
	cq.rig.ringBell(cqDoorbell(cq.id), old, cq.head)
	return c, true
}

// collect reads the new completions. One that is not outstanding fails the test.
func (cq *hostCQ) collect() (count int) {
	for c, ok := cq.pop(); ok; c, ok = cq.pop() {
		if !cq.outstanding[c.CID] {
			cq.rig.Fatalf("command %d completed on queue %d, where it is not outstanding", c.CID, cq.id)
		}
		delete(cq.outstanding, c.CID)
		cq.completed[c.CID] = c
		count++
	}
	return count
}

func (cq *hostCQ) wait(cid uint16) nvme.Completion {
	cq.rig.Helper()
	cq.rig.until("a completion", func() bool {
		cq.collect()
		return !cq.outstanding[cid]
	})
	return cq.completed[cid]
}

func (cq *hostCQ) expect(cid uint16, want nvme.Status) {
	cq.rig.Helper()
	completion := cq.wait(cid)
	equal(cq.rig, "the status", completion.Status().Code(), want)
}

// blockIO moves one block.
func blockIO(opcode uint8, lba, address uint64) nvme.Command {
	command := nvme.Command{Opcode: opcode, NSID: 1, PRP1: address}
	command.SetRange(lba, 1)
	return command
}

var flush = nvme.Command{Opcode: nvme.OpFlush, NSID: 1}

func (r *rig) logged(snippet string) int { return r.logs.FilterMessageSnippet(snippet).Len() }
