package model

import (
	"github.com/google/uuid"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Device describes one device.
func (m *Model) Device(name string) (*npidv1.Device, error) {
	d, err := m.findDevice(name)
	if err != nil {
		return nil, err
	}
	return m.describeDevice(d), nil
}

// Devices describes every device.
func (m *Model) Devices() (all []*npidv1.Device) {
	for _, d := range m.allDevices() {
		all = append(all, m.describeDevice(d))
	}
	return all
}

// Volume describes one volume.
func (m *Model) Volume(id uuid.UUID) (*npidv1.Volume, error) {
	v, err := m.findVolume(id)
	if err != nil {
		return nil, err
	}
	return m.describeVolume(v), nil
}

// Volumes describes a device's volumes, or with no name every volume.
func (m *Model) Volumes(deviceName string) ([]*npidv1.Volume, error) {
	devices, err := m.selectDevices(deviceName)
	if err != nil {
		return nil, err
	}
	return m.describeVolumes(devices...), nil
}

// Snapshot describes everything. Each volume's device is among the devices.
func (m *Model) Snapshot() (devices []*npidv1.Device, volumes []*npidv1.Volume) {
	for _, d := range m.allDevices() {
		devices, volumes = append(devices, m.describeDevice(d)), append(volumes, m.describeVolumes(d)...)
	}
	return devices, volumes
}

func (m *Model) describeVolumes(devices ...*device) (all []*npidv1.Volume) {
	for _, d := range devices {
		for _, v := range m.volumesOf(d) {
			all = append(all, m.describeVolume(v))
		}
	}
	return all
}
