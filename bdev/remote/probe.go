package remote

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// ErrLastPath refuses an update that would take away every path that can serve I/O.
var ErrLastPath = errors.New("no usable path would be left")

// errRivalSilent marks a refusal that ends if the other path turns out to be dead, so a probe waits for that.
var errRivalSilent = errors.New("that one does not answer, so this one will be checked again")

// probe tries a spec on a volume of its own, which takes no I/O. So the new paths get every check that a path
// gets, and nothing that they say reaches the real volume. The fabric's mutex guards it.
type probe struct {
	*Volume
	required   []Endpoint // the paths and discovery endpoints that must connect
	needLive   bool       // some path must have the namespace
	needUsable bool       // and an ANA state that allows I/O

	earlier map[*path]error // failures from before the probe, which prove nothing
	reread  []func() bool   // by discovery client: whether it has been asked afresh
}

// Probe reports whether spec reaches the namespace that identity describes, and whether each of its paths and
// discovery endpoints that is in required connects. The volume need not be open. It returns the identity to store.
func (f *Fabric) Probe(ctx context.Context, spec Spec, identity Identity, required []Endpoint) (Identity, error) {
	if err := spec.Validate(); err != nil {
		return Identity{}, err
	}
	f.complete(&spec)
	f.mu.Lock()
	p := f.newProbe(spec, identity, required)
	p.needLive = true
	f.mu.Unlock()
	defer p.close()
	if err := p.run(ctx); err != nil {
		return Identity{}, err
	}
	return p.Identity(), nil
}

func (f *Fabric) newProbe(spec Spec, identity Identity, required []Endpoint) *probe {
	spec.Changed, spec.Fenced, spec.Intents = nil, nil, nil
	p := &probe{Volume: f.newVolume(spec, identity), required: canonicalSet(required), earlier: map[*path]error{}}
	for _, vp := range p.volumePaths {
		if vp.path.session == nil && vp.path.err != nil {
			p.earlier[vp.path] = vp.path.err
			vp.path.retry.raise()
		}
	}
	for _, d := range p.discoveryClients {
		p.reread = append(p.reread, d.refresh())
	}
	return p
}

func (p *probe) close() {
	p.fabric.mu.Lock()
	defer p.fabric.mu.Unlock()
	p.detach()
}

// run waits until the probe has passed or failed.
func (p *probe) run(ctx context.Context) error {
	f := p.fabric
	for {
		f.mu.Lock()
		pending, err := p.verdict()
		updated, discovered := p.updated.next(), f.discovered.next()
		f.mu.Unlock()
		if pending == "" {
			return err
		}
		select {
		case <-updated:
		case <-discovered:
		case <-f.ctx.Done():
			return errClosed
		case <-ctx.Done():
			return fmt.Errorf("%w: no answer from %s: %w", ErrUnreachable, pending, ctx.Err())
		}
	}
}

// verdict returns the name of something to wait for, or else the outcome.
func (p *probe) verdict() (pending string, err error) {
	var optional string // what might yet give a path
	var failures []error
	for i, d := range p.discoveryClients {
		s := d.services[0]
		required := slices.Contains(p.required, s.key.endpoint)
		switch asked := p.reread[i](); {
		case !asked && required && !s.connected:
			pending = s.key.endpoint.Name()
		case !asked:
			optional = s.key.endpoint.Name()
		case !s.connected && required:
			return "", s.err
		case !s.connected:
			failures = append(failures, s.err)
		}
	}
	var live, usable bool
	for _, vp := range p.volumePaths {
		status := vp.status()
		required := slices.Contains(p.required, status.Endpoint)
		unsettled := status.State == PathConnecting || status.State == PathDown && errors.Is(status.Err, p.earlier[vp.path]) ||
			errors.Is(status.Err, errRivalSilent)
		switch {
		case status.State == PathLive:
			live, usable = true, usable || vp.usable()
		case unsettled && required:
			pending = status.Name()
		case unsettled:
			optional = status.Name()
		case required:
			return "", status.Err
		default:
			failures = append(failures, status.Err)
		}
	}
	switch {
	case pending != "", usable, !p.needUsable && (live || !p.needLive):
		return pending, nil
	case optional != "":
		return optional, nil
	case live:
		return "", fmt.Errorf("%w: no live path has an ANA state that allows I/O", ErrLastPath)
	case len(failures) > 0:
		return "", mostRelevant(failures)
	case len(p.spec.Disabled) > 0:
		return "", fmt.Errorf("%w: every path is disabled", ErrLastPath)
	}
	return "", fmt.Errorf("%w: discovery does not list %s for %s", ErrNotFound, p.identity.SubNQN, p.spec.HostNQN)
}

// has reports whether the probe uses the same connection as vp.
func (p *probe) has(vp *volumePath) bool {
	return slices.ContainsFunc(p.volumePaths, func(own *volumePath) bool { return own.path == vp.path })
}
