package sma

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (m *Model) attach(ctx context.Context, deviceName string, wanted *attachment) (*volume, error) {
	if _, err := m.findDevice(deviceName); err != nil {
		return nil, err
	}
	return m.attachWith(ctx, deviceName, wanted, func(fresh *volume) error {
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
		if err == nil {
			err = m.commit(store.PutVolume(fresh.record))
		}
		if err == nil {
			m.admit(fresh)
		}
		return err
	})
}

// attachWith connects a volume and has install store and admit it, or disconnects
// it again. If the device has the volume already, install is given nil.
func (m *Model) attachWith(ctx context.Context, deviceName string, wanted *attachment, install func(fresh *volume) error) (*volume, error) {
	present, unlock, err := m.lockSettled(ctx, wanted.id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if present != nil {
		if err := m.repeatAttach(present, deviceName, wanted); err != nil {
			return nil, err
		}
		return present, install(nil)
	}

	if d, absent := m.findDevice(deviceName); absent == nil {
		if _, err := m.freeNSID(d, wanted.id); err != nil {
			return nil, err
		}
	}
	if err := m.volumeQuota.take(); err != nil {
		return nil, err
	}
	v, err := m.connect(ctx, wanted)
	if err == nil {
		if err = m.holdKey(v, wanted.secrets); err == nil {
			err = install(v)
		}
		if err != nil {
			m.dropKey(v)
			_ = v.backing.data.Close(m.ctx) // No host has written, so there is nothing to wait for.
		}
	}
	if err != nil {
		m.volumeQuota.give()
		return nil, err
	}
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
			return nil, nil, status.Errorf(status.Code(err), "volume %s is still being detached", id)
		}
	}
}

func (m *Model) connect(ctx context.Context, wanted *attachment) (*volume, error) {
	if connection := wanted.spec.Connection; len(connection.Discovery)+len(connection.Paths) == 0 {
		return nil, status.Errorf(codes.NotFound, "volume %s is not attached, and the request does not say where to find it", wanted.id)
	}
	record := store.Volume{Spec: wanted.spec, Sealed: m.seal(wanted.spec, wanted.secrets)}
	if wanted.key != nil {
		record.KeyBits, record.KeyCheck = wanted.key.Bits(), wanted.key.CheckValue()
	}
	v := m.newVolume(wanted.id, record)
	limited, cancel := context.WithTimeout(ctx, m.config.Volumes.AttachTimeout)
	defer cancel()
	opened, err := m.parts.Fabric.Attach(limited, m.remoteSpec(v, wanted.connection))
	if err != nil {
		return nil, status.Errorf(attachCode(ctx, err, wanted.viaSMA), "attach volume %s: %v", wanted.id, err)
	}
	v.record.Remote = opened.Identity()
	v.backing, err = m.stack(v, opened, wanted.key)
	return v, err
}

func attachCode(ctx context.Context, err error, viaSMA bool) codes.Code {
	switch {
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Code()
	case errors.Is(err, remote.ErrInvalid), errors.Is(err, remote.ErrWrongSubsystem):
		return codes.InvalidArgument
	case errors.Is(err, remote.ErrAuthentication):
		return codes.PermissionDenied
	case errors.Is(err, remote.ErrNotFound):
		return codes.NotFound
	case errors.Is(err, remote.ErrUnsupported):
		return codes.FailedPrecondition
	case errors.Is(err, remote.ErrUnreachable) && !viaSMA:
		return codes.Unavailable
	}
	return codes.Internal
}

// seal leaves the data key out, unless the volume is to keep it.
func (m *Model) seal(spec *npidv1.VolumeSpec, secrets store.Secrets) []byte {
	if spec.Encryption.GetKeyStorage() != npidv1.KeyStorage_KEY_STORAGE_WRAPPED {
		secrets.Key, secrets.Key2 = "", ""
	}
	return m.parts.Store.Seal(spec.Id, secrets)
}

// place chooses a volume's namespace id. The caller holds the device's lock until admit.
func (m *Model) place(v *volume, d *device) (err error) {
	v.nsid, err = m.freeNSID(d, v.id)
	v.device, v.record.Device, v.record.NSID = d, d.name, v.nsid
	return err
}

func (m *Model) admit(v *volume) {
	v.show()
	m.publish(func() { m.volumes[v.id], v.device.volumes[v.nsid] = v, v })
}

// repeatAttach checks that a request asks for what is there. For a locked volume, it also brings the key.
func (m *Model) repeatAttach(v *volume, deviceName string, wanted *attachment) error {
	have, want := v.record.Spec, wanted.spec
	switch {
	case v.device.name != deviceName:
		return status.Errorf(codes.AlreadyExists, "volume %s is attached to device %s; detach it first", v.id, v.device.name)
	case have.Encryption == nil && want.Encryption != nil:
		return status.Errorf(codes.InvalidArgument, "volume %s is attached without encryption, and the request has a key", v.id)
	case have.Encryption != nil && want.Encryption == nil:
		return status.Errorf(codes.InvalidArgument, "volume %s is attached with encryption, and the request has no key", v.id)
	case have.Encryption.GetLayout() != want.Encryption.GetLayout():
		return status.Errorf(codes.InvalidArgument, "volume %s is attached with the tweak layout %s", v.id, layouts[have.Encryption.Layout])
	}
	if err := v.checkKey(wanted.key); err != nil {
		return err
	}
	if !wanted.viaSMA && !proto.Equal(have, want) {
		return status.Errorf(codes.AlreadyExists, "volume %s is attached with other settings; detach it to change them", v.id)
	}
	if v.backing == nil {
		return m.unlockWith(v, wanted.secrets)
	}
	if stored, _ := m.parts.Store.Unseal(have.Id, v.record.Sealed); !wanted.viaSMA && accessSecrets(stored) != accessSecrets(wanted.secrets) {
		return status.Errorf(codes.AlreadyExists, "volume %s is attached with other secrets for its target; detach it to change them", v.id)
	}
	return nil
}

func accessSecrets(s store.Secrets) store.Secrets {
	s.Key, s.Key2 = "", ""
	return s
}

// checkKey matters because decrypting with the wrong key raises no error.
func (v *volume) checkKey(key *crypto.Key) error {
	if key != nil && key.CheckValue() != v.record.KeyCheck {
		return status.Errorf(codes.InvalidArgument, "key and key2 are not those that volume %s was attached with", v.id)
	}
	return nil
}

func (m *Model) unlockVolume(ctx context.Context, id uuid.UUID, secrets store.Secrets) (*volume, error) {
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
		return m.findVolume(id)
	case v.record.Spec.Encryption == nil:
		return nil, status.Errorf(codes.FailedPrecondition, "volume %s is not encrypted", id)
	}
	if err := v.checkKey(key); err != nil || v.backing != nil {
		return v, err
	}
	return v, m.unlockWith(v, secrets)
}

// unlockWith opens a locked volume with its stored secrets, and those given in place of missing ones.
func (m *Model) unlockWith(v *volume, given store.Secrets) error {
	record := v.record
	secrets, unreadable := m.parts.Store.Unseal(record.Spec.Id, record.Sealed)
	if unreadable != nil {
		secrets = given
	}
	secrets.Key, secrets.Key2 = cmp.Or(secrets.Key, given.Key), cmp.Or(secrets.Key2, given.Key2)
	opening, err := parseSecrets(record.Spec, secrets)
	if err != nil {
		return status.Errorf(codes.FailedPrecondition, "volume %s needs its target's secrets too, so attach it again with them (%s)", v.id, status.Convert(err).Message())
	}
	if unreadable != nil {
		record.Sealed = m.seal(record.Spec, secrets)
		if err := m.commit(store.PutVolume(record)); err != nil {
			return err
		}
		m.publish(func() { v.record = record })
	}
	if err := m.holdKey(v, secrets); err != nil {
		return err
	}
	return m.reopen(v, opening)
}

// reopen shows a stored volume to its host, without waiting for its target.
func (m *Model) reopen(v *volume, with credentials) error {
	if err := v.checkKey(with.key); err != nil {
		return err
	}
	held := time.Now().Before(v.heldUntil)
	v.marker.put(fenced, held)
	opened, err := m.parts.Fabric.Restore(m.remoteSpec(v, with.connection), v.record.Remote, held)
	if err != nil {
		return status.Errorf(codes.Internal, "open volume %s: %v", v.id, err)
	}
	b, err := m.stack(v, opened, with.key)
	if err != nil {
		return err
	}
	m.publish(func() { v.backing, v.problem = b, nil })
	v.show()
	return nil
}
