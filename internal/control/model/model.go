// Package model is the daemon's devices and volumes, and the rules for changing
// them. It makes no use of gRPC: each API is a thin face that translates
// requests, and turns the [Kind] of an error into a code. Specs and
// descriptions are npid.v1's messages, since the state file stores those.
//
// A change holds the lock of its volume's id, and then that of its device's
// name. It connects to targets before it takes the second, so a slow target
// delays only calls about its own volume. A change is stored before a host or
// another caller can see it, and what was stored is what a restart brings back.
//
// A panic fails only its own call, so a change releases every lock in a defer,
// and puts whatever else it takes in a rollback.
//
// No poller may call into this package.
package model

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev/intent"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/control/keyservice"
	"github.com/npid-project/npid/internal/control/qmp"
	"github.com/npid-project/npid/internal/control/store"
)

// Parts is what a model works with. All are required, and must outlive it.
type Parts struct {
	Config      *config.Config // checked
	Log         *zap.Logger
	Store       *store.Store
	Descriptors handover.Store
	DataPath    *datapath.DataPath
	Fabric      *remote.Fabric
	Uptime      time.Duration // of the machine; no more than the truth

	Trouble *Trouble // optional
}

// Trouble is what is wrong with the daemon around a model.
type Trouble struct {
	Problems []string // for Status
	Reserved []string // devices of another state, whose folders must stay
}

func (m *Model) trouble() *Trouble { return cmp.Or(m.parts.Trouble, new(Trouble)) }

// Model is the daemon's devices and volumes.
type Model struct {
	parts   Parts
	config  *config.Config
	log     *zap.Logger
	hostID  uuid.UUID
	hostNQN string
	started time.Time
	qemu    *qmp.Monitor // nil without hot-plug
	target  *tcpTarget
	intents *intent.Folder

	keyServices *keyservice.Client

	deviceQuota, volumeQuota quota

	ctx    context.Context // ends when the model closes
	cancel context.CancelFunc
	busy   sync.WaitGroup // changes and detaches under way

	// mu is never held across a wait. It also guards the fields of devices and
	// volumes, which change only under both it and their own lock.
	mu      sync.Mutex
	devices map[string]*device
	volumes map[uuid.UUID]*volume
	locks   map[any]chan struct{} // each is closed when its holder lets go
	changed chan struct{}         // closed and replaced by every change

	plaintextGuard func(uuid.UUID) error

	// See resumeSharers.
	pausedSharers []func()
	unsettled     map[uuid.UUID]time.Time // by namespace
}

// Close takes every device from its host, and leaves what is stored as it is.
func (m *Model) Close() error { return m.end(frontEnd.close) }

// Suspend is Close that leaves the hosts attached, for a successor. It waits
// for writes in flight until ctx ends, and leaves unfinished commands for the successor to run again.
func (m *Model) Suspend(ctx context.Context) error {
	return m.parts.Fabric.Drain(ctx, func(ctx context.Context) error {
		return m.end(func(f frontEnd) error { return f.suspend(ctx) })
	})
}

func (m *Model) end(stop func(frontEnd) error) error {
	m.mu.Lock()
	m.cancel()
	m.mu.Unlock()
	m.busy.Wait()

	devices := m.allDevices()
	errs := make([]error, len(devices))
	var stopping sync.WaitGroup
	for i, d := range devices {
		stopping.Go(func() { errs[i] = d.stop(stop) })
	}
	stopping.Wait()
	m.target.close()
	for _, v := range m.volumes {
		v.closeIntents() // Each of its writes has ended or has a fence by now.
	}
	return errors.Join(errs...)
}

// publish runs change under mu, and wakes the watchers.
func (m *Model) publish(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	close(m.changed)
	m.changed = make(chan struct{})
}

// read runs look under mu.
func (m *Model) read(look func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	look()
}

// Changed returns a channel that the next change closes. What a host does is not a change.
func (m *Model) Changed() (changed <-chan struct{}) {
	m.read(func() { changed = m.changed })
	return changed
}

// Closing returns a channel that is closed once the model refuses changes with ErrClosing.
func (m *Model) Closing() <-chan struct{} { return m.ctx.Done() }

// DataPath returns the pollers that serve the devices.
func (m *Model) DataPath() *datapath.DataPath { return m.parts.DataPath }

func (m *Model) commit(changes ...store.Change) error {
	err := m.parts.Store.Commit(changes...)
	switch {
	case errors.Is(err, store.ErrFull):
		return Errorf(Exhausted, "%v", err)
	case err != nil:
		return Errorf(Internal, "%v", err)
	}
	return nil
}
