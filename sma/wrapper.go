package sma

import (
	"context"

	"google.golang.org/grpc"

	"github.com/npid-project/npid/internal/control/api"
	"github.com/npid-project/npid/internal/control/metrics"
	"github.com/npid-project/npid/internal/control/model"
	"github.com/npid-project/npid/internal/control/store"
)

// Parts is what a model works with. All are required, and must outlive it.
type Parts = model.Parts

// Model is the daemon's devices and volumes, with both of their gRPC services.
type Model model.Model

func (m *Model) inner() *model.Model { return (*model.Model)(m) }

// Open brings back what was stored, and adopts the hosts that a predecessor
// left. It waits for no target. A device that cannot start stays, as failed.
func Open(parts Parts, state *store.State) (*Model, error) {
	m, err := model.Open(parts, state)
	return (*Model)(m), err
}

// Register adds both services to a server.
func (m *Model) Register(server grpc.ServiceRegistrar) {
	m.RegisterAgent(server)
	api.Register(server, m.inner())
}

// Measure reads the counters of every device and volume.
func (m *Model) Measure() []metrics.Device { return m.inner().Measure() }

// Close takes every device from its host, and leaves what is stored as it is.
func (m *Model) Close() error { return m.inner().Close() }

// Suspend is Close that leaves the hosts attached, for a successor. Commands
// that are still in flight when ctx ends are left for it to run again.
func (m *Model) Suspend(ctx context.Context) error { return m.inner().Suspend(ctx) }
