package bdev

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// maxPieces is how many buffers the offloads of one channel have between them.
const maxPieces = 4

// OffloadStats counts a disk's offloads, indexed by OffloadKind. A copy counts at its destination.
type OffloadStats [OffloadBlockMap + 1]OperationStats

// offloader runs a channel's offloads. It works only at the end of a turn, never inside a device's callback.
type offloader struct {
	channel *DiskChannel
	queue   list.List[Offload]
	pieces  []*piece
	buffers buffers
	sweep   bool // an offload without pieces may be over

	job    poller.Job
	expiry *poller.Timer
	waiter accel.Waiter
	stats  OffloadStats
}

func newOffloader(c *DiskChannel) *offloader {
	s := &offloader{channel: c}
	s.job.Run, s.waiter.Resume, s.expiry = s.step, s.stepSoon, c.poller.NewTimer(s.expire)
	return s
}

func (s *offloader) stepSoon() { s.channel.poller.Defer(&s.job) }

func (s *offloader) sweepSoon() {
	s.sweep = true
	s.stepSoon()
}

func (s *offloader) add(o *Offload) {
	s.queue.Push(&o.node, o)
	if c := s.channel; c.disk.options.Timeout != 0 && !s.expiry.IsSet() {
		s.expiry.Reset(o.io.Fetched + c.disk.options.Timeout - c.poller.Now())
	}
	s.stepSoon()
}

func (s *offloader) remove(o *Offload) {
	s.queue.Remove(&o.node)
	if s.queue.Len() == 0 {
		s.expiry.Stop()
		s.channel.poller.Accel().Pool().Leave(&s.waiter)
	}
}

// expire fails the offloads that are past the disk's timeout, with a status that a host may retry.
func (s *offloader) expire() {
	for o := s.queue.Front(); o != nil; o = o.node.Next() {
		if left := o.io.Fetched + s.channel.disk.options.Timeout - s.channel.poller.Now(); left > 0 {
			s.expiry.Reset(left)
			return
		}
		o.stop(nvme.NamespaceNotReady)
	}
}

// step computes over one piece at most, so that a poller's other work comes in between.
func (s *offloader) step() {
	computed := false
	for _, p := range s.pieces {
		switch o := p.offload; {
		case o == nil || p.io.channel != nil:
		case o.failure != nvme.Success:
			s.channel.poller.Accel().Drain() // A driver may still hold the buffer of a cancelled request.
			s.release(p)
		case p.submitNext():
		case o.Consume == nil:
			s.release(p)
		case p.before == o.consumed && !computed:
			computed, o.consumed = true, o.consumed+p.blocks
			if status := o.Consume(p.before, p.buffer); status != nvme.Success {
				o.stop(status)
			}
			s.release(p)
			s.stepSoon()
		}
	}
	if s.sweep {
		s.sweep = false
		for o := s.queue.Front(); o != nil; {
			next := o.node.Next()
			o.finishIfIdle()
			o = next
		}
	}
	s.startPieces()
}

func (s *offloader) startPieces() {
	for o := s.queue.Front(); o != nil; o = o.node.Next() {
		for o.needsPiece() {
			p := s.acquire(o)
			if p == nil {
				return
			}
			p.start(o)
		}
	}
}

// acquire returns a piece with a buffer for o's next blocks, or has step run again when there may be one.
func (s *offloader) acquire(o *Offload) *piece {
	c := s.channel
	var buffer []byte
	switch blocks := min(o.io.Blocks-o.started, c.maxBlocks()); {
	case s.buffers.inUse == 0:
		if buffer = s.buffers.first(c, blocks, o.Kind == OffloadCopy && c.isAtomic(o.io.Blocks)); buffer == nil {
			c.poller.Accel().Pool().Wait(&s.waiter)
		}
	case s.buffers.inUse < maxPieces:
		buffer = s.buffers.further(c, blocks)
	}
	if buffer == nil {
		return nil
	}
	if s.buffers.inUse > len(s.pieces) {
		p := &piece{offloader: s}
		p.io.Done = p.done
		s.pieces = append(s.pieces, p)
	}
	free := 0
	for s.pieces[free].offload != nil {
		free++
	}
	p := s.pieces[free]
	p.blocks, p.buffer = uint32(len(buffer)>>c.disk.blockShift), buffer
	return p
}

func (s *offloader) release(p *piece) {
	o := p.offload
	s.buffers.put(s.channel, p.buffer)
	p.offload, p.buffer, p.region, p.io.whole = nil, nil, accel.Region{}, nil
	o.pieces--
	o.finishIfIdle()
}

// piece is up to MaxTransferBytes of an offload. It gathers its sources one after another, so a copy that fits is
// one write, and as atomic as one.
type piece struct {
	offloader *offloader
	offload   *Offload // nil while it is free
	buffer    []byte

	before, blocks uint32 // its place in the offload
	filled         uint32
	from           cursor
	written        bool

	io     IO
	on     *DiskChannel // where io went
	region accel.Region
}

func (p *piece) start(o *Offload) {
	p.offload, p.before, p.filled, p.from, p.written = o, o.started, 0, o.next, false
	for left := p.blocks; left > 0; {
		left -= o.next.take(o.Sources, left).Blocks
	}
	o.started += p.blocks
	o.pieces++
	p.submitNext()
}

// submitNext reports whether there was anything left to read or write.
func (p *piece) submitNext() bool {
	o, c := p.offload, p.offloader.channel
	switch {
	case p.filled < p.blocks:
		source := p.from.take(o.Sources, p.blocks-p.filled)
		data := p.buffer[p.filled<<c.disk.blockShift:][:source.Blocks<<c.disk.blockShift]
		p.filled += source.Blocks
		p.submit(source.Channel, OperationRead, source.Extent, data)
	case o.Kind == OffloadCopy && !p.written:
		p.written = true
		p.submit(c, OperationWrite, Extent{o.io.LBA + uint64(p.before), p.blocks}, p.buffer)
	default:
		return false
	}
	return true
}

func (p *piece) submit(on *DiskChannel, op Operation, blocks Extent, data []byte) {
	io, whole := &p.io, p.offload.io
	io.Op, io.LBA, io.Blocks = op, blocks.LBA, blocks.Blocks
	io.whole, io.FUA, io.Fetched = whole, whole.FUA && op == OperationWrite, whole.Fetched
	p.on, p.region = on, accel.Region{Bytes: data}
	io.Data().Begin(on.poller.Accel(), len(data))
	io.Data().AppendCopy(&p.region)
	on.Submit(io)
}

func (p *piece) done(status nvme.Status) {
	o, on := p.offload, p.on
	o.io.request.AtTarget += p.io.request.AtTarget
	p.on = nil
	if status != nvme.Success && o.failure == nvme.Success {
		switch {
		case on == p.offloader.channel:
		case on.closed: // The source is gone, and nobody asked for an abort.
			status = nvme.InvalidField | nvme.DoNotRetry
		default:
			on.disk.noteFailure(status)
		}
		o.failure = status
		p.offloader.sweep = true
	}
	p.offloader.stepSoon()
}
