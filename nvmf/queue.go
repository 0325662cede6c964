package nvmf

import (
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	invalidField     = nvme.InvalidField | nvme.DoNotRetry
	invalidOpcode    = nvme.InvalidOpcode | nvme.DoNotRetry
	invalidNamespace = nvme.InvalidNamespace | nvme.DoNotRetry
)

// Queue runs the commands of one I/O submission queue. Only its poller may use it.
type Queue struct {
	controller *Controller
	group      *group
	counters   *queueCounters
	id         uint16
	busyUntil  time.Duration // completions before this add nothing to the busy time
}

// NewQueue returns I/O queue qid, from 1 to the controller's MaxQueues, for use on p. Any goroutine may call it.
func (c *Controller) NewQueue(p *poller.Poller, qid uint16) *Queue {
	c.openQueues.Add(1)
	return &Queue{controller: c, group: c.subsystem.groupOn(p), counters: &c.state.queues[qid-1], id: qid}
}

// Close releases the queue. Its transport cancels the requests.
func (q *Queue) Close() { q.controller.openQueues.Add(-1) }

// Execute starts an I/O command.
func (q *Queue) Execute(r *Request) {
	r.begin(q)
	switch status := q.start(r); {
	case status == nvme.Success:
	case r.Replayed && status.Code() == nvme.DataTransferError && r.changesMoreThan(0):
		// The predecessor could still reach the data, so the device must hear that its copy may land.
		r.outcome, r.step = status, func(r *Request, _ nvme.Status) { r.finish(r.outcome) }
		r.submit(bdev.OpFlush, 0, 0)
	default:
		r.finish(status)
	}
}

// start returns Success if r is under way, or already finished.
func (q *Queue) start(r *Request) nvme.Status {
	command := &r.Command
	kind, known := operationOf(command.Opcode)
	r.kind = kind
	switch {
	case !known:
		return invalidOpcode
	case command.Flags&nvme.FlagsFuseMask != 0:
		return invalidField
	case kind == OperationFlush && command.NSID == nvme.AllNamespaces:
		r.flushAll()
		return nvme.Success
	case !validNSID(command.NSID):
		return invalidNamespace
	}
	ch := q.group.channel(command.NSID)
	if ch == nil {
		return inactiveNamespace
	}
	ch.attach(r)
	switch kind {
	case OperationRead:
		return r.transfer(bdev.OpRead)
	case OperationWrite:
		return r.transfer(bdev.OpWrite)
	case OperationCompare:
		return r.compare()
	case OperationWriteZeroes:
		return r.writeZeroes()
	case OperationDeallocate:
		return r.manageDataset()
	default:
		r.submit(bdev.OpFlush, 0, 0)
		return nvme.Success
	}
}

func operationOf(opcode uint8) (kind Operation, known bool) {
	switch opcode {
	case nvme.OpRead:
		return OperationRead, true
	case nvme.OpWrite:
		return OperationWrite, true
	case nvme.OpFlush:
		return OperationFlush, true
	case nvme.OpCompare:
		return OperationCompare, true
	case nvme.OpWriteZeroes:
		return OperationWriteZeroes, true
	case nvme.OpDatasetManagement:
		return OperationDeallocate, true
	}
	return 0, false
}

func (r *Request) transfer(op bdev.Op) nvme.Status {
	status := r.mapBlocks(op, op == bdev.OpRead)
	if status == nvme.Success {
		r.submit(op, r.Command.LBA(), r.Command.Blocks())
	}
	return status
}

// mapBlocks validates the range of a command that has data, and maps that data.
func (r *Request) mapBlocks(op bdev.Op, toHost bool) nvme.Status {
	ns, blocks := r.channel.namespace, r.Command.Blocks()
	r.bytes = uint64(blocks) << ns.blockShift
	if r.bytes > bdev.MaxTransferBytes {
		return invalidField
	}
	if status := ns.check(op, r.Command.LBA(), blocks); status != nvme.Success {
		return status
	}
	return r.mapData(int(r.bytes), toHost)
}

// count adds a finished command to its namespace's statistics and to the SMART log.
func (q *Queue) count(r *Request, status nvme.Status) {
	const sectorShift = 9
	now := q.group.poller.Now()
	r.channel.stats[r.kind].record(r.bytes, now-r.started, status == nvme.Success)
	if now >= q.busyUntil {
		q.busyUntil = q.controller.markBusy(r.started, now)
	}
	if status != nvme.Success {
		return
	}
	switch r.kind {
	case OperationRead, OperationCompare:
		q.counters.reads.Add(1)
		q.counters.sectorsRead.Add(r.bytes >> sectorShift)
	case OperationWrite:
		q.counters.writes.Add(1)
		q.counters.sectorsWritten.Add(r.bytes >> sectorShift)
	}
}
