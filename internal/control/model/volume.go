package model

import (
	"reflect"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/intent"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
)

// volume is a remote namespace, and its place in a device.
type volume struct {
	id      uuid.UUID
	device  *device
	nsid    uint32
	limiter *bdev.Limiter
	intents *intent.Record
	log     *zap.Logger
	gone    chan struct{} // closed when its detach is complete

	record  store.Volume
	stack   *stack // nil while it is locked
	job     *job   // nil without a rekey or move
	problem error  // why it is locked, or what holds its detach up

	pendingTakeOver *pendingTakeOver // only during its attach
	whenReleased    *credentials     // what a held volume will be opened with, once it has its key

	content       contentFinding
	headerWarning string // why its stored key is not used
	keyWarning    string // why its key service could not unlock it again
}

func (m *Model) newVolume(id uuid.UUID, record store.Volume) *volume {
	log := m.log.With(zap.Stringer("volume", id))
	return &volume{
		id: id, nsid: record.NSID, record: record, limiter: newLimiter(record.Limits), log: log, gone: make(chan struct{}),
	}
}

func (m *Model) remoteSpec(v *volume, record store.Volume, own config.Connection) remote.Spec {
	connection := record.Spec.Connection
	return remote.Spec{
		ID: remoteID(record.Spec), HostNQN: connection.Hostnqn, SubNQN: connection.Subnqn,
		Discovery: endpoints(connection.Discovery), Paths: endpoints(connection.Paths), Disabled: endpoints(record.Disabled),
		Policy: policies[connection.Multipath], IOTimeout: m.config.Volumes.IOTimeout, WriteThrough: m.config.Volumes.WriteThrough,
		FlushInterval: m.config.Volumes.FlushInterval, FailFlushAfterLoss: m.config.Volumes.FailFlushAfterLoss,
		Settings: func(target remote.Target) remote.Settings { return m.config.Fabric.Settings(target, own) },
		Changed:  func(opened *remote.Volume) { m.remoteChanged(v, opened) },
		Intents:  v.intents, Exclusive: m.exclusiveOf(record.Spec), Reader: v.readerName(record.Spec), SharedAs: record.HostID,
	}
}

func endpoints(addresses []string) (all []remote.Endpoint) {
	for _, address := range addresses {
		all = append(all, remote.Endpoint{Address: address})
	}
	return all
}

func (m *Model) remoteChanged(v *volume, opened *remote.Volume) {
	unlock, err := m.lock(m.ctx, v.id)
	if err != nil {
		return
	}
	defer unlock()
	// A move's destination has the volume's id, and later its place.
	switch present, absent := m.findVolume(v.id); {
	case absent != nil || present.record.Detaching || present.stack == nil:
	case present.stack.remote == opened:
		m.recordRemote(present, opened)
	default:
		m.recordDestination(present, opened)
	}
}

// recordRemote passes a new size or health to the host, and stores what a restart will need. The caller holds the
// volume's lock.
func (m *Model) recordRemote(v *volume, opened *remote.Volume) {
	record := v.record
	if record.Remote = opened.Identity(); !reflect.DeepEqual(record.Remote, v.record.Remote) {
		if err := m.commit(store.PutVolume(record)); err != nil {
			v.log.Warn("cannot store a volume's new size or paths", zap.Error(err))
			record = v.record
		}
	}
	v.device.front.changed(v.nsid)
	m.publish(func() { v.record = record })
}
