package fleet

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// parallelChecks keeps one target that is down from costing its timeout once for each of its volumes.
const parallelChecks = 16

type rpc[Request, Reply any] = func(context.Context, Request, ...grpc.CallOption) (Reply, error)

// checkedDevice is an entry, with the daemon's spelling of it.
type checkedDevice struct {
	*npidv1.CheckDeviceResponse
	entry   *Device
	volumes []*checkedVolume
}

type checkedVolume struct {
	*npidv1.CheckVolumeResponse
	entry   *Volume
	request *npidv1.VolumeSpec // with the secrets that could be read
	files   map[string]string  // the absolute paths of those
	missing error              // about the first secret whose file is not there
	err     error
}

// check has the daemon look at each entry by itself, and finds those that clash.
func (p *planner) check(ctx context.Context, file []*Device) (devices []*checkedDevice) {
	var group errgroup.Group
	group.SetLimit(parallelChecks)
	for _, d := range file {
		reply, err := p.Client.CheckDevice(ctx, &npidv1.CheckDeviceRequest{Spec: d.Spec, Nqn: d.NQN, Serial: d.Serial, Labels: d.Labels})
		if err != nil {
			p.fail(d.refused(err))
			continue
		}
		device := &checkedDevice{CheckDeviceResponse: reply, entry: d}
		for _, v := range d.Volumes {
			volume := &checkedVolume{entry: v}
			device.volumes = append(device.volumes, volume)
			group.Go(func() error {
				volume.err = p.checkVolume(ctx, volume)
				return nil
			})
		}
		devices = append(devices, device)
	}
	_ = group.Wait()
	for _, d := range devices {
		p.claimNames(d)
	}
	return devices
}

func (p *planner) checkVolume(ctx context.Context, v *checkedVolume) (err error) {
	v.request, v.files = proto.CloneOf(v.entry.Spec), map[string]string{}
	for _, path := range slices.Sorted(maps.Keys(v.entry.SecretFiles)) {
		file := v.entry.SecretFiles[path]
		if !filepath.IsAbs(file) {
			file = filepath.Join(p.Folder, file)
		}
		secret, err := p.ReadSecret(path, file)
		if err == nil {
			holder, field := locate(v.request, path)
			holder.Set(field, secret)
			v.files[path] = file
			continue
		}
		mistake := v.entry.mistakef(path, "%s: %v", path+fileSuffix, err)
		if !errors.Is(err, fs.ErrNotExist) {
			return mistake
		}
		if v.missing == nil {
			v.missing = mistake
		}
	}
	v.CheckVolumeResponse, err = p.Client.CheckVolume(ctx, &npidv1.CheckVolumeRequest{Volume: v.request, Labels: v.entry.Labels})
	switch {
	case v.missing != nil && (err != nil || p.volumes[v.Volume.Id] == nil): // An attached volume has its secrets.
		return v.missing
	case err != nil:
		return v.entry.refused(err)
	}
	v.request.Id = v.Volume.Id
	return nil
}

func (p *planner) claimNames(d *checkedDevice) {
	claim := func(e *Entry, path, what string) {
		if line := p.claimed[what]; line > 0 {
			p.fail(e.mistakef(path, "%s is at line %d too", what, line))
		}
		p.claimed[what] = e.line(path)
	}
	leaveAlone := func(e *Entry, name string) {
		if origin := p.present.Origins[name]; origin != "" {
			p.fail(e.mistakef("", "%s belongs to %s, so change it through that API", name, origin))
		}
	}
	claim(&d.entry.Entry, "", deviceNamed(d.Name))
	leaveAlone(&d.entry.Entry, d.Name)
	if nqn := d.nqn(); nqn != "" {
		claim(&d.entry.Entry, "nqn", "the NQN "+nqn)
	}
	if d.entry.Serial != "" {
		claim(&d.entry.Entry, "serial", "the serial number "+d.entry.Serial)
	}
	for _, v := range d.volumes {
		if v.err != nil {
			p.fail(v.err)
			continue
		}
		claim(&v.entry.Entry, "id", volumeNamed(v.Volume.Id))
		leaveAlone(&v.entry.Entry, v.Volume.Id)
		if v.entry.NSID > d.MaxNsid {
			p.fail(v.entry.mistakef("nsid", "nsid: the highest is %d", d.MaxNsid))
		} else if v.entry.NSID != 0 {
			claim(&v.entry.Entry, "nsid", fmt.Sprintf("NSID %d of %s", v.entry.NSID, d.Name))
		}
	}
}

func (d *checkedDevice) nqn() string {
	if tcp := d.Spec.GetTcp(); tcp != nil {
		return tcp.Subnqn
	}
	return d.entry.NQN
}

func (p *planner) checkActions() {
	for _, action := range slices.Sorted(maps.Keys(p.Actions)) {
		for _, id := range p.Actions[action] {
			if p.claimed[volumeNamed(id)] == 0 {
				p.fail(fmt.Errorf("--%s: the file has no volume %s", action, id))
			} else if p.volumes[id] != nil {
				p.warnf("volume %s is attached already, so --%s does nothing to it", id, action)
			}
		}
	}
}
