package workload

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

// PerfOptions shapes a timed load. The zero value reads 4 KiB at random, 32 at a time, until it is cancelled.
type PerfOptions struct {
	NSID         uint32 // 0 for the first namespace
	Range        Range
	IOBytes      int
	WritePercent int
	Sequential   bool
	Queues       int
	Depth        int // of each queue
	Seed         uint64
	// Warmup runs before Duration, and is left out of the result.
	Warmup, Duration time.Duration
	// Spin polls without sleeping, but yields the CPU. Open the controller with Options.Poll to spare it the interrupts.
	Spin bool
	// Progress, if set, is called on another goroutine every ProgressInterval, by default a second.
	Progress         func(Progress)
	ProgressInterval time.Duration
}

// Progress is the rate over the last interval.
type Progress struct {
	Elapsed        time.Duration // including the warm-up
	IOs            uint64        // since the start
	IOPS           float64
	BytesPerSecond float64
}

// PerfResult is what a timed load achieved.
type PerfResult struct {
	Elapsed        time.Duration `json:"elapsed_ns"`
	Reads          uint64        `json:"reads"`
	Writes         uint64        `json:"writes"`
	IOPS           float64       `json:"iops"`
	BytesPerSecond float64       `json:"bytes_per_second"`
	Latency        Latency       `json:"latency"`
}

// Perf runs a timed load. Its writes destroy the data in the range. A failed command ends it.
func Perf(ctx context.Context, c *host.Controller, o PerfOptions) (PerfResult, error) {
	o.IOBytes, o.Queues, o.Depth = cmp.Or(o.IOBytes, 4096), cmp.Or(o.Queues, 1), cmp.Or(o.Depth, 32)
	shape, err := o.shape(context.WithoutCancel(ctx), c)
	if err != nil {
		return PerfResult{}, err
	}
	var workers []*perfWorker
	l := load{queues: o.Queues, depth: o.Depth, slotBytes: shape.slotBytes, spin: o.Spin}
	if o.Duration > 0 {
		l.duration = o.Warmup + o.Duration
	}
	l.newWorker = func(queue int, memory host.Buffer) worker {
		workers = append(workers, shape.newWorker(queue, memory))
		return workers[queue]
	}
	stopProgress := shape.reportProgress()
	elapsed, err := l.run(ctx, c)
	stopProgress()

	result := PerfResult{Elapsed: max(elapsed-o.Warmup, 1)}
	var latencies histogram
	for _, w := range workers {
		latencies.merge(&w.latencies)
		result.Writes += w.writes
	}
	result.Reads, result.Latency = latencies.count-result.Writes, latencies.summary()
	result.IOPS = float64(latencies.count) / result.Elapsed.Seconds()
	result.BytesPerSecond = result.IOPS * float64(o.IOBytes)
	return result, err
}

// perfShape is what the workers share.
type perfShape struct {
	PerfOptions
	ns        *host.Namespace
	firstLBA  uint64
	places    uint64 // at which an I/O can start
	ioBlocks  int
	slotBytes int
	completed atomic.Uint64
}

func (o PerfOptions) shape(ctx context.Context, c *host.Controller) (*perfShape, error) {
	if o.WritePercent < 0 || o.WritePercent > 100 {
		return nil, fmt.Errorf("the share of writes must be from 0 to 100, not %d", o.WritePercent)
	}
	if o.Duration < 0 || o.Warmup < 0 {
		return nil, fmt.Errorf("the duration (%v) and warm-up (%v) cannot be negative", o.Duration, o.Warmup)
	}
	ns, err := c.Namespace(ctx, o.NSID)
	if err != nil {
		return nil, err
	}
	if err := checkIOBytes(c, ns, o.IOBytes); err != nil {
		return nil, err
	}
	first, blocks, err := o.Range.blocks(ns)
	if err != nil {
		return nil, err
	}
	s := &perfShape{PerfOptions: o, ns: ns, firstLBA: first, ioBlocks: o.IOBytes / ns.BlockBytes}
	s.slotBytes = (o.IOBytes + nvme.PageBytes - 1) &^ (nvme.PageBytes - 1)
	if s.places = blocks / uint64(s.ioBlocks); s.places == 0 {
		return nil, fmt.Errorf("the range is shorter than one I/O of %d bytes", o.IOBytes)
	}
	return s, nil
}

func (s *perfShape) reportProgress() (stop func()) {
	if s.Progress == nil {
		return func() {}
	}
	stopped := make(chan struct{})
	var reporting sync.WaitGroup
	reporting.Go(func() {
		ticker := time.NewTicker(cmp.Or(s.ProgressInterval, time.Second))
		defer ticker.Stop()
		for start, last := time.Now(), (Progress{}); ; {
			select {
			case <-stopped:
				return
			case <-ticker.C:
			}
			p := Progress{Elapsed: time.Since(start), IOs: s.completed.Load()}
			p.IOPS = float64(p.IOs-last.IOs) / (p.Elapsed - last.Elapsed).Seconds()
			p.BytesPerSecond = p.IOPS * float64(s.IOBytes)
			s.Progress(p)
			last = p
		}
	})
	return func() {
		close(stopped)
		reporting.Wait()
	}
}

type perfSlot struct {
	started time.Duration
	lba     uint64
	write   bool
}

type perfWorker struct {
	*perfShape
	memory    host.Buffer
	random    *rand.Rand
	place     uint64
	slots     []perfSlot
	writes    uint64
	latencies histogram
}

func (s *perfShape) newWorker(queue int, memory host.Buffer) *perfWorker {
	w := &perfWorker{
		perfShape: s, memory: memory, slots: make([]perfSlot, s.Depth),
		random: rand.New(rand.NewPCG(s.Seed, uint64(queue))), place: s.places / uint64(s.Queues) * uint64(queue),
	}
	fillNoise(memory.Bytes, w.random.Uint64())
	for at := 0; at < len(memory.Bytes); at += s.ns.BlockBytes {
		copy(memory.Bytes[at:], BlockMagic)
	}
	return w
}

func (w *perfWorker) next(slot int, command *nvme.Command, now time.Duration) (host.Buffer, bool) {
	if !w.Sequential {
		w.place = w.random.Uint64N(w.places)
	} else if w.place == w.places {
		w.place = 0
	}
	s := perfSlot{started: now, lba: w.firstLBA + w.place*uint64(w.ioBlocks), write: w.random.IntN(100) < w.WritePercent}
	w.place++
	w.slots[slot] = s
	*command = w.ns.Command(opcodeOf(s.write), s.lba, w.ioBlocks)
	return w.memory.Slice(slot*w.slotBytes, w.IOBytes), true
}

func (w *perfWorker) done(slot int, status nvme.Status, now time.Duration) error {
	s := &w.slots[slot]
	if err := status.Err(); err != nil {
		return commandError(s.write, s.lba, w.ioBlocks, err)
	}
	if w.Progress != nil {
		w.completed.Add(1)
	}
	if now >= w.Warmup {
		w.latencies.add(now - s.started)
		if s.write {
			w.writes++
		}
	}
	return nil
}

func opcodeOf(write bool) uint8 {
	if write {
		return nvme.OpWrite
	}
	return nvme.OpRead
}

func commandError(write bool, lba uint64, blocks int, err error) error {
	verb := "read"
	if write {
		verb = "write"
	}
	return fmt.Errorf("%s %d blocks at block %d: %w", verb, blocks, lba, err)
}
