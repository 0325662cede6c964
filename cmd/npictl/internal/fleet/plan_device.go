package fleet

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const deviceAdvice = "cannot change under its host; delete the device first, or leave it out for one run with --prune"

func (p *planner) planDevice(d *checkedDevice) {
	e, when := &d.entry.Entry, adding
	request := &npidv1.CreateDeviceRequest{Spec: d.Spec, Nqn: d.entry.NQN, Serial: d.entry.Serial}
	if have := p.devices[d.Name]; have != nil {
		if changes := p.deviceChanges(d, have); len(changes) > 0 {
			step(p, updating, e, "update "+deviceNamed(d.Name)+": "+strings.Join(changes, ", "), p.Client.CreateDevice, request)
		}
		p.planLabelsAndLimits(adding, e, d.Name, "", have.Labels, have.Limits)
	} else {
		for _, other := range p.present.Devices {
			for path, same := range map[string]bool{"nqn": other.Nqn == d.nqn(), "serial": other.Serial == d.entry.Serial} {
				if same && other.Nqn != "" {
					when = p.afterRemovalOf(deviceNamed(other.Name), e, path)
				}
			}
		}
		request.Labels = e.Labels
		step(p, when, e, "create "+deviceNamed(d.Name), p.Client.CreateDevice, request)
		p.planLabelsAndLimits(when, e, d.Name, "", e.Labels, nil)
	}
	p.planVolumes(d, when)
}

// afterRemovalOf is the phase for an entry that needs what holder has.
func (p *planner) afterRemovalOf(holder string, e *Entry, path string) phase {
	if !p.leaving[holder] {
		p.fail(e.mistakef(path, "%s has this %s, and is not being removed", holder, cmp.Or(path, "place")))
	}
	return replacing
}

// deviceChanges lists what creating the device again would change, and refuses the rest.
func (p *planner) deviceChanges(d *checkedDevice, have *npidv1.Device) (changes []string) {
	asked, spec := proto.CloneOf(d.Spec), proto.CloneOf(have.Spec)
	if pcie := spec.GetPcie(); pcie != nil { // The daemon stores no default for these two.
		pcie.Interrupts = cmp.Or(pcie.Interrupts, npidv1.Interrupts_INTERRUPTS_MSIX)
		pcie.MaxOutageSeconds = cmp.Or(pcie.MaxOutageSeconds, new(uint32(defaultMaxOutageSeconds)))
	}
	if tcp := asked.GetTcp(); tcp != nil {
		tcp.Listeners = withChosenPorts(tcp.Listeners, spec.GetTcp().GetListeners())
	}
	paths := differences(asked.ProtoReflect(), spec.ProtoReflect(), "")
	if cmp.Or(d.entry.NQN, have.Nqn) != have.Nqn {
		paths = append(paths, "nqn")
	}
	if cmp.Or(d.entry.Serial, have.Serial) != have.Serial {
		paths = append(paths, "serial")
	}
	dropped := func(address string) bool { return !slices.Contains(asked.GetTcp().GetListeners(), address) }
	for _, path := range paths {
		if path == "tcp.hosts" || path == "tcp.allow_any_host" || path == "tcp.listeners" && !slices.ContainsFunc(spec.GetTcp().Listeners, dropped) {
			changes = append(changes, path)
		} else {
			p.fail(d.entry.mistakef(path, "%s of device %s %s", path, d.Name, deviceAdvice))
		}
	}
	return changes
}

const defaultMaxOutageSeconds = 600

// withChosenPorts replaces each listener at port 0 with those that its address has.
func withChosenPorts(asked, have []string) (all []string) {
	for _, listener := range asked {
		chosen := slices.DeleteFunc(slices.Clone(have), func(other string) bool {
			return other[:strings.LastIndex(other, ":")]+":0" != listener
		})
		if all = append(all, chosen...); len(chosen) == 0 {
			all = append(all, listener)
		}
	}
	return all
}
