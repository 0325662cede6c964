package vhost

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// fetchBudget bounds a queue's share of a turn.
const fetchBudget = 64

// settings is what a session tells a queue.
type settings struct {
	ring       ring
	features   uint64
	fetches    bool
	kick, call int
	disk       *bdev.Disk
	diskGone   bool
	serial     [serialBytes]byte
	log        dirtyLog // nil unless the VM is migrating
	logsUsed   bool
	usedLog    uint64
}

// queue is a started ring, on one poller.
type queue struct {
	device    *Device
	placement *balance.Placement
	poller    *poller.Poller
	memory    *hostmem.Space
	index     int

	settings
	channel    *bdev.DiskChannel // nil while there is no disk
	blockShift int
	inflight   inflight

	nextAvailable, nextUsed  uint16
	usedFlags                uint16
	parked                   bool
	draining, failed, closed bool
	held, arriving           bool // in a move between pollers

	requests []*request // by head; a queue pays only for those that its guest uses
	batch    []*request // fetched, and about to run
	waiting  []*request // for the retry timer
	done     []*request // to be posted
	running  int        // with the disk
	waiters  []waiter

	task     *poller.Task
	watch    *poller.Watch
	retry    *poller.Timer
	flushJob poller.Job

	shownInFlight atomic.Int32
	interrupts    atomic.Uint64
	_             [64]byte // Its neighbour may be another poller's.
}

type waiter struct {
	ready func() bool
	done  chan struct{}
}

func newQueue(s *session, index int, size uint32, f inflight) *queue {
	q := &queue{device: s.device, memory: s.memory, index: index, inflight: f, requests: make([]*request, size), parked: true}
	q.kick, q.call = -1, -1
	q.flushJob = poller.Job{Run: q.flush, BatchSignals: true}
	s.place(q)
	return q
}

// start runs what an earlier back end left unfinished, before anything is fetched.
func (q *queue) start(s settings, base uint16) error {
	q.ring = s.ring
	err := q.recoverRequests(base)
	if err == nil {
		err = q.apply(s)
	}
	if err == nil {
		q.device.replayed.Add(uint64(len(q.batch)))
		q.submitBatch()
	}
	return err
}

func (q *queue) recoverRequests(base uint16) (err error) {
	err = errors.New("its memory is truncated") //nolint:wastedassign // It is the result after a fault.
	defer q.memory.Contain(hostmem.PanicOnFault())
	q.nextUsed = q.ring.usedIndex()
	heads, fresh, problem := q.inflight.recover(q.nextUsed)
	// Heads are marked in the order of the available ring, so each one before this is used or in flight.
	if q.nextAvailable = q.nextUsed + uint16(len(heads)); fresh {
		q.nextAvailable = base
	}
	for i := 0; i < len(heads) && problem == nil; i++ {
		problem = q.take(heads[i], true)
	}
	return problem
}

func (q *queue) update(s settings) {
	if err := q.apply(s); err != nil {
		q.fail(err)
	}
}

func (q *queue) apply(s settings) (err error) {
	old := q.settings
	q.settings = s
	if s.disk != old.disk {
		q.openChannel()
	}
	if s.kick != old.kick {
		err = q.watchKicks()
	}
	t := q.memory.Table()
	q.revoke(func(r *request) bool { return !t.Reaches(r.region.Extents, r.toGuest) })
	if s.diskGone { // Now, or they might reach the next disk.
		q.retryWaiting()
	}
	if s.call != old.call { // The last back end may have died before an interrupt, or it went to another eventfd.
		q.interrupt()
	}
	q.parked = true // The ring may be another now, or a predecessor may have died before it logged its writes.
	q.logUsedRing()
	q.task.Activate()
	q.poller.Defer(&q.flushJob)
	return err
}

func (q *queue) logUsedRing() {
	defer q.memory.Contain(hostmem.PanicOnFault())
	if q.ring.mapped() {
		q.logUsed(0, len(q.ring.used))
	}
}

func (q *queue) openChannel() {
	if q.channel = nil; q.disk != nil {
		q.channel, q.blockShift = q.disk.Channel(q.poller), bits.TrailingZeros(uint(q.disk.Info().BlockBytes))
	}
}

// watchKicks is edge-triggered, so the counter is never read. The front end could make a read block.
func (q *queue) watchKicks() (err error) {
	q.stopWatching()
	q.watch, err = q.poller.Watch(q.kick, poller.Readable|unix.EPOLLET, func(poller.Ready) { q.task.Activate() })
	return err
}

func (q *queue) stopWatching() {
	if q.watch != nil {
		q.watch.Stop()
		q.watch = nil
	}
}

// fail stops fetching until the driver resets the device. What has started is completed.
func (q *queue) fail(err error) {
	if !q.failed {
		q.failed = true
		q.device.noteFailure(fmt.Errorf("queue %d has stopped until its driver resets the device: %w", q.index, err))
	}
}

func (q *queue) mayFetch() bool {
	return q.fetches && !q.held && !q.draining && !q.failed && q.ring.mapped() && !q.awaitsLog()
}

func (q *queue) poll() int {
	if !q.mayFetch() {
		return 0
	}
	q.fetch(false)
	return q.submitBatch()
}

// park asks for a kick and then looks once more, since the guest may have added a request before it could see that.
func (q *queue) park() bool {
	if !q.mayFetch() {
		return true
	}
	q.fetch(true)
	return q.submitBatch() == 0
}

// wantKicks leaves the event index just behind the ring while the queue is awake, so that the guest does not kick
// for a whole lap (virtio, Available Buffer Notification Suppression).
func (q *queue) wantKicks(wanted bool) {
	event, flags := q.nextAvailable-1, uint16(usedNoNotify)
	if q.parked = wanted; wanted {
		event, flags = q.nextAvailable, 0
	}
	if q.features&featureEventIndex != 0 {
		flags = 0
		q.ring.setAvailableEvent(event)
		q.logUsed(len(q.ring.used)-2, 2)
	}
	q.usedFlags = flags
	q.publish()
}

func (q *queue) publish() {
	q.ring.publish(q.usedFlags, q.nextUsed)
	q.logUsed(0, ringHeaderBytes)
}

var errAvailableIndex = errors.New("the available index is more than the queue's size ahead")

func (q *queue) fetch(parking bool) {
	defer q.memory.Contain(hostmem.PanicOnFault())
	if parking || q.parked {
		q.wantKicks(parking)
	}
	count := int(q.ring.availableIndex() - q.nextAvailable)
	if count > len(q.requests) {
		q.fail(errAvailableIndex)
		return
	}
	for range min(count, fetchBudget) {
		if err := q.take(q.ring.head(q.nextAvailable), false); err != nil {
			q.fail(err)
			return
		}
		q.nextAvailable++
	}
}

var errHeadInUse = errors.New("the driver has offered a descriptor that is still in flight")

// take adds a request to the batch.
func (q *queue) take(head uint16, replayed bool) error {
	if int(head) >= len(q.requests) {
		return errChainIndex
	}
	r := q.requests[head]
	if r == nil {
		r = newRequest(q, head)
		q.requests[head] = r
	}
	if r.taken {
		return errHeadInUse
	}
	if err := r.parse(q.memory.Table()); err != nil {
		return err
	}
	if !replayed {
		q.inflight.mark(head)
	}
	r.taken, r.io.Replayed = true, replayed
	q.batch = append(q.batch, r)
	return nil
}

func (q *queue) submitBatch() int {
	batch := q.batch
	if len(batch) == 0 {
		return 0
	}
	q.batch = batch[:0]
	q.shownInFlight.Add(int32(len(batch)))
	for _, r := range batch {
		r.submit()
	}
	return len(batch)
}

// flush posts the turn's completions, with at most one interrupt.
func (q *queue) flush() {
	if len(q.done) > 0 && !q.closed && q.ring.mapped() && (q.draining || !q.awaitsLog()) {
		q.task.Activate() // The guest is likely to submit more as soon as it sees these.
		q.post()
	}
	waiters := q.waiters[:0]
	for _, w := range q.waiters {
		if w.ready() {
			q.poller.FlushSignals() // Whoever waits may close the eventfd.
			close(w.done)
		} else {
			waiters = append(waiters, w)
		}
	}
	q.waiters = waiters
}

// post follows the order of (vhost-user, Inflight I/O tracking), so that a successor completes each request once.
func (q *queue) post() {
	defer q.memory.Contain(hostmem.PanicOnFault())
	t, before, posted := q.memory.Table(), q.nextUsed, 0
	for _, r := range q.done {
		if !r.writeStatus(t) { // Its memory may come back.
			break
		}
		q.logUsed(q.ring.putUsed(before+uint16(posted), r.head, r.written), usedEntryBytes)
		q.inflight.link(r.head)
		posted++
	}
	if q.nextUsed += uint16(posted); q.parked && q.mayFetch() {
		q.wantKicks(false)
	} else {
		q.publish()
	}
	for _, r := range q.done[:posted] {
		q.inflight.unmark(r.head)
		q.placement.Count(r.dataBytes)
		r.taken = false
	}
	q.inflight.noteUsed(q.nextUsed)
	q.done = append(q.done[:0], q.done[posted:]...)
	q.shownInFlight.Add(int32(-posted))
	if q.wantsInterrupt(before) {
		q.interrupt()
	}
}

// wantsInterrupt follows (virtio, Used Buffer Notification Suppression).
func (q *queue) wantsInterrupt(before uint16) bool {
	if q.features&featureEventIndex != 0 {
		return q.nextUsed-q.ring.usedEvent()-1 < q.nextUsed-before
	}
	return q.nextUsed != before && q.ring.availableFlags()&availableNoInterrupt == 0
}

func (q *queue) interrupt() {
	if q.call >= 0 {
		q.interrupts.Add(1)
		q.poller.Signal(q.call)
	}
}

// revoke cancels the chosen requests, and returns once they can no longer touch the guest's memory.
func (q *queue) revoke(chosen func(*request) bool) {
	cancelled := false
	for _, r := range q.requests {
		if r != nil && r.running && chosen(r) {
			r.revoked, cancelled = true, true
			r.io.Cancel()
		}
	}
	if cancelled {
		q.poller.Accel().Drain()
	}
}

// when runs first on the poller. Its channel is closed at the end of the first turn in which ready holds.
func (q *queue) when(first func(), ready func() bool) <-chan struct{} {
	done := make(chan struct{})
	q.placement.Post(func() {
		first()
		q.waiters = append(q.waiters, waiter{ready, done})
		q.poller.Defer(&q.flushJob)
	})
	return done
}

// drain stops fetching. Its channel is closed once every request is in the used ring. Any goroutine may call it.
func (q *queue) drain() <-chan struct{} {
	return q.when(func() { q.draining = true }, func() bool { return q.shownInFlight.Load() == 0 })
}

// retire leaves a drained ring as the next back end expects to find it.
func (q *queue) retire() {
	defer q.memory.Contain(hostmem.PanicOnFault())
	if q.ring.mapped() {
		q.wantKicks(true)
	}
	q.inflight.forget()
}

// close cancels what is unfinished, and leaves that marked. It waits, so no poller may call it.
func (q *queue) close() {
	<-q.when(func() {
		q.closed = true
		q.placement.Close()
		q.task.Remove()
		q.retry.Stop()
		q.stopWatching()
		q.revoke(func(*request) bool { return true })
	}, func() bool { return q.running == 0 })
}
