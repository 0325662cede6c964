package host

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/npid-project/npid/internal/host/virtio"
	"github.com/npid-project/npid/nvme"
)

// virtioRequest is a slot's memory. Its chain is indirect, as Linux's are.
type virtioRequest struct {
	chain  [3]virtio.Descriptor
	kind   uint32
	_      uint32
	sector uint64
	span   struct { // of a discard or a write of zeroes
		sector         uint64
		sectors, flags uint32
	}
	status byte
	// thenFlush stands for Force Unit Access, which virtio lacks.
	thenFlush bool
	_         [46]byte
}

const (
	virtioUnsupported = 2
	noStatus          = 0xff
	noSuchType        = 0xffff
)

// virtqueue runs a Queue's commands as virtio-blk requests. A command's slot is its head.
type virtqueue struct {
	ring         *virtio.Ring
	requests     []virtioRequest
	address      uint64 // of requests
	blockSectors uint64
}

// newVirtqueue runs under the controller's lock.
func (c *Controller) newVirtqueue(id uint16, depth int) (*Queue, error) {
	tr := c.virtio
	ns, err := tr.namespace(1)
	if err != nil {
		return nil, err
	}
	size := max(1<<bits.Len(uint(depth-1)), 4)
	requestsAt, requestsBytes := roundUp(virtio.RingBytes(size), nvme.PageBytes), depth*int(unsafe.Sizeof(virtioRequest{}))
	memory, err := c.Alloc(requestsAt + requestsBytes)
	if err != nil {
		return nil, err
	}
	ring, err := virtio.NewRing(int(id-1), size, memory.Address, memory.Bytes, tr.conn.Features)
	if err != nil {
		c.Free(memory)
		return nil, err
	}
	ring.Polled = c.options.Poll
	requests := memory.Slice(requestsAt, requestsBytes)
	v := &virtqueue{ring, view[virtioRequest](requests.Bytes), requests.Address, uint64(ns.BlockBytes / virtio.SectorBytes)}
	q := &Queue{
		CQ:         &CompletionRing{ID: id, controller: c, interrupts: !c.options.Poll, virtio: v},
		controller: c, virtio: v, memory: memory, slots: make([]slot, depth), free: make([]uint16, depth),
	}
	for i := range q.free {
		q.free[i] = uint16(depth - 1 - i)
	}
	c.queues[id] = q
	tr.rings[id].Store(ring)
	if err := tr.conn.Start(ring, 0); err != nil {
		return nil, fmt.Errorf("create queue %d: %w", id, err)
	}
	return q, nil
}

func (q *Queue) closeVirtqueue() error {
	c, id := q.controller, q.CQ.ID
	if _, err := c.virtio.conn.Stop(q.virtio.ring); err != nil {
		return fmt.Errorf("delete queue %d: %w", id, err)
	}
	c.virtio.rings[id].Store(nil)
	q.virtio.ring.Close()
	delete(c.queues, id)
	c.Free(q.memory)
	return nil
}

// submit leaves it to the device to refuse a command that virtio lacks.
func (v *virtqueue) submit(slot uint16, command *nvme.Command, data Buffer) {
	r := &v.requests[slot]
	buffer := virtio.Descriptor{Address: data.Address, Length: uint32(len(data.Bytes))}
	span := virtio.Descriptor{Address: v.addressOf(slot) + uint64(unsafe.Offsetof(r.span)), Length: uint32(unsafe.Sizeof(r.span))}
	r.sector, r.thenFlush = 0, false
	switch {
	case command.Opcode == nvme.OpRead:
		r.kind, r.sector, buffer.Flags = virtio.TypeRead, command.LBA()*v.blockSectors, virtio.FlagWrite
	case command.Opcode == nvme.OpWrite:
		r.kind, r.sector, r.thenFlush = virtio.TypeWrite, command.LBA()*v.blockSectors, command.CDW12&nvme.ForceUnitAccess != 0
	case command.Opcode == nvme.OpFlush:
		r.kind = virtio.TypeFlush
	case command.Opcode == nvme.OpWriteZeroes:
		r.kind, buffer, r.thenFlush = virtio.TypeZeroes, span, command.CDW12&nvme.ForceUnitAccess != 0
		r.span.sector, r.span.sectors = command.LBA()*v.blockSectors, command.Blocks()*uint32(v.blockSectors)
	case command.Opcode == nvme.OpDatasetManagement && command.CDW10 == 0 && command.CDW11&nvme.DSMDeallocate != 0 && len(data.Bytes) >= 16:
		r.kind, buffer = virtio.TypeDiscard, span
		r.span.sector = binary.LittleEndian.Uint64(data.Bytes[8:]) * v.blockSectors
		// It is only advice, so a long one may be cut to the gibibyte that devices take.
		r.span.sectors = uint32(min(uint64(binary.LittleEndian.Uint32(data.Bytes[4:]))*v.blockSectors, 1<<30/virtio.SectorBytes))
	default:
		r.kind = noSuchType
	}
	v.offer(slot, buffer)
}

func (v *virtqueue) addressOf(slot uint16) uint64 {
	return v.address + uint64(slot)*uint64(unsafe.Sizeof(virtioRequest{}))
}

func (v *virtqueue) offer(slot uint16, buffer virtio.Descriptor) {
	r, address := &v.requests[slot], v.addressOf(slot)
	chain := append(r.chain[:0], virtio.Descriptor{Address: address + uint64(unsafe.Offsetof(r.kind)), Length: 16, Flags: virtio.FlagNext, Next: 1})
	if buffer.Length > 0 {
		buffer.Flags, buffer.Next = buffer.Flags|virtio.FlagNext, 2
		chain = append(chain, buffer)
	}
	chain = append(chain, virtio.Descriptor{Address: address + uint64(unsafe.Offsetof(r.status)), Length: 1, Flags: virtio.FlagWrite})
	r.status = noStatus
	v.ring.Descriptors[slot] = virtio.Descriptor{Address: address, Length: uint32(16 * len(chain)), Flags: virtio.FlagIndirect}
	v.ring.Offer(slot)
}

func (q *Queue) pollVirtqueue(done func(tag int, completion nvme.Completion)) (n int, err error) {
	v, flushes := q.virtio, false
	for q.err == nil {
		head, _, ok := v.ring.Pop()
		if !ok {
			break
		}
		if int(head) >= len(q.slots) || !q.slots[head].busy || v.requests[head].status == noStatus {
			q.err = fmt.Errorf("queue %d: %w: request %d was completed twice, never submitted or given no status", q.CQ.ID, ErrBadCompletion, head)
			break
		}
		r, status := &v.requests[head], nvme.InternalError|nvme.DoNotRetry
		switch {
		case r.status == 0 && r.thenFlush:
			r.kind, r.sector, r.thenFlush, flushes = virtio.TypeFlush, 0, false, true
			v.offer(uint16(head), virtio.Descriptor{})
			continue
		case r.status == 0:
			status = nvme.Success
		case r.status == virtioUnsupported:
			status = nvme.InvalidOpcode | nvme.DoNotRetry
		}
		q.slots[head].busy = false
		q.free = append(q.free, uint16(head))
		n++
		done(q.slots[head].tag, nvme.Completion{CID: uint16(head), StatusPhase: uint16(status) << 1})
	}
	if flushes {
		v.ring.Kick()
	}
	return n, q.err
}
