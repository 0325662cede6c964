package model

import (
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// A shared namespace may be on several devices, and each further attachment is named as a further reader is.

func checkShared(spec *npidv1.VolumeSpec) error {
	switch {
	case !spec.Shared:
	case spec.GetExclusive():
		return Invalidf("volume.shared", "leaves the reservation to the hosts, so it cannot go with exclusive")
	case spec.ReadOnly:
		return Invalidf("volume.shared", "lets a host shut the others out, so it cannot go with read_only, which alone allows several devices")
	}
	return nil
}

// checkUnshared refuses to change what the other hosts of a volume, on any card, rely on.
func checkUnshared(v *volume, change string) error {
	if v.record.Spec.Shared {
		return Errorf(FailedPrecondition, "volume %s is shared, and its other hosts could not follow %s; "+
			"detach it everywhere, and attach it once without shared", v.id, change)
	}
	return nil
}

// nameHost gives a shared attachment its device's host identifier, which no other device or card has.
func (m *Model) nameHost(wanted *Attachment, deviceName string) error {
	if !wanted.spec.Shared {
		return nil
	}
	switch kindNamed(deviceName) {
	case &virtioKind:
		return Invalidf("volume.shared", "needs an NVMe device on PCIe, since virtio-blk has no reservation commands")
	case &tcpKind:
		return Invalidf("volume.shared", "needs an NVMe device on PCIe, since the target would take all hosts of an NVMe/TCP device for one")
	}
	wanted.hostID = uuid.NewSHA1(m.hostID, []byte(deviceName))
	return nil
}

// checkSameCipher refuses a sharer whose writes the card's other devices would read as noise.
func (m *Model) checkSameCipher(record store.Volume) (err error) {
	spec := record.Spec
	if !spec.Shared {
		return nil
	}
	m.read(func() {
		for _, v := range m.volumes {
			other := v.record.Spec
			if v.record.Detaching || !mayCoexist(spec, other) || isLUKS(spec) && isLUKS(other) {
				continue
			}
			if isLUKS(spec) != isLUKS(other) || record.KeyCheck != v.record.KeyCheck || spec.Encryption.GetLayout() != other.Encryption.GetLayout() ||
				spec.Compress != other.Compress {
				err = Errorf(Invalid, "volume %s is shared with device %s, which has another key or other encryption or compression for it", remoteID(spec), v.device.name)
			}
		}
	})
	return err
}

// checkSharedOnce keeps a drive from showing the same blocks as two namespaces, between which a Copy would see no overlap.
func (m *Model) checkSharedOnce(v *volume, d *device) (err error) {
	spec := v.record.Spec
	m.read(func() {
		for _, other := range d.volumes {
			if spec.Shared && other != nil && !other.record.Detaching && mayCoexist(spec, other.record.Spec) {
				err = Errorf(AlreadyExists, "device %s already has %s, as volume %s", d.name, remoteID(spec), other.id)
			}
		}
	})
	return err
}

// pauseSharer keeps a restored volume waiting until every device has fenced the writes that it had in flight.
func (m *Model) pauseSharer(v *volume) {
	var shared bool
	if m.read(func() { shared = v.record.Spec.Shared }); shared { // The open volume may be changing its record.
		opened := v.stack.remote
		resume := opened.Pause()
		m.publish(func() {
			m.pausedSharers = append(m.pausedSharers, func() {
				m.awaitClosedSharers(v, opened)
				resume()
			})
		})
	}
}

// resumeSharers ends those pauses. A volume that is locked, held or being detached has no fences for the others to see,
// so they wait until none of its writes can land.
func (m *Model) resumeSharers() {
	var paused []func()
	m.publish(func() {
		m.unsettled = map[uuid.UUID]time.Time{}
		for _, v := range m.volumes {
			if !v.record.Spec.Shared || v.stack != nil {
				continue
			}
			if id, until := remoteID(v.record.Spec), time.Now().Add(v.intents.Remaining()); until.After(m.unsettled[id]) {
				m.unsettled[id] = until
			}
		}
		paused, m.pausedSharers = m.pausedSharers, nil
	})
	for _, resume := range paused {
		resume()
	}
}

func (m *Model) awaitClosedSharers(v *volume, opened *remote.Volume) {
	var until time.Time
	m.read(func() { until = m.unsettled[remoteID(v.record.Spec)] })
	opened.HoldUntil(until)
}
