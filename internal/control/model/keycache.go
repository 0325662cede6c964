package model

import (
	"encoding/json"

	"go.uber.org/zap"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// A data key that may not go on a disk is left with the keeper of descriptors,
// in a sealed file in memory. So it lasts as long as the hosts' attachments do.

func (v *volume) cachedKeyName() string { return "key." + v.id.String() }

// cacheKey does nothing for a volume whose key is stored.
func (m *Model) cacheKey(v *volume, secrets store.Secrets) error {
	if v.record.Spec.Encryption.GetKeyStorage() != npidv1.KeyStorage_KEY_STORAGE_NONE || m.parts.Descriptors == handover.None || secrets.Key == "" {
		return nil
	}
	text, _ := json.Marshal(store.Secrets{Key: secrets.Key, Key2: secrets.Key2, NextKey: secrets.NextKey}) // Strings always marshal.
	defer clear(text)
	if err := handover.PutBytes(m.parts.Descriptors, v.cachedKeyName(), text); err != nil {
		return Errorf(Exhausted, "keep the key of volume %s for a restart: %v", v.id, err)
	}
	return nil
}

// inheritKey adds the key that a predecessor cached to secrets, and reports whether there was one.
func (m *Model) inheritKey(v *volume, secrets *store.Secrets) bool {
	text, ok := handover.TakeBytes(m.parts.Descriptors, v.cachedKeyName())
	defer clear(text)
	return ok && json.Unmarshal(text, secrets) == nil
}

func (m *Model) dropKey(v *volume) {
	m.parts.Descriptors.Remove(v.cachedKeyName())
	if isLUKS(v.record.Spec) {
		m.parts.Descriptors.Remove(v.doubtName())
	}
}

// A successor trusts the LUKS2 keys that it inherits, except those that have a mark with the keeper of descriptors.

func (v *volume) doubtName() string { return "unverified." + v.id.String() }

// doubtKey has a key that did not come from the volume's header compared with it, by this process or a later one.
func (m *Model) doubtKey(v *volume, with *credentials) {
	if with.luksKeys.Key == nil || isRekey(v.record.Job) { // A rekey reads the header at every start.
		return
	}
	if with.unverified = true; m.parts.Descriptors == handover.None {
		return
	}
	if err := handover.PutBytes(m.parts.Descriptors, v.doubtName(), nil); err != nil {
		v.log.Warn("cannot tell the next process to compare the volume's key with its header", zap.Error(err))
	}
}

func (m *Model) inheritDoubt(v *volume) bool {
	_, ok := handover.TakeBytes(m.parts.Descriptors, v.doubtName())
	return ok
}
