package npi

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// mode is what a completion queue may do. It only moves forwards.
type mode uint8

const (
	modeReplaying mode = iota // commands run, and nothing is fetched or posted
	modeServing
	modeDraining // nothing is fetched
	modeStopped  // nothing is fetched, recorded or posted
)

// ring is where a queue lies in the host's memory.
type ring struct {
	id      uint16
	size    uint32
	address uint64
}

func (r *ring) after(index uint32) uint32 {
	if index++; index == r.size {
		return 0
	}
	return index
}

func (r *ring) distance(from, to uint32) uint32 {
	if to < from {
		to += r.size
	}
	return to - from
}

// submissionQueue belongs to the poller of its completion queue.
type submissionQueue struct {
	ring
	cq         *completionQueue
	record     *sqRecord
	queue      *nvmf.Queue // nil for the admin queue
	head, tail uint32
	deleting   bool
	// formerShadow is set until the first doorbell write, if the host may still be using those pages.
	formerShadow shadowPages
	lone         loneCommand
	_            [64]byte // Its neighbour may be another poller's.
}

// completionQueue serves its submission queues, on one poller.
type completionQueue struct {
	// These never change, and any goroutine may use them.
	ring
	function  *Function
	placement *balance.Placement
	memory    *hostmem.Space
	record    *cqRecord
	slots     []slot
	raise     func(*poller.Poller, int)
	parked    atomic.Bool
	task      movableTask
	_         [64]byte

	poller     *poller.Poller
	mode       mode
	adminBusy  bool // nothing is fetched, while an admin command changes the queues or this one changes pollers
	bells      doorbells
	sqs        []*submissionQueue
	nextSQ     int
	head, tail uint32
	phase      uint32 // phaseBit or zero

	requests []*request // by slot
	free     []*request
	batch    []*request // fetched, and about to run
	done     []*request // to be posted
	waiters  []waiter
	flushJob poller.Job

	timer      *poller.Timer // for doorbells that are polled
	idleSince  time.Duration
	interrupts atomic.Uint64
	_          [64]byte
}

// waiter is a step that waits for commands to end.
type waiter struct {
	ready func() bool
	then  func()
}

// addCQ makes the queue that the block describes.
func (f *Function) addCQ(id uint16) *completionQueue {
	record := &f.block.cqs[id]
	cq := &completionQueue{
		ring:     ring{id: id, size: record.size, address: record.address},
		function: f, memory: f.memory, record: record, slots: f.block.slots[id],
		bells: f.doorbells(),
	}
	cq.bells.shadow = record.shadow
	if record.interrupts != 0 {
		cq.raise = f.host.Interrupt
	}
	cq.seekTail()
	f.place(cq)
	cq.flushJob = poller.Job{Run: cq.flush, BatchSignals: true}
	cq.charge(1, 0)
	f.cqs[id] = cq
	f.bellOwners[cqDoorbell(id)].Store(cq)
	return cq
}

// addSQ makes the queue that the block describes. Its completion queue does not know of it yet.
func (f *Function) addSQ(id uint16) *submissionQueue {
	record := &f.block.sqs[id]
	sq := &submissionQueue{
		ring: ring{id: id, size: record.size, address: record.address},
		cq:   f.cqs[record.cqID], record: record,
	}
	sq.head = uint32(record.fetched % uint64(sq.size))
	sq.tail = sq.head
	if record.fetched == 0 {
		sq.formerShadow = f.block.registers.formerShadow.of(id)
	}
	if id != 0 {
		sq.queue = f.controller.NewQueue(sq.cq.placement.Poller(), id)
	}
	f.sqs[id] = sq
	f.bellOwners[sqDoorbell(id)].Store(sq.cq)
	return sq
}

func (f *Function) forgetSQ(id uint16) {
	if sq := f.sqs[id]; sq != nil && sq.queue != nil {
		sq.queue.Close()
	}
	f.sqs[id] = nil
	f.bellOwners[sqDoorbell(id)].Store(nil)
}

func (f *Function) forgetCQ(id uint16) {
	if cq := f.cqs[id]; cq != nil {
		f.interrupts += cq.interrupts.Load()
		cq.charge(-1, -len(cq.requests))
	}
	f.cqs[id] = nil
	f.bellOwners[cqDoorbell(id)].Store(nil)
}

func (f *Function) forgetQueues() {
	for id := range uint16(queueIDs) {
		f.forgetSQ(id)
		f.forgetCQ(id)
	}
}

// stopQueues calls then once no command can touch the host's memory. It leaves the block as it is.
func (f *Function) stopQueues(then func()) {
	if admin := f.cqs[0]; admin != nil {
		admin.mode = modeStopped // At once, so that it makes no more queues.
	}
	f.onEveryQueue((*completionQueue).stop, then)
}

// when calls then at the end of the first turn in which ready holds.
func (cq *completionQueue) when(ready func() bool, then func()) {
	cq.waiters = append(cq.waiters, waiter{ready, then})
	cq.poller.Defer(&cq.flushJob)
}

func (cq *completionQueue) runWaiters() {
	waiters := cq.waiters
	cq.waiters = nil
	for _, w := range waiters {
		if w.ready() {
			w.then()
		} else {
			cq.waiters = append(cq.waiters, w)
		}
	}
}

func (cq *completionQueue) stop(done func()) {
	cq.mode, cq.done = modeStopped, nil
	cq.placement.Close()
	cq.task.Remove()
	cq.timer.Stop()
	cq.revoke(nvme.Success, everyRequest)
	cq.when(func() bool { return !cq.anyRunning(everyRequest) }, done)
}

// drain stops fetching, and waits for the commands that can be expected to end.
func (cq *completionQueue) drain(done func()) {
	cq.mode = max(cq.mode, modeDraining)
	ends := func(r *request) bool { return cq.id != 0 || r.Command.Opcode != nvme.AdminAsyncEvent }
	cq.when(func() bool { return !cq.anyRunning(ends) }, done)
}

// followTable fails the commands whose data is out of reach, and retries what was waiting for memory.
func (cq *completionQueue) followTable(done func()) {
	t := cq.memory.Table()
	cq.revoke(nvme.DataTransferError, func(r *request) bool { return !t.Reaches(r.extents, r.toHost) })
	cq.task.Activate()
	cq.poller.Defer(&cq.flushJob)
	done()
}

// removeSQ aborts a queue's commands, and posts their completions if it can.
func (cq *completionQueue) removeSQ(sq *submissionQueue, done func()) {
	its := func(r *request) bool { return r.sq == sq }
	sq.deleting = true
	cq.revoke(nvme.AbortedSQDeletion, its)
	cq.when(func() bool { return cq.mode != modeReplaying && !cq.anyRunning(its) }, func() {
		cq.done = slices.DeleteFunc(cq.done, func(r *request) bool {
			if its(r) {
				cq.retire(r)
			}
			return its(r)
		})
		cq.sqs = slices.DeleteFunc(cq.sqs, func(other *submissionQueue) bool { return other == sq })
		cq.nextSQ = 0
		done()
	})
}
