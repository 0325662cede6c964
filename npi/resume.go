package npi

import (
	"cmp"
	"slices"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

// resume restarts adopted queues, if there are any, and then does what the registers ask.
//
// Every unfinished command is submitted before any queue fetches, even if the queues
// are about to be dropped. The block device then knows which old writes may
// still land, and keeps new writes from overtaking them.
func (f *Function) resume() {
	if f.block.registers.running == 0 || f.cqs[0] != nil || f.ending {
		f.reconcile()
		return
	}
	f.changing = true
	f.replayed = uint64(f.block.unfinished())
	for id := range uint16(queueIDs) {
		if f.block.cqs[id].live != 0 {
			f.addCQ(id)
		}
	}
	for id := range uint16(queueIDs) {
		if f.block.sqs[id].live != 0 {
			sq := f.addSQ(id)
			sq.cq.sqs = append(sq.cq.sqs, sq)
		}
	}
	f.onEveryQueue(func(cq *completionQueue, done func()) {
		if cq.id != 0 {
			cq.replay()
		}
		done()
	}, func() {
		f.changing = false
		if !f.mustStop() && !f.ending {
			f.cqs[0].replay() // Last, since it may delete or abort what the others have just taken up.
			f.onEveryQueue((*completionQueue).serve, func() {})
		}
		f.reconcile()
	})
}

// replay takes up the commands that a predecessor left in the queue's slots.
func (cq *completionQueue) replay() {
	if !cq.repairSlots() {
		return
	}
	var unfinished []*request
	for i := range cq.record.slotsUsed {
		r := cq.addRequest(i)
		s := r.slot
		if s.state == slotFree {
			cq.free = append(cq.free, r)
			continue
		}
		r.Command = s.command
		r.sq = cq.sqs[slices.IndexFunc(cq.sqs, func(sq *submissionQueue) bool { return sq.id == s.sqID })]
		if s.state == slotDone {
			cq.done = append(cq.done, r)
		} else {
			unfinished = append(unfinished, r)
		}
	}
	slices.SortFunc(unfinished, func(a, b *request) int { return cmp.Compare(a.slot.sequence, b.slot.sequence) })
	for _, r := range unfinished {
		cq.execute(r, true)
	}
}

// repairSlots finishes or undoes the step that a predecessor died in, and finds the head and tail.
func (cq *completionQueue) repairSlots() (ok bool) {
	defer cq.memory.Contain(hostmem.PanicOnFault())
	t, record := cq.memory.Table(), cq.record
	cq.seekTail()
	cq.head = cq.tail
	bell := cq.bells.value(t, cqDoorbell(cq.id))
	if bell != nil {
		cq.head = bell.Load() % cq.size
	}
	for i := range record.slotsUsed {
		s := &cq.slots[i]
		switch {
		case s.state == slotFetched && s.sequence >= cq.function.block.sqs[s.sqID].fetched:
			commit.Store32(&s.state, slotFree)
		case s.state != slotPosting:
		case s.position < record.posted:
			commit.Store32(&s.state, slotFree)
		case cq.tailWasPosted(t):
			commit.Store64(&record.posted, record.posted+1)
			crash.Point()
			commit.Store32(&s.state, slotFree)
			cq.seekTail()
		default:
			commit.Store32(&s.state, slotDone)
		}
	}
	if bell == nil {
		cq.head = cq.after(cq.tail) // Count it as full, so that any head is a step forwards when the memory returns.
	}
	return true
}

// tailWasPosted reports whether the host was shown a completion at the tail. The queue was
// not full before, so if the head is now just past the tail, the host has read that entry.
func (cq *completionQueue) tailWasPosted(t *hostmem.Table) bool {
	if cq.head == cq.after(cq.tail) {
		return true
	}
	last := t.Word(cq.address+uint64(cq.tail)*nvme.CompletionBytes+completionTagOffset, true)
	return last != nil && last.Load()&phaseBit == cq.phase
}

// serve starts a replayed queue. Its predecessor may have died before an interrupt.
func (cq *completionQueue) serve(done func()) {
	if cq.mode == modeReplaying {
		cq.mode = modeServing
		if cq.head != cq.tail {
			cq.interrupt()
		}
		cq.task.Activate()
		cq.poller.Defer(&cq.flushJob)
	}
	done()
}
