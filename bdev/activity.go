package bdev

import (
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/nvme"
)

// Activity is what a disk has done, and what it is still doing.
type Activity struct {
	Stats      Stats
	Offloads   OffloadStats
	InFlight   int           // IOs that are submitted and not done
	Oldest     time.Duration // since the fetch of the oldest of them
	Throttling LimiterStats  // this disk's waits, for its own limiter or for a shared one
}

// Activity waits for the pollers, and returns the sum of what they know.
func (d *Disk) Activity() *Activity {
	sum := new(Activity)
	for _, c := range d.allChannels() {
		c.poller.Call(func() { c.addTo(sum) })
	}
	return sum
}

func (d *Disk) allChannels() []*DiskChannel {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.channels
}

func (c *DiskChannel) addTo(sum *Activity) {
	addStats(sum.Stats[:], c.stats[:])
	if c.offloads != nil {
		addStats(sum.Offloads[:], c.offloads.stats[:])
	}
	sum.Throttling.Delays += c.limits.throttling.Delays
	sum.Throttling.Delayed += c.limits.throttling.Delayed
	for io := c.ios.Front(); io != nil; io = io.node.Next() {
		if io.isCounted() {
			sum.InFlight++
			sum.Oldest = max(sum.Oldest, c.poller.Now()-io.Fetched)
		}
	}
}

// isCounted is true of a host's own commands.
func (io *IO) isCounted() bool { return !io.control && io.whole == nil }

func (c *DiskChannel) count(stats *OperationStats, io *IO, status nvme.Status) {
	stats.record(io.bytes, c.poller.Now()-io.Fetched, io.request.AtTarget, status == nvme.Success)
	if status != nvme.Success {
		c.disk.noteFailure(status)
	}
	if !c.summaryTimer.IsSet() && !c.closed {
		c.summaryTimer.Reset(summaryDelay)
	}
}

func (d *Disk) noteFailure(status nvme.Status) {
	switch status.Code() {
	case nvme.AbortRequested, nvme.CompareFailure, nvme.InvalidField, nvme.LBAOutOfRange, nvme.NamespaceWriteProtected,
		nvme.CommandSequenceError, nvme.CommandSizeLimitExceeded, nvme.IncompatibleNamespace, nvme.OverlappingIORange:
	default:
		d.lastFailure.Store(uint32(status.Code()))
		d.failures.Add(1)
	}
}

// Failures counts the IOs that failed, but for those that a host cancelled or should not have asked for, and gives
// the status of the latest. It does not wait.
func (d *Disk) Failures() (count uint64, latest nvme.Status) {
	return d.failures.Load(), nvme.Status(d.lastFailure.Load())
}

// summaryDelay is how far a Summary may lag. In return, an IO writes nothing that another poller reads.
const summaryDelay = 250 * time.Millisecond

// Summary is the part of Activity that can be had without waiting.
type Summary struct {
	Read, Write OperationStats // without AtTarget
	Throttling  LimiterStats
}

// Summary is up to a quarter of a second old. It does not wait, so a poller may call it.
func (d *Disk) Summary() (sum Summary) {
	for _, c := range d.allChannels() {
		c.summary.read.addTo(&sum.Read)
		c.summary.write.addTo(&sum.Write)
		sum.Throttling.Delays += c.summary.delays.Load()
		sum.Throttling.Delayed += time.Duration(c.summary.delayed.Load())
	}
	return sum
}

// sharedSummary is written by one poller, and read by anyone.
type sharedSummary struct {
	read, write     sharedOperation
	delays, delayed atomic.Uint64
}

type sharedOperation struct {
	commands, errors, bytes, time atomic.Uint64
	latency                       [LatencyBuckets]atomic.Uint64
}

func (c *DiskChannel) shareSummary() {
	c.summary.read.set(&c.stats[OperationRead])
	c.summary.write.set(&c.stats[OperationWrite])
	c.summary.delays.Store(c.limits.throttling.Delays)
	c.summary.delayed.Store(uint64(c.limits.throttling.Delayed))
}

func (s *sharedOperation) set(from *OperationStats) {
	s.commands.Store(from.Commands)
	s.errors.Store(from.Errors)
	s.bytes.Store(from.Bytes)
	s.time.Store(uint64(from.Time))
	for bucket, count := range from.Latency {
		if count != 0 {
			s.latency[bucket].Store(count)
		}
	}
}

func (s *sharedOperation) addTo(sum *OperationStats) {
	sum.Commands += s.commands.Load()
	sum.Errors += s.errors.Load()
	sum.Bytes += s.bytes.Load()
	sum.Time += time.Duration(s.time.Load())
	for bucket := range s.latency {
		sum.Latency[bucket] += s.latency[bucket].Load()
	}
}
