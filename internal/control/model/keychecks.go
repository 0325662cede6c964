package model

import (
	"context"
	"regexp"
	"slices"
	"strings"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const keyCheckField = encryptionField + ".key_check"

var pinForm = regexp.MustCompile(`^[0-9a-f]{8,32}$`)

// takePin moves the check value that a request pins out of its spec.
func takePin(e *npidv1.Encryption) (pin string, err error) {
	if e.GetKeyCheck() == "" {
		return "", nil
	}
	pin, e.KeyCheck = strings.ToLower(strings.TrimSpace(e.KeyCheck)), ""
	if !pinForm.MatchString(pin) {
		return "", Invalidf(keyCheckField, "want from 8 to 32 hexadecimal digits")
	}
	return pin, nil
}

func checkPin(pin, checkValue string) error {
	if !strings.HasPrefix(checkValue, pin) {
		return Invalidf(keyCheckField, "does not match the key, whose check value is %s", checkValue)
	}
	return nil
}

// admit gets a new volume's key and checks it, before any target is asked.
func (m *Model) admit(ctx context.Context, wanted *Attachment) error {
	e := wanted.spec.Encryption
	if e == nil && m.config.Volumes.RequireEncryption {
		return Errorf(FailedPrecondition, "the request for volume %s has no key, and volumes.require_encryption is set", wanted.id)
	}
	if e.GetKeyRef() != "" {
		if err := m.fetchKey(ctx, e, &wanted.secrets, &wanted.credentials); err != nil {
			return err
		}
	}
	if wanted.key == nil {
		return nil
	}
	return checkPin(wanted.pin, wanted.key.CheckValue())
}

// admitRepeat is admit for a volume that is attached. It needs the key service only if the volume is locked.
func (m *Model) admitRepeat(ctx context.Context, v *volume, wanted *Attachment) error {
	have, ref := v.record.Spec.Encryption, wanted.spec.Encryption.GetKeyRef()
	if have == nil {
		return nil
	}
	if err := checkPin(wanted.pin, v.record.KeyCheck); err != nil {
		return err
	}
	if wanted.luks != nil {
		if err := m.checkPassphrase(ctx, v, wanted.secrets.Passphrase); err != nil {
			return err
		}
	}
	switch {
	case conflicts(ref, have.KeyRef):
		return Errorf(AlreadyExists, "volume %s is not attached with the key reference %s; detach it to change that", v.id, ref)
	case ref != "" && v.stack == nil:
		return m.refetchKey(ctx, v.record, &wanted.secrets)
	}
	return nil
}

func (v *volume) warnings() []string {
	return slices.DeleteFunc([]string{v.content.warning, v.keyWarning, v.headerWarning}, func(warning string) bool { return warning == "" })
}

// VolumeWarnings returns those of the volume that a request has attached.
func (m *Model) VolumeWarnings(attached *Attachment) []string {
	v, _ := m.Volume(attached.id) // It has none if it has been detached since.
	return v.GetWarnings()
}
