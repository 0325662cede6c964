package model

import (
	"context"
	"maps"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	maxSecretFiles = 16
	maxPathBytes   = 4096
)

// targetSecrets returns those that a volume has for its target, by the paths of their fields.
func targetSecrets(s store.Secrets) map[string]string {
	return map[string]string{
		"connection.authentication.host_secret":       s.HostSecret,
		"connection.authentication.controller_secret": s.ControllerSecret,
		"connection.tls.key":                          s.TLSKey,
	}
}

func checkSecretFiles(files map[string]string) error {
	for field, path := range files {
		if len(files) > maxSecretFiles || !labelKeyForm.MatchString(field) || len(path) > maxPathBytes {
			return Invalidf("secret_files", "want up to %d paths of fields, each with a file name of up to %d bytes", maxSecretFiles, maxPathBytes)
		}
	}
	return nil
}

// NoteSecretFiles records where a volume's secrets came from.
func (m *Model) NoteSecretFiles(ctx context.Context, id uuid.UUID, files map[string]string) error {
	v, unlock, err := m.lockAttached(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	return m.annotate(v, nil, nil, files)
}

// withoutOutdated forgets the file of each secret that has changed.
func withoutOutdated(files map[string]string, was, now store.Secrets) map[string]string {
	files, before, after := maps.Clone(files), targetSecrets(was), targetSecrets(now)
	maps.DeleteFunc(files, func(field, _ string) bool { return before[field] != after[field] })
	return files
}

// describeSecrets lists the secrets that a caller would have to give again, and shows none.
func (m *Model) describeSecrets(v *volume, message *npidv1.Volume) {
	var record store.Volume
	m.read(func() { record = v.record })
	files := map[string]string{}
	switch e := record.Spec.Encryption; {
	case e == nil, e.KeyRef != "":
	case e.Luks2 != nil:
		files["encryption.luks2.passphrase"] = ""
	default:
		files["encryption.key"] = ""
	}
	if c := record.Spec.Connection; c.GetAuthentication() != nil || c.GetTls() != nil {
		stored, _ := m.parts.Store.Unseal(record.Spec.Id, record.Sealed) // An unreadable volume says so itself.
		for field, secret := range targetSecrets(stored) {
			if secret != "" {
				files[field] = ""
			}
		}
	}
	for field := range files {
		files[field] = record.SecretFiles[field]
	}
	message.SecretFiles = files
}
