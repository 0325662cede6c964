package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Options says how to apply a file.
type Options struct {
	Client npidv1.ControlServiceClient
	// Folder is absolute, and is where the file's relative paths start.
	Folder string
	// ReadSecret returns the value of the field at path.
	ReadSecret func(path, file string) (protoreflect.Value, error)
	// Prune removes what the file leaves out.
	Prune bool
	// Selects limits pruning to the file's devices, and others with such labels.
	Selects func(labels map[string]string) bool
	// Actions has the ids of volumes, by the names that [Actions] returns.
	Actions map[string][]string
}

// phase orders steps, so that those which may fail come first, and a disk goes only after they have succeeded.
type phase int

const (
	updating phase = iota
	adding
	detaching
	deleting
	replacing // adding that needs what a removal frees
)

// Step is one change.
type Step struct {
	Text string
	// Run returns the daemon's warnings.
	Run func(context.Context) ([]string, error)

	phase phase
}

// Plan is the changes that make a daemon match a file, in order.
type Plan struct {
	Steps    []Step
	Warnings []string
	// Kept names what pruning would remove.
	Kept []string
}

type planner struct {
	Options
	Plan
	present  Present
	devices  map[string]*npidv1.Device
	volumes  map[string]*npidv1.Volume
	mistakes []error
	claimed  map[string]int // the line that has each name, id, serial number and NSID
	leaving  map[string]bool
}

// NewPlan checks a file against the daemon and its targets, and changes nothing. Its error lists every mistake.
func NewPlan(ctx context.Context, file []*Device, present Present, options Options) (*Plan, error) {
	p := &planner{
		Options: options, present: present, claimed: map[string]int{}, leaving: map[string]bool{},
		devices: map[string]*npidv1.Device{}, volumes: map[string]*npidv1.Volume{},
	}
	for _, d := range present.Devices {
		p.devices[d.Name] = d
		for _, v := range present.attached(d.Name) {
			p.volumes[v.Spec.Id] = v
		}
	}
	devices := p.check(ctx, file)
	if len(p.mistakes) == 0 {
		p.checkActions()
		p.planRemovals()
		for _, d := range devices {
			p.planDevice(d)
		}
		p.checkRoom(ctx, devices)
	}
	slices.SortStableFunc(p.Steps, func(a, b Step) int { return cmp.Compare(a.phase, b.phase) })
	return &p.Plan, errors.Join(p.mistakes...)
}

func (p *planner) fail(err error) { p.mistakes = append(p.mistakes, err) }

func (p *planner) warnf(format string, arguments ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, arguments...))
}

// step adds a call. A failure names the line of at, unless that is nil.
func step[Request, Reply any](p *planner, when phase, at *Entry, text string, call rpc[Request, Reply], request Request) {
	p.Steps = append(p.Steps, Step{Text: text, phase: when, Run: func(ctx context.Context) ([]string, error) {
		reply, err := call(ctx, request)
		if err != nil && at != nil {
			return nil, at.refused(err)
		}
		return warningsOf(reply), err
	}})
}

func warningsOf(reply any) (warnings []string) {
	if own, ok := reply.(interface{ GetWarnings() []string }); ok {
		warnings = own.GetWarnings()
	}
	if holder, ok := reply.(interface{ GetVolume() *npidv1.Volume }); ok {
		warnings = append(warnings, holder.GetVolume().GetWarnings()...)
	}
	return warnings
}

func (p *planner) planRemovals() {
	remove := func(what string) bool {
		if p.leaving[what] = p.Prune; !p.Prune {
			p.Kept = append(p.Kept, what)
		}
		return p.Prune
	}
	for _, d := range p.present.Devices {
		listed := p.claimed[deviceNamed(d.Name)] > 0
		if !listed && !p.Selects(d.Labels) || p.present.Origins[d.Name] != "" {
			continue
		}
		for _, v := range p.present.Volumes[d.Name] {
			if name := volumeNamed(v.Spec.Id); p.claimed[name] == 0 && p.present.Origins[v.Spec.Id] == "" && remove(name) {
				step(p, detaching, nil, fmt.Sprintf("detach %s from %s", name, d.Name),
					p.Client.DetachVolume, &npidv1.DetachVolumeRequest{VolumeId: v.Spec.Id, Device: d.Name})
			}
		}
		if name := deviceNamed(d.Name); !listed && remove(name) {
			step(p, deleting, nil, "delete "+name, p.Client.DeleteDevice, &npidv1.DeleteDeviceRequest{Device: d.Name})
		}
	}
}

func deviceNamed(name string) string { return "device " + name }
func volumeNamed(id string) string   { return "volume " + id }

func pairs(labels map[string]string) string {
	var all []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		all = append(all, key+"="+labels[key])
	}
	return cmp.Or(strings.Join(all, ","), "none")
}

// planLabelsAndLimits changes those of the device or the volume that is named.
func (p *planner) planLabelsAndLimits(when phase, e *Entry, device, id string, labels map[string]string, limits *npidv1.Limits) {
	owner := deviceNamed(device)
	if id != "" {
		owner = volumeNamed(id)
	}
	if !maps.Equal(e.Labels, labels) {
		request := &npidv1.SetLabelsRequest{Device: device, VolumeId: id, Labels: e.Labels}
		request.Remove = slices.DeleteFunc(slices.Collect(maps.Keys(labels)), func(key string) bool { _, kept := e.Labels[key]; return kept })
		step(p, when, e, fmt.Sprintf("set the labels of %s: from %s to %s", owner, pairs(labels), pairs(e.Labels)), p.Client.SetLabels, request)
	}
	wanted, changes := proto.CloneOf(e.limits()), []string(nil)
	for _, field := range fieldsOf(wanted.ProtoReflect().Descriptor()) {
		was, now := limits.ProtoReflect().Get(field), wanted.ProtoReflect().Get(field)
		if wanted.ProtoReflect().Set(field, now); !was.Equal(now) { // A zero that is set removes the limit.
			changes = append(changes, fmt.Sprintf("%s from %v to %v", field.Name(), was, now))
		}
	}
	if len(changes) > 0 {
		step(p, when, e, fmt.Sprintf("set the limits of %s: %s", owner, strings.Join(changes, ", ")),
			p.Client.SetLimits, &npidv1.SetLimitsRequest{Device: device, VolumeId: id, Limits: wanted})
	}
}

func (p *planner) checkRoom(ctx context.Context, devices []*checkedDevice) {
	status, err := p.Client.GetStatus(ctx, &npidv1.GetStatusRequest{})
	if err != nil {
		p.fail(err)
		return
	}
	for _, d := range devices {
		if p.devices[d.Name] == nil {
			if status.Devices++; status.Devices == status.MaxDevices+1 {
				p.fail(d.entry.mistakef("", "the daemon has room for %d devices, counting those that are still to be pruned", status.MaxDevices))
			}
		}
		for _, v := range d.volumes {
			if p.volumes[v.Volume.Id] == nil {
				if status.Volumes++; status.Volumes == status.MaxVolumes+1 {
					p.fail(v.entry.mistakef("", "the daemon has room for %d volumes, counting those that are still to be pruned", status.MaxVolumes))
				}
			}
		}
	}
}
