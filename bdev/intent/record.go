package intent

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/poller"
)

// Record is one volume's write intents. Any goroutine may use it. Of its methods, a poller may call only SetFenced.
type Record struct {
	path    string
	now     func() int64
	writing atomic.Bool // state.Writing is set, so a write needs no lock

	mu      sync.Mutex // never held across a wait
	state   *state     // in mapping, while there is one
	mapping []byte
	fence   *blockRange // that of SetFenced
}

// Wrap returns a device that records that it is written to, before it passes the first write on.
func (r *Record) Wrap(below bdev.Device) bdev.Device { return device{below, r} }

type device struct {
	bdev.Device
	record *Record
}

func (d device) Open(p *poller.Poller) bdev.Channel { return &channel{d.Device.Open(p), d.record} }

type channel struct {
	bdev.Channel
	record *Record
}

func (c *channel) Submit(r *bdev.Request) {
	if r.Op.Modifies() && !c.record.writing.Load() {
		c.record.beginWriting()
	}
	c.Channel.Submit(r)
}

func (r *Record) beginWriting() {
	r.mu.Lock()
	defer r.mu.Unlock()
	atomic.StoreUint64(&r.state.Writing, 1)
	r.writing.Store(true)
}

// SetFenced records whether a write that was given up may still land, on any block.
func (r *Record) SetFenced(fenced bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case fenced && r.fence == nil:
		r.fence = r.state.begin(0, everyBlock, r.now())
	case !fenced && r.fence != nil:
		r.fence.finish(0)
		r.fence = nil
	}
}

// Remaining is how long it will be until the last deadline has passed.
func (r *Record) Remaining() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.remaining(r.now())
}

func (r *Record) remaining(now int64) time.Duration {
	last := now
	for i := range r.state.Ranges {
		last = max(last, r.state.Ranges[i].Deadline)
	}
	return time.Duration(last - now)
}

// Quiesce is called before the volume is opened, and reports whether an old write may still land.
// If so, the caller must send no write for fenceTime. A restart within that time then has no new write to wait for.
func (r *Record) Quiesce(fenceTime time.Duration) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.now()
	if r.remaining(now) == 0 {
		atomic.StoreInt64(&r.state.QuiescedUntil, 0)
		return false
	}
	r.abandonInFlight(now) // A replay that is cancelled while the volume is quiesced would leave no trace.
	atomic.StoreInt64(&r.state.QuiescedUntil, now+int64(fenceTime))
	return true
}

// NotReplayed is for a volume whose front end has turned out not to replay the
// writes that were in flight. It reports whether one of them may still land.
func (r *Record) NotReplayed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.abandonInFlight(r.now())
}

func (r *Record) abandonInFlight(now int64) bool {
	until := r.state.InFlightUntil
	r.state.add(0, everyBlock, until, now)
	atomic.StoreInt64(&r.state.InFlightUntil, 0)
	return until > now
}

// Close leaves the record to the next process. Every write must have ended or been fenced. Later calls change only a copy.
func (r *Record) Close() {
	if mapping := r.detach(); mapping != nil {
		_ = unix.Munmap(mapping) // It fails only for what is not mapped.
	}
}

func (r *Record) detach() (mapping []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	atomic.StoreUint64(&r.state.Writing, 0)
	atomic.StoreInt64(&r.state.InFlightUntil, 0)
	mapping = r.mapping
	r.state, r.mapping, r.fence = new(*r.state), nil, nil
	return mapping
}

// Remove closes and deletes the record of a volume on which no write can land.
func (r *Record) Remove() {
	r.Close()
	os.Remove(r.path) // One that stays costs the next process a wait at worst.
}
