package vhost

import (
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/nvme"
)

// Requests and their statuses (virtio, Block Device, Device Operation).
const (
	typeRead        = 0
	typeWrite       = 1
	typeFlush       = 4
	typeGetID       = 8
	typeDiscard     = 11
	typeWriteZeroes = 13

	statusOK          = 0
	statusIOError     = 1
	statusUnsupported = 2

	requestHeaderBytes = 16
	rangeBytes         = 16
	rangeUnmap         = 1 << 0
	serialBytes        = 20
)

const (
	// maxRequestBytes keeps a request's length within the 32 bits of a used entry.
	maxRequestBytes = 1 << 31
	// retryDelay is the wait after a request has run into an outage, or found no disk.
	retryDelay = 100 * time.Millisecond
)

// request is whatever the guest offers with one head.
type request struct {
	queue *queue
	head  uint16
	io    bdev.IO

	chain         chain
	scratch       [max(requestHeaderBytes, rangeBytes)]byte
	kind          uint32
	sector        uint64
	region        accel.Region // its data
	dataBytes     int
	toGuest       bool
	statusAddress uint64

	taken   bool // from the fetch until it is posted
	running bool // with the disk
	revoked bool // this package has cancelled it
	touched int  // how many bytes of its data may have been written
	status  byte
	written uint32
}

func newRequest(q *queue, head uint16) *request {
	r := &request{queue: q, head: head}
	r.io.Done, r.region.Space = r.diskDone, q.memory
	return r
}

// parse finds the header, the data and the status, which a driver may cut into descriptors in any way (virtio, Message Framing).
func (r *request) parse(t *hostmem.Table) error {
	c := &r.chain
	if err := c.walk(t, &r.queue.ring, r.head); err != nil {
		return err
	}
	if c.readBytes < requestHeaderBytes || c.writeBytes == 0 {
		return errChainShort
	}
	readable, writable := c.extents[:c.readable], c.extents[c.readable:]
	for header := r.scratch[:requestHeaderBytes]; len(header) > 0; {
		e := &readable[0]
		n := min(e.Length, len(header))
		if !t.Read(header[:n], e.Address) {
			return errChainAddress
		}
		if header, e.Address, e.Length = header[n:], e.Address+uint64(n), e.Length-n; e.Length == 0 {
			readable = readable[1:]
		}
	}
	last := &writable[len(writable)-1]
	if last.Length--; last.Length == 0 {
		writable = writable[:len(writable)-1]
	}
	if r.statusAddress = last.Address + uint64(last.Length); t.Resolve(r.statusAddress, 1, true) == nil {
		return errChainAddress
	}
	r.kind, r.sector, r.touched = le.Uint32(r.scratch[:]), le.Uint64(r.scratch[8:]), 0
	if r.toGuest = r.kind == typeRead || r.kind == typeGetID; r.toGuest {
		r.region.Extents, r.dataBytes = writable, c.writeBytes-1
	} else {
		r.region.Extents, r.dataBytes = readable, c.readBytes-requestHeaderBytes
	}
	return nil
}

// submit starts a request, for the first time or again.
func (r *request) submit() {
	q, io := r.queue, &r.io
	switch {
	case q.channel == nil && q.diskGone:
		r.finish(statusIOError, 0)
		return
	case q.channel == nil:
		r.wait()
		return
	}
	var status nvme.Status
	switch r.kind {
	case typeRead:
		io.Op, status = bdev.OperationRead, r.mapData()
	case typeWrite:
		io.Op, status = bdev.OperationWrite, r.mapData()
	case typeFlush:
		io.Op, io.Blocks = bdev.OperationFlush, 0
	case typeDiscard:
		io.Op, status = bdev.OperationDeallocate, r.readRange(maxDiscardSectors, 0)
	case typeWriteZeroes:
		io.Op, status = bdev.OperationWriteZeroes, r.readRange(maxZeroSectors, rangeUnmap)
	case typeGetID:
		r.giveSerial()
		return
	default:
		r.finish(statusUnsupported, 0)
		return
	}
	// A driver that cannot flush expects every write to be durable.
	io.FUA, io.Fetched = q.features&featureFlush == 0 && io.Op.Modifies(), q.poller.Now()
	if io.Op.Modifies() && !q.device.unflushed.Load() {
		q.device.unflushed.Store(true)
	}
	r.running, r.revoked = true, false
	if q.running++; status == nvme.Success {
		q.channel.Submit(io)
	} else {
		q.channel.Fail(io, status)
	}
}

const (
	invalid     = nvme.InvalidField | nvme.DoNotRetry
	unsupported = nvme.InvalidOpcode | nvme.DoNotRetry
	unreachable = nvme.DataTransferError | nvme.DoNotRetry
)

func (r *request) setRange(sector, bytes uint64) nvme.Status {
	shift := r.queue.blockShift
	if (sector*sectorBytes|bytes)&(1<<shift-1) != 0 {
		return invalid
	}
	r.io.LBA, r.io.Blocks = sector>>(shift-9), uint32(bytes>>shift)
	return nvme.Success
}

// mapData checks every address, so that a bad one fails a write before any of it is sent.
func (r *request) mapData() nvme.Status {
	q := r.queue
	if r.dataBytes == 0 || r.dataBytes > maxRequestBytes {
		return invalid
	}
	if !q.memory.Table().Reaches(r.region.Extents, r.toGuest) {
		return unreachable
	}
	r.io.Data().Begin(q.poller.Accel(), r.dataBytes)
	r.io.Data().AppendCopy(&r.region)
	status := r.setRange(r.sector, uint64(r.dataBytes))
	if status == nvme.Success && r.toGuest {
		r.touched = r.dataBytes
	}
	return status
}

func (r *request) readRange(maxSectors, knownFlags uint32) nvme.Status {
	switch {
	case r.dataBytes != rangeBytes:
		return unsupported
	case r.region.Read(r.scratch[:rangeBytes], 0) != nil:
		return unreachable
	case le.Uint32(r.scratch[12:])&^knownFlags != 0:
		return unsupported
	case le.Uint32(r.scratch[8:]) > maxSectors:
		return invalid
	}
	return r.setRange(le.Uint64(r.scratch[:]), uint64(le.Uint32(r.scratch[8:]))*sectorBytes)
}

func (r *request) giveSerial() {
	serial := r.queue.serial[:min(r.dataBytes, serialBytes)]
	if !r.queue.memory.Table().Reaches(r.region.Extents, true) {
		r.finish(statusIOError, 0)
	} else if r.touched = len(serial); r.region.Write(serial, 0) == nil {
		r.finish(statusOK, len(serial))
	} else {
		r.finish(statusIOError, 0)
	}
}

// isOutage reports whether a status says that the volume cannot be reached for now.
func isOutage(status nvme.Status) bool {
	switch code := status.Code(); code {
	case nvme.NamespaceNotReady, nvme.CommandInterrupted, nvme.InvalidNamespace, nvme.AbortRequested, nvme.AbortedSQDeletion, nvme.KeepAliveExpired:
		return status&nvme.DoNotRetry == 0
	default:
		return status&nvme.DoNotRetry == 0 && code.IsPathError()
	}
}

func (r *request) diskDone(status nvme.Status) {
	q := r.queue
	r.running = false
	q.running--
	switch {
	case q.closed: // To the next back end it is still in flight.
		q.poller.Defer(&q.flushJob)
	case status == nvme.Success && r.kind == typeFlush && q.device.takeFailedFlush():
		r.finish(statusIOError, 0)
	case status == nvme.Success && r.toGuest:
		r.finish(statusOK, r.dataBytes)
	case status == nvme.Success:
		r.finish(statusOK, 0)
	case r.revoked || isOutage(status): // If its memory or its disk has gone for good, the next try fails.
		r.wait()
	case status == unsupported:
		r.finish(statusUnsupported, 0)
	default:
		r.finish(statusIOError, 0)
	}
}

func (r *request) wait() {
	q := r.queue
	if q.waiting = append(q.waiting, r); !q.retry.IsSet() {
		q.retry.Reset(retryDelay)
	}
}

func (q *queue) retryWaiting() {
	count := len(q.waiting)
	for i := range count { // Some may come back at once, behind these.
		q.waiting[i].submit()
	}
	q.waiting = append(q.waiting[:0], q.waiting[count:]...)
}

func (r *request) finish(status byte, dataBytes int) {
	q := r.queue
	r.status, r.written = status, uint32(dataBytes)+1
	q.done = append(q.done, r)
	q.poller.Defer(&q.flushJob)
}

// writeStatus also logs all that the request wrote. That is late enough to cover one that began before the log did.
func (r *request) writeStatus(t *hostmem.Table) bool {
	status := t.Resolve(r.statusAddress, 1, true)
	if status == nil {
		return false
	}
	status[0] = r.status
	if q := r.queue; q.log != nil {
		q.logWrite(r.statusAddress, 1)
		for i, left := 0, r.touched; left > 0; i++ {
			e := r.region.Extents[i]
			q.logWrite(e.Address, min(e.Length, left))
			left -= e.Length
		}
	}
	return true
}
