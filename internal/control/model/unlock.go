package model

import (
	"cmp"
	"context"

	"github.com/google/uuid"

	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/keytext"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// checkKey matters because decrypting with the wrong key raises no error.
func (v *volume) checkKey(key *crypto.Key) error {
	if key != nil && !v.hasKey(key.CheckValue()) {
		return Errorf(Invalid, "key and key2 are not those that volume %s was attached with", v.id)
	}
	return nil
}

// Unlock gives a locked volume its key.
func (m *Model) Unlock(ctx context.Context, id uuid.UUID, given *npidv1.Key) (*npidv1.Volume, error) {
	secrets := store.Secrets{Key: keytext.Hex(given.GetKey()), Key2: keytext.Hex(given.GetKey2())}
	key, err := parseKey("key", secrets)
	if err != nil {
		return nil, err
	}
	v, unlock, err := m.lockSettled(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	switch {
	case v == nil:
		return m.Volume(id)
	case v.record.Spec.Encryption == nil:
		return nil, Errorf(FailedPrecondition, "volume %s is not encrypted", id)
	}
	if err = v.checkKey(key); err == nil && v.stack == nil {
		err = m.unlockWith(v, secrets)
	}
	if err != nil {
		return nil, err
	}
	return m.describeVolume(v), nil
}

// unlockWith opens a locked volume with its stored secrets, and those given in place of missing ones.
func (m *Model) unlockWith(v *volume, given store.Secrets) error {
	record := v.record
	secrets, unreadable := m.parts.Store.Unseal(record.Spec.Id, record.Sealed)
	if unreadable != nil {
		secrets = given
	}
	secrets.Key, secrets.Key2 = cmp.Or(secrets.Key, given.Key), cmp.Or(secrets.Key2, given.Key2)
	secrets.Passphrase = given.Passphrase
	opening, err := parseSecrets(record.Spec, secrets)
	if err != nil {
		return Errorf(FailedPrecondition, "volume %s needs its target's secrets too, so attach it again with them (%s)", v.id, err.Error())
	}
	if unreadable != nil {
		record.Sealed = m.seal(record.Spec, secrets)
		if err := m.storeRecord(v, record); err != nil {
			return err
		}
	}
	m.doubtKey(v, &opening)
	if err := m.cacheKey(v, secrets); err != nil {
		return err
	}
	return m.reopen(v, opening)
}
