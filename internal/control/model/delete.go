package model

import (
	"context"
	"os"
	"path/filepath"

	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/store"
)

// DeleteDevice removes a device that has no volumes, if it exists.
func (m *Model) DeleteDevice(ctx context.Context, name string) error {
	unlock, err := m.lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	d, absent := m.findDevice(name)
	if absent != nil {
		return nil
	}
	if volumes := m.volumesOf(d); len(volumes) > 0 {
		return Errorf(FailedPrecondition, "device %s still has volume %s; detach its volumes first", name, volumes[0].id)
	}
	if err := d.unplug(ctx); err != nil {
		return err
	}
	if err := m.commit(store.DeleteDevice(name)); err != nil {
		return err
	}
	m.publish(func() { delete(m.devices, name) })
	m.deviceQuota.give()
	m.dismantle(d)
	return nil
}

// dismantle ends a device for good.
func (m *Model) dismantle(d *device) {
	if err := d.stop(frontEnd.close); err != nil {
		m.log.Warn("a device did not close cleanly", zap.Error(err))
	}
	m.removeFolder(d.name)
}

// removeFolder does nothing unless name is that of a device with a folder.
func (m *Model) removeFolder(name string) {
	if !kindNamed(name).hasFolder {
		return
	}
	if err := os.RemoveAll(filepath.Join(m.config.RunDir, name)); err != nil {
		m.log.Warn("cannot remove a device's folder", zap.Error(err))
	}
}
