package model

import (
	"context"

	"github.com/google/uuid"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// A read-only or shared namespace may be on several devices. The first has the namespace's id. Each further one is a volume
// of its own, with a derived id, and the namespace's as its remote id.

// joinsRemote is true of every further attachment, and of a read-only volume that has been moved.
func joinsRemote(spec *npidv1.VolumeSpec) bool {
	return (spec.ReadOnly || spec.Shared) && spec.RemoteId != ""
}

func (v *volume) isFurtherReader() bool {
	return v.id == readerID(remoteID(v.record.Spec), v.record.Device)
}

func readerID(namespace uuid.UUID, deviceName string) uuid.UUID {
	return uuid.NewSHA1(namespace, []byte(deviceName))
}

// mayCoexist reports whether two specs both only read one namespace, or both share it.
func mayCoexist(a, b *npidv1.VolumeSpec) bool {
	return (a.ReadOnly && b.ReadOnly || a.Shared && b.Shared) && remoteID(a) == remoteID(b)
}

// readersOf is the key of a lock that orders the read-only and shared attaches of one namespace.
type readersOf uuid.UUID

// NameReader makes wanted a further attachment if it has to be one. Call done once the attach has ended.
func (m *Model) NameReader(ctx context.Context, wanted *Attachment, deviceName string) (done func(), err error) {
	if !wanted.spec.ReadOnly && !wanted.spec.Shared {
		return func() {}, nil
	}
	if done, err = m.lock(ctx, readersOf(wanted.id)); err != nil {
		return nil, err
	}
	var renamed bool
	m.read(func() {
		if first := m.volumes[wanted.id]; wanted.spec.RemoteId != "" || first != nil && first.device.name == deviceName {
			return
		}
		for _, v := range m.volumes {
			renamed = renamed || mayCoexist(wanted.spec, v.record.Spec)
		}
	})
	if renamed {
		wanted.id = readerID(wanted.id, deviceName)
		for _, spec := range []*npidv1.VolumeSpec{wanted.spec, wanted.asked} {
			spec.Id, spec.RemoteId = wanted.id.String(), spec.Id
		}
	}
	return done, nil
}

// idOn returns the id that a namespace has as a volume of a device.
func (m *Model) idOn(namespace uuid.UUID, deviceName string) uuid.UUID {
	if v, absent := m.findVolume(readerID(namespace, deviceName)); absent == nil {
		return v.id
	}
	return namespace
}

// shownID is the id that the host sees.
func (v *volume) shownID() uuid.UUID {
	if v.isFurtherReader() {
		return remoteID(v.record.Spec)
	}
	return v.id
}

// readerName is for remote.Spec.Reader.
func (v *volume) readerName(spec *npidv1.VolumeSpec) uuid.UUID {
	if joinsRemote(spec) {
		return v.id
	}
	return uuid.Nil
}
