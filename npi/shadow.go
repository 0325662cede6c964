package npi

import (
	"sync/atomic"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/npi/internal/crash"
)

// A reset ends shadow doorbells (NVMe 1.4, 5.7). Linux before 6.8 goes on using them: it zeroes
// both pages and restarts I/O, and may wait for that I/O before it configures them again.
// Meanwhile it writes a doorbell register only for a queue's first commands.
//
// The pages may instead belong to another driver by now, so a queue returns to them only if
// the admin queue is where it was, the shadow doorbell was zero when the queue was
// created, and it has followed the register at the first write.

// retireShadow ends shadow doorbells when the controller is enabled with an admin submission queue at address.
func (b *block) retireShadow(address uint64) {
	r := b.registers
	if b.sqs[0].address != address {
		r.formerShadow.set(shadowPages{})
	} else if r.shadow.inUse() {
		r.formerShadow.set(r.shadow)
	}
	r.shadow.set(shadowPages{})
}

// checkFormerShadow forgets the former pages unless the host has cleared them for a new submission queue.
func (f *Function) checkFormerShadow(id uint16) {
	defer f.memory.Contain(hostmem.PanicOnFault())
	former := &f.block.registers.formerShadow
	if former.inUse() {
		if bell := former.doorbell(f.memory.Table(), sqDoorbell(id)); bell == nil || bell.Load() != 0 {
			former.set(shadowPages{})
		}
	}
}

// resumeShadow returns to the former pages if the host wrote sq's first tail, or a later one, there too.
func (cq *completionQueue) resumeShadow(t *hostmem.Table, sq *submissionQueue) {
	former := sq.formerShadow
	sq.formerShadow = shadowPages{}
	bell := former.doorbell(t, sqDoorbell(sq.id))
	if bell == nil || cq.bells.shadow.inUse() {
		return
	}
	if tail := bell.Load(); tail >= sq.tail && tail < sq.size {
		crash.Point()
		cq.record.shadow.set(former)
		cq.bells.shadow = former
	}
}

func (s shadowPages) doorbell(t *hostmem.Table, index int) *atomic.Uint32 {
	return t.Word(s.values()+uint64(4*index), false)
}

// shadowOf returns the pages that a queue uses or is about to, for the home poller.
func (f *Function) shadowOf(cq *completionQueue) shadowPages {
	shadow := f.block.registers.shadow.of(cq.id)
	if !shadow.inUse() && atomic.LoadUint64(&cq.record.shadow.tagged) != 0 {
		return cq.record.shadow // It has resumed them, and only an admin command changes them again.
	}
	return shadow
}
