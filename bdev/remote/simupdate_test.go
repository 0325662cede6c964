package remote

import (
	"context"
	"errors"
	"time"
)

func (s *simulation) updateAnyTenant() { s.tenants[s.random.IntN(len(s.tenants))].update() }

// update moves the tenant to some of the ports, and perhaps to connections of its own, as a new secret does.
func (n *tenant) update() {
	if n.updating {
		return
	}
	spec := n.spec
	spec.Paths, spec.Disabled, spec.Policy = nil, nil, Policy(n.random.IntN(len(policyNames)))
	kept := n.random.IntN(len(n.ports))
	required := []Endpoint{{Address: n.ports[kept].address}}
	for i, p := range n.ports {
		switch roll := n.random.IntN(3); {
		case i == kept || roll == 0:
			spec.Paths = append(spec.Paths, Endpoint{Address: p.address})
		case roll == 1:
			spec.Paths, spec.Disabled = append(spec.Paths, Endpoint{Address: p.address}), append(spec.Disabled, Endpoint{Address: p.address})
		}
	}
	settings := n.settings
	settings.HostID[0] = byte(n.random.IntN(2))
	spec.Settings = func(Target) Settings { return settings }
	n.note("tenant %d updates to %v without %v, host id %d", n.number, spec.Paths, spec.Disabled, settings.HostID[0])

	n.updating = true
	v, stored, done := n.drive.Volume, make(chan chan error, 1), make(chan error, 1)
	n.settle()
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		done <- v.Update(ctx, spec, required, func(Identity) error {
			answer := make(chan error)
			stored <- answer
			return <-answer
		})
	}()
	n.followUpdate(v, spec, stored, done)
}

// followUpdate plays a slow state file until an update ends. A crash restores whichever spec was stored last.
func (n *tenant) followUpdate(v *Volume, spec Spec, stored chan chan error, done chan error) {
	n.after(50*time.Millisecond, func() {
		select {
		case err := <-done:
			n.note("tenant %d ends its update, with success %v", n.number, err == nil)
			if n.updating = false; !n.stormy && err != nil {
				n.violated("an update failed on healthy paths: %v", err)
			}
			return
		case answer := <-stored:
			if n.drive.Volume != v || n.fabric != v.fabric {
				answer <- errors.New("the process has died")
				break
			}
			n.spec.Paths, n.spec.Disabled, n.spec.Policy, n.spec.Settings = spec.Paths, spec.Disabled, spec.Policy, spec.Settings
			answer <- nil
		default:
		}
		n.followUpdate(v, spec, stored, done)
	})
}
