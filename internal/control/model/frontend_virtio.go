package model

import (
	"cmp"
	"context"
	"errors"
	"math"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/metrics"
	"github.com/npid-project/npid/internal/control/qmp"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/vhost"
)

var virtioKind = deviceKind{
	handlePrefix: "virtio_blk:sma-", namePrefix: virtioPrefix, maxVolumes: 1, hasFolder: true, isItsVolume: true,
	number: virtioNumber, withDefaults: (*Model).withVirtioDefaults, merge: mergeVirtio, newFrontEnd: newVirtioFrontEnd,
}

// fenceCheckInterval is how soon a migration goes on after the last write fence has ended.
const fenceCheckInterval = 5 * time.Millisecond

// virtioFrontEnd is a virtio-blk disk, over vhost-user.
type virtioFrontEnd struct {
	model        *Model
	name, serial string
	spec         *npidv1.VirtioBlkSpec
	device       *vhost.Device
	serving      bool
}

func newVirtioFrontEnd(m *Model, record store.Device) (_ frontEnd, err error) {
	f := &virtioFrontEnd{model: m, name: record.Name, serial: record.Serial, spec: record.Spec.GetVirtioBlk()}
	pollers := m.parts.DataPath.Pollers
	home := int(f.spec.GetPhysicalId()) % len(pollers)
	f.device, err = vhost.NewDevice(vhost.Config{
		Name: f.name, Pollers: slices.Concat(pollers[home:], pollers[:home]), MaxQueues: int(f.spec.GetMaxQueues()),
		Balancer: m.parts.DataPath.Balancer, Store: m.parts.Descriptors, Log: m.log, Stopped: f.stopped, Unwritten: f.isIncoming,
	})
	return f, err
}

func (f *virtioFrontEnd) path() string { return filepath.Join(f.model.config.RunDir, f.name, "vhost") }

func (f *virtioFrontEnd) start(spec *npidv1.DeviceSpec) (started, error) {
	err := f.model.makeFolder(f.name, f.spec.GetOwner(), f.spec.GetGroup())
	if err == nil {
		err = f.device.Serve(f.path())
	}
	f.serving = err == nil
	return started{spec: spec, replays: f.device.Status().Replays}, err
}

// volumes is the device's one volume, or none.
func (f *virtioFrontEnd) volumes() []*volume {
	d, absent := f.model.findDevice(f.name)
	if absent != nil {
		return nil
	}
	return f.model.volumesOf(d)
}

// stopped holds a migration back until no write from this daemon can land, since the destination knows of none.
func (f *virtioFrontEnd) stopped(ctx context.Context) error {
	for _, v := range f.volumes() {
		for f.model.mayStillWrite(v) {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(fenceCheckInterval):
			}
		}
	}
	return nil
}

// isIncoming keeps a stop from flushing, which would take the volume from the card that the VM may be going back to.
func (f *virtioFrontEnd) isIncoming() (incoming bool) {
	for _, v := range f.volumes() {
		f.model.read(func() { incoming = v.stack != nil && v.stack.remote.Incoming() })
	}
	return incoming
}

func (m *Model) mayStillWrite(v *volume) bool {
	var s *stack
	if m.read(func() { s = v.stack }); s == nil {
		return v.intents.Remaining() > 0
	}
	return s.remote.Status().Fences > 0
}

// add takes the serial number from the volume unless one was chosen, so that it is the same after a migration.
func (f *virtioFrontEnd) add(_ uint32, id uuid.UUID, disk *bdev.Disk) error {
	f.device.SetDisk(disk, cmp.Or(f.serial, id.String()))
	return nil
}

func (f *virtioFrontEnd) remove(uint32)  { f.device.RemoveDisk() }
func (f *virtioFrontEnd) changed(uint32) { f.device.DiskChanged() }
func (f *virtioFrontEnd) close() error   { return f.device.Close() }

func (f *virtioFrontEnd) suspend(ctx context.Context) error {
	f.device.Suspend(ctx)
	return nil
}

// knownSlots keeps another volume away from a guest, which cannot be told that its disk is not the same.
func (f *virtioFrontEnd) knownSlots() uint64 {
	if !f.serving || f.device.Status().KnowsDisk { // If it does not serve, its host may be waiting in the descriptor store.
		return 1
	}
	return 0
}

func (f *virtioFrontEnd) status() hostStatus {
	s := f.device.Status()
	return hostStatus{path: f.path(), attached: s.Attached, ready: s.Queues > 0, failure: s.Failure, Host: metrics.Host{
		Queues: s.Queues, InFlight: s.InFlight, Interrupts: s.Interrupts, Resets: s.Stops, Failures: s.Failures, Replayed: s.Replayed,
		Migrating: s.Migrating,
	}}
}

func (f *virtioFrontEnd) plug(ctx context.Context) error {
	if f.model.qemu == nil || !f.device.Status().HasDisk {
		return nil
	}
	if err := f.model.qemu.PlugVirtio(ctx, qmp.DriveID(f.name), int(f.spec.PhysicalId), f.path(), f.spec.MaxQueues); err != nil {
		return Errorf(Internal, "plug %s into QEMU: %v", f.name, err)
	}
	f.model.checkGuestMemory()
	return nil
}

func (f *virtioFrontEnd) unplug(ctx context.Context) error {
	if f.model.qemu == nil {
		return nil
	}
	switch err := f.model.qemu.UnplugVirtio(ctx, qmp.DriveID(f.name)); {
	case errors.Is(err, context.DeadlineExceeded):
		return Errorf(DeadlineExceeded, "unplug %s from QEMU: %v; try again once the guest runs, or has ended", f.name, err)
	case err != nil:
		return Errorf(Internal, "unplug %s from QEMU: %v", f.name, err)
	}
	return nil
}

// exposeNew is the last step of an attach. It takes the volume over if that was asked for, and exposes it.
func (m *Model) exposeNew(v *volume) error {
	if v.device.kind.isItsVolume {
		return m.exposeAndPlug(v)
	}
	err := m.takeOverStored(v)
	if err == nil {
		m.expose(v)
	}
	return err
}

// exposeAndPlug is for a device which is its volume. QEMU reads the disk's size while it plugs that in.
func (m *Model) exposeAndPlug(v *volume) error {
	disk, resume := m.newDisk(v), func() {}
	if v.pendingTakeOver != nil {
		resume, _ = disk.Quiesce(context.WithoutCancel(m.ctx), 0, math.MaxUint64) // A new disk has nothing to wait for.
	}
	defer resume()
	m.exposeDisk(v, disk)
	if err := v.device.plug(m.ctx); err != nil {
		v.device.front.remove(v.nsid)
		return err
	}
	err := m.takeOverStored(v)
	if err != nil {
		v.device.front.remove(v.nsid)
		m.undoPlug(v.device)
	}
	return err
}

func (m *Model) undoPlug(d *device) {
	if err := d.unplug(m.ctx); err != nil {
		m.log.Warn("a device stays in QEMU after a change that failed", zap.Error(err))
	}
}

// ReleaseDevice is DeleteDevice that also detaches the volume of a virtio-blk device, once its guest has let go.
func (m *Model) ReleaseDevice(ctx context.Context, name string) error {
	if d, absent := m.findDevice(name); absent == nil && d.kind.isItsVolume {
		if err := d.unplug(ctx); err != nil {
			return err
		}
		for _, v := range m.volumesOf(d) {
			if err := m.Detach(ctx, v.id, name); err != nil {
				return err
			}
		}
	}
	return m.DeleteDevice(ctx, name)
}
