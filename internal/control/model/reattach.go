package model

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// repeatRescanTime is how long a repeated attach waits to hear the volume's size. It succeeds without an answer.
const repeatRescanTime = 2 * time.Second

// repeatAttach checks that a request asks for what is there. For a locked volume, it also brings the key.
// Only what the caller set is compared, since the defaults may have changed.
func (m *Model) repeatAttach(v *volume, deviceName string, wanted *Attachment) error {
	have, want := v.record.Spec, wanted.asked
	if err := checkOrigin("volume "+have.Id, v.record.Origin, wanted.Origin); err != nil {
		return err
	}
	switch {
	case v.device.name != deviceName:
		return Errorf(AlreadyExists, "volume %s is attached to device %s; detach it first", v.id, v.device.name)
	case conflicts(wanted.NSID, v.nsid):
		return Errorf(AlreadyExists, "volume %s is attached with NSID %d; detach it to change that", v.id, v.nsid)
	case have.Encryption == nil && want.Encryption != nil:
		return Errorf(Invalid, "volume %s is attached without encryption, and the request has a key", v.id)
	case have.Encryption != nil && want.Encryption == nil:
		return Errorf(Invalid, "volume %s is attached with encryption, and the request has no key", v.id)
	case conflicts(want.Encryption.GetLayout(), have.Encryption.GetLayout()):
		return Errorf(Invalid, "volume %s is attached with the tweak layout %s", v.id, layouts[have.Encryption.Layout])
	}
	if err := cmp.Or(v.checkKey(wanted.key), v.checkRepeatable(wanted)); err != nil {
		return err
	}
	if !wanted.KeepSettings && !satisfies(v.record, want) {
		return Errorf(AlreadyExists, "volume %s is attached with other settings; update it, or detach it, to change them", v.id)
	}
	if v.stack == nil {
		return m.unlockWith(v, wanted.secrets)
	}
	stored, _ := m.parts.Store.Unseal(have.Id, v.record.Sealed)
	given := wanted.secrets
	if !wanted.KeepSettings && (conflicts(given.HostSecret, stored.HostSecret) ||
		conflicts(given.ControllerSecret, stored.ControllerSecret) || conflicts(given.TLSKey, stored.TLSKey)) {
		return Errorf(AlreadyExists, "volume %s is attached with other secrets for its target; update it to change them", v.id)
	}
	return nil
}

// conflicts reports whether asked is set, and to something else.
func conflicts[T comparable](asked, have T) bool { return cmp.Or(asked, have) != have }

// satisfies reports whether a volume has every setting that is set in asked. The order of addresses does not matter.
func satisfies(record store.Volume, asked *npidv1.VolumeSpec) bool {
	have := proto.CloneOf(record.Spec)
	have.Connection.Subnqn, have.Exclusive = record.Remote.SubNQN, new(have.GetExclusive())
	merged := proto.CloneOf(have)
	proto.Merge(merged, asked)
	merged.Connection.Paths, merged.Connection.Discovery = have.Connection.Paths, have.Connection.Discovery // Merge appends.
	same := func(asked, have []string) bool {
		return len(asked) == 0 || len(except(asked, have))+len(except(have, asked)) == 0
	}
	return proto.Equal(merged, have) &&
		same(asked.Connection.Paths, have.Connection.Paths) && same(asked.Connection.Discovery, have.Connection.Discovery)
}

// refresh ends a repeated attach. It adds the request's new discovery endpoints, and looks for growth.
func (m *Model) refresh(ctx context.Context, v *volume, wanted *Attachment) error {
	if asked := wanted.spec.Connection.Discovery; len(except(asked, v.record.Spec.Connection.Discovery)) > 0 {
		change, err := m.planChange(v, &npidv1.UpdateVolumeRequest{Discovery: &npidv1.AddressList{Addresses: v.discoveryWith(asked)}})
		if err != nil {
			return err
		}
		change.added = nil // As in a first attach, one endpoint that is down fails nothing.
		if err := m.applyChange(ctx, v, change); err != nil {
			return err
		}
	}
	brief, cancel := context.WithTimeout(ctx, repeatRescanTime)
	defer cancel()
	if err := m.rescan(brief, v); err != nil {
		v.log.Info("a repeated attach could not read the volume's size", zap.Error(err))
	}
	return nil
}

// discoveryWith returns the volume's discovery endpoints and those in asked. A volume that often fails over to a
// new address would reach the limit, so the oldest that are down and not asked for then make room.
func (v *volume) discoveryWith(asked []string) []string {
	all, needed := union(v.record.Spec.Connection.Discovery, asked), slices.Clone(asked)
	for _, service := range v.stack.remote.Status().Discovery {
		if service.Connected {
			needed = append(needed, service.Address)
		}
	}
	spare := except(all, needed)
	return except(all, spare[:min(max(len(all)-maxAddresses, 0), len(spare))])
}
