package model

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/control/store"
)

const (
	maxLabels          = 32
	maxLabelValueBytes = 255
)

// labelKeyForm leaves out what selectors use: commas, = and !.
var labelKeyForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/-]{0,126}$`)

func checkLabels(labels map[string]string) error {
	if len(labels) > maxLabels {
		return Invalidf("labels", "the most is %d", maxLabels)
	}
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if !labelKeyForm.MatchString(key) {
			return Invalidf("labels", "the key %.64q must start with a letter or digit, and have up to 127 of those and . _ / -", key)
		}
		if value := labels[key]; len(value) > maxLabelValueBytes || strings.ContainsFunc(value, unicode.IsControl) {
			return Invalidf("labels", "the value of %s must be one line of up to %d bytes", key, maxLabelValueBytes)
		}
	}
	return nil
}

// overlay returns a new map, since replies share the one in a record.
func overlay(present, added map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, present)
	maps.Copy(all, added)
	return all
}

func relabel(present, set map[string]string, remove []string) (map[string]string, error) {
	labels := overlay(present, set)
	for _, key := range remove {
		if _, both := set[key]; both {
			return nil, Invalidf("remove", "%.64q is also to be set", key)
		}
		delete(labels, key)
	}
	return labels, checkLabels(labels)
}

// LabelDevice sets and removes a device's labels, and returns them all.
func (m *Model) LabelDevice(ctx context.Context, name string, set map[string]string, remove []string) (map[string]string, error) {
	record, err := m.editDevice(ctx, name, func(record *store.Device) (err error) {
		record.Labels, err = relabel(record.Labels, set, remove)
		return err
	})
	return record.Labels, err
}

// LabelVolume is LabelDevice for a volume.
func (m *Model) LabelVolume(ctx context.Context, id uuid.UUID, set map[string]string, remove []string) (map[string]string, error) {
	v, unlock, err := m.lockAttached(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	err = m.annotate(v, set, remove, nil)
	return v.record.Labels, err
}

// annotate changes a volume's labels and secret files. The caller holds its lock.
func (m *Model) annotate(v *volume, set map[string]string, remove []string, secretFiles map[string]string) (err error) {
	record := v.record
	record.SecretFiles = overlay(record.SecretFiles, secretFiles)
	if record.Labels, err = relabel(record.Labels, set, remove); err != nil {
		return err
	}
	if maps.Equal(record.Labels, v.record.Labels) && maps.Equal(record.SecretFiles, v.record.SecretFiles) {
		return nil
	}
	if err := checkSecretFiles(record.SecretFiles); err != nil {
		return err
	}
	return m.storeRecord(v, record)
}
