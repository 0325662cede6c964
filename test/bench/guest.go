package main

import (
	"context"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

// guest is a tenant's driver for its device. While it runs, only the load's poller uses it.
type guest interface {
	// memory is where the data of requests lies.
	memory() []byte
	// submit queues a request, which the device sees after ring.
	submit(r *request, tag int)
	ring()
	// poll calls done for each request that has ended. done may submit.
	poll(done func(tag int, err error)) (int, error)
	// interrupts returns the eventfds that announce completions. A guest that has none is polled.
	interrupts() []int
	// traps counts the doorbells that were sent as messages. Under KVM, each is a VM exit.
	traps() uint64
	// close shuts the device down, and abandon only lets go of it.
	close(context.Context) error
	abandon()
}

// request is a read or a write.
type request struct {
	write          bool
	sector         uint64
	sectors        uint32
	offset, length int // in the guest's memory
}

func (r *request) command() nvme.Command {
	command := nvme.Command{Opcode: nvme.OpRead, NSID: 1}
	if r.write {
		command.Opcode = nvme.OpWrite
	}
	command.SetRange(r.sector, r.sectors)
	return command
}

// guestOptions say how to drive a device.
type guestOptions struct {
	asVM        bool // wait for interrupts and take a VM's doorbells, and do not poll and write mapped ones
	queues      int
	memoryBytes int
}

// nvmeGuest drives an NVMe controller over vfio-user.
type nvmeGuest struct {
	controller *host.Controller
	queues     []*host.Queue
	buffers    host.Buffer
}

func openNVMe(ctx context.Context, path string, o guestOptions) (_ guest, err error) {
	const queueMemoryBytes = 2 << 20
	options := host.Options{Doorbells: host.DoorbellsMapped, MemoryBytes: o.memoryBytes + queueMemoryBytes, Timeout: patience}
	if o.asVM {
		options.Doorbells = host.DoorbellsAuto
	}
	g := new(nvmeGuest)
	if g.controller, err = host.Open(ctx, path, options); err != nil {
		return nil, err
	}
	g.buffers, err = g.controller.Alloc(o.memoryBytes)
	for err == nil && len(g.queues) < max(o.queues, 1) {
		var q *host.Queue
		q, err = g.controller.NewQueue(ctx, queueEntries-1)
		g.queues = append(g.queues, q)
	}
	if err == nil && g.controller.IsVirtio() { // SPDK connects to its target only now, and must not be paused halfway.
		_, err = g.queues[0].Do(ctx, (&request{sectors: 1}).command(), g.buffers.Slice(0, blockBytes))
	}
	if err != nil {
		g.abandon()
		return nil, err
	}
	return g, nil
}

func (g *nvmeGuest) memory() []byte { return g.buffers.Bytes }

func (g *nvmeGuest) submit(r *request, tag int) {
	command := r.command()
	g.queues[tag%len(g.queues)].Submit(&command, g.buffers.Slice(r.offset, r.length), tag)
}

func (g *nvmeGuest) ring() {
	for _, q := range g.queues {
		q.Ring()
	}
}

func (g *nvmeGuest) poll(done func(int, error)) (found int, err error) {
	for _, q := range g.queues {
		n, err := q.Poll(func(tag int, completion nvme.Completion) { done(tag, completion.Status().Err()) })
		if found += n; err != nil {
			return found, err
		}
	}
	return found, nil
}

func (g *nvmeGuest) interrupts() (fds []int) {
	for _, q := range g.queues {
		if fd, ok := q.CQ.EventFD(); ok {
			fds = append(fds, fd)
		}
	}
	return fds
}

func (g *nvmeGuest) traps() (count uint64) {
	for _, q := range g.queues {
		count += q.Traps()
	}
	return count
}

func (g *nvmeGuest) close(ctx context.Context) error { return g.controller.Close(ctx) }

func (g *nvmeGuest) abandon() { g.controller.Abandon() }
