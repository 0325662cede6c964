package nvmf

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// Transport is the way by which a request came. It is called on the request's poller.
type Transport interface {
	// Map makes r.Region the command's data, of the given length (1 to
	// bdev.MaxTransferBytes), and appends the copy: r.Data().AppendCopy(&r.Region).
	// It is called at most once, before Execute, ExecuteFused or Admin returns.
	Map(r *Request, bytes int, toHost bool) nvme.Status
	// Complete hands r back with its Status and Result. It is called once,
	// perhaps before Execute, Admin or Cancel returns.
	Complete(r *Request)
}

// Request is one command. Embed it and reuse it, but do not copy or clear it.
// A transport sets Transport once, and Command and Replayed for each use.
type Request struct {
	Command   nvme.Command
	Transport Transport
	Region    accel.Region
	Result    uint64
	Status    nvme.Status
	// Replayed marks a command that a dead predecessor may have started.
	Replayed bool

	phase     phase
	cancelled bool

	queue   *Queue
	channel channel // set while io is submitted
	flush   uint64  // from beginFlush
	bytes   uint64  // of a read, write or Compare
	io      bdev.IO

	admittedBy *reservationVersion // set while io changes a namespace that has reservations
	fusion     *fusion             // nil until it is first part of a fused pair
	abandon    func()              // set while a proxy has the command

	flushing uint32      // the NSID that a flush of all namespaces has reached, or zero
	lastNSID uint32      // of that flush
	outcome  nvme.Status // of that flush so far
	dsmRange [dsmRangeBytes]byte
}

// phase says who holds a request.
type phase uint8

const (
	phaseIdle    phase = iota // the transport
	phaseRunning              // this package, or a disk
	phaseEvent                // the controller, until it has an event
	phaseFused                // the Write that it is fused with
)

// Data is the command's accel sequence, for Transport.Map.
func (r *Request) Data() *accel.Sequence { return r.io.Data() }

// Cancel ends the command without waiting for the network, and does nothing to
// one that is complete. It is still completed once, with nvme.AbortRequested
// unless it had run its course. From now on only what an accel driver already
// holds can touch r.Region. Call it on the request's poller.
func (r *Request) Cancel() {
	if r.phase == phaseIdle || r.cancelled {
		return
	}
	r.cancelled = true
	switch {
	case r.phase == phaseEvent:
		r.queue.controller.unpark(r)
		r.finish(nvme.AbortRequested)
	case r.phase == phaseFused:
		r.fusion.partner.Cancel()
	case r.abandon != nil:
		r.abandon()
		r.abandon = nil
		r.finish(nvme.AbortRequested)
	default:
		r.io.Cancel()
	}
}

func (r *Request) begin(q *Queue) {
	if r.phase != phaseIdle {
		panic("nvmf: request submitted twice")
	}
	if r.io.Done == nil {
		r.io.Done = r.diskDone
	}
	r.phase, r.queue, r.io.Fetched, r.io.Replayed = phaseRunning, q, q.group.poller.Now(), r.Replayed
	r.Result, r.flushing, r.cancelled = 0, 0, false
}

func (r *Request) mapData(bytes int, toHost bool) nvme.Status {
	r.io.Data().Begin(r.queue.group.poller.Accel(), bytes)
	return r.Transport.Map(r, bytes, toHost)
}

func (r *Request) diskDone(status nvme.Status) {
	removed := status != nvme.Success && r.channel.disk.Closed()
	ch := r.channel
	r.channel = channel{}
	if r.admittedBy != nil {
		r.admittedBy.commands.Add(-1)
		r.admittedBy = nil
	}
	if status == nvme.Success {
		r.noteSuccess(ch)
	} else if !r.cancelled && !removed {
		status = r.queue.controller.withRetryDelay(status, ch.namespace, r.queue.group.poller.Now())
	}
	if r.flushing != 0 {
		r.flushed(status, removed)
		return
	}
	if removed {
		status = inactiveNamespace
	}
	r.queue.count(r, status)
	r.finish(status)
}

// noteSuccess keeps the namespace's records.
func (r *Request) noteSuccess(ch channel) {
	ns := ch.namespace
	if r.io.Op == OperationFlush {
		ns.endFlush(r.flush)
		return
	}
	if r.io.Op.Modifies() && !r.io.FUA {
		ns.noteWrite()
	}
	if r.io.Op != OperationDeallocate && ns.failingSince.Load() != 0 { // Flushes and deallocations can succeed without the target.
		ns.failingSince.Store(0)
	}
	ch.counters.add(r)
}

// finish hands r back to its transport, and logs its error if it has one.
func (r *Request) finish(status nvme.Status) {
	switch {
	case status == nvme.Success:
	case r.cancelled:
		status = nvme.AbortRequested
	default:
		status = r.queue.controller.LogError(r.queue.id, &r.Command, status)
	}
	r.phase, r.Status = phaseIdle, status
	r.Transport.Complete(r)
}
