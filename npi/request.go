package npi

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

// request is the transport of the commands that pass through one slot.
type request struct {
	nvmf.Request
	cq      *completionQueue
	sq      *submissionQueue
	slot    *slot
	extents []accel.Extent
	second  *request // of a fused pair, from its fetch until it starts

	running bool
	toHost  bool
	// abortStatus, if set, says why this package cancelled the command.
	abortStatus nvme.Status
}

func (cq *completionQueue) addRequest(index uint32) *request {
	r := &request{cq: cq, slot: &cq.slots[index]}
	r.Transport = r
	cq.requests = append(cq.requests, r)
	cq.charge(0, 1)
	return r
}

func (cq *completionQueue) execute(r *request, replayed bool) {
	r.Replayed, r.running, r.abortStatus, r.extents = replayed, true, nvme.Success, r.extents[:0]
	switch {
	case cq.id == 0:
		cq.function.admin(r)
	case r.second != nil:
		r.executePair()
	default:
		r.sq.queue.Execute(&r.Request)
	}
}

// Map implements nvmf.Transport. It checks every address, so that a bad one fails a write before any of it is sent.
func (r *request) Map(_ *nvmf.Request, bytes int, toHost bool) (status nvme.Status) {
	memory := r.cq.memory
	status = nvme.DataTransferError //nolint:wastedassign // It is the result after a fault.
	defer memory.Contain(hostmem.PanicOnFault())

	w := walker{table: memory.Table(), extents: r.extents[:0], left: bytes}
	if status := w.walk(&r.Command, r.cq.id == 0); status != nvme.Success {
		return status | nvme.DoNotRetry
	}
	for _, e := range w.extents {
		if !r.cq.function.checkMapped(w.table, e, toHost) {
			return nvme.DataTransferError | nvme.DoNotRetry
		}
	}
	r.extents, r.toHost = w.extents, toHost
	r.Region = accel.Region{Space: memory, Extents: w.extents}
	r.Data().AppendCopy(&r.Region)
	return nvme.Success
}

// Complete implements nvmf.Transport. The completion is posted at the end of the turn.
func (r *request) Complete(*nvmf.Request) {
	cq := r.cq
	r.running = false
	cq.poller.Defer(&cq.flushJob)
	if cq.mode == modeStopped {
		return // To a successor it is still in flight.
	}
	if r.abortStatus != nvme.Success && r.Status.Code() == nvme.AbortRequested {
		r.Status = cq.function.controller.LogError(r.sq.id, &r.Command, r.abortStatus)
	}
	crash.Point()
	r.slot.status, r.slot.result = r.Status, r.Result
	commit.Store32(&r.slot.state, slotDone)
	crash.Point()
	cq.done = append(cq.done, r)
}

// revoke cancels the chosen commands, and returns once they can no longer touch the host's memory.
func (cq *completionQueue) revoke(status nvme.Status, chosen func(*request) bool) {
	var cancelled []*request
	for _, r := range cq.requests {
		if r.running && chosen(r) {
			cancelled = append(cancelled, r)
		}
	}
	for _, r := range cancelled {
		r.abortStatus = status
		r.Cancel()
	}
	if len(cancelled) > 0 {
		cq.poller.Accel().Drain()
	}
	for _, r := range cancelled {
		r.Region = accel.Region{}
	}
}

func (cq *completionQueue) anyRunning(chosen func(*request) bool) bool {
	for _, r := range cq.requests {
		if r.running && chosen(r) {
			return true
		}
	}
	return false
}

func everyRequest(*request) bool { return true }
