package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	volumeAdvice = "cannot change in place; detach the volume first, or leave it out for one run with --prune"

	authenticationPath = "connection.authentication"
	tlsPath            = "connection.tls"
)

// planVolumes attaches those with an NSID first, so that no other takes it.
func (p *planner) planVolumes(d *checkedDevice, earliest phase) {
	present := p.present.attached(d.Name)
	staying := uint32(len(slices.DeleteFunc(slices.Clone(present), func(v *npidv1.Volume) bool { return p.leaving[volumeNamed(v.Spec.Id)] })))
	fresh := slices.DeleteFunc(slices.Clone(d.volumes), func(v *checkedVolume) bool { return p.volumes[v.Volume.Id] != nil })
	slices.SortStableFunc(fresh, func(a, b *checkedVolume) int { return cmp.Compare(a.entry.NSID-1, b.entry.NSID-1) }) // 0 wraps around
	if uint32(len(present)+len(fresh)) > d.MaxNsid {
		earliest = replacing
	}
	for _, v := range fresh {
		e, when := &v.entry.Entry, earliest
		if staying++; staying == d.MaxNsid+1 {
			p.fail(e.mistakef("", "device %s has room for %d volumes", d.Name, d.MaxNsid))
		}
		if at := slices.IndexFunc(present, func(other *npidv1.Volume) bool { return other.Nsid == v.entry.NSID }); at >= 0 {
			when = p.afterRemovalOf(volumeNamed(present[at].Spec.Id), e, "nsid")
		}
		text := fmt.Sprintf("attach %s to %s%s", volumeNamed(v.Volume.Id), d.Name, p.addActions(v))
		step(p, when, e, text, p.Client.AttachVolume, &npidv1.AttachVolumeRequest{
			Device: d.Name, Volume: v.request, Nsid: v.entry.NSID, Labels: e.Labels, SecretFiles: v.files,
		})
		p.planLabelsAndLimits(when, e, "", v.Volume.Id, e.Labels, nil)
	}
	for _, v := range d.volumes {
		if have := p.volumes[v.Volume.Id]; have != nil && have.Device != d.Name {
			p.fail(v.entry.mistakef("id", "volume %s is on device %s, and that %s", v.Volume.Id, have.Device, volumeAdvice))
		} else if have != nil {
			p.planAttached(v, have)
		}
	}
}

// addActions puts the command line's one-time actions in the request for a new volume, and names them.
func (p *planner) addActions(v *checkedVolume) (text string) {
	for _, action := range slices.Sorted(maps.Keys(p.Actions)) {
		if !slices.Contains(p.Actions[action], v.Volume.Id) {
			continue
		}
		path := Actions()[action]
		if holder, field := locate(v.request, path); holder.IsValid() {
			holder.Set(field, protoreflect.ValueOfBool(true))
		} else {
			p.fail(v.entry.mistakef(path, "--%s needs %s", action, parentOf(path)))
		}
		text += ", with --" + action
	}
	return text
}

func (p *planner) planAttached(v *checkedVolume, have *npidv1.Volume) {
	e, id := &v.entry.Entry, v.Volume.Id
	if request, changes := p.updateFor(v, have); len(changes) > 0 {
		step(p, updating, e, fmt.Sprintf("update %s: %s", volumeNamed(id), strings.Join(changes, ", ")), p.Client.UpdateVolume, request)
	}
	if locked := have.State == npidv1.VolumeState_VOLUME_STATE_LOCKED; locked && v.missing != nil {
		p.warnf("volume %s stays locked: %v", id, v.missing)
	} else if locked { // A repeated attach brings every kind of secret.
		step(p, adding, e, "unlock "+volumeNamed(id), p.Client.AttachVolume, &npidv1.AttachVolumeRequest{Device: have.Device, Volume: v.request})
	} else if v.missing != nil {
		p.warnf("volume %s could not be attached again from this file: %v", id, v.missing)
	}
	if have.State == npidv1.VolumeState_VOLUME_STATE_LOST || have.State == npidv1.VolumeState_VOLUME_STATE_HELD {
		p.warnf("volume %s is %s, and apply leaves it so", id, asWord(strings.TrimPrefix(have.State.String(), "VOLUME_STATE_")))
	}
	moved := maps.Clone(v.files)
	maps.DeleteFunc(moved, func(path, file string) bool { return have.SecretFiles[path] == file && !v.SecretsDiffer })
	if len(moved) > 0 {
		step(p, adding, e, "note the secrets' files of "+volumeNamed(id), p.Client.SetSecretFiles, &npidv1.SetSecretFilesRequest{VolumeId: id, SecretFiles: moved})
	}
	p.planLabelsAndLimits(adding, e, "", id, have.Labels, have.Limits)
}

// updateFor lists what an update can change, and refuses the rest.
func (p *planner) updateFor(v *checkedVolume, have *npidv1.Volume) (r *npidv1.UpdateVolumeRequest, changes []string) {
	spec, c := proto.CloneOf(have.Spec), v.Volume.Connection
	spec.Connection.Subnqn, spec.Exclusive = cmp.Or(have.Subnqn, spec.Connection.Subnqn), new(spec.GetExclusive())
	paths := differences(v.Volume.ProtoReflect(), spec.ProtoReflect(), "")
	if cmp.Or(v.entry.NSID, have.Nsid) != have.Nsid {
		paths = append(paths, "nsid")
	}
	const controllerSecret = authenticationPath + ".controller_secret"
	_, had := have.SecretFiles[controllerSecret]
	if _, wanted := v.entry.SecretFiles[controllerSecret]; had != wanted {
		paths = append(paths, controllerSecret)
	}
	r = &npidv1.UpdateVolumeRequest{VolumeId: spec.Id}
	secrets := v.SecretsDiffer
	for _, path := range paths {
		switch {
		case path == "connection.paths":
			r.Paths = &npidv1.AddressList{Addresses: c.Paths}
		case path == "connection.discovery":
			r.Discovery = &npidv1.AddressList{Addresses: c.Discovery}
		case path == "connection.multipath":
			r.Multipath = c.Multipath
		case strings.HasPrefix(path, authenticationPath), strings.HasPrefix(path, tlsPath):
			secrets = true
			continue
		default:
			p.fail(v.entry.mistakef(path, "%s of volume %s %s", path, spec.Id, volumeAdvice))
		}
		changes = append(changes, path)
	}
	if len(c.Paths)+len(c.Discovery) == 0 {
		p.fail(v.entry.mistakef("connection", "connection: needs discovery or paths"))
	}
	if secrets {
		changes = append(changes, p.replaceSecrets(v, r))
	}
	return r, changes
}

// replaceSecrets gives a volume just the secrets for its target that the file names.
func (p *planner) replaceSecrets(v *checkedVolume, r *npidv1.UpdateVolumeRequest) (text string) {
	for path := range v.entry.SecretFiles {
		if strings.HasPrefix(path, "connection.") && v.files[path] == "" {
			p.fail(v.missing)
			break
		}
	}
	c := v.request.Connection
	r.ClearAuthentication, r.ClearTls, r.Authentication = true, true, c.GetAuthentication()
	if tls := c.GetTls(); tls != nil {
		r.Tls = &npidv1.TlsChange{Key: tls.Key, IdentityVersion: &tls.IdentityVersion, LegacyLabels: &tls.LegacyLabels, Identity: &tls.Identity}
	}
	if r.Authentication == nil && r.Tls == nil {
		return "remove its secrets for the target"
	}
	return "its secrets for the target"
}
