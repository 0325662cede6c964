package bdev

import (
	"cmp"

	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
)

// OffloadKind is what an Offload does. A Disk tells only a copy from the rest, and counts each kind apart.
type OffloadKind uint8

// The kinds.
const (
	OffloadCopy OffloadKind = iota
	OffloadVerify
	OffloadCRC32C
	OffloadSHA256
	OffloadBlockMap
)

func (k OffloadKind) String() string {
	return [...]string{"copy", "verify", "crc32c", "sha256", "block_map"}[k]
}

// Source is blocks that an Offload reads. Its channel is on the same poller, and may be another disk's.
type Source struct {
	Channel *DiskChannel
	Extent
}

// Offload makes an IO one whose data stays on the card. Its sources are read into buffers, in pieces of up to
// MaxTransferBytes. Each read and write passes its disk's checks, limiters and quiesced ranges, as a host's does.
type Offload struct {
	Kind OffloadKind
	// Sources have the IO's Blocks in all, and none is empty. A copy writes them one after another from the IO's LBA on.
	Sources []Source
	// Consume, unless it is nil, gets each piece in order, with the number of blocks before it. A failure ends
	// the IO. It is not called after the IO is cancelled.
	Consume func(before uint32, data []byte) nvme.Status

	node list.Node[Offload]
	offloadProgress
}

type offloadProgress struct {
	io       *IO
	fence    *IO    // while the device learns of a predecessor's copy
	next     cursor // where the next piece starts
	started  uint32 // blocks
	consumed uint32
	pieces   int
	failure  nvme.Status
}

// cursor is a place in a list of sources.
type cursor struct {
	index int
	skip  uint32
}

// take moves past as many blocks as one source has, up to most, and returns them.
func (c *cursor) take(sources []Source, most uint32) Source {
	s := sources[c.index]
	s.LBA, s.Blocks = s.LBA+uint64(c.skip), min(s.Blocks-c.skip, most)
	if c.skip += s.Blocks; c.skip == sources[c.index].Blocks {
		*c = cursor{index: c.index + 1}
	}
	return s
}

// SubmitOffload is Submit for an offload, or Fail if the front end's verdict is not nvme.Success. io.Op is not used.
// A replayed copy fences the IO's blocks even then, so they must cover all that the predecessor may have written.
//
// A channel runs its offloads in the order of submission. Unlike another IO, one fails when the disk's Timeout has
// passed even if it was only throttled, since it may be many times longer than any read.
func (c *DiskChannel) SubmitOffload(io *IO, o *Offload, verdict nvme.Status) {
	io.begin(c)
	io.offload, o.offloadProgress = o, offloadProgress{io: io, failure: verdict}
	if verdict == nvme.Success {
		o.failure = o.check()
	}
	if c.offloads == nil {
		c.offloads = newOffloader(c)
	}
	c.offloads.add(o)
	if io.Replayed && o.Kind == OffloadCopy && !c.closed && io.LBA < c.disk.info.Load().Blocks {
		o.fenceDestination()
	}
	o.finishIfIdle()
}

func (o *Offload) check() nvme.Status {
	io, c := o.io, o.io.channel
	if c.closed {
		return nvme.AbortRequested
	}
	copies := o.Kind == OffloadCopy
	if copies {
		if status := c.check(OperationWrite, io.LBA, io.Blocks); status != nvme.Success {
			return status
		}
	}
	for _, s := range o.Sources {
		switch status := s.Channel.check(OperationRead, s.LBA, s.Blocks); {
		case s.Channel.disk.blockShift != c.disk.blockShift:
			return nvme.IncompatibleNamespace | nvme.DoNotRetry
		case status != nvme.Success:
			return status
		case copies && s.Channel == c && s.LBA < io.LBA+uint64(io.Blocks) && io.LBA < s.End():
			return nvme.OverlappingIORange | nvme.DoNotRetry // A replay would read what the first try had changed.
		}
	}
	return nvme.Success
}

// fenceDestination covers the whole copy at once. Its pieces are then ordinary writes, which wait for that fence.
func (o *Offload) fenceDestination() {
	io, c := o.io, o.io.channel
	o.fence = &IO{Op: OperationFlush, Fetched: io.Fetched, whole: io, Done: func(nvme.Status) {
		o.fence = nil
		c.offloads.sweepSoon()
	}}
	o.fence.begin(c)
	o.fence.request.Reach = Extent{io.LBA, io.Blocks}
	o.fence.fence()
}

// stop makes the offload end with status, unless it has failed already.
func (o *Offload) stop(status nvme.Status) {
	o.failure = cmp.Or(o.failure, status)
	offloads := o.io.channel.offloads
	for _, p := range offloads.pieces {
		if p.offload == o {
			p.io.Cancel()
		}
	}
	if o.fence != nil {
		o.fence.Cancel()
	}
	offloads.sweepSoon()
}

func (o *Offload) needsPiece() bool { return o.failure == nvme.Success && o.started < o.io.Blocks }

func (o *Offload) finishIfIdle() {
	if o.pieces > 0 || o.fence != nil || o.needsPiece() {
		return
	}
	io, c := o.io, o.io.channel
	c.offloads.remove(o)
	io.bytes = uint64(io.Blocks) << c.disk.blockShift
	c.count(&c.offloads.stats[o.Kind], io, o.failure)
	io.offload, o.io = nil, nil
	c.ios.Remove(&io.node)
	c.noteProgress()
	io.channel = nil
	io.Done(o.failure)
}
