package sma

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"reflect"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
)

// volume is a remote namespace, and its place in a device.
type volume struct {
	id      uuid.UUID
	device  *device
	nsid    uint32
	limiter *bdev.Limiter
	marker  *marker
	log     *zap.Logger
	gone    chan struct{} // closed when its detach is complete
	// heldUntil is when a predecessor's writes can no longer land.
	heldUntil time.Time

	record  store.Volume
	backing *backing // nil while it is locked
	problem error    // why it is locked, or what holds its detach up
}

// backing is a volume's open block devices.
type backing struct {
	remote *remote.Volume
	data   bdev.Device // remote, and the cipher above it
}

func (m *Model) newVolume(id uuid.UUID, record store.Volume) *volume {
	log := m.log.With(zap.Stringer("volume", id))
	return &volume{
		id: id, nsid: record.NSID, record: record, limiter: newLimiter(record.Limits), log: log, gone: make(chan struct{}),
		marker: &marker{prefix: filepath.Join(m.config.RunDir, markerFolder, id.String()), log: log},
	}
}

func (m *Model) remoteSpec(v *volume, own config.Connection) remote.Spec {
	connection := v.record.Spec.Connection
	return remote.Spec{
		ID: v.id, HostNQN: connection.Hostnqn, SubNQN: connection.Subnqn,
		Discovery: endpoints(connection.Discovery), Paths: endpoints(connection.Paths),
		Policy: policies[connection.Multipath], IOTimeout: m.config.Volumes.IOTimeout, WriteThrough: m.config.Volumes.WriteThrough,
		Settings: func(target remote.Target) remote.Settings { return m.config.Fabric.Settings(target, own) },
		Changed:  func(opened *remote.Volume) { m.remoteChanged(v, opened) },
		Fenced:   func(on bool) { v.marker.put(fenced, on) },
	}
}

func endpoints(addresses []string) (all []remote.Endpoint) {
	for _, address := range addresses {
		all = append(all, remote.Endpoint{Address: address})
	}
	return all
}

// stack puts the cipher, if any, on an open remote volume. If that fails, it closes the volume.
func (m *Model) stack(v *volume, opened *remote.Volume, key *crypto.Key) (*backing, error) {
	b := &backing{remote: opened, data: markingDevice{opened, v.marker}}
	if encryption := v.record.Spec.Encryption; encryption != nil {
		var err error
		if b.data, err = crypto.NewDevice(b.data, key, layouts[encryption.Layout]); err != nil {
			return nil, status.Error(codes.Internal, errors.Join(err, opened.Close(m.ctx)).Error())
		}
	}
	return b, nil
}

// show gives the host the namespace.
func (v *volume) show() {
	spec := v.record.Spec
	top := bdev.Restrict(v.backing.data, bdev.Restrictions{ReadOnly: spec.ReadOnly, NoDeallocate: !spec.GetDeallocate()})
	if err := v.device.subsystem.AddNamespace(v.nsid, v.id, bdev.NewLimited(top, v.limiter, v.device.limiter)); err != nil {
		panic(err) // The model gave the id out, and a device with volumes stays open.
	}
}

// remoteChanged passes a new size or health to the host, and stores what a restart will need.
func (m *Model) remoteChanged(v *volume, opened *remote.Volume) {
	unlock, err := m.lock(m.ctx, v.id)
	if err != nil {
		return
	}
	defer unlock()
	if present, _ := m.findVolume(v.id); present != v || v.record.Detaching {
		return
	}
	record := v.record
	if record.Remote = opened.Identity(); !reflect.DeepEqual(record.Remote, v.record.Remote) {
		if err := m.commit(store.PutVolume(record)); err != nil {
			v.log.Warn("cannot store a volume's new size or paths", zap.Error(err))
			record = v.record
		}
	}
	v.device.subsystem.NamespaceChanged(v.nsid)
	m.publish(func() { v.record = record })
}

// detach does nothing unless the volume is on the named device, or the name is empty.
func (m *Model) detach(ctx context.Context, id uuid.UUID, deviceName string) error {
	v, err := m.withdraw(ctx, id, deviceName)
	if v == nil {
		return err
	}
	if err := m.await(ctx, v.gone); err != nil {
		return status.Errorf(status.Code(err), "the host has lost volume %s, but the detach is not complete, and writes may still land; "+
			"repeat the call to wait for it", id)
	}
	return nil
}

// withdraw takes a volume from its host, and starts the rest of the detach.
func (m *Model) withdraw(ctx context.Context, id uuid.UUID, deviceName string) (*volume, error) {
	unlock, err := m.lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	v, absent := m.findVolume(id)
	if absent != nil || deviceName != "" && deviceName != v.device.name {
		return nil, nil
	}
	if v.record.Detaching {
		return v, nil
	}
	record := v.record
	record.Detaching, record.Sealed = true, nil
	if err := m.commit(store.PutVolume(record)); err != nil {
		return nil, err
	}
	m.dropKey(v)
	if v.backing != nil {
		_ = v.device.subsystem.RemoveNamespace(v.nsid) // It is there, since show put it there.
	}
	m.publish(func() { v.record, v.problem = record, nil })
	m.busy.Go(func() { m.finishDetach(v) })
	return v, nil
}

const storeRetry = time.Second

// finishDetach forgets a volume once none of its writes can land. If the model closes first, a successor does.
func (m *Model) finishDetach(v *volume) {
	if v.backing == nil && !m.sleep(time.Until(v.heldUntil)) || v.backing != nil && v.backing.data.Close(m.ctx) != nil {
		return
	}
	v.marker.unset(written)
	v.marker.unset(fenced)
	v.marker.freeze()
	for err := m.forget(v); err != nil; err = m.forget(v) {
		m.publish(func() { v.problem = errors.New(status.Convert(err).Message()) })
		if !m.sleep(storeRetry) {
			return
		}
	}
	m.volumeQuota.give()
	close(v.gone)
}

// forget frees a volume's namespace id, and notes who had it if a host may still think so.
func (m *Model) forget(v *volume) error {
	d := v.device
	unlock, err := m.lock(m.ctx, d.name)
	if err != nil {
		return err
	}
	defer unlock()
	record := d.record
	if host, _ := d.status(); host.Attached {
		record.Vacated = map[uint32]store.Vacancy{}
		maps.Copy(record.Vacated, d.record.Vacated)
		record.Vacated[v.nsid] = store.Vacancy{ID: v.id, At: time.Now()}
	}
	if err := m.commit(store.DeleteVolume(v.id.String()), store.PutDevice(record)); err != nil {
		return err
	}
	m.publish(func() {
		d.record = record
		delete(m.volumes, v.id)
		delete(d.volumes, v.nsid)
	})
	return nil
}

// sleep returns false if the model closes first.
func (m *Model) sleep(duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-m.ctx.Done():
		return false
	}
}
