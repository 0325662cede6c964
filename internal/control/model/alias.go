package model

import (
	"cmp"
	"context"

	"github.com/npid-project/npid/bdev/remote"
)

// checkAlias refuses to attach a namespace that is attached by its other id, and waits for one that is being
// detached. The fabric settles attaches that race, but it does not know of locked volumes.
func (m *Model) checkAlias(ctx context.Context, wanted *Attachment) error {
	id := remoteID(wanted.spec)
	is := func(known *remote.Identity) bool {
		return (known.NGUID == id || known.UUID == id) && cmp.Or(wanted.spec.Connection.GetSubnqn(), known.SubNQN) == known.SubNQN
	}
	for {
		var other, moving volume
		m.read(func() {
			for _, v := range m.volumes {
				if job := v.record.Job; job != nil && job.Destination != nil && !v.record.Detaching && is(&job.Destination.Volume.Remote) {
					moving = *v
				}
				if joinsRemote(wanted.spec) && mayCoexist(wanted.spec, v.record.Spec) {
					continue
				}
				if is(&v.record.Remote) {
					other = *v
				}
			}
		})
		if moving.device != nil {
			return Errorf(AlreadyExists, "%s is the destination of volume %s, whose move overwrites it; cancel the move first", id, moving.id)
		}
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
