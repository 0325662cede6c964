package model

import (
	"cmp"
	"context"
	"fmt"
	"maps"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// DeviceRequest is a checked request for a device.
type DeviceRequest struct {
	// NQN and Serial are what the host sees. If empty, a new device gets random ones, and an existing one keeps its own.
	NQN, Serial string
	// Model is the model number of a new NVMe device. Origin is the object that it is for. Both are optional.
	Model, Origin string
	// ControllerID and Limits are optional too, and only for a new device.
	ControllerID uint16
	Limits       *npidv1.Limits
	// Labels are added to those that the device has.
	Labels map[string]string

	name string
	spec *npidv1.DeviceSpec
}

// CreateDevice makes a device or brings it up to date, and attaches wanted if that is set.
func (m *Model) CreateDevice(ctx context.Context, request *DeviceRequest, wanted *Attachment) (*npidv1.Device, error) {
	if err := request.check(); err != nil {
		return nil, err
	}
	var d *device
	ensure := func(fresh *volume) (err error) {
		d, err = m.ensureDevice(ctx, request, fresh)
		return err
	}
	var err error
	if wanted == nil {
		err = ensure(nil)
	} else if err = m.checkRoomFor(request.name); err == nil {
		var done func()
		if done, err = m.NameReader(ctx, wanted, request.name); err == nil {
			defer done()
			_, err = m.attachWith(ctx, request.name, wanted, ensure)
		}
	}
	if err != nil {
		return nil, err
	}
	return m.describeDevice(d), nil
}

// checkRoomFor refuses now what would be refused after the wait for the target.
func (m *Model) checkRoomFor(name string) error {
	if _, absent := m.findDevice(name); absent != nil {
		if err := m.deviceQuota.take(); err != nil {
			return err
		}
		m.deviceQuota.give()
	}
	return nil
}

// ensureDevice stores the device and the connected volume, if any, in one commit.
func (m *Model) ensureDevice(ctx context.Context, request *DeviceRequest, fresh *volume) (*device, error) {
	unlock, err := m.lock(ctx, request.name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if d, absent := m.findDevice(request.name); absent == nil {
		return d, m.updateDevice(d, request, fresh)
	}
	release, err := m.claimIdentity(ctx, request)
	if err != nil {
		return nil, err
	}
	defer release()
	return m.addDevice(request, fresh)
}

func (m *Model) addDevice(request *DeviceRequest, fresh *volume) (*device, error) {
	var undo rollback
	defer undo.run()
	if err := m.deviceQuota.take(); err != nil {
		return nil, err
	}
	undo.add(m.deviceQuota.give)
	id := uuid.New()
	nqn, serial := uuidNQNPrefix+id.String(), fmt.Sprintf("%X", id[:10])
	if kindNamed(request.name).isItsVolume {
		nqn, serial = "", ""
	}
	d, err := m.newDevice(store.Device{
		Name: request.name, Spec: kindNamed(request.name).withDefaults(m, request.spec), Labels: maps.Clone(request.Labels),
		NQN: cmp.Or(request.NQN, nqn), Serial: cmp.Or(request.Serial, serial),
		Model: request.Model, Origin: request.Origin, ControllerID: request.ControllerID, Limits: firstLimits(request.Limits),
	})
	if err != nil {
		return nil, Errorf(Invalid, "device %s: %v", request.name, err)
	}
	undo.add(func() { m.dismantle(d) })
	outcome, err := d.start()
	if err != nil {
		return nil, err
	}
	d.record.Spec = outcome.spec
	m.logWarnings(DeviceWarnings(outcome.spec), zap.String("device", d.name))
	if err := m.install(d, d.record, fresh, store.DeleteDevice(d.name)); err != nil {
		return nil, err
	}
	undo.keep()
	return d, nil
}

// updateDevice repeats a creation. That also retries a device that could not start, or is not in its QEMU.
func (m *Model) updateDevice(d *device, request *DeviceRequest, fresh *volume) (err error) {
	record := d.record
	if err := checkOrigin("device "+d.name, record.Origin, request.Origin); err != nil {
		return err
	}
	if cmp.Or(request.NQN, record.NQN) != record.NQN || cmp.Or(request.Serial, record.Serial) != record.Serial {
		return Errorf(AlreadyExists, "device %s has another NQN or serial number; delete it to change them", d.name)
	}
	if record.Spec, err = d.kind.merge(d.record.Spec, request.spec); err != nil {
		return err
	}
	if record.Labels, err = relabel(record.Labels, request.Labels, nil); err != nil {
		return err
	}
	if d.frontErr != nil {
		if _, err := d.start(); err != nil {
			return err
		}
	}
	var done bool
	if front, ok := d.front.(reconfigurer); ok {
		var finish func(keep bool)
		if record.Spec, finish, err = front.prepare(record.Spec); err != nil {
			return err
		}
		defer func() { finish(done) }()
	}
	if fresh == nil && proto.Equal(record.Spec, d.record.Spec) && maps.Equal(record.Labels, d.record.Labels) {
		err = d.plug(m.ctx)
	} else {
		err = m.install(d, record, fresh, store.PutDevice(d.record))
	}
	done = err == nil
	return err
}

// install stores a running device and its new volume, plugs it in, and only then lets the host and other callers see them.
func (m *Model) install(d *device, record store.Device, fresh *volume, undoDevice store.Change) error {
	do, undo := []store.Change{store.PutDevice(record)}, []store.Change{undoDevice}
	if fresh != nil {
		if err := m.place(fresh, d); err != nil {
			return err
		}
		do, undo = append(do, store.PutVolume(fresh.record)), append(undo, store.DeleteVolume(fresh.id.String()))
	}
	return m.commitThen(do, undo, func() error {
		// Not the caller's deadline: QEMU would finish a plug that we had walked away from.
		if fresh == nil || !d.kind.isItsVolume {
			if err := d.plug(m.ctx); err != nil {
				return err
			}
		}
		if fresh != nil {
			if err := m.exposeNew(fresh); err != nil {
				if _, absent := m.findDevice(d.name); absent != nil && !d.kind.isItsVolume {
					m.undoPlug(d)
				}
				return err
			}
		}
		m.publish(func() {
			if d.record, m.devices[d.name] = record, d; fresh != nil {
				m.enlist(fresh)
			}
		})
		return nil
	})
}
