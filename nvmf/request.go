package nvmf

import (
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Transport is the way by which a request came. It is called on the request's poller.
type Transport interface {
	// Map makes r.Region the command's data, of the given length (1 to
	// bdev.MaxTransferBytes), and appends the copy: r.Data().AppendCopy(&r.Region).
	// It is called at most once, before Execute or Admin returns.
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
	kind      Operation
	cancelled bool // by its transport
	orphaned  bool // its namespace is being removed

	queue      *Queue
	channel    *channel
	next, prev *Request
	started    time.Duration
	bytes      uint64 // for the statistics

	io bdev.Request

	// A command that takes several requests of a device goes on in step.
	step     func(*Request, nvme.Status)
	resume   poller.Job
	position uint32
	outcome  nvme.Status
	scratch  accel.Region
	dsmRange [dsmRangeBytes]byte
}

// phase says who holds a request.
type phase uint8

const (
	phaseIdle    phase = iota // the transport
	phaseRunning              // this package, or the poller's list of jobs
	phaseDevice
	phaseBuffer // the line for a compare buffer
	phaseEvent  // the controller, until it has an event
)

// Data is the command's accel sequence, for Transport.Map.
func (r *Request) Data() *accel.Sequence { return &r.io.Data }

// Cancel ends the command without waiting for the network, and does nothing to
// one that is complete. It is still completed once, with nvme.AbortRequested
// unless it had run its course. From now on only what an accel driver already
// holds can touch r.Region. Call it on the request's poller.
func (r *Request) Cancel() {
	if r.phase != phaseIdle && !r.cancelled {
		r.cancelled = true
		r.interrupt()
	}
}

func (r *Request) interrupt() {
	switch r.phase {
	case phaseDevice:
		r.phase = phaseRunning // A device hears of it only once.
		r.channel.device.Cancel(&r.io)
	case phaseBuffer:
		r.channel.compares.leave(r)
		r.finish(nvme.AbortRequested)
	case phaseEvent:
		r.queue.controller.unpark(r)
		r.finish(nvme.AbortRequested)
	}
}

func (r *Request) interrupted() bool { return r.cancelled || r.orphaned }

func (r *Request) begin(q *Queue) {
	if r.phase != phaseIdle {
		panic("nvmf: request submitted twice")
	}
	if r.io.Done == nil {
		r.io.Done = r.deviceDone
	}
	r.phase, r.queue, r.started = phaseRunning, q, q.group.poller.Now()
	r.Result, r.bytes, r.step = 0, 0, nil
	r.cancelled, r.orphaned = false, false
}

func (r *Request) mapData(bytes int, toHost bool) nvme.Status {
	r.io.Data.Begin(r.queue.group.poller.Accel(), bytes)
	return r.Transport.Map(r, bytes, toHost)
}

// submit passes one request to the device.
func (r *Request) submit(op bdev.Op, lba uint64, blocks uint32) {
	io := &r.io
	io.Op, io.LBA, io.Blocks, io.Replayed = op, lba, blocks, r.Replayed
	io.Unbounded = r.Replayed && r.changesMoreThan(blocks)
	io.FUA = op != bdev.OpFlush && r.kind != OperationDeallocate && r.Command.CDW12&nvme.ForceUnitAccess != 0 ||
		op.Modifies() && r.queue.controller.writeThrough.Load()
	r.phase = phaseDevice
	r.channel.device.Submit(io)
}

// changesMoreThan reports whether the command may change blocks besides those of one request.
func (r *Request) changesMoreThan(blocks uint32) bool {
	switch r.kind {
	case OperationWrite, OperationWriteZeroes:
		return blocks < r.Command.Blocks()
	case OperationDeallocate:
		return blocks == 0 || r.rangeCount() > 1
	default:
		return false
	}
}

// submitOwnData is submit with memory of ours in place of the host's.
func (r *Request) submitOwnData(op bdev.Op, lba uint64, blocks uint32) {
	r.io.Data.Begin(r.queue.group.poller.Accel(), int(blocks)<<r.channel.namespace.blockShift)
	r.io.Data.AppendCopy(&r.scratch)
	r.submit(op, lba, blocks)
}

func (r *Request) deviceDone(status nvme.Status) {
	r.phase = phaseRunning
	if r.step == nil {
		r.finish(status)
	} else {
		r.step(r, status)
	}
}

// yield goes on with r.step at the end of the turn, so that a long command on
// a quick device neither holds up the poller nor deepens the stack.
func (r *Request) yield(step func(*Request, nvme.Status)) {
	if r.resume.Run == nil {
		r.resume.Run = func() { r.step(r, nvme.Success) }
	}
	r.step = step
	r.queue.group.poller.Defer(&r.resume)
}

// finish hands r back to its transport.
func (r *Request) finish(status nvme.Status) {
	if status != nvme.Success {
		status = r.failure(status)
	}
	if r.channel != nil {
		r.queue.count(r, status)
		r.channel.detach(r)
	}
	r.phase, r.Status = phaseIdle, status
	r.Transport.Complete(r)
}

// failure logs a command's error, and returns the status that the host gets.
func (r *Request) failure(status nvme.Status) nvme.Status {
	switch {
	case r.cancelled:
		return nvme.AbortRequested
	case r.orphaned:
		status = inactiveNamespace
	}
	return r.queue.controller.LogError(r.queue.id, &r.Command, status)
}
