package npi

import (
	"slices"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

// Bits of CDW11 when a queue is created (NVMe 1.4, 5.3 and 5.4).
const (
	createContiguous = 1 << 0
	createInterrupts = 1 << 1
)

const abortDeclined = 1 // the result of an Abort that aborted nothing (NVMe 1.4, 5.1)

// transportCommand starts an admin command that this package handles instead of nvmf.
// If it returns success, it calls finish, now or later. Such commands run one at a time.
type transportCommand func(f *Function, r *request) nvme.Status

func transportCommandOf(opcode uint8) transportCommand {
	switch opcode {
	case nvme.AdminCreateCQ:
		return (*Function).createCQ
	case nvme.AdminCreateSQ:
		return (*Function).createSQ
	case nvme.AdminDeleteCQ:
		return (*Function).deleteCQ
	case nvme.AdminDeleteSQ:
		return (*Function).deleteSQ
	case nvme.AdminAbort:
		return (*Function).abort
	case nvme.AdminDoorbellBufferConfig:
		return (*Function).configureShadow
	case nvme.OpFabrics:
		return (*Function).getProperty
	}
	return nil
}

func (f *Function) admin(r *request) {
	start := transportCommandOf(r.Command.Opcode)
	if start == nil {
		f.controller.Admin(&r.Request)
		return
	}
	r.cq.adminBusy = true
	r.Result, r.Status = 0, nvme.Success
	status := nvme.InvalidField
	if r.Command.Flags&(nvme.FlagsFuseMask|nvme.FlagsPSDTMask) == 0 { // neither fused nor with an SGL (NVMe 1.4, 4.2)
		status = start(f, r)
	}
	if status != nvme.Success {
		r.Status = f.controller.LogError(0, &r.Command, status|nvme.DoNotRetry)
		r.finish()
	}
}

func (r *request) finish() {
	r.cq.adminBusy = false
	r.Complete(nil)
}

// generation identifies this admin command among all since the controller was enabled. It is never zero.
func (r *request) generation() uint64 { return r.slot.sequence + 1 }

func (r *request) queueID() uint16 { return uint16(r.Command.CDW10) }

// wasDone finishes a replayed command if a predecessor left the queue as the command asks.
func (r *request) wasDone(q *queueRecord, live uint32) bool {
	if !r.Replayed || q.changedBy != r.generation() || q.live != live {
		return false
	}
	r.finish()
	return true
}

func (f *Function) isIOQueueID(id uint16) bool { return id != 0 && int(id) <= f.config.MaxQueues }

// checkRing checks what both kinds of Create have in common, and returns the record that they ask for.
// A queue has at least two entries (NVMe 1.4, 4.1.3), and is contiguous and page-aligned (NVMe 1.4, 5.3 and 5.4).
func (f *Function) checkRing(r *request, entryBytes int, write bool) (queueRecord, nvme.Status) {
	q := queueRecord{size: r.Command.CDW10>>16 + 1, address: r.Command.PRP1, changedBy: r.generation()}
	switch {
	case q.size < 2 || q.size > MaxQueueEntries, f.block.registers.cc&nvme.CCEntrySizesMask != nvme.CCEntrySizes:
		return q, nvme.InvalidQueueSize
	case r.Command.CDW11&createContiguous == 0:
		return q, nvme.InvalidField
	case q.address%nvme.PageBytes != 0:
		return q, nvme.InvalidPRPOffset
	case !f.isMapped(q.address, int(q.size)*entryBytes, write):
		return q, nvme.InvalidField
	}
	return q, nvme.Success
}

func (f *Function) isMapped(address uint64, length int, write bool) bool {
	return f.checkMapped(f.memory.Table(), accel.Extent{Address: address, Length: length}, write)
}

// createCQ is Create I/O Completion Queue (NVMe 1.4, 5.3).
func (f *Function) createCQ(r *request) nvme.Status {
	id, vector := r.queueID(), r.Command.CDW11>>16
	switch {
	case !f.isIOQueueID(id):
		return nvme.InvalidQueueID
	case r.wasDone(&f.block.cqs[id].queueRecord, 1):
		return nvme.Success
	case f.cqs[id] != nil:
		return nvme.InvalidQueueID
	}
	q, status := f.checkRing(r, nvme.CompletionBytes, true)
	if status != nvme.Success {
		return status
	}
	interrupts := r.Command.CDW11&createInterrupts != 0
	if !interrupts {
		vector = 0
	} else if int(vector) > f.config.MaxQueues {
		return nvme.InvalidInterruptVector
	}
	f.recordCQ(id, q, vector, interrupts)
	f.onQueue(f.addCQ(id), (*completionQueue).serve, r.finish)
	return nvme.Success
}

func (f *Function) recordCQ(id uint16, q queueRecord, vector uint32, interrupts bool) {
	record := &f.block.cqs[id]
	record.queueRecord, record.shadow = q, f.block.registers.shadow.of(id)
	record.posted, record.slotsUsed, record.vector, record.interrupts = 0, 0, vector, 0
	if interrupts {
		record.interrupts = 1
	}
	f.zeroDoorbell(id, cqDoorbell(id))
	crash.Point()
	commit.Store32(&record.live, 1)
	crash.Point()
}

// createSQ is Create I/O Submission Queue (NVMe 1.4, 5.4).
func (f *Function) createSQ(r *request) nvme.Status {
	id, cqID := r.queueID(), uint16(r.Command.CDW11>>16)
	switch {
	case !f.isIOQueueID(id):
		return nvme.InvalidQueueID
	case r.wasDone(&f.block.sqs[id].queueRecord, 1):
		return nvme.Success
	case f.sqs[id] != nil:
		return nvme.InvalidQueueID
	case !f.isIOQueueID(cqID):
		return nvme.InvalidQueueID
	case f.cqs[cqID] == nil:
		return nvme.InvalidCQ
	}
	q, status := f.checkRing(r, nvme.CommandBytes, false)
	if status != nvme.Success {
		return status
	}
	f.checkFormerShadow(id)
	f.recordSQ(id, q, cqID)
	sq := f.addSQ(id)
	f.onQueue(sq.cq, func(cq *completionQueue, done func()) {
		sq.queue.MoveTo(cq.poller) // Its completion queue may have moved meanwhile.
		cq.sqs = append(cq.sqs, sq)
		cq.task.Activate()
		done()
	}, r.finish)
	return nvme.Success
}

func (f *Function) recordSQ(id uint16, q queueRecord, cqID uint16) {
	record := &f.block.sqs[id]
	*record = sqRecord{queueRecord: q, cqID: uint32(cqID)}
	f.zeroDoorbell(id, sqDoorbell(id))
	crash.Point()
	commit.Store32(&record.live, 1)
	crash.Point()
}

func (f *Function) zeroDoorbell(id uint16, index int) {
	defer f.memory.Contain(hostmem.PanicOnFault())
	bells := f.doorbells()
	bells.shadow = f.block.registers.shadow.of(id)
	bells.set(f.memory.Table(), index, 0)
}

// deleteSQ aborts the queue's commands before it completes (NVMe 1.4, 5.6).
func (f *Function) deleteSQ(r *request) nvme.Status {
	id := r.queueID()
	switch {
	case !f.isIOQueueID(id):
		return nvme.InvalidQueueID
	case r.wasDone(&f.block.sqs[id].queueRecord, 0):
		return nvme.Success
	case f.sqs[id] == nil:
		return nvme.InvalidQueueID
	}
	sq := f.sqs[id]
	f.onQueue(sq.cq, func(cq *completionQueue, done func()) { cq.removeSQ(sq, done) }, func() {
		if r.recordDeletion(&sq.record.queueRecord) {
			f.forgetSQ(id)
		}
		r.finish()
	})
	return nvme.Success
}

// deleteCQ refuses a queue that still has a submission queue (NVMe 1.4, 5.5).
func (f *Function) deleteCQ(r *request) nvme.Status {
	id := r.queueID()
	switch {
	case !f.isIOQueueID(id):
		return nvme.InvalidQueueID
	case r.wasDone(&f.block.cqs[id].queueRecord, 0):
		return nvme.Success
	case f.cqs[id] == nil:
		return nvme.InvalidQueueID
	}
	cq := f.cqs[id]
	if slices.ContainsFunc(f.sqs[:], func(sq *submissionQueue) bool { return sq != nil && sq.cq == cq }) {
		return nvme.InvalidQueueDeletion
	}
	f.onQueue(cq, (*completionQueue).stop, func() {
		if r.recordDeletion(&cq.record.queueRecord) {
			f.forgetCQ(id)
		}
		r.finish()
	})
	return nvme.Success
}

// recordDeletion marks the queue as deleted. If the controller has stopped meanwhile,
// it returns false, and a reset or a successor deletes the queue.
func (r *request) recordDeletion(q *queueRecord) bool {
	if r.cq.mode == modeStopped {
		return false
	}
	q.changedBy = r.generation()
	crash.Point()
	commit.Store32(&q.live, 0)
	crash.Point()
	return true
}

// abort cancels a command that has been fetched, and reports whether the command ended as aborted (NVMe 1.4, 5.1).
func (f *Function) abort(r *request) nvme.Status {
	id, cid := r.queueID(), uint16(r.Command.CDW10>>16)
	r.Result = abortDeclined
	if id >= queueIDs || f.sqs[id] == nil {
		r.finish()
		return nvme.Success
	}
	sq, aborted := f.sqs[id], false
	f.onQueue(sq.cq, func(cq *completionQueue, done func()) {
		at := slices.IndexFunc(cq.requests, func(v *request) bool {
			return v != r && v.running && v.sq == sq && v.Command.CID == cid
		})
		if at < 0 {
			done()
			return
		}
		victim := cq.requests[at]
		cq.revoke(nvme.Success, func(v *request) bool { return v == victim })
		cq.when(func() bool { return cq.mode != modeReplaying && !victim.running }, func() {
			aborted = victim.Status.Code() == nvme.AbortRequested
			done()
		})
	}, func() {
		if aborted {
			r.Result = 0
		}
		r.finish()
	})
	return nvme.Success
}

// configureShadow is Doorbell Buffer Config, which takes two aligned pages (NVMe 1.4, 5.7).
func (f *Function) configureShadow(r *request) nvme.Status {
	if f.config.NoShadowDoorbells {
		return nvme.InvalidOpcode
	}
	values, eventIndexes := r.Command.PRP1, r.Command.PRP2
	if (values|eventIndexes)%nvme.PageBytes != 0 || values == eventIndexes ||
		!f.isMapped(values, nvme.PageBytes, false) || !f.isMapped(values, nvme.PageBytes, true) ||
		!f.isMapped(eventIndexes, nvme.PageBytes, true) {
		return nvme.InvalidField
	}
	shadow := shadowPages{eventIndexes: eventIndexes, tagged: values + 1}
	f.block.registers.shadow.set(shadow)
	f.onEveryQueue(func(cq *completionQueue, done func()) {
		if cq.id != 0 {
			cq.useShadow(shadow)
		}
		done()
	}, r.finish)
	return nvme.Success
}

// useShadow moves the queue's doorbells, with their present values.
func (cq *completionQueue) useShadow(shadow shadowPages) {
	defer cq.memory.Contain(hostmem.PanicOnFault())
	t := cq.memory.Table()
	carry := func(index int) {
		if bell := cq.bells.value(t, index); bell != nil && cq.bells.shadow.tagged != shadow.tagged {
			storeIfMapped(t.Word(shadow.values()+uint64(4*index), true), bell.Load())
		}
	}
	carry(cqDoorbell(cq.id))
	for _, sq := range cq.sqs {
		carry(sqDoorbell(sq.id))
	}
	crash.Point()
	cq.record.shadow.set(shadow)
	cq.bells.shadow = shadow
	cq.task.Activate() // It asks for a wake-up in the new place when it parks.
}
