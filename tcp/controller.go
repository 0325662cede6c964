package tcp

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	// adminDepth fills the smallest admin queue that a target may have (NVMe 2.1, Discovery Log Page: ASQSZ).
	adminDepth = 31
	// reservedAdminSlots keeps room for one keep-alive and one event request.
	reservedAdminSlots = 2

	// maxUnsentBytes bounds what the kernel keeps for a target that has stopped reading. It takes a whole batch.
	maxUnsentBytes = pipelineBytes

	statusPollInterval = 5 * time.Millisecond
)

// Controller is an association with one controller of a target. It is safe for concurrent use.
type Controller struct {
	options    Options
	info       Info
	admin      *blockingConn
	pageShift  uint          // of the smallest page, over 4 KiB
	adminSlots chan struct{} // a semaphore for the commands of execute
	events     chan nvme.AsyncEvent

	targetKeepAlive atomic.Int64 // Info.KeepAlive, once it is known
	connected       atomic.Bool
	shuttingDown    atomic.Bool

	queuesMu sync.Mutex
	queues   []*Queue
}

// Info is what connecting found out. It does not change.
type Info struct {
	ID       uint16
	Identify nvme.IdentifyController
	// KeepAlive is the timeout that the target applies, which may be longer than the one asked for.
	KeepAlive        time.Duration
	MaxTransferBytes int
	Queues           int // the highest queue id that ConnectQueue takes
	QueueDepth       int

	HeaderDigest  bool
	DataDigest    bool
	Authenticated bool
	TLS           bool
}

// Connect creates and enables a controller. ctx limits only the connecting.
func Connect(ctx context.Context, options Options) (*Controller, error) {
	c, err := connectOnce(ctx, options)
	// A discovery controller that keeps no persistent connections may refuse a keep-alive timeout (NVMe 2.1, 6.3).
	if options.SubNQN == nvme.DiscoveryNQN && !errors.Is(err, ErrNoSubsystem) &&
		(hasStatus(err, nvme.InvalidField) || hasStatus(err, nvme.ConnectInvalidParameters)) {
		options.noKeepAliveTimer = true
		return connectOnce(ctx, options)
	}
	return c, err
}

func connectOnce(ctx context.Context, options Options) (*Controller, error) {
	c := &Controller{
		options:    options,
		adminSlots: make(chan struct{}, adminDepth-reservedAdminSlots),
		events:     make(chan nvme.AsyncEvent),
	}
	err := c.options.complete()
	if err == nil {
		_, err = open(ctx, &c.options, c.setUp)
	}
	if err != nil {
		return nil, fmt.Errorf("connect to %s at %s: %w", options.SubNQN, options.Address, err)
	}
	return c, nil
}

// Info describes the controller. The caller must not change it.
func (c *Controller) Info() *Info { return &c.info }

// Done is closed when the association has ended. No keep-alive is sent after that.
func (c *Controller) Done() <-chan struct{} { return c.admin.lifetime.Done() }

// Err returns why the association ended, or nil while it lasts.
func (c *Controller) Err() error { return c.admin.err() }

// Events delivers the target's asynchronous events, if Options.Notices asked
// for any. The next is requested once one is received. It is never closed.
func (c *Controller) Events() <-chan nvme.AsyncEvent { return c.events }

// Fail resets every connection for the given reason. It waits neither for the
// target nor for the queues' pollers, so a poller may call it.
func (c *Controller) Fail(reason error) { _ = c.admin.fail(reason) }

// Close is Fail with ErrClosed.
func (c *Controller) Close() { c.Fail(ErrClosed) }

// execute runs an admin command and returns dwords 0 and 1 of its completion.
// One that outlasts adminTimeout ends the association.
func (c *Controller) execute(ctx context.Context, name string, command nvme.Command, data []byte) (uint64, error) {
	select {
	case c.adminSlots <- struct{}{}:
	case <-c.Done():
		return 0, fmt.Errorf("%s: %w", name, c.Err())
	case <-ctx.Done():
		return 0, fmt.Errorf("%s: %w", name, context.Cause(ctx))
	}
	result, err := c.admin.execute(ctx, request{name, command, data, c.adminTimeout(), func() { <-c.adminSlots }})
	if hasStatus(err, nvme.AuthenticationRequired) {
		c.Fail(explainDemand(err))
		return 0, fmt.Errorf("%s: %w", name, errAuthenticateAgain) // It is no refusal of this one command.
	}
	return result, err
}

// awaitStatus polls CSTS until the bits of mask read as want.
func (c *Controller) awaitStatus(ctx context.Context, step string, timeout time.Duration, mask, want uint32) error {
	defer c.admin.failAfter(step, timeout)()
	for {
		status, err := c.execute(ctx, "read the controller's status", propertyGet(nvme.RegCSTS), nil)
		switch {
		case err != nil:
			return err
		case uint32(status)&nvme.CSTSFatal != 0:
			return errors.New("the controller reports a fatal error")
		case uint32(status)&mask == want:
			return nil
		}
		time.Sleep(statusPollInterval)
	}
}

// ConnectQueue creates the I/O queue qid, from 1 to Info.Queues, for p. It
// blocks, but never on p: hand the queue over with p.Post or p.Call.
func (c *Controller) ConnectQueue(ctx context.Context, qid uint16, p *poller.Poller) (*Queue, error) {
	q, err := c.connectQueue(ctx, qid, p)
	if err != nil {
		return nil, fmt.Errorf("connect I/O queue %d to %s at %s: %w", qid, c.options.SubNQN, c.options.Address, err)
	}
	p.Post(q.start)
	c.endWithController(q)
	return q, nil
}

// endWithController fails a poller's queues oldest first, so that the order in which their commands are retried does
// not depend on which goroutine runs first.
func (c *Controller) endWithController(q *Queue) {
	c.queuesMu.Lock()
	defer c.queuesMu.Unlock()
	c.queues = append(c.queues, q)
	soFar := c.queues
	context.AfterFunc(c.admin.lifetime, func() {
		q.poller.Post(func() {
			for _, other := range soFar {
				if other.poller == q.poller {
					other.fail(c.Err())
				}
			}
		})
	})
}

func (c *Controller) connectQueue(ctx context.Context, qid uint16, p *poller.Poller) (*Queue, error) {
	if qid == 0 || int(qid) > c.info.Queues {
		return nil, fmt.Errorf("the controller has %d I/O queues", c.info.Queues)
	}
	if err := c.Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.admin.lifetime, func() { cancel(c.Err()) })()
	bc, err := open(ctx, &c.options, func(bc *blockingConn) error {
		setTCPOption(bc.raw, unix.TCP_NOTSENT_LOWAT, maxUnsentBytes)
		growReceiveBuffer(bc.raw)
		probeWhenSilent(bc.raw, c.options.CommandTimeout)
		_, _, err := bc.connect(&c.options, c.info.ID, qid, c.info.QueueDepth)
		return err
	})
	if err != nil {
		return nil, err
	}
	socket, err := bc.detach()
	if err != nil {
		return nil, bc.fail(err)
	}
	return newQueue(queueConfig{
		poller: p, socket: socket, tx: bc.tx, rx: bc.rx,
		controllerID: c.info.ID, depth: c.info.QueueDepth, timeout: c.options.CommandTimeout,
		inCapsuleBytes: inCapsuleBytes(&c.info.Identify),
		maxH2CBytes:    int(min(bc.maxH2CBytes, maxTransferBytes)) &^ (accel.MaxBlockBytes - 1), // whole cipher blocks
		ended:          c.queueEnded, shuttingDown: &c.shuttingDown,
	}), nil
}

func (c *Controller) queueEnded(reason error) {
	if !c.shuttingDown.Load() { // SPDK closes the I/O queues as the first step of a shutdown.
		c.Fail(reason)
	}
}

// inCapsuleBytes is the most data that an I/O command may carry with it (NVMe/TCP 1.0, 3.3.1).
func inCapsuleBytes(id *nvme.IdentifyController) int {
	if id.ICDOFF != 0 { // It must be zero over TCP. R2T works whatever it is.
		return 0
	}
	return int(min(max(int64(id.IOCCSZ)*16-nvme.CommandBytes, 0), maxTransferBytes))
}
