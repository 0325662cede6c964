package remote

import (
	"context"
	"fmt"
	"slices"
)

// Update gives the volume spec's Discovery, Paths, Disabled, Policy and Settings, under I/O. The rest of spec must
// be as before, and calls for one volume must not overlap.
//
// It first connects beside the old paths. The paths and discovery endpoints in required must connect, and so must
// each that works now and whose settings change. If a usable path goes, another must be usable. Then it calls
// commit with the identity to store. If any of that fails, the volume is as it was.
//
// Otherwise the change holds, and Update waits for the old paths to drain for as long as ctx allows.
func (v *Volume) Update(ctx context.Context, spec Spec, required []Endpoint, commit func(Identity) error) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	v.fabric.complete(&spec)
	p := v.probeChange(spec, required)
	defer p.close()
	if err := p.run(ctx); err != nil {
		return err
	}
	identity, probed := v.Identity(), p.Identity()
	identity.Discovered, identity.FenceTime = probed.Discovered, max(identity.FenceTime, probed.FenceTime)
	identity.Serial, identity.Admitted = probed.Serial, probed.Admitted
	if err := commit(identity); err != nil {
		return err
	}

	f := v.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if v.closed || f.ctx.Err() != nil {
		return fmt.Errorf("%w: volume %s is closed", ErrUnreachable, v)
	}
	added, retired := v.adopt(p)
	unsettled := func(vp *volumePath) bool { return !vp.removed && !vp.checked && vp.path.session != nil }
	undrained := func(vp *volumePath) bool { return !vp.removed }
	for slices.ContainsFunc(added, unsettled) || slices.ContainsFunc(retired, undrained) {
		if f.await(ctx, &v.updated) != nil {
			break
		}
	}
	return nil
}

// probeChange starts a probe, and works out what it must show.
func (v *Volume) probeChange(spec Spec, required []Endpoint) *probe {
	identity := v.Identity()
	f := v.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if slices.ContainsFunc(v.spec.Discovery, func(old Endpoint) bool { return !slices.Contains(spec.Discovery, old) }) {
		identity.Discovered = nil // They may have come from the service that goes.
	}
	p := f.newProbe(spec, identity, required)
	p.needLive = len(required) > 0
	for _, vp := range v.volumePaths {
		if p.has(vp) {
			continue
		}
		endpoint := vp.path.key.endpoint
		reconnects := slices.ContainsFunc(p.volumePaths, func(own *volumePath) bool { return own.path.key.endpoint == endpoint })
		p.needLive, p.needUsable = p.needLive || reconnects, p.needUsable || vp.usable()
		if reconnects && vp.route != nil {
			p.required = append(p.required, endpoint)
		}
	}
	for _, d := range v.discoveryClients {
		if s := d.services[0]; s.connected && !slices.Contains(p.discoveryClients, d) && slices.Contains(spec.Discovery, s.key.endpoint) {
			p.required = append(p.required, s.key.endpoint)
		}
	}
	p.needLive = p.needLive || len(p.volumePaths) == 0 && len(v.volumePaths) > 0
	return p
}

// adopt moves the volume to a probe's spec and connections, and starts to drain its other paths.
func (v *Volume) adopt(p *probe) (added, retired []*volumePath) {
	v.spec.Discovery, v.spec.Paths, v.spec.Disabled = p.spec.Discovery, p.spec.Paths, p.spec.Disabled
	v.spec.Policy, v.spec.Settings = p.spec.Policy, p.spec.Settings

	for _, d := range v.discoveryClients {
		d.volumes = without(d.volumes, v)
		d.release()
	}
	v.discoveryClients = slices.Clone(p.discoveryClients)
	for _, d := range v.discoveryClients {
		d.users++
		d.volumes = append(d.volumes, v)
	}

	var kept []*volumePath
	for _, vp := range v.volumePaths {
		if p.has(vp) {
			kept = append(kept, vp)
		} else {
			retired = append(retired, vp)
			v.fabric.running.Go(func() { v.retire(vp) })
		}
	}
	v.volumePaths, v.retired = kept, append(v.retired, retired...)
	before := len(kept)
	for _, vp := range p.volumePaths {
		v.addPath(vp.path.key.endpoint)
	}
	added = slices.Clone(v.volumePaths[before:])
	v.choosePaths()
	return added, retired
}
