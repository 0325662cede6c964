package vhost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// MaxQueues is the most request queues that a device may offer.
const MaxQueues = 64

// Config sets up a device.
type Config struct {
	// Name starts the names of the device's stored descriptors. It has no dot.
	Name string
	// Pollers take the queues in turn, from the first.
	Pollers []*poller.Poller
	// Balancer, if set, places the queues by load instead, and moves them. It must have all of Pollers.
	Balancer  *balance.Balancer
	MaxQueues int            // default 1
	Store     handover.Store // default: none
	Log       *zap.Logger    // default: none

	// Stopped, if set, is called once the last queue has stopped, its requests have ended and the disk is flushed.
	// The front end waits for it, and so does the destination of a migration.
	//
	// It is not called when a front end disconnects or is adopted. A successor repeats a call that was interrupted.
	Stopped func(context.Context) error
	// Unwritten, if set, reports that neither this process nor a predecessor has written to the disk. A stop then
	// sends no flush.
	Unwritten func() bool
}

// Status describes a device.
type Status struct {
	HasDisk  bool
	Attached bool // a front end is connected
	// KnowsDisk says that it may have read the description of a disk, which it takes any later disk for.
	KnowsDisk bool
	Queues    int // that are started
	InFlight  int
	// Failure says why a queue or a connection was stopped. It lasts until the device next starts.
	Failure string
	// Replays says that Serve adopted a front end, and runs every request that the predecessor left unfinished.
	Replays bool
	// Migrating says that the front end has asked for the dirty log, as it does while it copies the VM.
	Migrating bool

	Interrupts, Stops, Failures, Replayed uint64
}

// Device is one virtio-blk device. Any goroutine but a poller may use it.
type Device struct {
	config   Config
	store    store
	path     string
	listener *net.UnixListener
	cancel   context.CancelCauseFunc
	ended    chan struct{}

	mu       sync.Mutex // guards the disk and the session, and is not held while waiting for the network
	disk     *bdev.Disk
	serial   string
	diskCame chan struct{} // closed while there is a disk
	session  *session

	unflushed   atomic.Bool // a write may have completed since the device last stopped
	failedFlush atomic.Pointer[failedFlush]

	hasDisk, knowsDisk                    atomic.Bool
	attached, replays, logsAll            atomic.Bool
	queues                                [MaxQueues]atomic.Pointer[queue]
	failure                               atomic.Pointer[error]
	interrupts, stops, failures, replayed atomic.Uint64
}

// errEnding is why a session ends when its device does.
var errEnding = errors.New("the device is closing")

// NewDevice returns a device that has no disk, and does not serve yet.
func NewDevice(config Config) (*Device, error) {
	config.MaxQueues, config.Store, config.Log = cmp.Or(config.MaxQueues, 1), cmp.Or(config.Store, handover.None), cmp.Or(config.Log, zap.NewNop())
	if config.MaxQueues < 1 || config.MaxQueues > MaxQueues || len(config.Pollers) == 0 {
		return nil, fmt.Errorf("a device needs a poller, and from 1 to %d queues", MaxQueues)
	}
	config.Log = config.Log.With(zap.String("device", config.Name))
	return &Device{config: config, store: store{config.Store, config.Name + "."}, diskCame: make(chan struct{})}, nil
}

// Serve listens at path, and adopts the front end that a predecessor left. If it fails, it may be called again.
func (d *Device) Serve(path string) (err error) {
	if d.listener, err = listen(path, d.store); err != nil {
		return fmt.Errorf("listen at %s: %w", path, err)
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	d.path, d.cancel, d.ended = path, cancel, make(chan struct{})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unflushed.Store(true)
	d.inheritFailedFlush()
	s, err := d.adopt(ctx)
	if err != nil {
		d.config.Log.Warn("cannot adopt the front end, which must reconnect", zap.Error(err))
	}
	d.replays.Store(s != nil)
	d.setSession(s)
	go d.serve(ctx, s)
	return nil
}

func (d *Device) setSession(s *session) {
	d.session = s
	d.attached.Store(s != nil)
	d.knowsDisk.Store(s != nil && s.record.offered != 0)
}

// serve leaves the last session as it is, for Close or Suspend.
func (d *Device) serve(ctx context.Context, s *session) {
	defer close(d.ended)
	for ; ctx.Err() == nil; s = nil {
		if s == nil {
			if s = d.accept(ctx); s == nil {
				continue
			}
		}
		err := s.run()
		if errors.Is(err, errEnding) {
			return
		}
		if !errors.Is(err, errHungUp) {
			d.noteFailure(err)
			d.config.Log.Warn("disconnected the front end", zap.Error(err))
		}
		d.mu.Lock()
		s.close()
		d.setSession(nil)
		d.mu.Unlock()
	}
}

func (d *Device) accept(ctx context.Context) *session {
	conn, err := d.listener.AcceptUnix()
	if err == nil {
		d.mu.Lock()
		var s *session
		s, err = d.newSession(ctx, conn)
		d.setSession(s)
		if d.mu.Unlock(); err == nil {
			return s
		}
	}
	if ctx.Err() == nil {
		d.config.Log.Warn("cannot accept a front end", zap.Error(err))
		_ = sleep(ctx, time.Second) // The caller looks at ctx.
	}
	return nil
}

func sleep(ctx context.Context, length time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(length):
		return nil
	}
}

// noteFailure may be called on a poller.
func (d *Device) noteFailure(err error) {
	d.failures.Add(1)
	d.failure.Store(&err)
}

// SetDisk gives a disk to a device that has none. Until then, a front end and its requests wait. The guest sees
// the first 20 bytes of serial.
func (d *Device) SetDisk(disk *bdev.Disk, serial string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.disk, d.serial = disk, serial
	d.hasDisk.Store(true)
	close(d.diskCame)
	if d.session != nil {
		d.session.followDisk()
	}
}

// RemoveDisk closes the disk, if there is one. Requests of the present front end fail from then on.
func (d *Device) RemoveDisk() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.disk == nil {
		return
	}
	d.disk.Close()
	d.hasDisk.Store(false)
	d.disk, d.diskCame = nil, make(chan struct{})
	if s := d.session; s != nil {
		s.record.diskGone = 1
		s.updateQueues()
	}
}

// DiskChanged tells the guest of the disk's new size.
func (d *Device) DiskChanged() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.disk == nil {
		return
	}
	if d.disk.Refresh(); d.session != nil {
		d.session.followDisk()
	}
}

// Status waits for nothing.
func (d *Device) Status() Status {
	status := Status{
		HasDisk: d.hasDisk.Load(), KnowsDisk: d.knowsDisk.Load(), Attached: d.attached.Load(), Replays: d.replays.Load(),
		Interrupts: d.interrupts.Load(), Stops: d.stops.Load(), Failures: d.failures.Load(), Replayed: d.replayed.Load(),
	}
	if failure := d.failure.Load(); failure != nil {
		status.Failure = (*failure).Error()
	}
	for i := range d.queues {
		if q := d.queues[i].Load(); q != nil {
			status.Queues++
			status.Migrating = d.logsAll.Load()
			status.InFlight += int(q.shownInFlight.Load())
			status.Interrupts += q.interrupts.Load()
		}
	}
	return status
}

// Close disconnects the front end, removes the socket and closes the disk.
func (d *Device) Close() error {
	d.end((*session).close)
	d.store.remove(nameListener)
	d.store.remove(nameFailedFlush)
	if d.path == "" {
		return nil
	}
	return os.Remove(d.path)
}

// Suspend is Close that leaves the front end attached, for a successor. It waits for requests in flight until ctx
// ends, and leaves the rest to be run again.
func (d *Device) Suspend(ctx context.Context) {
	d.end(func(s *session) { s.suspend(ctx) })
}

func (d *Device) end(endSession func(*session)) {
	if d.listener != nil {
		d.cancel(errEnding)
		_ = d.listener.Close() // It fails only if it is closed.
		<-d.ended
	}
	d.mu.Lock()
	if d.session != nil {
		endSession(d.session)
		d.setSession(nil)
	}
	d.mu.Unlock()
	d.RemoveDisk()
}
