package model

import (
	"github.com/npid-project/npid/bdev/remote"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// completeExclusive fills in the default, and moves what concerns only this request out of the specs. A stored spec
// has the field only if it is true, so that the first release refuses just the state files that it would misread.
func (m *Model) completeExclusive(a *Attachment) error {
	spec := a.spec
	exclusive := spec.GetExclusive() || spec.Exclusive == nil && m.config.Volumes.Exclusive && !spec.ReadOnly && !spec.Shared
	switch {
	case exclusive && spec.ReadOnly:
		return Invalidf("volume.exclusive", "is for the one card that writes, so it cannot go with read_only")
	case spec.TakeOver && spec.Incoming:
		return Invalidf("volume.incoming", "leaves the volume with its holder for now, and take_over does not; give only one")
	case spec.Incoming && spec.Encryption.GetLuks2().GetFormat():
		return Invalidf("volume.incoming", "leaves the volume with its holder, so it cannot go with format")
	case spec.TakeOver && !exclusive:
		return Invalidf("volume.take_over", "needs exclusive")
	case spec.Incoming && !exclusive:
		return Invalidf("volume.incoming", "needs exclusive")
	}
	a.takeOver, a.incoming = spec.TakeOver, spec.Incoming
	spec.TakeOver, spec.Incoming, a.asked.TakeOver, a.asked.Incoming = false, false, false, false
	if spec.Exclusive = nil; exclusive {
		spec.Exclusive = new(true)
	}
	return nil
}

func (m *Model) exclusiveOf(spec *npidv1.VolumeSpec) *remote.Exclusive {
	if !spec.GetExclusive() {
		return nil
	}
	return &remote.Exclusive{Card: m.hostNQN, Generation: m.intents.Generation()}
}

// claiming adds how an attach is to treat another card's reservation.
func (a *Attachment) claiming(spec remote.Spec) remote.Spec {
	if spec.Exclusive != nil {
		spec.Exclusive.TakeOver, spec.Exclusive.Incoming = a.takeOver, a.incoming || a.takeOver // see pendingTakeOver
	}
	return spec
}

// checkRepeatable refuses to report success for a volume that its host cannot use.
func (v *volume) checkRepeatable(wanted *Attachment) error {
	switch {
	case v.record.Held:
		return Errorf(FailedPrecondition, "volume %s is held: %v", v.id, errHeld)
	case wanted.takeOver && v.record.Remote.Claim.Incoming:
		return Errorf(FailedPrecondition, "volume %s is still with another card, until its host writes; to take it over now, detach it first", v.id)
	case v.stack == nil || !v.record.Spec.GetExclusive():
		return nil
	}
	if status := v.stack.remote.Status(); status.State == remote.Lost {
		return Errorf(FailedPrecondition, "volume %s is lost: %v", v.id, status.Err)
	}
	return nil
}

func (m *Model) describeOwnership(v *volume, message *npidv1.Volume) {
	if v.record.Spec.GetExclusive() {
		message.Card, message.Incoming = remote.CardName(m.hostNQN), v.record.Remote.Claim.Incoming
	}
	if v.record.Held && !v.record.Detaching {
		message.State, message.LastError = npidv1.VolumeState_VOLUME_STATE_HELD, errHeld.Error()
	}
}
