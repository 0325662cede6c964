package model

import (
	"context"
	"maps"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/control/store"
)

// Detach returns once no write to the volume can land. It does nothing unless
// the volume is on the named device, or the name is empty.
func (m *Model) Detach(ctx context.Context, id uuid.UUID, deviceName string) error {
	v, err := m.withdraw(ctx, m.idOn(id, deviceName), deviceName)
	if v == nil {
		return err
	}
	if err := m.await(ctx, v.gone); err != nil {
		return Errorf(KindOf(err), "the host has lost volume %s, but the detach is not complete, and writes may still land; "+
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
	if v.stack != nil {
		v.device.front.remove(v.nsid)
	}
	m.publish(func() { v.record, v.problem = record, nil })
	m.busy.Go(func() { m.finishDetach(v) })
	return v, nil
}

const storeRetry = time.Second

// finishDetach forgets a volume once none of its writes can land. If the model closes first, a successor does.
func (m *Model) finishDetach(v *volume) {
	if !m.dropJob(v) || v.stack == nil && !m.sleep(v.intents.Remaining()) || v.stack != nil && v.stack.data.Close(m.ctx) != nil {
		return
	}
	v.intents.Remove()
	for err := m.forget(v); err != nil; err = m.forget(v) {
		m.publish(func() { v.problem = err })
		if !m.sleep(storeRetry) {
			return
		}
	}
	m.volumeQuota.give()
	close(v.gone)
}

// forget frees a volume's namespace id, and puts it in quarantine if a host may still be using it.
func (m *Model) forget(v *volume) error {
	d := v.device
	unlock, err := m.lock(m.ctx, d.name)
	if err != nil {
		return err
	}
	defer unlock()
	record := d.record
	if d.status().attached || d.knownSlots().has(v.nsid) {
		record.Quarantined = map[uint32]store.Quarantine{}
		maps.Copy(record.Quarantined, d.record.Quarantined)
		record.Quarantined[v.nsid] = store.Quarantine{ID: v.id, At: time.Now()}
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
