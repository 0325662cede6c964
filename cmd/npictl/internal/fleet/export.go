package fleet

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Present is what a daemon has.
type Present struct {
	Devices []*npidv1.Device
	Volumes map[string][]*npidv1.Volume // by device
	// Origins has the devices and volumes that another API owns, by name or id. A file leaves those alone.
	Origins map[string]string
}

// attached leaves out the volumes that are being detached.
func (p Present) attached(device string) []*npidv1.Volume {
	return slices.DeleteFunc(slices.Clone(p.Volumes[device]), func(v *npidv1.Volume) bool {
		return v.State == npidv1.VolumeState_VOLUME_STATE_DETACHING
	})
}

// Export returns the entries that would make another daemon the same, and what the reader must still provide.
func Export(present Present) (devices []*Device, warnings []string) {
	foreign := func(name string) bool {
		if origin := present.Origins[name]; origin != "" {
			warnings = append(warnings, fmt.Sprintf("%s is left out, since it belongs to %s", name, origin))
		}
		return present.Origins[name] != ""
	}
	for _, d := range present.Devices {
		if foreign(d.Name) {
			continue
		}
		device := &Device{Spec: d.Spec, Serial: d.Serial, Entry: Entry{Labels: d.Labels, Limits: d.Limits, Comment: d.Name}}
		if d.Nqn != d.Name {
			device.NQN = d.Nqn
		}
		for _, v := range present.attached(d.Name) {
			if foreign(v.Spec.Id) {
				continue
			}
			volume := &Volume{Spec: proto.CloneOf(v.Spec), NSID: v.Nsid, SecretFiles: maps.Clone(v.SecretFiles), Entry: Entry{Labels: v.Labels, Limits: v.Limits}}
			for _, path := range slices.Sorted(maps.Keys(v.SecretFiles)) {
				if v.SecretFiles[path] == "" {
					volume.SecretFiles[path] = fmt.Sprintf("keys/%s.%s", v.Spec.Id, path[strings.Index(path, ".")+1:])
					warnings = append(warnings, fmt.Sprintf("no file is known for %s of volume %s; to attach it again, put that secret in %s, beside this file",
						path, v.Spec.Id, volume.SecretFiles[path]))
				}
			}
			pin(volume.Spec, v)
			device.Volumes = append(device.Volumes, volume)
		}
		devices = append(devices, device)
	}
	return devices, warnings
}

// pin keeps another daemon's default from deciding who may write, and makes it refuse the wrong key.
func pin(spec *npidv1.VolumeSpec, v *npidv1.Volume) {
	spec.Exclusive = new(spec.GetExclusive())
	if spec.Encryption != nil && spec.Encryption.Luks2 == nil { // A LUKS2 header knows its own key, and a rekey changes it.
		spec.Encryption.KeyCheck = v.KeyCheck
	}
}
