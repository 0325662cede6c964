package host

import (
	"sync/atomic"
	"unsafe"

	"github.com/npid-project/npid/nvme"
)

// doorbell is one queue's tail or head doorbell.
type doorbell struct {
	transport transport
	index     uint32
	value     uint32
	cell      *uint32 // its place in a mapped page or the shadow buffer
	event     *uint32 // the value past which the device wants to be notified
	traps     uint64
}

func (c *Controller) newDoorbell(index uint32) doorbell {
	d := doorbell{transport: c.transport, index: index}
	cells, events := c.offer.doorbells, c.offer.eventIndexes
	// Like Linux, keep the admin queue out of the shadow buffer.
	if c.shadowed && index >= 2 {
		cells, events = view[uint32](c.shadow.Bytes[:nvme.PageBytes]), view[uint32](c.shadow.Bytes[nvme.PageBytes:])
	}
	if int(index) < len(cells) {
		d.cell = &cells[index]
		atomic.StoreUint32(d.cell, 0)
	}
	if int(index) < len(events) {
		d.event = &events[index]
		atomic.StoreUint32(d.event, 0)
	}
	return d
}

func (d *doorbell) ring(value uint32) {
	old := d.value
	if value == old {
		return
	}
	d.value = value
	if d.cell != nil {
		atomic.StoreUint32(d.cell, value)
		if d.event == nil || !passed(atomic.LoadUint32(d.event), old, value) {
			return
		}
	}
	d.traps++
	d.transport.notify(d.index, value)
}

// force writes any value, and notifies the device if it can be notified.
func (d *doorbell) force(value uint32) {
	if d.cell != nil {
		atomic.StoreUint32(d.cell, value)
	}
	if d.cell == nil || d.event != nil {
		d.transport.notify(d.index, value)
	}
}

// passed reports whether a doorbell that moved from old to now went past the event index.
func passed(event, old, now uint32) bool { return uint16(now-event-1) < uint16(now-old) }

// SubmissionRing is a submission queue's memory and doorbell. It does not check for room.
type SubmissionRing struct {
	ID     uint16
	Memory Buffer

	entries  []nvme.Command
	tail     uint32
	doorbell doorbell
}

// NewSubmissionRing lays a ring over memory. The controller knows nothing of it until it gets CreateCommand.
func (c *Controller) NewSubmissionRing(id uint16, memory Buffer) *SubmissionRing {
	return &SubmissionRing{ID: id, Memory: memory, entries: view[nvme.Command](memory.Bytes), doorbell: c.newDoorbell(2 * uint32(id))}
}

// Bits of CDW11 in the commands that create queues.
const (
	queueContiguous = 1 << 0
	queueInterrupts = 1 << 1
)

// CreateCommand is the admin command that creates the queue.
func (r *SubmissionRing) CreateCommand(cqID uint16) nvme.Command {
	return nvme.Command{
		Opcode: nvme.AdminCreateSQ, PRP1: r.Memory.Address,
		CDW10: uint32(len(r.entries)-1)<<16 | uint32(r.ID), CDW11: uint32(cqID)<<16 | queueContiguous,
	}
}

// Push copies a command to the tail, and returns the entry. The controller sees it after Ring.
func (r *SubmissionRing) Push(command *nvme.Command) *nvme.Command {
	entry := &r.entries[r.tail]
	*entry = *command
	if r.tail++; int(r.tail) == len(r.entries) {
		r.tail = 0
	}
	return entry
}

// Ring writes the tail doorbell, if the tail has moved.
func (r *SubmissionRing) Ring() { r.doorbell.ring(r.tail) }

// ForceDoorbell writes any value to the tail doorbell.
func (r *SubmissionRing) ForceDoorbell(value uint32) { r.doorbell.force(value) }

// CompletionRing is a completion queue's memory, doorbell and interrupt. Its vector is its ID.
type CompletionRing struct {
	ID     uint16
	Memory Buffer

	controller *Controller
	entries    []nvme.Completion
	head       uint32
	phase      uint32
	doorbell   doorbell
	interrupts bool
	virtio     *virtqueue // if set, the ring is only for Ready, Wait and EventFD
}

// NewCompletionRing clears memory and lays a ring over it. The ring is polled until RouteInterrupt.
func (c *Controller) NewCompletionRing(id uint16, memory Buffer) *CompletionRing {
	clear(memory.Bytes)
	return &CompletionRing{
		ID: id, Memory: memory, controller: c, phase: 1,
		entries: view[nvme.Completion](memory.Bytes), doorbell: c.newDoorbell(2*uint32(id) + 1),
	}
}

// CreateCommand is the admin command that creates the queue.
func (r *CompletionRing) CreateCommand() nvme.Command {
	command := nvme.Command{
		Opcode: nvme.AdminCreateCQ, PRP1: r.Memory.Address,
		CDW10: uint32(len(r.entries)-1)<<16 | uint32(r.ID), CDW11: queueContiguous,
	}
	if r.interrupts {
		command.CDW11 |= uint32(r.ID)<<16 | queueInterrupts
	}
	return command
}

// Ready reports whether there is an entry to pop.
func (r *CompletionRing) Ready() bool {
	if r.virtio != nil {
		return r.virtio.ring.Ready()
	}
	lastDword := (*uint32)(unsafe.Pointer(&r.entries[r.head].CID))
	return atomic.LoadUint32(lastDword)>>16&1 == r.phase
}

// Pop takes the next entry, if there is one. The controller may reuse its place after Ring.
func (r *CompletionRing) Pop() (nvme.Completion, bool) {
	if !r.Ready() {
		return nvme.Completion{}, false
	}
	entry := r.entries[r.head]
	if r.head++; int(r.head) == len(r.entries) {
		r.head, r.phase = 0, r.phase^1
	}
	return entry, true
}

// Ring writes the head doorbell, if the head has moved.
func (r *CompletionRing) Ring() { r.doorbell.ring(r.head) }

// ForceDoorbell writes any value to the head doorbell.
func (r *CompletionRing) ForceDoorbell(value uint32) { r.doorbell.force(value) }
