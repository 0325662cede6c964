package nvmf

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/poller"
)

// ControllerConfig describes a controller. The zero value is a PCIe controller that takes only PRPs.
type ControllerConfig struct {
	ID        uint16 // CNTLID
	MaxQueues int    // I/O queue pairs, all granted whatever the host asks for; default and limit: MaxQueues

	// Identify reports these for the transport.
	VendorID          uint16
	SubsystemVendorID uint16
	SGLS              uint32
	ShadowDoorbells   bool

	// RetryTime is the sum of the delays that a host is asked to leave between
	// six tries of a command whose volume cannot be reached. Zero asks for none.
	RetryTime time.Duration

	// Fabrics is nil for PCIe.
	Fabrics *FabricsConfig
	// State is where the controller keeps its state: zero, or a predecessor's
	// that passed Validate. Add the namespaces before adopting one. Default: the heap.
	State *ControllerState
}

// FabricsConfig describes a controller that a host reaches over a network. Its functions run on the home poller.
type FabricsConfig struct {
	HostID         [16]byte
	QueueEntries   int
	InCapsuleBytes int
	// KeepAlive is how long the host may send no Keep Alive before Expired is called. Zero is for ever.
	KeepAlive time.Duration
	Expired   func()
	// DiscoveryLog returns the whole log, if the subsystem is nvme.DiscoveryNQN.
	DiscoveryLog func() []byte
}

// Controller is one host's view of a subsystem. Only its home poller may use it, except where a method says otherwise.
type Controller struct {
	subsystem   *Subsystem
	home        *poller.Poller
	config      ControllerConfig
	state       *ControllerState
	retryDelays retryDelays

	admin     Queue
	parked    []*Request // Asynchronous Event Requests
	shutdown  *shutdown
	closed    bool
	keepAlive *poller.Timer
	timeout   time.Duration // of keepAlive

	notifications notifications
	hashes        loadedHashes
	copyFormats   atomic.Uint32 // the optional ones that the host has enabled

	writeThrough  atomic.Bool // every write must be durable when it completes
	delaysRetries atomic.Bool // the host has enabled retry delays
	openQueues    atomic.Int32
	busyUntil     atomic.Int64 // the busy time is counted up to here
	errorMu       sync.Mutex
}

// NewController adds a controller. Call it on home, or before home knows of it unless it has a keep-alive timeout.
func (s *Subsystem) NewController(home *poller.Poller, config ControllerConfig) *Controller {
	if config.Fabrics == nil && s.config.ControllerID != 0 {
		config.ID = s.config.ControllerID
	}
	config.MaxQueues = min(cmp.Or(config.MaxQueues, MaxQueues), MaxQueues)
	c := &Controller{subsystem: s, home: home, config: config, state: config.State, retryDelays: splitRetryTime(config.RetryTime)}
	if c.state == nil {
		c.state = new(ControllerState)
	}
	c.admin = Queue{controller: c, group: s.groupOn(home)}
	if config.Fabrics != nil {
		c.keepAlive = home.NewTimer(config.Fabrics.Expired)
		c.setKeepAlive(config.Fabrics.KeepAlive)
	}

	// With the lock held, a change is either seen here or announced afterwards.
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.state.version == 0 {
		c.state.createdUnix = time.Now().Unix()
		c.forgetHost()
		if config.Fabrics == nil { // A host on a fabric may remember an earlier controller's namespaces.
			c.state.absent = everyNamespace
		}
		commit.Store32(&c.state.version, stateVersion)
	} else if c.state.running != 0 {
		for _, ns := range s.active() {
			ns.noteWrite() // The predecessor may have had some.
		}
	}
	if extra := &c.state.extra; extra.timestampBase == 0 && extra.timestampSet == 0 {
		extra.timestampBase = time.Now().UnixMilli()
	}
	c.applyFeatures()
	c.noticeChanges(0)
	s.controllers[c] = struct{}{}
	return c
}

// Reset is the controller's part of any reset. It cancels parked Asynchronous
// Event Requests, whose completions the transport drops, and restores the features' defaults
// (NVMe 1.4, Resets).
func (c *Controller) Reset() {
	c.cancelOwnRequests()
	if c.state.used != 0 {
		c.state.used = 0
		c.state.resets++
	}
	c.forgetHost()
}

// HostLeft is the controller's loss of power. It counts as unsafe unless a Shutdown came after the last admin command.
func (c *Controller) HostLeft() {
	c.state.absent, c.state.cache = everyNamespace, cacheUnreported
	c.applyFeatures()
	if c.state.running != 0 {
		c.state.running = 0
		c.state.unsafeShutdowns++
	}
}

func (c *Controller) forgetHost() {
	c.state.features = defaultFeatures()
	c.state.extra = extraFeatures{timestampBase: time.Now().UnixMilli()}
	c.applyFeatures()
	c.noticeChanges(0)
	c.state.events.clear()
	c.notifications = notifications{}
	c.hashes.forget()
}

func (c *Controller) cancelOwnRequests() {
	for len(c.parked) > 0 {
		c.parked[0].Cancel()
	}
	c.cancelShutdown()
}

// Close cancels parked Asynchronous Event Requests, and leaves the state as it
// is. Once its transport's requests are complete too, nothing touches that memory.
func (c *Controller) Close() {
	c.closed = true
	c.cancelOwnRequests()
	if c.keepAlive != nil {
		c.keepAlive.Stop()
	}
	c.subsystem.mu.Lock()
	defer c.subsystem.mu.Unlock()
	delete(c.subsystem.controllers, c)
}

// setKeepAlive rounds the timeout up to the granularity in KAS (NVMe 1.4, 7.12).
func (c *Controller) setKeepAlive(timeout time.Duration) {
	c.timeout = (timeout + keepAliveUnit - 1).Truncate(keepAliveUnit)
	if c.timeout == 0 {
		c.keepAlive.Stop()
	} else {
		c.keepAlive.Reset(c.timeout)
	}
}

// reportWriteCache notes that Identify has told the host of a cache, which it always does: any volume
// may have one. A driver that was told otherwise does not ask again, so that stays on record.
func (c *Controller) reportWriteCache() {
	if c.state.cache == cacheUnreported {
		c.state.cache = cachePresent
		c.applyFeatures()
	}
}

// applyFeatures publishes what I/O queues need. They write through unless the host knows that it must flush.
func (c *Controller) applyFeatures() {
	c.writeThrough.Store(c.state.cache != cachePresent || c.state.features.writeCache == 0)
	c.copyFormats.Store(c.state.extra.copyFormats & optionalCopyFormats)
	c.delaysRetries.Store(c.state.extra.advancedRetry != 0 && c.config.RetryTime > 0)
}

// markBusy counts the milliseconds of a command that no other has counted, and returns when the last ends.
func (c *Controller) markBusy(started, now time.Duration) time.Duration {
	until := now.Truncate(time.Millisecond) + time.Millisecond
	counted := time.Duration(c.busyUntil.Load())
	if counted < until && c.busyUntil.CompareAndSwap(int64(counted), int64(until)) {
		from := max(counted, started.Truncate(time.Millisecond))
		c.state.busyMilliseconds.Add(uint64((until - from).Milliseconds()))
	}
	return until
}
