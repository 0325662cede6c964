package remote

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/poller"
)

// Config sets up a Fabric.
type Config struct {
	Pollers  []*poller.Poller // in the order of their Index
	Log      *zap.Logger
	Settings func(Target) Settings // must not block; nil gives the defaults
}

// Fabric is a process's connections to remote targets. Any goroutine but a poller may call it.
type Fabric struct{}

// NewFabric returns a fabric with no connections.
func NewFabric(Config) *Fabric { return new(Fabric) }

// Attach finds a volume, and returns once it takes I/O.
func (*Fabric) Attach(context.Context, Spec) (*Volume, error) { return nil, errors.ErrUnsupported }

// Restore opens a volume that was attached before, without waiting for the network.
func (*Fabric) Restore(Spec, Identity, bool) (*Volume, error) { return nil, errors.ErrUnsupported }

// Close ends every connection, without waiting for fences.
func (*Fabric) Close() {}

// Volume is a remote namespace, as a block device.
type Volume struct{ bdev.Device }

// Identity returns what to store for Restore.
func (*Volume) Identity() Identity { return Identity{} }

// Status describes the volume now.
func (*Volume) Status() Status { return Status{} }
var _, _ = Endpoint.canonical, ANAState.usable
