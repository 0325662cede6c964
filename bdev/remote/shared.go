package remote

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

const (
	// unknownFate answers a reservation command that may have run.
	unknownFate = bdev.UnknownFate
	// routeCheckInterval is how often a reservation command that has not been sent looks for a route.
	routeCheckInterval = 20 * time.Millisecond
)

// sharing passes a host's reservation commands to a shared volume's target, and its notifications back.
type sharing struct {
	volume       *Volume
	capabilities atomic.Uint32
	listener     atomic.Pointer[func(kind uint8)]

	turn    chan struct{} // held from before a command is sent until it has ended
	quietAt time.Time     // when no command of unknown fate can run any more; turn guards it
	doubted atomic.Bool   // an earlier process may have sent one

	recent map[uint8]*echoes // by type; the fabric's mutex guards it
}

// asHost keeps a shared volume to the connections of one host identifier.
func asHost(hostID [16]byte, settings func(Target) Settings) func(Target) Settings {
	return func(target Target) Settings {
		s := settings(target)
		if target.SubNQN != nvme.DiscoveryNQN {
			s.HostID, s.shared = hostID, true
		}
		return s
	}
}

func (found lookupResult) checkShareable() error {
	if found.session.controller.Info().Identify.ONCS&nvme.ONCSReservations == 0 || found.namespace.rescap == 0 {
		return errNoReservations("shared", found.path.key.endpoint)
	}
	return nil
}

func errNoReservations(use string, at Endpoint) error {
	return fmt.Errorf("%w as %s: the target at %s has no reservations for it "+
		"(Linux's target needs a version after 6.12, and resv_enable)", ErrUnsupported, use, at.Name())
}

// startSharing makes the volume and the others on its namespace wait for each other's write fences. It needs the
// fabric's mutex.
func (v *Volume) startSharing() {
	v.sharing = &sharing{volume: v, turn: make(chan struct{}, 1), recent: map[uint8]*echoes{}}
	v.sharing.capabilities.Store(uint32(v.identity.ReservationCapabilities))
	for _, other := range v.fabric.volumes {
		if other != nil && other != v && other.sharing != nil && other.spec.ID == v.spec.ID {
			v.fences.join(&other.fences)
		}
	}
}

// Reservations is nil unless the volume is shared.
func (v *Volume) Reservations() bdev.Reservations {
	if v.sharing == nil {
		return nil
	}
	return v.sharing
}

// HoldUntil puts a write fence on the whole volume, for the writes of a sharer that is not open.
func (v *Volume) HoldUntil(deadline time.Time) { v.holdUntil(deadline) }

func (s *sharing) HostID() [16]byte                 { return s.volume.spec.SharedAs }
func (s *sharing) Capabilities() uint8              { return uint8(s.capabilities.Load()) }
func (s *sharing) Notify(listener func(kind uint8)) { s.listener.Store(&listener) }

// Execute sends one command at a time. One that changes the reservation is sent again only if it cannot have run.
// If it may yet run, the next waits for the fence time, so that a Report tells the host what became of it.
func (s *sharing) Execute(ctx context.Context, command nvme.Command, data []byte, replayed bool) nvme.Status {
	changes := command.Opcode != nvme.OpReservationReport
	if changes && replayed {
		s.doubted.Store(true)
		return unknownFate
	}
	ctx, cancel := context.WithTimeout(ctx, s.volume.spec.IOTimeout)
	defer cancel()
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return nvme.NamespaceNotReady
	}
	if s.doubted.Swap(false) {
		s.quietAt = s.volume.predecessorGone
	}
	outcome := make(chan nvme.Status, 1)
	go func() { // It keeps the turn for as long as the target has the command, even if the host gives up.
		defer func() { <-s.turn }()
		outcome <- s.deliver(ctx, command, data, changes)
	}()
	select {
	case status := <-outcome:
		return status
	case <-ctx.Done():
	}
	select { // A command that was never sent says so at once.
	case status := <-outcome:
		return status
	case <-time.After(routeCheckInterval):
		return unknownFate
	}
}

func (s *sharing) deliver(ctx context.Context, command nvme.Command, data []byte, changes bool) nvme.Status {
	for wait := time.Until(s.quietAt); (wait <= 0 || pause(ctx, wait)) && ctx.Err() == nil; wait = routeCheckInterval {
		routes := *s.volume.routes.Load()
		at := slices.IndexFunc(routes, (*route).takesIO)
		if at < 0 {
			continue
		}
		to, payload := routes[at], data
		if !changes {
			payload = data[:min(len(data), to.session.maxBytes)]
			command.CDW10 = uint32(len(payload)/4 - 1)
		}
		var result tcp.Result
		select {
		case result = <-to.submit(command, payload):
		case <-s.volume.fabric.ctx.Done():
			return unknownFate
		}
		switch code := result.Status.Code(); {
		case result.Outcome == tcp.NotSent:
		case result.Outcome != tcp.Answered:
			if changes {
				s.quietAt = time.Now().Add(to.session.fenceTime)
				return unknownFate
			}
		case isRouteError(code), code == nvme.TransientTransportError:
			if to.requestRevalidation(); changes && !refusedUnrun(code) {
				return unknownFate
			}
		case result.DataErr != nil:
			return unknownFate
		case code == nvme.Success:
			return nvme.Success
		default:
			return code | nvme.DoNotRetry
		}
	}
	return nvme.NamespaceNotReady
}

// refusedUnrun reports whether a path's error shows that the command had no effect.
func refusedUnrun(code nvme.Status) bool {
	switch code {
	case nvme.ANAPersistentLoss, nvme.ANAInaccessible, nvme.ANATransition, nvme.InvalidNamespace, nvme.NamespaceNotReady:
		return true
	default:
		return false
	}
}
