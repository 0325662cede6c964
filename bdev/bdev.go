// Package bdev is the block device interface, and the devices that need no network.
//
// Devices stack: each does its part of a [Request] and passes it down. A
// [Device] belongs to the control plane, and has one [Channel] on each poller
// that uses it. A request stays on one poller from Submit to Done.
//
// A front end holds a [Disk], which is the top of a stack, and submits an [IO]
// for each of its host's commands.
package bdev

import (
	"context"
	"errors"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// MaxTransferBytes is the longest read or write. Every device takes it, and splits it if it must.
const MaxTransferBytes = 128 << 10

// Device is a block device.
type Device interface {
	// Info describes the device as it is now. Any goroutine may call it, and it does not block.
	Info() Info
	// Open returns a channel for p, and is called on p. It does not block: I/O waits instead.
	Open(p *poller.Poller) Channel
	// Close releases the device and those below it, after its channels are
	// closed. It waits until no write can still land. If ctx ends first, it
	// returns that error and may be called again. No poller may call it.
	Close(ctx context.Context) error
}

// Info describes a device. BlockBytes never changes.
type Info struct {
	BlockBytes int // 512 to 4096, a power of two
	Blocks     uint64
	Geometry   Geometry

	ReadOnly    bool
	WriteCache  bool // a completed write may be lost until it is flushed
	WriteZeroes bool // the device takes OpWriteZeroes
	Deallocate  bool // the device takes OpDeallocate
	// DeallocateExtents adds that it takes Request.Extents.
	DeallocateExtents bool
	// CompareAndWrite is the most blocks in an OpCompareAndWrite, within MaxFusedBytes, or zero if the device takes
	// none. IsolateCompareAndWrite asks for each to be Comparison.Isolated.
	CompareAndWrite        uint32
	IsolateCompareAndWrite bool

	CriticalWarning   uint8  // as in the SMART log
	TemperatureKelvin uint16 // zero if unknown
}

// Channel is a device's end on one poller. Only that poller calls it.
type Channel interface {
	// Submit starts r, which lies within the device. A device that lacks
	// resources keeps r waiting. r.Done is called once, perhaps before Submit returns.
	Submit(r *Request)
	// Cancel ends a submitted request without waiting for the network. It is
	// still completed once, perhaps before Cancel returns, and with
	// nvme.AbortRequested unless it had run its course. After Cancel the device
	// finishes no more of r.Data, and a cancelled write cannot land after a
	// later request for the same blocks.
	Cancel(r *Request)
	// Close releases a channel that holds no request.
	Close()
}

// Op is what a request does.
type Op uint8

// The operations. Only OpRead, OpWrite and OpCompareAndWrite have data, and OpFlush has no range.
const (
	OpRead Op = iota
	OpWrite
	OpFlush
	OpWriteZeroes
	OpDeallocate
	// OpCompareAndWrite is a write with a Request.Comparison. It is never sent twice: if it may have run, it ends
	// with UnknownFate, even when it is cancelled or replayed.
	OpCompareAndWrite
)

// Modifies reports whether the operation changes blocks.
func (op Op) Modifies() bool { return op != OpRead && op != OpFlush }

// Request is one block I/O. Its submitter owns the memory and may reuse it from Done on.
type Request struct {
	Op Op
	// FUA asks for a write to be durable when it completes.
	FUA bool
	// Replayed marks a request that a dead predecessor may have sent already.
	// A device that could still be overtaken by that copy waits it out first.
	Replayed bool
	// Unbounded adds that the predecessor may have changed any other block as
	// well, because the request is not the whole of its command. A flush may have it too.
	Unbounded bool
	Blocks    uint32
	LBA       uint64
	// Extents, unless it is empty, replaces LBA and Blocks in a deallocation. None of them is empty.
	Extents []Extent
	// Reach, unless it is empty, narrows Unbounded in a flush to these blocks. A device that moves blocks must move or drop it.
	Reach Extent
	// Deadline, unless it is zero, is when a device that waits should give up, on the scale of Poller.Now.
	Deadline time.Duration
	// AtTarget is where a remote device adds the time for which the request's commands were with its target.
	AtTarget time.Duration

	// Data holds the steps of the layers above. Each layer appends its own,
	// and the lowest binds a buffer and finishes it.
	Data accel.Sequence
	// Done receives the outcome. Bind it once, not for each I/O.
	Done func(nvme.Status)

	// Holder is for the lowest device, to find its own state from Cancel.
	Holder any

	queued list.Node[Request]
	parent *IO // if a Disk made the request

	// Comparison is valid only in an OpCompareAndWrite.
	Comparison *Comparison
}

// StatusOf returns the status for the outcome of an accel sequence.
func StatusOf(err error) nvme.Status {
	switch {
	case err == nil:
		return nvme.Success
	case errors.Is(err, accel.ErrAborted):
		return nvme.AbortRequested
	case errors.Is(err, accel.ErrDigest):
		return nvme.TransientTransportError
	case errors.Is(err, accel.ErrUnmapped), errors.Is(err, accel.ErrFault):
		return nvme.DataTransferError
	case errors.Is(err, accel.ErrDamaged):
		return nvme.UnrecoveredReadError | nvme.DoNotRetry
	default:
		return nvme.InternalError
	}
}
