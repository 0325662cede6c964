package host

import (
	"context"
	"errors"
	"fmt"
	"math/bits"

	"github.com/npid-project/npid/nvme"
)

const (
	// prpListEntries is the room that each command has for its PRP list.
	prpListEntries = 64
	// maxTransferBytes fits that list at any offset in the first page.
	maxTransferBytes = prpListEntries * nvme.PageBytes
	// maxDepth leaves four bits of a command identifier for its generation.
	maxDepth = 1 << 12
)

// slot is the place of one outstanding command.
type slot struct {
	tag  int
	cid  uint16 // the slot's index, under a count of its uses
	busy bool
}

// Queue is a submission queue with its own completion queue. It belongs to one goroutine.
type Queue struct {
	SQ *SubmissionRing
	CQ *CompletionRing

	controller *Controller
	virtio     *virtqueue // nil for NVMe; with it there is no SQ, and CQ only waits
	memory     Buffer
	lists      Buffer
	slots      []slot
	free       []uint16
	cidStep    uint16
	err        error
}

func (c *Controller) allocQueue(ctx context.Context, id uint16, depth int) (*Queue, error) {
	sqBytes, cqBytes := (depth+1)*nvme.CommandBytes, (depth+1)*nvme.CompletionBytes
	cqAt := roundUp(sqBytes, nvme.PageBytes)
	listsAt, listsBytes := cqAt+roundUp(cqBytes, nvme.PageBytes), depth*prpListEntries*8
	memory, err := c.Alloc(listsAt + listsBytes)
	if err != nil {
		return nil, err
	}
	q := &Queue{
		SQ: c.NewSubmissionRing(id, memory.Slice(0, sqBytes)), CQ: c.NewCompletionRing(id, memory.Slice(cqAt, cqBytes)),
		controller: c, memory: memory, lists: memory.Slice(listsAt, listsBytes),
		slots: make([]slot, depth), free: make([]uint16, depth), cidStep: 1 << bits.Len(uint(depth-1)),
	}
	for i := range q.slots {
		q.slots[i].cid, q.free[depth-1-i] = uint16(i), uint16(i)
	}
	if err := q.CQ.RouteInterrupt(ctx); err != nil {
		c.Free(memory)
		return nil, err
	}
	return q, nil
}

// NewQueue creates an I/O queue, with the lowest free ID, that holds depth commands.
func (c *Controller) NewQueue(ctx context.Context, depth int) (*Queue, error) {
	if depth < 1 || depth > c.MaxDepth() {
		return nil, fmt.Errorf("queue depth must be from 1 to %d, not %d", c.MaxDepth(), depth)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	id := uint16(1)
	for c.queues[id] != nil {
		id++
	}
	if int(id) > c.maxQueues {
		return nil, fmt.Errorf("the controller allows only %d I/O queues", c.maxQueues)
	}
	if c.virtio != nil {
		return c.newVirtqueue(id, depth)
	}
	q, err := c.allocQueue(ctx, id, depth)
	if err != nil {
		return nil, err
	}
	// After a failure the controller may know of the memory, so the queue stays listed until a reset.
	c.queues[id] = q
	for _, create := range []nvme.Command{q.CQ.CreateCommand(), q.SQ.CreateCommand(id)} {
		if _, err := c.Admin(ctx, create, nil); err != nil {
			return nil, fmt.Errorf("create queue %d: %w", id, err)
		}
	}
	return q, nil
}

// Close deletes the queue. Once it succeeds, the controller has let go of the buffers of outstanding commands.
func (q *Queue) Close(ctx context.Context) error {
	c, id := q.controller, q.CQ.ID
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queues[id] != q {
		return nil // A reset has taken it.
	}
	if q.virtio != nil {
		return q.closeVirtqueue()
	}
	for _, opcode := range []uint8{nvme.AdminDeleteSQ, nvme.AdminDeleteCQ} {
		if _, err := c.Admin(ctx, nvme.Command{Opcode: opcode, CDW10: uint32(id)}, nil); err != nil {
			return fmt.Errorf("delete queue %d: %w", id, err)
		}
	}
	delete(c.queues, id)
	c.Free(q.memory)
	return nil
}

// Outstanding is the number of commands submitted and not yet polled.
func (q *Queue) Outstanding() int { return len(q.slots) - len(q.free) }

// Traps counts the doorbell writes that needed a message to the device.
func (q *Queue) Traps() uint64 {
	if q.virtio != nil {
		return q.virtio.ring.Kicks
	}
	return q.SQ.doorbell.traps + q.CQ.doorbell.traps
}

// Full reports whether Submit must wait for a completion.
func (q *Queue) Full() bool { return len(q.free) == 0 }

// Submit adds a command to a queue that is not full, and returns the identifier
// that it chose. Unless data is empty it sets the PRPs; data is then dword-aligned
// and within MaxTransferBytes. The controller sees the command after Ring.
func (q *Queue) Submit(command *nvme.Command, data Buffer, tag int) (cid uint16) {
	index := q.free[len(q.free)-1]
	q.free = q.free[:len(q.free)-1]
	s := &q.slots[index]
	s.tag, s.busy = tag, true
	if q.virtio != nil {
		q.virtio.submit(index, command, data)
		return index
	}
	s.cid += q.cidStep
	if s.cid == 0xffff { // The error log uses this value for "no command".
		s.cid += q.cidStep
	}
	entry := q.SQ.Push(command)
	entry.CID = s.cid
	if len(data.Bytes) > 0 {
		entry.PRP1, entry.PRP2 = data.Address, q.secondPRP(int(index), data)
	}
	return s.cid
}

func (q *Queue) secondPRP(index int, data Buffer) uint64 {
	second, end := data.Address&^(nvme.PageBytes-1)+nvme.PageBytes, data.Address+uint64(len(data.Bytes))
	if end <= second {
		return 0
	}
	if end <= second+nvme.PageBytes {
		return second
	}
	list := q.lists.Slice(index*prpListEntries*8, prpListEntries*8)
	entries := view[uint64](list.Bytes)
	for i, page := 0, second; page < end; i, page = i+1, page+nvme.PageBytes {
		entries[i] = page
	}
	return list.Address
}

// Ring shows the controller all that was submitted, with at most one doorbell write.
func (q *Queue) Ring() {
	if q.virtio != nil {
		q.virtio.ring.Kick()
	} else {
		q.SQ.Ring()
	}
}

// Poll calls done for each completion that has arrived, and returns how many had. It does not wait. done may
// submit. After an error the queue cannot be used.
func (q *Queue) Poll(done func(tag int, completion nvme.Completion)) (n int, err error) {
	if q.virtio != nil {
		return q.pollVirtqueue(done)
	}
	for q.err == nil {
		completion, ok := q.CQ.Pop()
		if !ok {
			break
		}
		index := completion.CID & (q.cidStep - 1)
		if problem := q.vet(index, &completion); problem != "" {
			q.err = fmt.Errorf("queue %d: %w: command %#04x %s", q.SQ.ID, ErrBadCompletion, completion.CID, problem)
			break
		}
		q.slots[index].busy = false
		q.free = append(q.free, index)
		n++
		done(q.slots[index].tag, completion)
	}
	q.CQ.Ring()
	return n, q.err
}

func (q *Queue) vet(index uint16, completion *nvme.Completion) (problem string) {
	switch {
	case int(index) >= len(q.slots):
		return "was never submitted"
	case !q.slots[index].busy || q.slots[index].cid != completion.CID:
		return "was completed twice or never submitted"
	case completion.SQID != q.SQ.ID:
		return "names another submission queue"
	case int(completion.SQHead) >= len(q.SQ.entries):
		return "gives a head beyond the submission queue"
	}
	return ""
}

// Wait returns when Poll has something to find.
func (q *Queue) Wait(ctx context.Context) error { return q.CQ.Wait(ctx) }

// Do runs one command on an idle queue. The error is not about the command's status.
func (q *Queue) Do(ctx context.Context, command nvme.Command, data Buffer) (completion nvme.Completion, err error) {
	if q.Outstanding() > 0 {
		return completion, errors.New("the queue has commands outstanding")
	}
	q.Submit(&command, data, 0)
	q.Ring()
	if err = q.Wait(ctx); err == nil {
		_, err = q.Poll(func(_ int, c nvme.Completion) { completion = c })
	}
	return completion, err
}
