package metrics

import (
	"maps"
	"slices"
)

// A user's key is a label's value here, not its name, so that any key is valid and none can replace one of ours.
var (
	deviceLabel = describe("device_label_info", "device key value", "1 for each label that the device was given.")
	volumeLabel = describe("volume_label_info", "device volume key value", "1 for each label that the volume was given.")
)

func (s scrape) userLabels(d Device) {
	for _, key := range slices.Sorted(maps.Keys(d.Labels)) {
		s.gauge(deviceLabel, 1, d.Name, key, d.Labels[key])
	}
	for _, v := range d.Volumes {
		for _, key := range slices.Sorted(maps.Keys(v.Labels)) {
			s.gauge(volumeLabel, 1, d.Name, v.ID, key, v.Labels[key])
		}
	}
}
