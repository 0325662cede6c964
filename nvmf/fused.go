package nvmf

import (
	"slices"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// fusion is what a request needs once it has been part of a fused pair. The Write's IO carries both commands.
type fusion struct {
	partner    *Request // nil for a replayed Write
	comparison bdev.Comparison
	// The Done of the Write's IO while it is fused, and the one to give back.
	done, plainDone func(nvme.Status)
}

func (r *Request) fuseWith(partner *Request) {
	if r.fusion == nil {
		r.fusion = &fusion{done: r.fusedDone}
	}
	r.fusion.partner = partner
}

// OpensPair reports whether command is a valid start of a fused Compare and Write. Its transport then waits for the
// next command of the queue. If that has nvme.FlagsFuseSecond, both go to ExecuteFused, and otherwise each to Execute.
func (q *Queue) OpensPair(command *nvme.Command) bool {
	return command.Fuse() == nvme.FlagsFuseFirst && q.checkFused(command) == nvme.Success
}

// checkFused validates either command of a pair by itself (NVMe 1.4, Fused Operations).
func (q *Queue) checkFused(command *nvme.Command) nvme.Status {
	first := command.Fuse() == nvme.FlagsFuseFirst && command.Opcode == nvme.OpCompare
	switch {
	case !first && !isFusedWrite(command):
		return invalidField
	case !validNSID(command.NSID):
		return invalidNamespace
	}
	switch ch := q.group.channel(command.NSID); {
	case ch.disk == nil:
		return inactiveNamespace
	case !ch.namespace.fuses():
		return invalidField
	case command.Blocks() > ch.namespace.disk.Info().CompareAndWrite:
		return nvme.AtomicWriteUnitExceeded | nvme.DoNotRetry
	}
	return nvme.Success
}

func isFusedWrite(command *nvme.Command) bool {
	return command.Fuse() == nvme.FlagsFuseSecond && command.Opcode == nvme.OpWrite
}

func (ns *namespace) fuses() bool { return ns.disk.Info().CompareAndWrite > 0 }

// fusedOperations is FUSES. A namespace has no field to opt out with, so it takes all of them to offer the operation.
func (s *Subsystem) fusedOperations() uint16 {
	if all := s.active(); len(all) == 0 || slices.ContainsFunc(all, func(ns *namespace) bool { return !ns.fuses() }) {
		return 0
	}
	return nvme.FUSESCompareAndWrite
}

// executeAlone ends a command with a FUSE that came without its partner, or that a predecessor may have run.
func (r *Request) executeAlone() {
	q, command := r.queue, &r.Command
	switch status := q.checkFused(command); {
	case r.Replayed && isFusedWrite(command) && validNSID(command.NSID) && q.group.channel(command.NSID).disk != nil:
		r.fuseWith(nil)
		r.prepareFused()
		r.submitFused()
	case r.Replayed: // Its namespace may have been there, and have taken it, before the restart.
		r.finish(bdev.UnknownFate)
	case status != nvme.Success:
		r.finish(status)
	default:
		r.finish(nvme.AbortedMissingFused | nvme.DoNotRetry)
	}
}

// ExecuteFused starts two commands that were next to each other in the queue. Cancelling either cancels both.
// Replayed commands go to Execute, one by one.
func (q *Queue) ExecuteFused(compare, write *Request) {
	compare.begin(q)
	write.begin(q)
	a, b := &compare.Command, &write.Command
	if !isFusedWrite(b) || a.NSID != b.NSID || a.LBA() != b.LBA() || a.Blocks() != b.Blocks() {
		compare.finish(invalidField)
		write.finish(invalidField)
		return
	}
	if status := q.checkFused(a); status != nvme.Success {
		finishPair(compare, write, status)
		return
	}
	write.prepareFused()
	ch := write.channel
	compare.io.Op, compare.bytes = OperationCompare, write.bytes
	status := write.mapBlocks(ch)
	if status == nvme.Success {
		status = compare.mapData(int(write.bytes), false)
	}
	if rs := ch.namespace.reservations; rs != nil && status == nvme.Success {
		status = rs.admit(write)
	}
	if status != nvme.Success {
		write.channel = channel{}
		finishPair(compare, write, status)
		return
	}
	compare.fuseWith(write)
	write.fuseWith(compare)
	compare.phase = phaseFused
	write.submitFused()
}

func (r *Request) prepareFused() {
	io, command := &r.io, &r.Command
	r.channel = r.queue.group.channel(command.NSID)
	io.Op, io.Ranges, io.LBA, io.Blocks = OperationWrite, nil, command.LBA(), command.Blocks()
	io.FUA = r.queue.controller.writeThrough.Load() || command.CDW12&nvme.ForceUnitAccess != 0
	r.bytes = uint64(io.Blocks) << r.channel.blockShift
}

func (r *Request) submitFused() {
	f, expected := r.fusion, &r.Region // A replay reads no data.
	if f.partner != nil {
		expected = &f.partner.Region
	}
	f.plainDone, r.io.Done = r.io.Done, f.done
	r.channel.disk.SubmitFused(&r.io, &f.comparison, expected)
}

func (r *Request) fusedDone(status nvme.Status) {
	ch, compare := r.channel, r.fusion.partner
	r.channel, r.io.Done = channel{}, r.fusion.plainDone
	if r.admittedBy != nil {
		r.admittedBy.commands.Add(-1)
		r.admittedBy = nil
	}
	switch {
	case status == nvme.Success:
		r.noteSuccess(ch)
		ch.counters.add(compare)
		r.queue.counters.add(compare)
	case status == bdev.UnknownFate:
		ch.namespace.noteWrite()
	case ch.disk.Closed():
		status = inactiveNamespace
	default:
		status = r.queue.controller.withRetryDelay(status, ch.namespace, r.queue.group.poller.Now())
	}
	r.queue.count(r, status)
	if status.Code() != nvme.AbortRequested { // To a host, an aborted pair did not run.
		r.cancelled = false
		if compare != nil {
			compare.cancelled = false
		}
	}
	if compare == nil {
		r.finish(status)
	} else {
		finishPair(compare, r, status)
	}
}

// finishPair tells the Write that it failed with the Compare only if that shows that nothing was written.
func finishPair(compare, write *Request, status nvme.Status) {
	writeStatus := status
	switch status.Code() {
	case nvme.CompareFailure, nvme.InvalidField, nvme.LBAOutOfRange, nvme.ReservationConflict:
		writeStatus = nvme.AbortedFailedFused | nvme.DoNotRetry
	}
	compare.finish(status)
	write.finish(writeStatus)
}
