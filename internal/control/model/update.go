package model

import (
	"context"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev/remote"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Update changes how a volume reaches its target. It connects, then stores the change, and then moves the I/O.
func (m *Model) Update(ctx context.Context, id uuid.UUID, request *npidv1.UpdateVolumeRequest) (*npidv1.Volume, error) {
	v, unlock, err := m.lockAttached(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	change, err := m.planChange(v, request)
	if err == nil {
		err = m.applyChange(ctx, v, change)
	}
	if err != nil {
		return nil, err
	}
	return m.describeVolume(v), nil
}

// lockAttached takes the lock of a volume that is attached, and is not being detached.
func (m *Model) lockAttached(ctx context.Context, id uuid.UUID) (*volume, func(), error) {
	v, unlock, err := m.lockSettled(ctx, id)
	if err == nil && v == nil {
		unlock()
		err = Errorf(NotFound, "volume %s is not attached", id)
	}
	return v, unlock, err
}

func (m *Model) applyChange(ctx context.Context, v *volume, change *volumeChange) error {
	record := change.record
	var storeErr error
	commit := func(identity remote.Identity) error {
		record.Remote = identity
		storeErr = m.storeRecord(v, record)
		return storeErr
	}
	limited, cancel := m.targetDeadline(ctx)
	defer cancel()
	spec, required := m.remoteSpec(v, record, change.connection), endpoints(change.added)
	var err error
	switch {
	case v.stack != nil:
		err = v.stack.remote.Update(limited, spec, required, commit)
	case change.needsProbe(v.record):
		var identity remote.Identity
		if identity, err = m.parts.Fabric.Probe(limited, spec, record.Remote, required); err == nil {
			err = commit(identity)
		}
	default:
		err = commit(record.Remote)
	}
	if err == nil || storeErr != nil {
		return storeErr
	}
	return m.targetError(ctx, "update", v.id, err)
}

// Rescan asks a volume's target for its size, and tells the host of a change.
func (m *Model) Rescan(ctx context.Context, id uuid.UUID) (*npidv1.Volume, error) {
	v, unlock, err := m.lockAttached(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if v.stack == nil {
		return nil, Errorf(FailedPrecondition, "volume %s is locked; it is scanned when it is unlocked", id)
	}
	if err := m.rescan(ctx, v); err != nil {
		return nil, err
	}
	m.recheckContent(ctx, v)
	return m.describeVolume(v), nil
}

func (m *Model) rescan(ctx context.Context, v *volume) error {
	limited, cancel := m.targetDeadline(ctx)
	defer cancel()
	if err := v.stack.remote.Rescan(limited); err != nil {
		return m.targetError(ctx, "rescan", v.id, err)
	}
	m.recordRemote(v, v.stack.remote)
	return nil
}

// targetDeadline bounds a wait for a target. The wait also ends when the model closes.
func (m *Model) targetDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	limited, cancel := context.WithTimeout(ctx, m.config.Volumes.AttachTimeout)
	stop := context.AfterFunc(m.ctx, cancel)
	return limited, func() {
		stop()
		cancel()
	}
}

func (m *Model) targetError(ctx context.Context, action string, id uuid.UUID, err error) error {
	if m.ctx.Err() != nil {
		return ErrClosing
	}
	return Errorf(attachErrorKind(ctx, err), "%s volume %s: %v", action, id, err)
}
