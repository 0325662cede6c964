package nvmf

import (
	"slices"
	"time"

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
	command := &r.Command
	switch op, known := operationOf(command.Opcode); {
	case !known && slices.Contains(reservationOpcodes, command.Opcode) && q.controller.offersReservations():
		r.reserve()
	case !known && slices.Contains(offloadOpcodes, command.Opcode):
		r.startOffload()
	case !known:
		r.finish(invalidOpcode)
	case command.Flags&nvme.FlagsFuseMask != 0:
		r.executeAlone()
	case op == OperationFlush && command.NSID == nvme.AllNamespaces:
		r.flushAll()
	case !validNSID(command.NSID):
		r.finish(invalidNamespace)
	default:
		r.start(op, q.group.channel(command.NSID))
	}
}

// operationOf knows the NVM opcodes that Identify offers (NVMe 1.4, 6).
func operationOf(opcode uint8) (op Operation, known bool) {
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

// count adds a finished command to the SMART log (NVMe 1.4, 5.14.1.2).
func (q *Queue) count(r *Request, status nvme.Status) {
	now := q.group.poller.Now()
	if now >= q.busyUntil {
		q.busyUntil = q.controller.markBusy(r.io.Fetched, now)
	}
	if status == nvme.Success {
		q.counters.add(r)
	}
}

func (c *queueCounters) add(r *Request) {
	const sectorShift = 9
	switch r.io.Op {
	case OperationRead, OperationCompare:
		c.reads.Add(1)
		c.sectorsRead.Add(r.bytes >> sectorShift)
	case OperationWrite:
		c.writes.Add(1)
		c.sectorsWritten.Add(r.bytes >> sectorShift)
	}
}
