package model

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/npid-project/npid/internal/version"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Status sums the daemon up, and lists what is wrong.
func (m *Model) Status() *npidv1.GetStatusResponse {
	devices, volumes := m.Snapshot()
	return &npidv1.GetStatusResponse{
		Version: version.String(), Uptime: durationpb.New(m.Uptime()), Hostnqn: m.hostNQN, Pollers: uint32(len(m.parts.DataPath.Pollers)),
		Devices: uint32(len(devices)), MaxDevices: uint32(m.deviceQuota.limit),
		Volumes: uint32(len(volumes)), MaxVolumes: uint32(m.volumeQuota.limit),
		Problems: slices.Concat(m.trouble().Problems, m.memoryProblems(), problems(devices, volumes)),
	}
}

// Uptime is how long the model has been open.
func (m *Model) Uptime() time.Duration { return time.Since(m.started) }

// stateName turns VOLUME_STATE_ONLINE into "online".
func stateName(state fmt.Stringer) string {
	_, name, _ := strings.Cut(state.String(), "_STATE_")
	return strings.ToLower(name)
}

func problems(devices []*npidv1.Device, volumes []*npidv1.Volume) (all []string) {
	add := func(cause, format string, arguments ...any) {
		all = append(all, strings.TrimSuffix(fmt.Sprintf(format, arguments...)+": "+cause, ": "))
	}
	for _, d := range devices {
		if d.State == npidv1.DeviceState_DEVICE_STATE_FAILED {
			add(d.LastError, "device %s has failed", d.Name)
		}
	}
	for _, v := range volumes {
		if v.State != npidv1.VolumeState_VOLUME_STATE_ONLINE {
			add(v.LastError, "volume %s on %s is %s", v.Spec.Id, v.Device, stateName(v.State))
		}
		for _, warning := range v.Warnings {
			add(warning, "volume %s on %s", v.Spec.Id, v.Device)
		}
		if j := v.Job; j.GetLastError() != "" {
			add(j.LastError, "the %s of volume %s on %s makes no progress", jobKindName(j), v.Spec.Id, v.Device)
		}
		if v.Fences > 0 {
			add("", "volume %s on %s holds some I/O until writes of unknown fate can no longer land", v.Spec.Id, v.Device)
		}
		for _, service := range v.Discovery {
			if service.State == npidv1.PathState_PATH_STATE_DOWN && v.State == npidv1.VolumeState_VOLUME_STATE_ONLINE {
				add(service.LastError, "volume %s on %s cannot learn of new paths from %s", v.Spec.Id, v.Device, service.Address)
			}
		}
	}
	return all
}
