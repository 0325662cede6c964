package model

import (
	"cmp"
	"context"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/convert"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Rekey starts to encrypt a LUKS2 volume under a new key. It does nothing if a rekey is under way.
func (m *Model) Rekey(ctx context.Context, id uuid.UUID, r *npidv1.RekeyVolumeRequest) (*npidv1.Volume, error) {
	return m.changeAttached(ctx, id, func(v *volume) error {
		if isRekey(v.record.Job) {
			return nil
		}
		if err := checkStays(v, v.device); err != nil {
			return err
		}
		return m.changeHeader(ctx, v, func(ctx context.Context, header *luks.Header) error { return m.beginRekey(ctx, v, header, r) })
	})
}

// beginRekey stores the new key before the header names it, so that a restart can always carry on.
func (m *Model) beginRekey(ctx context.Context, v *volume, header *luks.Header, r *npidv1.RekeyVolumeRequest) error {
	passphrases := r.Passphrases
	if v.record.Spec.Encryption.KeyRef != "" || len(passphrases) == 0 {
		referenced, err := m.passphraseOrReferenced(ctx, v, nil)
		if err != nil {
			return err
		}
		passphrases = append([][]byte{referenced}, passphrases...)
	}
	keys, err := unlockHeader(ctx, header, string(passphrases[0]))
	if err != nil {
		return err
	}
	if checkValue(keys.Key) != v.record.KeyCheck || header.Layout() != *v.record.LUKS {
		return Errorf(FailedPrecondition, "the header of volume %s has changed since it was attached", v.id)
	}
	keys.Next = luks.NewKey()
	begin, err := header.PrepareRekey(ctx, keys, passphrases, r.DropOtherPassphrases, v.record.Remote.BlockBytes)
	if err != nil {
		return err
	}
	record := v.record
	record.Job = newJobRecord(r.BytesPerSecond)
	if err := m.changeKeys(v, record, keys); err != nil {
		return err
	}
	err = begin(m.ctx) // If it fails, the job finds out from the header whether it has anything to do.
	return cmp.Or(m.runRekey(v, v.stack.disk, keys, false), err)
}

// checkResumable is for the attach of a volume whose header shows a rekey. The header does not say whether a daemon
// still runs it, and two that do destroy the data. Even reading would use the wrong key for some blocks.
func checkResumable(record store.Volume, wanted *Attachment) error {
	if err := wanted.checkWritable(record); err != nil {
		return Errorf(FailedPrecondition, "a re-encryption is under way, and cannot go on: %v", err)
	}
	if !record.Spec.GetExclusive() && !wanted.luks.ResumeRekey {
		return Errorf(FailedPrecondition, "volume %s is in the middle of a rekey, which another card or cryptsetup may still be running; "+
			"if nothing else has the volume, attach it with --resume-rekey (luks2.resume_rekey)", remoteID(record.Spec))
	}
	return nil
}

// isRekeyingTo tells this daemon's own rekey from another's. A rekey is stored before the header shows it.
func (v *volume) isRekeyingTo(next []byte) bool {
	return isRekey(v.record.Job) && v.record.Job.NextKeyCheck == checkValue(next)
}

func (m *Model) changeKeys(v *volume, record store.Volume, keys luks.Keys) error {
	secrets, err := m.parts.Store.Unseal(record.Spec.Id, record.Sealed)
	if err != nil {
		return Errorf(Internal, "%v", err)
	}
	m.setKeys(&record, &secrets, keys)
	if isRekey(v.record.Job) { // Until the commit, a restart expects a next key.
		secrets.NextKey = secrets.Key + secrets.Key2
	}
	return m.storeKeys(v, record, secrets)
}

func (m *Model) runRekey(v *volume, disk *bdev.Disk, keys luks.Keys, resumed bool) error {
	task, err := convert.NewRekey(m.ctx, disk, v.stack.luks, m.storage(v, v.stack.remote), keys, resumed)
	if err != nil {
		return err
	}
	m.runJob(v, new(job), task, func(context.Context) (bool, error) {
		final := luks.Keys{Key: keys.Key}
		if task.Changed() {
			final.Key = keys.Next
		}
		if err := m.changeKeys(v, v.record, final); err != nil {
			return false, err
		}
		v.stack.rekeying = luks.Keys{}
		m.publish(func() { v.job = nil })
		v.log.Info("the rekey has ended", zap.Bool("key_changed", task.Changed()))
		return true, nil
	})
	return nil
}
