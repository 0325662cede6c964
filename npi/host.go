package npi

import (
	"sync/atomic"
	"unsafe"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/poller"
)

// Host is what a link tells a function about the host at its other end. Its
// functions and pages stay in use until the function has settled after Detach, or has ended.
type Host struct {
	// Interrupt signals a vector. It is called on the poller that it is given, and must not block.
	Interrupt func(on *poller.Poller, vector int)
	// StatusChanged, if set, is called on the home poller when CSTS may have changed.
	StatusChanged func()
	// Lost, if set, is called on the home poller, and reports whether the host has given the device up without leaving.
	Lost func() bool
	// Doorbells, if set, is a page of DoorbellBytes that the host writes directly.
	Doorbells []byte
	// EventIndexes, if set, is a page laid out like Doorbells. Before it sleeps,
	// a queue stores there the doorbell value that it last saw. A host that moves
	// a doorbell past that value must have Ring called. Without it, Doorbells is polled.
	EventIndexes []byte
	// AlwaysBusMaster allows DMA whatever the configuration space says.
	AlwaysBusMaster bool
}

// Attach connects a host, and restarts adopted queues. Their unfinished
// commands run again, so the subsystem must have its namespaces by now.
func (f *Function) Attach(host Host) {
	f.host, f.attached = host, true
	f.changeTable(func(t *hostmem.Table) {
		t.Pages = [][]byte{host.Doorbells, host.EventIndexes}
		t.Blocked = !f.isBusMaster()
	})
	f.resume()
}

// Detach resets the function, and forgets the host and its memory.
func (f *Function) Detach() {
	f.host, f.attached = Host{}, false
	f.controller.HostLeft()
	f.Reset()
	f.WhenSettled(f.removeAllRanges) // Adopted commands need the memory until then.
}

// LinkState is LinkStateBytes of the state block, aligned to a page, for the
// link's own use. It is zero unless it was adopted. Any goroutine may call it.
func (f *Function) LinkState() []byte { return f.block.link }

// Ring wakes the queue behind a doorbell: 2*id for a submission queue, and one
// more for a completion queue. Any goroutine may call it.
func (f *Function) Ring(doorbell int) {
	if doorbell >= 0 && doorbell < doorbellCount {
		if cq := f.bellOwners[doorbell].Load(); cq != nil {
			cq.wake()
		}
	}
}

// Doorbells alternate, 4 bytes apart since CAP.DSTRD is zero (NVMe 1.4, 3.1).
func sqDoorbell(id uint16) int { return 2 * int(id) }
func cqDoorbell(id uint16) int { return 2*int(id) + 1 }

// doorbells says where a queue's doorbells are. Reaching them may fault.
type doorbells struct {
	trapped *[doorbellCount]paddedDoorbell
	page    []byte
	events  []byte
	shadow  shadowPages
}

func (f *Function) doorbells() doorbells {
	return doorbells{trapped: f.block.doorbells, page: f.host.Doorbells, events: f.host.EventIndexes}
}

// polled reports whether a doorbell write wakes nobody, so that the page must be polled.
func (d *doorbells) polled() bool { return d.page != nil && d.events == nil }

// register returns a doorbell of BAR0.
func (d *doorbells) register(index int) *atomic.Uint32 {
	if d.page != nil {
		return wordAt(d.page[4*index:])
	}
	return &d.trapped[index].Uint32
}

// value returns the shadow doorbell if there is one, and otherwise the register. It is nil while that is not mapped.
func (d *doorbells) value(t *hostmem.Table, index int) *atomic.Uint32 {
	if d.shadow.inUse() {
		return t.Word(d.shadow.values()+uint64(4*index), false)
	}
	return d.register(index)
}

// arm asks the host to ring when it moves a doorbell on from seen (NVMe 1.4, 5.7).
func (d *doorbells) arm(t *hostmem.Table, index int, seen uint32) {
	if d.shadow.inUse() {
		storeIfMapped(t.Word(d.shadow.eventIndexes+uint64(4*index), true), seen)
		seen = d.register(index).Load()
	}
	if d.events != nil {
		wordAt(d.events[4*index:]).Store(seen)
	}
}

// set writes both the register and its shadow, so that no old value is left in either.
func (d *doorbells) set(t *hostmem.Table, index int, value uint32) {
	if d.shadow.inUse() {
		storeIfMapped(t.Word(d.shadow.values()+uint64(4*index), true), value)
	}
	d.register(index).Store(value)
	d.arm(t, index, value)
}

func storeIfMapped(word *atomic.Uint32, value uint32) {
	if word != nil {
		word.Store(value)
	}
}

func wordAt(b []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer((*[4]byte)(b))) }
