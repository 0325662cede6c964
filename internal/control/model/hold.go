package model

import (
	"context"
	"errors"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var errHeld = errors.New("release it if this card should still have it, and otherwise detach it")

// holdAtStart keeps a stored volume from its target and its host, if the configuration asks for that. A device that
// is adopted comes from no backup, and its host must keep its disks.
func (m *Model) holdAtStart(v *volume, adopted bool) {
	record := v.record
	if !m.config.Volumes.Hold || adopted || record.Held || record.Detaching {
		return
	}
	record.Held = true
	if record.Job != nil && !isRekey(record.Job) { // The move may have ended since the backup, and must not run again unasked.
		paused := *record.Job
		paused.Paused, record.Job = true, &paused
	}
	if err := m.commit(store.PutVolume(record)); err != nil {
		v.log.Warn("cannot store that the volume is held, so the next start needs --hold-volumes too", zap.Error(err))
	}
	m.publish(func() { v.record = record })
}

// Release opens a held volume. If it has no key yet, it is locked instead.
func (m *Model) Release(ctx context.Context, id uuid.UUID) (*npidv1.Volume, error) {
	v, unlock, err := m.lockSettled(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if v == nil || !v.record.Held {
		return m.Volume(id)
	}
	record, opening := v.record, v.whenReleased
	record.Held = false
	if err := m.commit(store.PutVolume(record)); err != nil {
		return nil, err
	}
	m.publish(func() { v.record, v.whenReleased = record, nil })
	if opening != nil {
		// An update may have changed the target's secrets meanwhile.
		secrets, err := m.parts.Store.Unseal(record.Spec.Id, record.Sealed)
		if err == nil {
			opening.connection, err = parseConnection(connectionField+".", record.Spec.Connection, secrets)
		}
		if err == nil {
			err = m.reopen(v, *opening)
		}
		if err != nil {
			m.publish(func() { v.problem = err })
			return nil, err
		}
	}
	return m.describeVolume(v), nil
}
