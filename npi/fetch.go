package npi

import (
	"fmt"
	"time"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

const (
	// fetchBudget bounds a completion queue's share of a turn.
	fetchBudget = 64
	// fetchBurst is what one submission queue may take before the next has its turn (NVMe 1.4, Round Robin Arbitration).
	fetchBurst = 8
)

// Polled doorbells are looked at less often the longer they have been quiet.
const (
	firstPollDelay    = 64 * time.Microsecond
	inFlightPollDelay = 4 * firstPollDelay
	idlePollDelay     = 64 * firstPollDelay
)

// wake has the queue look at its doorbells. Any goroutine may call it.
func (cq *completionQueue) wake() {
	if cq.parked.Load() {
		cq.task.Kick()
	}
}

func (cq *completionQueue) pollAwake() int {
	cq.unpark()
	return cq.poll()
}

// unpark withdraws the request for a wake-up. The task must be active, or about to be.
func (cq *completionQueue) unpark() {
	if cq.parked.Load() {
		cq.parked.Store(false)
		cq.timer.Stop()
		cq.disarmDoorbells()
	}
}

// disarmDoorbells puts each event index just behind its tail, so that the host does not ring for a whole lap.
func (cq *completionQueue) disarmDoorbells() {
	if cq.mode != modeServing {
		return
	}
	defer cq.memory.Contain(hostmem.PanicOnFault())
	t := cq.memory.Table()
	for _, sq := range cq.sqs {
		cq.bells.arm(t, sqDoorbell(sq.id), sq.distance(1, sq.tail))
	}
}

// park asks for a wake-up and then looks once more, since the host may have rung before it could see that.
func (cq *completionQueue) park() bool {
	cq.parked.Store(true)
	if cq.mode != modeServing {
		return true
	}
	cq.armDoorbells()
	if cq.poll() > 0 {
		return false
	}
	if cq.bells.polled() {
		cq.idleSince = cq.poller.Now()
		cq.pollLater()
	}
	return true
}

func (cq *completionQueue) armDoorbells() {
	defer cq.memory.Contain(hostmem.PanicOnFault())
	t := cq.memory.Table()
	waitsForRoom := len(cq.done) > 0
	for _, sq := range cq.sqs {
		cq.bells.arm(t, sqDoorbell(sq.id), sq.tail)
		waitsForRoom = waitsForRoom || sq.head != sq.tail
	}
	if waitsForRoom {
		cq.bells.arm(t, cqDoorbell(cq.id), cq.head)
	}
}

func (cq *completionQueue) pollAsleep() {
	if cq.poll() > 0 {
		cq.task.Activate()
	} else if cq.mode == modeServing {
		cq.pollLater()
	}
}

func (cq *completionQueue) pollLater() {
	limit := idlePollDelay
	if cq.id != 0 && cq.inFlight() > 0 {
		limit = inFlightPollDelay
	}
	now, delay := cq.poller.Now(), firstPollDelay
	for delay < limit && 8*delay < now-cq.idleSince {
		delay *= 2
	}
	cq.timer.Reset(delay - now%delay) // On a grid, so that all of a poller's queues share one wake-up.
}

// poll starts the commands that the host has submitted, and returns how much it found.
func (cq *completionQueue) poll() int {
	if cq.mode != modeServing || cq.adminBusy {
		return 0
	}
	moved, ok := cq.fetch()
	if !ok {
		cq.mode = modeDraining // The home poller is about to stop it.
	}
	batch := cq.batch
	cq.batch = batch[:0]
	for _, r := range batch {
		cq.execute(r, false)
	}
	return moved + len(batch)
}

// fetch reads the doorbells and fills the batch. It returns how many doorbells moved.
func (cq *completionQueue) fetch() (moved int, ok bool) {
	defer cq.memory.Contain(hostmem.PanicOnFault())
	t := cq.memory.Table()
	moved, err := cq.readDoorbells(t)
	if err != nil {
		cq.function.reportFailure(err)
		return 0, false
	}

	// Reserve each command's completion entry before fetching it, so that the queue
	// cannot overflow. A full queue has one empty entry (NVMe 1.4, 4.1.2).
	room := min(int(cq.size-1-cq.distance(cq.head, cq.tail)), len(cq.slots)) - cq.inFlight()
	room = cq.withinBudget(min(room, fetchBudget))
	if cq.id == 0 {
		room = min(room, 1) // It may change the queues, and then the next must wait.
	}
	for idle := 0; room > 0 && idle < len(cq.sqs); {
		turn := cq.nextSQ
		sq := cq.sqs[turn]
		if cq.nextSQ++; cq.nextSQ == len(cq.sqs) {
			cq.nextSQ = 0
		}
		idle++
		for burst := min(room, fetchBurst); burst > 0; {
			fetched := cq.fetchOne(t, sq, room)
			if fetched == needsRoom && idle > 0 { // It keeps its turn, or other queues would take each place that comes free.
				cq.nextSQ = turn
				return moved, true
			}
			if fetched <= 0 {
				break
			}
			room, burst, idle = room-fetched, burst-fetched, 0
		}
	}
	return moved, true
}

// inFlight counts the commands that are fetched and not posted.
func (cq *completionQueue) inFlight() int { return len(cq.requests) - len(cq.free) }

// readDoorbells refuses a value outside its queue, or one that passes the other end (NVMe 1.4, 4.1).
func (cq *completionQueue) readDoorbells(t *hostmem.Table) (moved int, err error) {
	for _, sq := range cq.sqs {
		bell := cq.bells.value(t, sqDoorbell(sq.id))
		if bell == nil {
			continue
		}
		if tail := bell.Load(); tail != sq.tail {
			if tail >= sq.size || sq.distance(sq.head, tail) < sq.distance(sq.head, sq.tail) {
				return 0, fmt.Errorf("the host moved the tail of submission queue %d from %d to %d", sq.id, sq.tail, tail)
			}
			sq.tail = tail
			if sq.formerShadow.inUse() {
				cq.resumeShadow(t, sq)
			}
			moved++
		}
	}
	bell := cq.bells.value(t, cqDoorbell(cq.id))
	if bell == nil {
		return moved, nil
	}
	if head := bell.Load(); head != cq.head {
		if head >= cq.size || cq.distance(cq.head, head) > cq.distance(cq.head, cq.tail) {
			return 0, fmt.Errorf("the host moved the head of completion queue %d from %d to %d", cq.id, cq.head, head)
		}
		cq.head = head
		moved++
		if len(cq.done) > 0 {
			cq.poller.Defer(&cq.flushJob)
		}
	}
	return moved, nil
}

// fetchOne fetches a command or a fused pair, and returns how many commands that is, or needsRoom.
func (cq *completionQueue) fetchOne(t *hostmem.Table, sq *submissionQueue, room int) int {
	if sq.head == sq.tail || sq.deleting {
		return 0
	}
	entry := t.Resolve(sq.address+uint64(sq.head)*nvme.CommandBytes, nvme.CommandBytes, false)
	if entry == nil {
		return 0
	}
	if len(cq.free) == 0 {
		cq.grow()
	}
	r := cq.free[len(cq.free)-1]
	*r.Command.Bytes() = [nvme.CommandBytes]byte(entry) // the only read of the host's entry that is used
	if r.Command.Fuse() != 0 {
		return cq.fetchFused(t, sq, room)
	}
	cq.free = cq.free[:len(cq.free)-1]

	s := r.slot
	s.command, s.sqID, s.sequence = r.Command, sq.id, sq.record.fetched
	commit.Store32(&s.state, slotFetched)
	crash.Point()
	commit.Store64(&sq.record.fetched, s.sequence+1)
	crash.Point()

	sq.head = sq.after(sq.head)
	r.sq = sq
	cq.batch = append(cq.batch, r)
	return 1
}

// grow takes another slot into use. A queue only pays for the depth that its host reaches.
func (cq *completionQueue) grow() {
	r := cq.addRequest(cq.record.slotsUsed)
	r.slot.state = slotFree
	commit.Store32(&cq.record.slotsUsed, cq.record.slotsUsed+1)
	cq.free = append(cq.free, r)
}
