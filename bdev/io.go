package bdev

import (
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/invariants"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// zeroes is only ever read.
var zeroes = accel.Region{Bytes: make([]byte, MaxTransferBytes)}

// IO is one command of a front end. Embed it and reuse it from Done on, but do
// not copy or clear it. A Disk changes none of its exported fields.
type IO struct {
	Op Operation
	// FUA asks for a change to be durable when it completes.
	FUA bool
	// Replayed marks a command that a dead predecessor may have started.
	Replayed bool
	// Blocks may be any number, except that a Compare is at most MaxTransferBytes. A flush has no range.
	Blocks uint32
	LBA    uint64
	// Ranges, if not nil, replaces LBA and Blocks in a deallocation or Write Zeroes.
	Ranges Ranges
	// Fetched is when the front end took the command from its host, on the scale of Poller.Now.
	Fetched time.Duration
	// Done receives the outcome. Bind it once, not for each I/O.
	Done func(nvme.Status)

	channel *DiskChannel // set from Submit until Done
	node    list.Node[IO]
	progress

	request Request // there is one at a time
	region  *accel.Region
	buffer  accel.Region // what a Compare reads into
	resume  poller.Job

	// A long emulated Write Zeroes has child IOs instead of requests.
	children list.List[IO]
	whole    *IO // of a child
	sibling  list.Node[IO]

	offload *Offload // from SubmitOffload until Done
	control bool     // it is the control plane's
}

// progress is the part of an IO that each use starts afresh.
type progress struct {
	lba               uint64 // where the rest of the present range starts
	bytes             uint64 // of the requests so far
	left              uint32
	nextRange, ranges int32
	failure           nvme.Status // the outcome, once a fence is up or a child has failed

	submitted   bool // request is waiting, or in flight
	inFlight    bool // the device has it
	fencing     bool // it is the flush that sets up a fence
	fenced      bool
	cancelled   bool
	hasChildren bool
}

// Ranges is a list of block ranges. It may lie in a host's memory, so each is checked whenever it is read.
type Ranges interface {
	Len() int
	At(index int) (lba uint64, blocks uint32, status nvme.Status)
}

// Data is the accel sequence of a read, write or Compare. Before Submit, the
// front end begins it with the whole length, and appends the copy of its region.
func (io *IO) Data() *accel.Sequence { return &io.request.Data }

// Check says whether the disk allows io's LBA and Blocks. Submit checks too:
// this is for a front end that reports these errors before it looks at the data.
func (c *DiskChannel) Check(io *IO) nvme.Status { return c.check(io.Op, io.LBA, io.Blocks) }

func (c *DiskChannel) check(op Operation, lba uint64, blocks uint32) nvme.Status {
	switch info := c.disk.info.Load(); {
	case blocks == 0:
	case lba >= info.Blocks || uint64(blocks) > info.Blocks-lba:
		return nvme.LBAOutOfRange | nvme.DoNotRetry
	case info.ReadOnly && op.Modifies():
		return nvme.NamespaceWriteProtected | nvme.DoNotRetry
	}
	return nvme.Success
}

// Submit starts io. io.Done is called once, perhaps before Submit returns.
// A bad range fails it before any block is changed.
func (c *DiskChannel) Submit(io *IO) {
	io.begin(c)
	switch status := io.plan(); {
	case status != nvme.Success:
		io.fail(status)
	case io.Op <= OperationFlush && (io.left > 0 || io.Op == OperationFlush):
		io.issue()
	default:
		io.advance()
	}
}

// Fail is Submit for a command that the front end found to be bad: io is counted, and ends with status.
// If it is replayed and status is nvme.DataTransferError, the device first learns that the predecessor's copy may land.
func (c *DiskChannel) Fail(io *IO, status nvme.Status) {
	io.begin(c)
	io.fail(status)
}

// Cancel ends io without waiting for the network, and does nothing to one that is done.
// It is still completed once, with nvme.AbortRequested unless it had run its course.
// From now on only what an accel driver already holds can touch its data.
func (io *IO) Cancel() {
	if io.channel == nil || io.cancelled {
		return
	}
	io.cancelled = true
	if io.offload != nil {
		io.offload.stop(nvme.AbortRequested)
		return
	}
	if io.submitted {
		io.channel.limits.Cancel(&io.request)
	}
	io.cancelChildren()
}

func (io *IO) begin(c *DiskChannel) {
	if io.channel != nil {
		panic("bdev: IO submitted twice")
	}
	if io.request.parent == nil {
		io.request.parent, io.request.Done, io.resume.Run = io, io.requestDone, io.advance
	}
	io.channel, io.progress, io.request.AtTarget = c, progress{}, 0
	c.ios.Push(&io.node, io)
}

// plan checks io, and notes what there is to do.
func (io *IO) plan() nvme.Status {
	c := io.channel
	switch {
	case c.closed:
		return nvme.AbortRequested
	case io.Op == OperationFlush:
		return nvme.Success
	case io.Op < OperationWriteZeroes:
		if invariants.Enabled && io.Blocks > 0 && !io.Data().BegunOn(c.poller.Accel()) {
			panic("bdev: IO submitted to another poller's channel")
		}
		if io.Op == OperationCompare && io.Blocks > c.maxBlocks() {
			return nvme.InvalidField | nvme.DoNotRetry
		}
		io.region, _ = io.Data().Region()
	case io.Ranges != nil:
		io.ranges = int32(io.Ranges.Len())
		for index := range io.ranges {
			if _, _, status := io.rangeAt(index); status != nvme.Success {
				return status
			}
		}
		return nvme.Success
	}
	io.lba, io.left = io.LBA, io.Blocks
	return c.Check(io)
}

func (io *IO) rangeAt(index int32) (lba uint64, blocks uint32, status nvme.Status) {
	if lba, blocks, status = io.Ranges.At(int(index)); status == nvme.Success {
		status = io.channel.check(io.Op, lba, blocks)
	}
	return lba, blocks, status
}

func (c *DiskChannel) maxBlocks() uint32 { return MaxTransferBytes >> c.disk.blockShift }

// advance goes on to io's next request, or finishes it.
func (io *IO) advance() {
	switch {
	case io.hasChildren || io.takesManyWrites():
		io.advanceChildren()
	case !io.cancelled && io.takesOneRequest():
		io.issueExtents()
	default:
		io.advanceRange()
	}
}

func (io *IO) advanceRange() {
	status := nvme.Success
	for status == nvme.Success && !io.cancelled && io.left == 0 && io.nextRange < io.ranges {
		io.lba, io.left, status = io.rangeAt(io.nextRange)
		io.nextRange++
	}
	switch {
	case io.cancelled:
		io.finish(nvme.AbortRequested)
	case status != nvme.Success || io.left == 0:
		io.finish(status)
	case io.Op == OperationDeallocate && !io.channel.disk.info.Load().Deallocate:
		io.finish(nvme.Success) // It is only advice.
	case io.Op != OperationCompare || io.channel.compares.acquire(io):
		io.issue()
	}
}

// issue submits a request for as much of the present range as the device takes.
func (io *IO) issue() {
	c, r := io.channel, &io.request
	r.Op, r.LBA, r.Blocks = requestOps[io.Op], io.lba, io.left
	switch {
	case io.Op <= OperationFlush:
		if r.Op != OpFlush && io.Blocks > c.maxBlocks() {
			io.useData(io.region, int(io.lba-io.LBA)<<c.disk.blockShift)
		}
	case io.Op == OperationCompare:
		r.Blocks = min(r.Blocks, uint32(len(io.buffer.Bytes)>>c.disk.blockShift))
		io.useData(&io.buffer, 0)
	case io.Op == OperationWriteZeroes && !c.disk.info.Load().WriteZeroes:
		r.Op = OpWrite
		io.useData(&zeroes, 0)
	}
	r.Unbounded = io.Replayed && r.Op.Modifies() && (io.ranges > 1 || io.bytes > 0 || r.Blocks < io.left || io.whole != nil)
	io.submit()
}

func (io *IO) submit() {
	c, r := io.channel, &io.request
	r.FUA, r.Replayed, r.Deadline = io.FUA && r.Op != OpFlush, io.Replayed, 0
	io.submitted = true
	if io.control || c.limits.exempts(r) {
		(*gate)(c).Submit(r)
	} else {
		c.limits.enqueue(r)
	}
}

// useData cuts the request to what one can carry, and takes its data from offset in region.
func (io *IO) useData(region *accel.Region, offset int) {
	c, r := io.channel, &io.request
	r.Blocks = min(r.Blocks, c.maxBlocks())
	size := int(r.Blocks) << c.disk.blockShift
	var whole accel.Sequence
	whole.Begin(c.poller.Accel(), offset+size)
	whole.AppendCopy(region)
	r.Data.BeginSlice(&whole, offset, size)
}

func (io *IO) fail(status nvme.Status) {
	if io.Replayed && io.Op.Modifies() && status.Code() == nvme.DataTransferError && !io.channel.closed {
		io.failure = status // The predecessor could still reach the data.
		io.fence()
	} else {
		io.finish(status)
	}
}

// fence tells the device of a predecessor's write, when the replay itself cannot go down now.
func (io *IO) fence() {
	io.dropExtents()
	r := &io.request
	r.Deadline = io.deadline()
	r.Op, r.LBA, r.Blocks, r.FUA, r.Replayed, r.Unbounded = OpFlush, 0, 0, false, true, true
	io.submitted, io.inFlight, io.fencing, io.fenced = true, true, true, true
	io.channel.below.Submit(r)
}

func (io *IO) requestDone(status nvme.Status) {
	if invariants.Enabled && !io.submitted {
		panic("bdev: request completed twice")
	}
	c, blocks := io.channel, io.request.Blocks
	io.submitted, io.inFlight = false, false
	if io.fencing {
		io.fencing, status = false, io.failure
	} else {
		io.lba, io.left, io.bytes = io.lba+uint64(blocks), io.left-blocks, io.bytes+uint64(blocks)<<c.disk.blockShift
	}
	if io.Op == OperationCompare {
		status = io.compare(status)
	}
	switch {
	case status != nvme.Success || io.left == 0 && io.nextRange == io.ranges:
		io.finish(status)
	default:
		// At the end of the turn, so that a long command on a quick device neither holds up the poller nor deepens the stack.
		c.poller.Defer(&io.resume)
		c.noteProgress()
	}
}

func (io *IO) finish(status nvme.Status) {
	c := io.channel
	if io.buffer.Bytes != nil {
		c.compares.release(io, status)
	}
	if io.isCounted() {
		c.count(&c.stats[io.Op], io, status)
	}
	io.dropExtents()
	c.ios.Remove(&io.node)
	c.noteProgress()
	io.channel = nil
	io.Done(status)
}
