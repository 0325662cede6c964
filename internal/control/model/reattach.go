package model

import (
	"cmp"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/store"
)

// repeatAttach checks that a request asks for what is there. For a locked volume, it also brings the key.
func (m *Model) repeatAttach(v *volume, deviceName string, wanted *Attachment) error {
	have, want := v.record.Spec, wanted.spec
	switch {
	case v.device.name != deviceName:
		return Errorf(AlreadyExists, "volume %s is attached to device %s; detach it first", v.id, v.device.name)
	case cmp.Or(wanted.NSID, v.nsid) != v.nsid:
		return Errorf(AlreadyExists, "volume %s is attached with NSID %d; detach it to change that", v.id, v.nsid)
	case have.Encryption == nil && want.Encryption != nil:
		return Errorf(Invalid, "volume %s is attached without encryption, and the request has a key", v.id)
	case have.Encryption != nil && want.Encryption == nil:
		return Errorf(Invalid, "volume %s is attached with encryption, and the request has no key", v.id)
	case have.Encryption.GetLayout() != want.Encryption.GetLayout():
		return Errorf(Invalid, "volume %s is attached with the tweak layout %s", v.id, layouts[have.Encryption.Layout])
	}
	if err := v.checkKey(wanted.key); err != nil {
		return err
	}
	if !wanted.KeepSettings && !proto.Equal(have, want) {
		return Errorf(AlreadyExists, "volume %s is attached with other settings; detach it to change them", v.id)
	}
	if v.stack == nil {
		return m.unlockWith(v, wanted.secrets)
	}
	if stored, _ := m.parts.Store.Unseal(have.Id, v.record.Sealed); !wanted.KeepSettings && accessSecrets(stored) != accessSecrets(wanted.secrets) {
		return Errorf(AlreadyExists, "volume %s is attached with other secrets for its target; detach it to change them", v.id)
	}
	return nil
}

func accessSecrets(s store.Secrets) store.Secrets {
	s.Key, s.Key2 = "", ""
	return s
}
