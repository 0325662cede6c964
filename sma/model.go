// Package sma is the control plane: one model of devices and volumes, and the
// two gRPC services that are thin faces on it.
//
// A change holds the lock of its volume's id, and then that of its device's
// name. It connects to targets before it takes the second, so a slow target
// delays only calls about its own volume. A change is stored before a host or
// another caller can see it, and what was stored is what a restart brings back.
//
// No poller may call into this package. Its Go names serve npid's own daemon,
// and take its internal types: other programs use the services.
package sma

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/control/qmp"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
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
}

// Model is the daemon's devices and volumes.
type Model struct {
	parts   Parts
	config  *config.Config
	log     *zap.Logger
	hostNQN string
	started time.Time
	qemu    *qmp.Monitor // nil without hot-plug
	target  *tcpTarget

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
}

// Register adds both services to a server.
func (m *Model) Register(server grpc.ServiceRegistrar) {
	smapb.RegisterStorageManagementAgentServer(server, &agent{model: m})
	npidv1.RegisterControlServiceServer(server, &control{model: m})
}

// Close takes every device from its host, and leaves what is stored as it is.
func (m *Model) Close() error { return m.end(frontend.Close) }

// Suspend is Close that leaves the hosts attached, for a successor. Commands
// that are still in flight when ctx ends are left for it to run again.
func (m *Model) Suspend(ctx context.Context) error {
	return m.end(func(f frontend) error { return f.Suspend(ctx) })
}

func (m *Model) end(stop func(frontend) error) error {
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
		if v.backing != nil {
			v.marker.unset(written) // Each of its writes has ended or has a fence by now.
		}
		v.marker.freeze()
	}
	return errors.Join(errs...)
}

var errClosing = status.Error(codes.Unavailable, "the daemon is stopping")

// lock takes the lock of a device's name or a volume's id, which need not exist.
func (m *Model) lock(ctx context.Context, key any) (unlock func(), err error) {
	for {
		if ctx.Err() != nil {
			return nil, status.FromContextError(ctx.Err()).Err()
		}
		m.mu.Lock()
		if m.ctx.Err() != nil {
			m.mu.Unlock()
			return nil, errClosing
		}
		released, held := m.locks[key]
		if !held {
			released = make(chan struct{})
			m.locks[key] = released
			m.busy.Add(1)
			m.mu.Unlock()
			return func() {
				m.mu.Lock()
				delete(m.locks, key)
				m.mu.Unlock()
				close(released)
				m.busy.Done()
			}, nil
		}
		m.mu.Unlock()
		if err := m.await(ctx, released); err != nil {
			return nil, err
		}
	}
}

func (m *Model) await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-m.ctx.Done():
		return errClosing
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// publish runs change under mu, and wakes the watchers.
func (m *Model) publish(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	close(m.changed)
	m.changed = make(chan struct{})
}

// quota counts devices or volumes against their limit, from before they are made.
type quota struct {
	what  string
	limit int
	used  atomic.Int64
}

func (q *quota) take() error {
	for {
		used := q.used.Load()
		if used >= int64(q.limit) {
			return status.Errorf(codes.ResourceExhausted, "the daemon has its limit of %d %s; remove one, or raise %[2]s.max", q.limit, q.what)
		}
		if q.used.CompareAndSwap(used, used+1) {
			return nil
		}
	}
}

func (q *quota) give() { q.used.Add(-1) }

func (m *Model) commit(changes ...store.Change) error {
	err := m.parts.Store.Commit(changes...)
	switch {
	case errors.Is(err, store.ErrFull):
		return status.Error(codes.ResourceExhausted, err.Error())
	case err != nil:
		return status.Error(codes.Internal, err.Error())
	}
	return nil
}

func (m *Model) findDevice(name string) (*device, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.devices[name]; d != nil {
		return d, nil
	}
	return nil, status.Errorf(codes.NotFound, "there is no device %s", name)
}

func (m *Model) findVolume(id uuid.UUID) (*volume, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if v := m.volumes[id]; v != nil {
		return v, nil
	}
	return nil, status.Errorf(codes.NotFound, "volume %s is not attached", id)
}

// allDevices lists functions by number, and then subsystems by name.
func (m *Model) allDevices() []*device {
	m.mu.Lock()
	devices := slices.Collect(maps.Values(m.devices))
	m.mu.Unlock()
	slices.SortFunc(devices, func(a, b *device) int { return cmp.Or(cmp.Compare(a.order, b.order), cmp.Compare(a.name, b.name)) })
	return devices
}

// volumesOf lists a device's volumes by namespace id.
func (m *Model) volumesOf(d *device) []*volume {
	m.mu.Lock()
	defer m.mu.Unlock()
	volumes := make([]*volume, 0, len(d.volumes))
	for _, nsid := range slices.Sorted(maps.Keys(d.volumes)) {
		volumes = append(volumes, d.volumes[nsid])
	}
	return volumes
}

func invalid(field, format string, arguments ...any) error {
	return status.Errorf(codes.InvalidArgument, field+": "+format, arguments...)
}
