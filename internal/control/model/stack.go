package model

import (
	"errors"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
)

// stack is a volume's open block devices. From the target up, they are the
// remote volume, the cipher if any, and the disk.
type stack struct {
	remote *remote.Volume
	data   bdev.Device // all but the disk
	disk   *bdev.Disk  // nil until expose; set under the model's mu
}

func (v *volume) newStack(opened *remote.Volume, key *crypto.Key) (_ *stack, err error) {
	s := &stack{remote: opened, data: opened}
	if encryption := v.record.Spec.Encryption; encryption != nil {
		if s.data, err = crypto.NewDevice(s.data, key, layouts[encryption.Layout]); err != nil {
			return nil, Errorf(Internal, "%v", err)
		}
	}
	return s, nil
}

// expose tops the stack with a disk, which needs the device's limiter, and gives that to the host.
func (m *Model) expose(v *volume) {
	spec := v.record.Spec
	disk := bdev.NewDisk(v.stack.data, bdev.DiskOptions{
		ReadOnly: spec.ReadOnly, NoDeallocate: !spec.GetDeallocate(), Limiters: []*bdev.Limiter{v.limiter, v.device.limiter},
		Timeout: m.config.Volumes.IOTimeout,
	})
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
	opened, err := m.parts.Fabric.Restore(m.remoteSpec(v, v.record, with.connection), v.record.Remote, false)
	if err != nil {
		return Errorf(Internal, "open volume %s: %v", v.id, err)
	}
	s, err := v.newStack(opened, with.key)
	if err != nil {
		return errors.Join(err, opened.Close(m.ctx))
	}
	m.publish(func() { v.stack, v.problem = s, nil })
	m.expose(v)
	return nil
}
