package model

import (
	"cmp"
	"context"
)

// checkAlias refuses to attach a namespace that is attached by its other id, and waits for one that is being
// detached. The fabric settles attaches that race, but it does not know of locked volumes.
func (m *Model) checkAlias(ctx context.Context, wanted *Attachment) error {
	id := remoteID(wanted.spec)
	for {
		var other volume
		m.read(func() {
			for _, v := range m.volumes {
				known := &v.record.Remote
				if readsRemote(wanted.spec) && readsBeside(wanted.spec, v.record.Spec) {
					continue
				}
				if (known.NGUID == id || known.UUID == id) && cmp.Or(wanted.spec.Connection.GetSubnqn(), known.SubNQN) == known.SubNQN {
					other = *v
				}
			}
		})
		if other.device == nil {
			return nil
		}
		if !other.record.Detaching {
			return Errorf(AlreadyExists, "%s is another id of volume %s, which is attached to device %s", id, other.id, other.device.name)
		}
		if err := m.await(ctx, other.gone); err != nil {
			return Errorf(KindOf(err), "%s is another id of volume %s, which is still being detached", id, other.id)
		}
	}
}
