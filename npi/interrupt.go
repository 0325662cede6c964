package npi

import (
	"sync/atomic"

	"github.com/npid-project/npid/hostmem"
)

func (cq *completionQueue) interrupt() {
	if cq.raise != nil {
		cq.interrupts.Add(1) // Also a barrier: whoever gives the vector a new eventfd will see the completions.
		cq.raise(cq.poller, int(cq.record.vector))
	}
}

// Pending reports whether a completion queue that interrupts with vector has unread entries.
func (f *Function) Pending(vector int) bool {
	for _, cq := range f.cqs {
		if cq != nil && int(cq.record.vector) == vector && f.hasUnread(cq) {
			return true
		}
	}
	return false
}

// INTxAsserted is the level of the interrupt pin. Ask again after each Interrupt and each write.
func (f *Function) INTxAsserted() bool {
	return f.configWord(configCommand)&commandNoINTx == 0 && f.wantsINTx()
}

// wantsINTx is true while a queue has unread entries, unless MSI-X or MSI is on or INTMS masks the pin (NVMe 1.4, 7.5.1.1).
func (f *Function) wantsINTx() bool {
	if f.usesMessages() || f.block.registers.interruptMask&1 != 0 {
		return false
	}
	for _, cq := range f.cqs {
		if cq != nil && f.hasUnread(cq) {
			return true
		}
	}
	return false
}

// hasUnread looks at a queue from the home poller.
//
// If there are unread entries, it asks a host with shadow doorbells to write the register
// when it reads them. Without KVM, QEMU keeps the pin asserted until BAR0 is accessed.
func (f *Function) hasUnread(cq *completionQueue) bool {
	defer f.memory.Contain(hostmem.PanicOnFault())
	t, bells, index := f.memory.Table(), f.doorbells(), cqDoorbell(cq.id)
	bells.shadow = f.shadowOf(cq)
	bell := bells.value(t, index)
	if bell == nil || cq.record.interrupts == 0 {
		return false
	}
	tail, head := uint32(atomic.LoadUint64(&cq.record.posted)%uint64(cq.size)), bell.Load()
	if head == tail {
		return false
	}
	bells.arm(t, index, head)
	if moved := bell.Load(); moved != head {
		bells.arm(t, index, moved)
		cq.wake() // That may have undone the queue's own request for a wake-up.
		head = moved
	}
	return head != tail
}
