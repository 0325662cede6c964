package model

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/keyservice"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/keytext"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	keyRefField = encryptionField + ".key_ref"

	firstKeyRetry   = 250 * time.Millisecond
	longestKeyRetry = 30 * time.Second
	// keyAuditInterval is how often the key of an open volume is compared with its service's.
	keyAuditInterval = time.Hour
)

// serviceError gives an error from the key services its kind.
func serviceError(err error) error {
	kind := FailedPrecondition
	switch {
	case errors.Is(err, keyservice.ErrInvalid):
		return Invalidf(keyRefField, "%v", err)
	case errors.Is(err, keyservice.ErrNotAllowed), errors.Is(err, keyservice.ErrRefused):
		kind = PermissionDenied
	case errors.Is(err, keyservice.ErrNotFound):
		kind = NotFound
	case errors.Is(err, keyservice.ErrUnreachable):
		kind = Unreachable
	}
	return Errorf(kind, "key %s", textOf(err))
}

// acceptKeyRef checks a request that names its key. The key is fetched only once it is needed.
func (m *Model) acceptKeyRef(a *Attachment) (err error) {
	e := a.spec.Encryption
	switch {
	case a.secrets.Key != "" || a.secrets.Key2 != "":
		return Invalidf(keyRefField, "takes the place of the key; give only one of them")
	case a.asked.Encryption.KeyStorage == npidv1.KeyStorage_KEY_STORAGE_WRAPPED:
		return Invalidf(encryptionField+".key_storage", "a key from a key service is never stored")
	}
	if err := m.keyServices.Check(e.KeyRef); err != nil {
		return serviceError(err)
	}
	e.KeyStorage = npidv1.KeyStorage_KEY_STORAGE_NONE
	a.connection, err = parseConnection(connectionField+".", a.spec.Connection, a.secrets)
	return err
}

// fetchMaterial returns the bytes that a reference names. The caller wipes them.
func (m *Model) fetchMaterial(ctx context.Context, ref string) ([]byte, error) {
	fetching, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()
	material, err := m.keyServices.Fetch(fetching, ref)
	switch {
	case err == nil:
		return material, nil
	case m.ctx.Err() != nil:
		return nil, ErrClosing
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	return nil, serviceError(err)
}

// fetchKey puts the key that e refers to in secrets, and in c ready for use.
func (m *Model) fetchKey(ctx context.Context, e *npidv1.Encryption, secrets *store.Secrets, c *credentials) error {
	material, err := m.fetchMaterial(ctx, e.KeyRef)
	if err != nil {
		return err
	}
	defer clear(material)
	if e.Luks2 != nil {
		secrets.Passphrase = string(material)
		return nil
	}
	if secrets.Key, secrets.Key2, err = keytext.Pair(material); err == nil {
		c.key, err = parseKey("key", *secrets)
	}
	if err != nil {
		return Errorf(FailedPrecondition, "%s does not hold an AES-XTS key: %v", e.KeyRef, err)
	}
	return nil
}

// refetchKey is fetchKey for a volume that has had its key before.
func (m *Model) refetchKey(ctx context.Context, record store.Volume, secrets *store.Secrets) error {
	var c credentials
	if err := m.fetchKey(ctx, record.Spec.Encryption, secrets, &c); err != nil {
		return err
	}
	if c.key != nil && c.key.CheckValue() != record.KeyCheck {
		return Errorf(FailedPrecondition, "key %s has changed at its service: its check value is %s, and the volume's is %s; put the earlier key back",
			record.Spec.Encryption.KeyRef, c.key.CheckValue(), record.KeyCheck)
	}
	return nil
}

// watchStoredKeys asks for the key of each volume that has a reference, and waits for none.
func (m *Model) watchStoredKeys() {
	m.read(func() {
		for _, v := range m.volumes {
			m.watchKey(v, 0)
		}
	})
}

// watchKey unlocks a volume as soon as its service gives the key. From then on it warns if the service loses or
// changes the key, which would otherwise show only at the next reboot. The caller holds mu or the volume's lock.
func (m *Model) watchKey(v *volume, delay time.Duration) {
	if v.record.Spec.Encryption.GetKeyRef() == "" {
		return
	}
	m.busy.Go(func() {
		for retry := firstKeyRetry; ; {
			select {
			case <-time.After(delay):
			case <-v.gone:
				return
			case <-m.ctx.Done():
				return
			}
			if m.syncKey(v) {
				delay, retry = keyAuditInterval, firstKeyRetry
			} else {
				delay, retry = retry/2+rand.N(retry/2), min(2*retry, longestKeyRetry)
			}
		}
	})
}

// syncKey reports whether all is well. It holds no lock while it waits for the service.
func (m *Model) syncKey(v *volume) bool {
	var record store.Volume
	m.read(func() { record = v.record })
	if record.Detaching || record.Spec.Encryption.GetKeyRef() == "" {
		return true
	}
	var secrets store.Secrets
	err := m.refetchKey(m.ctx, record, &secrets)
	unlock, closing := m.lock(m.ctx, v.id)
	if closing != nil {
		return false
	}
	defer unlock()
	if v.record.Detaching || v.record.KeyCheck != record.KeyCheck {
		return false
	}
	if v.stack != nil {
		m.noteKeyAudit(v, err)
		return err == nil
	}
	if err == nil {
		err = m.unlockWith(v, secrets)
	}
	if err == nil {
		v.log.Info("unlocked the volume with the key from its service")
		return true
	}
	if problem := Errorf(KindOf(err), "%v; npid keeps trying", err); textOf(problem) != textOf(v.problem) {
		v.log.Warn("the volume stays locked", zap.Error(problem))
		m.publish(func() { v.problem = problem })
	}
	return false
}

// noteKeyAudit takes a service that is down for no news.
func (m *Model) noteKeyAudit(v *volume, err error) {
	var warning string
	if err != nil {
		warning = "it would stay locked after a reboot: " + textOf(err)
	}
	if warning == v.keyWarning || KindOf(err) == Unreachable {
		return
	}
	if warning != "" {
		v.log.Warn(warning)
	}
	m.publish(func() { v.keyWarning = warning })
}
