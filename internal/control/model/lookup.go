package model

import (
	"cmp"
	"maps"
	"slices"

	"github.com/google/uuid"
)

func (m *Model) findDevice(name string) (*device, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.devices[name]; d != nil {
		return d, nil
	}
	return nil, Errorf(NotFound, "there is no device %s", name)
}

func (m *Model) findVolume(id uuid.UUID) (*volume, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if v := m.volumes[id]; v != nil {
		return v, nil
	}
	return nil, Errorf(NotFound, "volume %s is not attached", id)
}

// allDevices lists devices by kind, number and name.
func (m *Model) allDevices() []*device {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Values(m.devices), func(a, b *device) int {
		return cmp.Or(cmp.Compare(slices.Index(deviceKinds, a.kind), slices.Index(deviceKinds, b.kind)), cmp.Compare(a.number, b.number), cmp.Compare(a.name, b.name))
	})
}

// volumesOf lists a device's volumes by namespace id.
func (m *Model) volumesOf(d *device) []*volume {
	m.mu.Lock()
	defer m.mu.Unlock()
	volumes := make([]*volume, 0, len(d.volumes))
	for _, nsid := range slices.Sorted(maps.Keys(d.volumes)) {
		volumes = append(volumes, d.volumes[nsid])
	}
	return volumes
}

// selectDevices returns the named device, or all if there is no name.
func (m *Model) selectDevices(name string) ([]*device, error) {
	if name == "" {
		return m.allDevices(), nil
	}
	d, err := m.findDevice(name)
	return []*device{d}, err
}
