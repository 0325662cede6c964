package model

import (
	"cmp"
	"context"
	"errors"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Attach connects to a volume's target, and gives the volume to a device's host.
func (m *Model) Attach(ctx context.Context, deviceName string, wanted *Attachment) (*npidv1.Volume, error) {
	if _, err := m.findDevice(deviceName); err != nil {
		return nil, err
	}
	v, err := m.attachWith(ctx, deviceName, wanted, func(fresh *volume) error {
		if fresh == nil {
			return nil
		}
		unlock, err := m.lock(ctx, deviceName)
		if err != nil {
			return err
		}
		defer unlock()
		d, err := m.findDevice(deviceName)
		if err == nil {
			err = m.place(fresh, d)
		}
		if err != nil {
			return err
		}
		return m.commitThen([]store.Change{store.PutVolume(fresh.record)}, []store.Change{store.DeleteVolume(fresh.id.String())}, func() error {
			if err := m.exposeNew(fresh); err != nil {
				return err
			}
			m.publish(func() { m.enlist(fresh) })
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	return m.describeVolume(v), nil
}

// attachWith connects a volume and has install store and expose it, or disconnects
// it again. If the device has the volume already, install is given nil.
func (m *Model) attachWith(ctx context.Context, deviceName string, wanted *Attachment, install func(fresh *volume) error) (*volume, error) {
	if err := cmp.Or(checkLabels(wanted.Labels), checkSecretFiles(wanted.SecretFiles), m.nameHost(wanted, deviceName)); err != nil {
		return nil, err
	}
	present, unlock, err := m.lockSettled(ctx, wanted.id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if present != nil {
		if err := m.admitRepeat(ctx, present, wanted); err != nil {
			return nil, err
		}
		if err := m.repeatAttach(present, deviceName, wanted); err != nil {
			return nil, err
		}
		if err := install(nil); err != nil {
			return nil, err
		}
		if err := m.annotate(present, wanted.Labels, nil, wanted.SecretFiles); err != nil {
			return nil, err
		}
		return present, m.refresh(ctx, present, wanted)
	}

	if err := m.checkPlaintext(wanted); err != nil {
		return nil, err
	}
	if err := m.checkAlias(ctx, wanted); err != nil {
		return nil, err
	}
	if d, absent := m.findDevice(deviceName); absent == nil {
		if _, err := m.chooseNSID(d, wanted.id, wanted.NSID); err != nil {
			return nil, err
		}
	}
	var undo rollback
	defer undo.run()
	if err := m.volumeQuota.take(); err != nil {
		return nil, err
	}
	undo.add(m.volumeQuota.give)
	v, err := m.connect(ctx, wanted, &undo)
	if err != nil {
		return nil, err
	}
	undo.add(func() { m.dropKey(v) })
	if err := m.cacheKey(v, wanted.secrets); err != nil {
		return nil, err
	}
	if err := install(v); err != nil {
		return nil, err
	}
	undo.keep()
	m.watchKey(v, keyAuditInterval)
	return v, nil
}

// lockSettled takes an id's lock once no detach of it is under way, and returns its volume if it has one.
func (m *Model) lockSettled(ctx context.Context, id uuid.UUID) (*volume, func(), error) {
	for {
		unlock, err := m.lock(ctx, id)
		if err != nil {
			return nil, nil, err
		}
		v, _ := m.findVolume(id)
		if v == nil || !v.record.Detaching {
			return v, unlock, nil
		}
		unlock()
		if err := m.await(ctx, v.gone); err != nil {
			return nil, nil, Errorf(KindOf(err), "volume %s is still being detached", id)
		}
	}
}

func (m *Model) connect(ctx context.Context, wanted *Attachment, undo *rollback) (*volume, error) {
	if !wanted.hasAddress() {
		return nil, Errorf(NotFound, "volume %s is not attached, and the request does not say where to find it", wanted.id)
	}
	if err := m.admit(ctx, wanted); err != nil {
		return nil, err
	}
	record := store.Volume{Spec: wanted.spec, NSID: wanted.NSID, Origin: wanted.Origin, Sealed: m.seal(wanted.spec, wanted.secrets)}
	record.Labels, record.SecretFiles = wanted.Labels, wanted.SecretFiles
	record.Shown, record.Limits, record.HostID = wanted.Shown, firstLimits(wanted.Limits), wanted.hostID
	if wanted.key != nil {
		record.KeyBits, record.KeyCheck = wanted.key.Bits(), wanted.key.CheckValue()
	}
	if err := m.checkSameCipher(record); err != nil {
		return nil, err
	}
	v := m.newVolume(wanted.id, record)
	v.intents = m.intents.Create(v.intentsName())
	undo.add(v.intents.Remove)
	limited, cancel := context.WithTimeout(ctx, m.config.Volumes.AttachTimeout)
	defer cancel()
	opened, err := m.parts.Fabric.Attach(limited, wanted.claiming(m.remoteSpec(v, v.record, wanted.connection)))
	if err != nil {
		return nil, Errorf(attachErrorKind(ctx, err), "attach volume %s: %v", remoteID(wanted.spec), err)
	}
	undo.add(func() { _ = opened.Close(m.ctx) }) // No host has written, so there is nothing to wait for.
	m.awaitClosedSharers(v, opened)
	v.record.Remote = opened.Identity()
	if err := checkCompressedBlocks(wanted.spec, opened.Info().BlockBytes); err != nil {
		return nil, err
	}
	if wanted.luks != nil {
		err = m.connectLUKS(ctx, v, opened, wanted)
	} else if v.stack, err = v.newStack(opened, wanted.credentials); err == nil {
		err = m.checkContent(ctx, v, wanted)
	}
	v.pendingTakeOver = wanted.pendingTakeOver()
	return v, err
}

func attachErrorKind(ctx context.Context, err error) Kind {
	switch {
	case ctx.Err() != nil:
		return KindOf(ctx.Err())
	case errors.Is(err, remote.ErrInvalid), errors.Is(err, remote.ErrWrongSubsystem):
		return Invalid
	case errors.Is(err, remote.ErrInUse):
		return AlreadyExists
	case errors.Is(err, remote.ErrAuthentication):
		return PermissionDenied
	case errors.Is(err, remote.ErrNotFound):
		return NotFound
	case errors.Is(err, remote.ErrUnsupported), errors.Is(err, remote.ErrChanged), errors.Is(err, remote.ErrLastPath),
		errors.Is(err, remote.ErrReserved):
		return FailedPrecondition
	case errors.Is(err, remote.ErrUnreachable):
		return Unreachable
	}
	return Internal
}

// seal leaves the data key out, unless the volume is to keep it.
func (m *Model) seal(spec *npidv1.VolumeSpec, secrets store.Secrets) []byte {
	if spec.Encryption.GetKeyStorage() != npidv1.KeyStorage_KEY_STORAGE_WRAPPED {
		secrets.Key, secrets.Key2, secrets.NextKey = "", "", ""
	}
	return m.parts.Store.Seal(spec.Id, secrets)
}

// place chooses a volume's namespace id. The caller holds the device's lock until enlist.
func (m *Model) place(v *volume, d *device) (err error) {
	if err := checkStays(v, d); err != nil && v.record.Job != nil {
		return err
	}
	if err := m.checkSharedOnce(v, d); err != nil {
		return err
	}
	v.nsid, err = m.chooseNSID(d, v.id, v.nsid)
	v.device, v.record.Device, v.record.NSID = d, d.name, v.nsid
	return err
}

// enlist lets other callers find a volume. It runs under mu.
func (m *Model) enlist(v *volume) { m.volumes[v.id], v.device.volumes[v.nsid] = v, v }
