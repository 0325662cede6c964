package npi

import (
	"encoding/binary"
	"unsafe"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

// The last dword of a completion holds the command's id, the phase and the status (NVMe 1.4, 4.6).
const (
	completionTagOffset = 12
	phaseBit            = 1 << 16
	statusShift         = 17
)

// seekTail works the tail and the phase out from the record. The phase is 1 on the first pass, and flips on each (NVMe 1.4, 4.6).
func (cq *completionQueue) seekTail() {
	laps, tail := cq.record.posted/uint64(cq.size), cq.record.posted%uint64(cq.size)
	cq.tail, cq.phase = uint32(tail), uint32(1-laps%2)*phaseBit
}

// flush posts the turn's completions, with one interrupt.
func (cq *completionQueue) flush() {
	if len(cq.done) > 0 && (cq.mode == modeServing || cq.mode == modeDraining) {
		// Slots come free, and the host is likely to submit more as soon as it sees the first completion.
		cq.task.Activate()
		cq.unpark()
		if posted := cq.postDone(); posted > 0 {
			cq.countWork(cq.done[:posted])
			cq.done = append(cq.done[:0], cq.done[posted:]...)
			cq.interrupt()
		}
	}
	if len(cq.waiters) > 0 {
		cq.poller.FlushSignals() // Whoever waits may close the eventfd.
		cq.runWaiters()
	}
}

// parkUnlessPosting keeps a queue awake whose completions wait only for the end of this turn. park would take
// them to be waiting for room, and ask the host to ring as it reads them.
func (cq *completionQueue) parkUnlessPosting() bool {
	posting := len(cq.done) > 0 && cq.flushJob.IsDeferred()
	return !posting && cq.park()
}

// postDone stops early if the queue is not mapped.
func (cq *completionQueue) postDone() (posted int) {
	defer cq.memory.Contain(hostmem.PanicOnFault())
	t := cq.memory.Table()
	for _, r := range cq.done {
		entry := t.Resolve(cq.address+uint64(cq.tail)*nvme.CompletionBytes, nvme.CompletionBytes, true)
		if entry == nil || cq.after(cq.tail) == cq.head { // It is full only if the head went back during a restart.
			break
		}
		cq.post(r, (*[nvme.CompletionBytes]byte)(entry))
		posted++
	}
	return posted
}

func (cq *completionQueue) post(r *request, entry *[nvme.CompletionBytes]byte) {
	s := r.slot
	s.position = cq.record.posted
	commit.Store32(&s.state, slotPosting)
	crash.Point()

	binary.LittleEndian.PutUint64(entry[:], s.result)
	binary.LittleEndian.PutUint32(entry[8:], uint32(r.sq.id)<<16|r.sq.head)
	commit.Store32((*uint32)(unsafe.Pointer(&entry[completionTagOffset])), uint32(s.status)<<statusShift|cq.phase|uint32(s.command.CID))
	crash.Point()

	commit.Store64(&cq.record.posted, s.position+1)
	crash.Point()
	if cq.tail = cq.after(cq.tail); cq.tail == 0 {
		cq.phase ^= phaseBit
	}
	cq.retire(r)
}

func (cq *completionQueue) retire(r *request) {
	commit.Store32(&r.slot.state, slotFree)
	crash.Point()
	cq.free = append(cq.free, r)
}
