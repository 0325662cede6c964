package model

import (
	"errors"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/convert"
)

// stack is a volume's open block devices. From the target up, they are the
// remote volume, the cipher if any, and the disk.
type stack struct {
	remote *remote.Volume
	data   bdev.Device // all but the disk
	disk   *bdev.Disk  // nil until expose; set under the model's mu

	luks       *convert.LUKSDevice // the cipher, if the volume has a header
	rekeying   luks.Keys           // those of a rekey to resume
	unverified []byte              // a key to compare with the header before any I/O
	verified   chan struct{}       // if there was one, closed when it is found right
}

func (s *stack) awaitsHeader() bool {
	select {
	case <-s.verified:
		return false
	default:
		return s.verified != nil
	}
}

func (v *volume) newStack(opened *remote.Volume, with credentials) (_ *stack, err error) {
	s := &stack{remote: opened, data: opened}
	if isLUKS(v.record.Spec) {
		return s, v.stackLUKS(s, with.luksKeys, with.unverified)
	}
	if encryption := v.record.Spec.Encryption; encryption != nil {
		newDevice := crypto.NewDevice
		if v.record.Spec.Compress {
			newDevice = crypto.NewCompressingDevice
		}
		if s.data, err = newDevice(s.data, with.key, layouts[encryption.Layout]); err != nil {
			return nil, Errorf(Internal, "%v", err)
		}
	}
	return s, nil
}

// expose tops the stack with a disk, which needs the device's limiter, and gives that to the host.
func (m *Model) expose(v *volume) { m.exposeDisk(v, m.newDisk(v)) }

func (m *Model) newDisk(v *volume) *bdev.Disk {
	spec := v.record.Spec
	return bdev.NewDisk(v.stack.data, bdev.DiskOptions{
		ReadOnly: spec.ReadOnly, NoDeallocate: !spec.GetDeallocate(), Limiters: []*bdev.Limiter{v.limiter, v.device.limiter},
		Timeout: m.config.Volumes.IOTimeout, Reservations: v.stack.remote.Reservations(),
	})
}

func (m *Model) exposeDisk(v *volume, disk *bdev.Disk) {
	m.verifyHeader(v, disk)
	m.resumeJob(v, disk)
	if err := v.show(disk); err != nil {
		panic(err) // The model gave the slot out, and a device with volumes stays open.
	}
	m.publish(func() { v.stack.disk = disk })
}

// reopen gives a stored volume to its host, without waiting for its target.
func (m *Model) reopen(v *volume, with credentials) error {
	if err := v.checkKey(with.key); err != nil {
		return err
	}
	if v.record.Held {
		m.publish(func() { v.whenReleased = &with })
		return nil
	}
	s, err := m.restoreStack(v, with)
	if err != nil {
		return err
	}
	m.publish(func() { v.stack, v.problem = s, nil })
	m.expose(v)
	return nil
}

func (m *Model) restoreStack(v *volume, with credentials) (*stack, error) {
	opened, err := m.parts.Fabric.Restore(m.remoteSpec(v, v.record, with.connection), v.record.Remote, false)
	if err != nil {
		return nil, Errorf(Internal, "open volume %s: %v", v.id, err)
	}
	m.awaitClosedSharers(v, opened)
	if with.beforeHeader != nil {
		with, err = m.recoverKeys(v, opened, *with.beforeHeader)
	}
	var s *stack
	if err == nil {
		s, err = v.newStack(opened, with)
	}
	if err != nil {
		return nil, errors.Join(err, opened.Close(m.ctx))
	}
	return s, nil
}
