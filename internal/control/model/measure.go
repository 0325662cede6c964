package model

import (
	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/metrics"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Measure reads the counters of every device and volume.
func (m *Model) Measure() []metrics.Device { return m.measure(m.allDevices()) }

// MeasureSome is Measure for one device, if it is named, and else for the device of one volume, if there is an id.
func (m *Model) MeasureSome(deviceName string, id uuid.UUID) ([]metrics.Device, error) {
	devices, err := m.selectDevices(deviceName)
	if err != nil {
		return nil, err
	}
	if id != uuid.Nil {
		v, err := m.findVolume(id)
		if err != nil {
			return nil, err
		}
		if deviceName == "" {
			devices = []*device{v.device}
		}
	}
	return m.measure(devices), nil
}

func (m *Model) measure(devices []*device) (all []metrics.Device) {
	seen := map[uuid.UUID]bool{} // A volume may move to a later device meanwhile.
	for _, d := range devices {
		message, host := m.inspectDevice(d)
		measured := metrics.Device{Name: d.name, State: stateName(message.State), Host: host.Host, Throttling: d.limiter.Stats(), Labels: message.Labels}
		for _, v := range m.volumesOf(d) {
			if seen[v.id] {
				continue
			}
			seen[v.id] = true
			message, fabric := m.inspectVolume(v)
			counters := metrics.Volume{
				ID: v.id.String(), State: stateName(message.State), Bytes: message.Blocks * uint64(message.BlockBytes),
				Fabric: fabric, Job: measureJob(message.Job), Labels: message.Labels,
				AwaitsKeyService: message.State == npidv1.VolumeState_VOLUME_STATE_LOCKED && message.Spec.GetEncryption().GetKeyRef() != "",
			}
			if a := m.activity(v); a != nil {
				counters.Commands, counters.Throttling, counters.InFlight, counters.Oldest = &a.Stats, a.Throttling, a.InFlight, a.Oldest
				counters.Offloads = &a.Offloads
			}
			measured.Volumes = append(measured.Volumes, counters)
		}
		all = append(all, measured)
	}
	return all
}

// activity is nil while no host can see the volume.
func (m *Model) activity(v *volume) *bdev.Activity {
	var disk *bdev.Disk
	m.read(func() {
		if v.stack != nil && !v.record.Detaching {
			disk = v.stack.disk
		}
	})
	if disk == nil {
		return nil
	}
	return disk.Activity()
}
