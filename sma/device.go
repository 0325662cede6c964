package sma

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const uuidNQNPrefix = "nqn.2014-08.org.nvmexpress:uuid:"

// device is a subsystem, and the way that a host reaches it.
type device struct {
	name      string
	order     uint // functions by number, and then the rest
	subsystem *nvmf.Subsystem
	limiter   *bdev.Limiter

	record  store.Device
	volumes map[uint32]*volume // by namespace id

	frontMu  sync.RWMutex // keeps a status query away from a frontend that is closing
	front    frontend     // nil if it could not start, or has stopped
	frontErr error
}

func newDevice(record store.Device) (*device, error) {
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: record.NQN, Serial: record.Serial})
	if err != nil {
		return nil, err
	}
	return &device{
		name: record.Name, order: uint(functionNumber(record.Name)), subsystem: subsystem, limiter: newLimiter(record.Limits),
		record: record, volumes: map[uint32]*volume{},
	}, nil
}

func (d *device) stop(how func(frontend) error) (err error) {
	d.frontMu.Lock()
	defer d.frontMu.Unlock()
	if d.front != nil {
		if err = how(d.front); err != nil {
			err = fmt.Errorf("%s: %w", d.name, err)
		}
	}
	d.front = nil
	d.subsystem.Close()
	return err
}

// createDevice makes a device or brings it up to date, and attaches wanted if that is set.
func (m *Model) createDevice(ctx context.Context, spec *npidv1.DeviceSpec, wanted *attachment) (*device, error) {
	name := nameOf(spec)
	if wanted == nil {
		return m.ensureDevice(ctx, name, spec, nil)
	}
	if _, absent := m.findDevice(name); absent != nil {
		// Refuse now what would be refused after the wait for the target.
		if err := m.deviceQuota.take(); err != nil {
			return nil, err
		}
		m.deviceQuota.give()
	}
	var d *device
	_, err := m.attachWith(ctx, name, wanted, func(fresh *volume) (err error) {
		d, err = m.ensureDevice(ctx, name, spec, fresh)
		return err
	})
	return d, err
}

// ensureDevice stores the device and the connected volume, if any, in one commit.
func (m *Model) ensureDevice(ctx context.Context, name string, spec *npidv1.DeviceSpec, fresh *volume) (*device, error) {
	unlock, err := m.lock(ctx, name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if d, absent := m.findDevice(name); absent == nil {
		return d, m.updateDevice(d, spec, fresh)
	}
	if err := m.deviceQuota.take(); err != nil {
		return nil, err
	}
	d, err := m.addDevice(name, spec, fresh)
	if err != nil {
		m.deviceQuota.give()
	}
	return d, err
}

func (m *Model) addDevice(name string, spec *npidv1.DeviceSpec, fresh *volume) (*device, error) {
	id := uuid.New()
	d, err := newDevice(store.Device{
		Name: name, Spec: m.withDefaults(spec),
		NQN:    cmp.Or(spec.GetTcp().GetSubnqn(), uuidNQNPrefix+id.String()),
		Serial: fmt.Sprintf("%X", id[:10]),
	})
	if err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	if d.record.Spec, err = m.start(d, d.record.Spec); err == nil {
		err = m.install(d, d.record, fresh, store.DeleteDevice(name))
	}
	if err != nil {
		m.dismantle(d)
		return nil, err
	}
	return d, nil
}

// updateDevice repeats a creation. That also retries a device that could not start, or is not in its QEMU.
func (m *Model) updateDevice(d *device, spec *npidv1.DeviceSpec, fresh *volume) (err error) {
	record := d.record
	if record.Spec, err = merge(d.record.Spec, spec); err != nil {
		return err
	}
	if d.front == nil {
		if _, err := m.start(d, d.record.Spec); err != nil {
			return err
		}
	}
	if export, ok := d.front.(*tcpExport); ok {
		var finish func(keep bool)
		if record.Spec, finish, err = export.prepare(record.Spec); err != nil {
			return err
		}
		defer func() { finish(err == nil) }()
	}
	if fresh == nil && proto.Equal(record.Spec, d.record.Spec) {
		return m.plug(m.ctx, record)
	}
	return m.install(d, record, fresh, store.PutDevice(d.record))
}

// install stores a running device and its new volume, plugs it in, and only then shows both.
func (m *Model) install(d *device, record store.Device, fresh *volume, undoDevice store.Change) error {
	do, undo := []store.Change{store.PutDevice(record)}, []store.Change{undoDevice}
	if fresh != nil {
		if err := m.place(fresh, d); err != nil {
			return err
		}
		do, undo = append(do, store.PutVolume(fresh.record)), append(undo, store.DeleteVolume(fresh.id.String()))
	}
	if err := m.commit(do...); err != nil {
		return err
	}
	// Not the caller's deadline: QEMU would finish a plug that we had walked away from.
	if err := m.plug(m.ctx, record); err != nil {
		if err := m.commit(undo...); err != nil {
			m.log.Error("a device that could not be plugged in stays stored", zap.String("device", d.name), zap.Error(err))
		}
		return err
	}
	m.publish(func() { d.record, m.devices[d.name] = record, d })
	if fresh != nil {
		m.admit(fresh)
	}
	return nil
}

func (m *Model) deleteDevice(ctx context.Context, name string) error {
	unlock, err := m.lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	d, absent := m.findDevice(name)
	if absent != nil {
		return nil
	}
	if volumes := m.volumesOf(d); len(volumes) > 0 {
		return status.Errorf(codes.FailedPrecondition, "device %s still has volume %s; detach its volumes first", name, volumes[0].id)
	}
	if err := m.unplug(ctx, d.record); err != nil {
		return err
	}
	if err := m.commit(store.DeleteDevice(name)); err != nil {
		return err
	}
	m.publish(func() { delete(m.devices, name) })
	m.dismantle(d)
	m.deviceQuota.give()
	return nil
}

// dismantle ends a device for good.
func (m *Model) dismantle(d *device) {
	if err := d.stop(frontend.Close); err != nil {
		m.log.Warn("a device did not close cleanly", zap.Error(err))
	}
	m.removeFolder(d.name)
}

// vacancyTime is long enough for a host to notice that a namespace has gone.
// Before then, it would send one volume's writes to the next holder of the id.
const vacancyTime = time.Minute

// freeNSID returns the lowest id that no host can still take for another volume, or else the longest unused.
func (m *Model) freeNSID(d *device, id uuid.UUID) (uint32, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	vacated := d.record.Vacated
	var recent []uint32
	for nsid := uint32(1); nsid <= nvmf.MaxNamespaces; nsid++ {
		switch last := vacated[nsid]; {
		case d.volumes[nsid] != nil:
		case last.ID == id || time.Since(last.At) > vacancyTime:
			return nsid, nil
		default:
			recent = append(recent, nsid)
		}
	}
	if recent == nil {
		return 0, status.Errorf(codes.ResourceExhausted, "device %s has its limit of %d volumes", d.name, nvmf.MaxNamespaces)
	}
	return slices.MinFunc(recent, func(a, b uint32) int { return vacated[a].At.Compare(vacated[b].At) }), nil
}

const (
	pcieHandlePrefix = "nvme:"
	tcpHandlePrefix  = "nvmf-tcp:"
	functionFormat   = "pf%dvf%d"
)

func nameOf(spec *npidv1.DeviceSpec) string {
	if pcie := spec.GetPcie(); pcie != nil {
		return fmt.Sprintf(functionFormat, pcie.PhysicalId, pcie.VirtualId)
	}
	return spec.GetTcp().GetSubnqn()
}

// functionNumber orders functions' names. It is negative for any other name.
func functionNumber(name string) int {
	var physical, virtual uint16
	if _, err := fmt.Sscanf(name, functionFormat, &physical, &virtual); err != nil || name != fmt.Sprintf(functionFormat, physical, virtual) {
		return -1
	}
	return int(physical)<<16 | int(virtual)
}

func handleOf(name string) string {
	if functionNumber(name) >= 0 {
		return pcieHandlePrefix + name
	}
	return tcpHandlePrefix + name
}

// parseHandle returns a name to look up, and never one to build a path from.
func parseHandle(field, handle string) (string, error) {
	for _, prefix := range []string{pcieHandlePrefix, tcpHandlePrefix} {
		if name, ok := strings.CutPrefix(handle, prefix); ok && name != "" && handleOf(name) == handle {
			return name, nil
		} else if ok {
			return handle, nil // No device has such a name.
		}
	}
	return "", status.Errorf(codes.NotFound, "%s: %.256q is not a handle from CreateDevice", field, handle)
}
