package bdev

import (
	"bytes"
	"context"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	// MaxFusedBytes is the longest Compare and Write.
	MaxFusedBytes = 4096
	// UnknownFate ends a command that may have run, and that must not be sent twice. DNR keeps a host's driver from
	// repeating it.
	UnknownFate = nvme.InternalError | nvme.DoNotRetry

	maxFused = 8 // in flight on one channel, since a device below copies their data

	miscompare = nvme.CompareFailure | nvme.DoNotRetry
)

// Comparison is what makes a write a Compare and Write. Reuse it with one IO, and do not copy it.
type Comparison struct {
	// Expected is like Request.Data, for what the blocks must hold. If it has a cipher step, a block of zeroes also
	// matches one that was never written.
	Expected accel.Sequence
	// Isolated says that the disk has no other request for these blocks in flight, on any poller.
	Isolated bool

	io      *IO
	started bool
	release func() // ends the isolation
	// The request's Done while it is fused, and the one to give back.
	done, plainDone func(nvme.Status)
}

// fusedQueue is a channel's Compare and Writes.
type fusedQueue struct {
	waiting   Queue
	running   int
	isolating bool // a goroutine is quiescing the blocks of the first that waits
	job       poller.Job

	stored   accel.Region // these two serve a sole writer
	expected []byte
}

// SubmitFused is Submit for a write that happens only if its blocks hold what expected does, with no other change
// to them in between. Otherwise it ends with nvme.CompareFailure. One that may have run ends with UnknownFate, even
// if it was cancelled. So does a replayed one, which needs no data and only raises a write fence.
func (c *DiskChannel) SubmitFused(io *IO, with *Comparison, expected *accel.Region) {
	io.begin(c)
	r, size := &io.request, int(io.Blocks)<<c.disk.blockShift
	if with.io != io {
		with.io, with.done = io, with.requestDone
	}
	with.started, with.Isolated, with.plainDone, r.Done = false, false, r.Done, with.done
	r.Op, r.LBA, r.Blocks, r.Unbounded, r.Comparison = OpCompareAndWrite, io.LBA, io.Blocks, false, with
	with.Expected.Begin(c.poller.Accel(), size)

	switch status := c.Check(io); {
	case c.closed:
		with.finish(nvme.AbortRequested)
	case io.Replayed && status.Code() != nvme.LBAOutOfRange:
		r.Reach = Extent{io.LBA, io.Blocks}
		io.fence()
	case io.Blocks == 0 || io.Blocks > c.disk.info.Load().CompareAndWrite:
		with.finish(nvme.InvalidField | nvme.DoNotRetry)
	case status != nvme.Success:
		with.finish(status)
	default:
		with.Expected.AppendCopy(expected)
		io.region, _ = r.Data.Region()
		io.submitted = true
		c.fused.waiting.Push(r)
		c.startFused()
	}
}

func (c *DiskChannel) startFused() {
	q := &c.fused
	for r := q.waiting.Front(); r != nil && q.running < maxFused && !q.isolating; r = q.waiting.Front() {
		if !c.disk.info.Load().IsolateCompareAndWrite {
			r.Comparison.start()
			continue
		}
		if q.running == 0 {
			q.isolating = true
			go c.isolate(&quiesce{lba: r.LBA, blocks: uint64(r.Blocks), owner: r.parent})
		}
		return
	}
}

// isolate quiesces a Compare and Write's blocks against all other IOs, so that those need no lock. A disk isolates one
// at a time, or two would wait for each other.
func (c *DiskChannel) isolate(q *quiesce) {
	d := c.disk
	d.isolating.Lock()
	resume, err := d.quiesce(context.Background(), q)
	if err != nil { // The disk is closing, which cancels every IO.
		d.isolating.Unlock()
		return
	}
	release := func() {
		resume()
		d.isolating.Unlock()
	}
	c.poller.Post(func() {
		c.fused.isolating = false
		if r := c.fused.waiting.Front(); r != nil && r.parent == q.owner && r.LBA == q.lba && uint64(r.Blocks) == q.blocks {
			r.Comparison.Isolated, r.Comparison.release = true, release
			r.Comparison.start()
			return
		}
		release() // It was cancelled meanwhile.
		c.startFused()
	})
}

func (f *Comparison) start() {
	io, c := f.io, f.io.channel
	q := &c.fused
	q.waiting.Remove(&io.request)
	q.running++
	if f.started = true; c.disk.options.SoleWriter {
		if q.expected == nil {
			q.expected, q.stored.Bytes = make([]byte, MaxFusedBytes), make([]byte, MaxFusedBytes)
		}
		io.request.Op = OpRead
		io.useData(&q.stored, 0)
	}
	io.submit()
}

func (f *Comparison) requestDone(status nvme.Status) {
	io := f.io
	io.submitted, io.inFlight = false, false
	switch {
	case io.Replayed:
		f.finish(UnknownFate)
	case status != nvme.Success || io.request.Op != OpRead:
		f.finish(status)
	case io.cancelled:
		f.finish(nvme.AbortRequested)
	default:
		f.writeIfEqual()
	}
}

// writeIfEqual follows a sole writer's read.
func (f *Comparison) writeIfEqual() {
	io, size := f.io, f.Expected.Size()
	q := &io.channel.fused
	region, _ := f.Expected.Region()
	switch err := region.Read(q.expected[:size], 0); {
	case err != nil:
		f.finish(StatusOf(err))
	case !bytes.Equal(q.expected[:size], q.stored.Bytes[:size]):
		f.finish(miscompare)
	default:
		io.request.Op = OpWrite
		io.useData(io.region, 0)
		io.submit()
	}
}

// finish counts a Compare, and then a write unless the blocks differed: a lost race is no write error.
func (f *Comparison) finish(status nvme.Status) {
	io, c := f.io, f.io.channel
	io.request.Done, io.request.Reach, io.bytes = f.plainDone, Extent{}, uint64(f.Expected.Size())
	if f.release != nil {
		f.release()
		f.release = nil
	}
	if f.started {
		if status == nvme.NamespaceNotReady || status == UnknownFate {
			io.failOverdue(&c.fused.waiting)
		}
		c.fused.running--
		if c.fused.job.Run == nil {
			c.fused.job.Run = c.startFused
		}
		c.poller.Defer(&c.fused.job)
	}
	c.stats[OperationCompare].record(io.bytes, c.poller.Now()-io.Fetched, io.request.AtTarget, status == nvme.Success)
	if status.Code() != nvme.CompareFailure {
		io.finish(status)
		return
	}
	c.ios.Remove(&io.node)
	c.noteProgress()
	io.channel = nil
	io.Done(status)
}
