package model

import (
	"context"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/metrics"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// frontEnd serves one device's disks to its host. Disks may be added before it
// starts, since it runs a predecessor's unfinished commands at once.
type frontEnd interface {
	// start begins to serve. If it fails, it may be called again.
	start(spec *npidv1.DeviceSpec) (started, error)
	// add gives the host a disk, in a free slot from 1 to the kind's maxVolumes.
	add(slot uint32, id uuid.UUID, disk *bdev.Disk) error
	// remove takes a disk from the host, and closes it without waiting for the network.
	remove(slot uint32)
	// changed tells the host of a disk's new size or health.
	changed(slot uint32)
	status() hostStatus
	// suspend is close that leaves the host attached, for a successor.
	suspend(ctx context.Context) error
	// close ends the front end, started or not, and closes its disks.
	close() error
}

// started is the outcome of a front end's start.
type started struct {
	spec *npidv1.DeviceSpec // with whatever the start chose, such as ports
	// replays says that it runs the writes that a predecessor had in flight again, as
	// bdev.Request.Replayed. If not, each volume that may have had one must be quiesced.
	replays bool
}

// hostStatus is a front end's view of its host.
type hostStatus struct {
	path            string // where a host finds the device, if that is a file
	attached, ready bool
	failure         string
	metrics.Host
}

// hotPlugger is a front end that can put its device into a running VM.
type hotPlugger interface {
	plug(ctx context.Context) error
	unplug(ctx context.Context) error
}

// reconfigurer is a front end whose spec can change while it runs.
type reconfigurer interface {
	// prepare takes what spec needs. Hosts see no change until finish keeps it.
	prepare(spec *npidv1.DeviceSpec) (_ *npidv1.DeviceSpec, finish func(keep bool), err error)
}
