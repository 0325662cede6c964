package model

import (
	"context"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// An origin is the name of an API's own object, for which a device or a volume was made. It is stored in the same
// commit, so that API can always tell what is its own.

// checkOrigin keeps an object from taking over what it did not make.
func checkOrigin(what, have, want string) error {
	switch {
	case !conflicts(want, have):
		return nil
	case have == "":
		return Errorf(AlreadyExists, "%s is in use through another API", what)
	}
	return Errorf(AlreadyExists, "%s is in use by %s", what, have)
}

// Origins returns the names of devices and the ids of volumes, each by its origin.
func (m *Model) Origins() (devices map[string]string, volumes map[string]uuid.UUID) {
	devices, volumes = map[string]string{}, map[string]uuid.UUID{}
	m.read(func() {
		for name, d := range m.devices {
			devices[d.record.Origin] = name
		}
		for id, v := range m.volumes {
			volumes[v.record.Origin] = id
		}
	})
	delete(devices, "")
	delete(volumes, "")
	return devices, volumes
}

// GuardPlaintext lets guard refuse each later attach that has no encryption. It runs under the volume's lock.
func (m *Model) GuardPlaintext(guard func(id uuid.UUID) error) {
	m.read(func() { m.plaintextGuard = guard })
}

func (m *Model) checkPlaintext(wanted *Attachment) error {
	var guard func(uuid.UUID) error
	m.read(func() { guard = m.plaintextGuard })
	if guard == nil || wanted.spec.Encryption != nil {
		return nil
	}
	return guard(wanted.id)
}

// SettledVolume describes a volume once no attach of it is under way. It returns nil if there is none.
func (m *Model) SettledVolume(ctx context.Context, id uuid.UUID) (*npidv1.Volume, error) {
	unlock, err := m.lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	v, _ := m.Volume(id)
	return v, nil
}

// CommitObjects stores changes to an API's own objects.
func (m *Model) CommitObjects(changes ...store.Change) error {
	unlock, err := m.lock(m.ctx, new(int)) // A lock of its own, so that the store does not close under it.
	if err != nil {
		return err
	}
	defer unlock()
	return m.commit(changes...)
}
