package npi

import (
	"time"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// partnerPatience is how long the first command of a fused pair stays in its queue with nothing behind it. A host
// should ring once for both (NVMe 1.4, Fused Operations).
const partnerPatience = time.Second

// needsRoom says that a pair is next, and that there is room for only one command.
const needsRoom = -1

// fetchFused is fetchOne for a command with a FUSE, which the last free request has just read. It fetches a pair whole
// or not at all, so no command waits in a slot for its partner. It returns how many it fetched, or needsRoom.
func (cq *completionQueue) fetchFused(t *hostmem.Table, sq *submissionQueue, room int) int {
	first := cq.free[len(cq.free)-1]
	if cq.id == 0 || cq.size <= 2 || !sq.queue.OpensPair(&first.Command) { // A queue of two never has room for a pair.
		return cq.fetchRead(sq, 1)
	}
	next := sq.after(sq.head)
	if next == sq.tail {
		if cq.awaitsPartner(sq) {
			return 0
		}
		return cq.fetchRead(sq, 1)
	}
	entry := t.Resolve(sq.address+uint64(next)*nvme.CommandBytes, nvme.CommandBytes, false)
	if entry == nil {
		return 0
	}
	var command nvme.Command
	*command.Bytes() = [nvme.CommandBytes]byte(entry)
	if command.Fuse() != nvme.FlagsFuseSecond {
		return cq.fetchRead(sq, 1)
	}
	if room < 2 {
		return needsRoom
	}
	if len(cq.free) == 1 {
		cq.grow()
		cq.free[0], cq.free[1] = cq.free[1], first
	}
	first.second = cq.free[len(cq.free)-2]
	first.second.Command = command
	return cq.fetchRead(sq, 2)
}

// awaitsPartner reports whether the command at the head has patience left, and has the queue woken when that ends.
func (cq *completionQueue) awaitsPartner(sq *submissionQueue) bool {
	lone, now := &sq.lone, cq.poller.Now()
	if position := sq.record.fetched + 1; lone.position != position {
		lone.position, lone.until = position, now+partnerPatience
	}
	if now >= lone.until {
		return false
	}
	if lone.poller != cq.poller { // The queue may have moved. The old timer can only wake it once more.
		lone.poller, lone.timer = cq.poller, cq.poller.NewTimer(cq.wake)
	}
	lone.timer.Reset(lone.until - now)
	return true
}

// loneCommand is the latest first command that was found with nothing behind it.
type loneCommand struct {
	position uint64 // its sequence number plus one
	until    time.Duration
	timer    *poller.Timer
	poller   *poller.Poller // the timer's
}

// fetchRead records the commands in the last free requests. One store counts them all, so a crash cannot part them.
func (cq *completionQueue) fetchRead(sq *submissionQueue, count int) int {
	for i := range uint64(count) {
		r := cq.free[len(cq.free)-1]
		cq.free = cq.free[:len(cq.free)-1]
		r.sq, r.slot.command, r.slot.sqID, r.slot.sequence = sq, r.Command, sq.id, sq.record.fetched+i
		commit.Store32(&r.slot.state, slotFetched)
		crash.Point()
		sq.head = sq.after(sq.head)
		if i == 0 {
			cq.batch = append(cq.batch, r)
		}
	}
	commit.Store64(&sq.record.fetched, sq.record.fetched+uint64(count))
	crash.Point()
	return count
}

// executePair starts r and the command that was fetched with it.
func (r *request) executePair() {
	second := r.second
	r.second = nil
	second.Replayed, second.running, second.abortStatus, second.extents = false, true, nvme.Success, second.extents[:0]
	r.sq.queue.ExecuteFused(&r.Request, &second.Request)
}
