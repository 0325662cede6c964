package remote

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/nvme"
)

// A copy of a target has the same NQN and namespace identifiers, but not the same blocks. So a path must also
// belong to the volume's subsystem, by its serial number and by the rules that Linux applies to two controllers.
// The Identity keeps each verdict, since the evidence is gone when the true path is down.

const (
	// Bits of CMIC and NMIC (NVMe 1.4, 5.15.2.2 and 5.15.2.1).
	cmicManyControllers = 1 << 1
	nmicShared          = 1 << 0
	// rivalTimeout is how long a conflicting controller has to show that it is alive.
	rivalTimeout = 5 * time.Second
)

func (s *session) serial() string {
	return strings.ToValidUTF8(nvme.Text(s.controller.Info().Identify.SN[:]), "?")
}

func (vp *volumePath) endpoint() Endpoint { return vp.path.key.endpoint }

// seniority is the path's place among those that were admitted, or -1.
func (vp *volumePath) seniority() int {
	return slices.Index(vp.volume.identity.Admitted, vp.endpoint())
}

// rival is a path in use that cannot be in one subsystem with a new one.
type rival struct {
	volumePath *volumePath
	session    *session
	reason     string
}

// findRival compares ns on vp's session with every other route to the volume.
func (vp *volumePath) findRival(s *session, ns *namespace) (found rival) {
	v := vp.volume
	others := slices.Concat(v.volumePaths, v.retired)
	if open := v.fabric.volumes[v.spec.name()]; open != nil && open != v { // v is a probe.
		others = append(others, open.volumePaths...)
	}
	for _, other := range others {
		if other.route == nil || other.route.session.err() != nil || other.endpoint() == vp.endpoint() ||
			vp.path.settings.TrustPaths || other.path.settings.TrustPaths {
			continue
		}
		found = rival{volumePath: other, session: other.route.session}
		switch id := s.controller.Info().ID; {
		case s.serial() != found.session.serial():
			found.reason = fmt.Sprintf("they have the serial numbers %q and %q", s.serial(), found.session.serial())
		case id == found.session.controller.Info().ID:
			found.reason = fmt.Sprintf("both say that they are controller %d", id)
		case !ns.shared || !other.namespace.shared:
			found.reason = "the namespace is not shared between controllers"
		default:
			continue
		}
		return found
	}
	return rival{}
}

// confirmRival has the rival of a new path, if it has one, answer a command. A controller that has died unnoticed
// is no evidence: its target may have restarted, or given its id to the new one.
func (sc *scanner) confirmRival(ctx context.Context, i *validation) {
	sc.path.fabric.mu.Lock()
	i.rival = i.volumePath.findRival(sc.session, i.namespace).session
	sc.path.fabric.mu.Unlock()
	if i.rival != nil {
		ctx, cancel := context.WithTimeout(ctx, rivalTimeout)
		defer cancel()
		_, err := i.rival.controller.IdentifyNamespace(ctx, i.namespace.nsid)
		i.rivalAnswered = err == nil || refused(err)
	}
}

// admit decides whether a validated namespace may become a route. If that cannot be decided yet, the path is
// validated again.
func (sc *scanner) admit(i *validation) (decided bool, refusal error) {
	vp, id, serial := i.volumePath, &i.volumePath.volume.identity, sc.session.serial()
	if !vp.path.settings.TrustPaths {
		if refusal = vp.checkHistory(serial, i.namespace); refusal != nil {
			return true, refusal
		}
		if vp.deferred = vp.waitsForAdmitted(); vp.deferred {
			return false, nil
		}
	}
	for r := vp.findRival(sc.session, i.namespace); r.session != nil; r = vp.findRival(sc.session, i.namespace) {
		other := r.volumePath
		switch {
		case r.session != i.rival:
			sc.path.work.raise()
			return false, nil
		case !i.rivalAnswered:
			return true, fmt.Errorf("%w; %w", unrelated(other, r.reason), errRivalSilent)
		case serial != r.session.serial():
			id.Admitted = without(slices.Clone(id.Admitted), vp.endpoint())
			return true, unrelated(other, r.reason)
		case other.volume != vp.volume || vp.seniority() < 0 || vp.seniority() > other.seniority():
			vp.exclude()
			return true, unrelated(other, r.reason)
		}
		other.exclude()
		other.dropRoute()
		other.refusal = other.path.explain(unrelated(vp, r.reason))
		other.path.log.Warn("namespace refused", zap.Stringer("volume", vp.volume), zap.Error(other.refusal))
	}
	if id.Serial != serial && !slices.ContainsFunc(vp.volume.volumePaths, func(other *volumePath) bool {
		return other.route != nil && other.route.session.err() == nil
	}) {
		if id.Serial != "" {
			sc.path.log.Warn("the subsystem has a new serial number", zap.String("was", id.Serial), zap.String("is", serial))
		} else {
			id.Admitted = nil // Without a serial number, the list was only a guess.
		}
		id.Serial = serial
	}
	if vp.seniority() < 0 {
		id.Admitted = append(slices.Clone(id.Admitted), vp.endpoint())
	}
	id.Excluded = without(slices.Clone(id.Excluded), vp.endpoint())
	return true, nil
}

const trustHint = "if they share their storage, set trust_paths"

func unrelated(other *volumePath, reason string) error {
	return fmt.Errorf("%w: this target is not the one at %s: %s (%s)", ErrChanged, other.endpoint().Name(), reason, trustHint)
}

// checkHistory applies the rules that need no other live path.
func (vp *volumePath) checkHistory(serial string, ns *namespace) error {
	v, id := vp.volume, &vp.volume.identity
	switch {
	case slices.Contains(id.Excluded, vp.endpoint()):
		return fmt.Errorf("%w: this target is not the volume's own: the two have had one controller id, or an unshared namespace, "+
			"at the same time (%s)", ErrChanged, trustHint)
	case vp.seniority() >= 0: // Linux's target makes up a new serial number each time that it starts.
		return nil
	case id.Serial != "" && serial != id.Serial:
		return fmt.Errorf("%w: this target is not the volume's own: they have the serial numbers %q and %q (%s)",
			ErrChanged, serial, id.Serial, trustHint)
	case ns.shared:
		return nil
	}
	// An unshared namespace has one address. It may have moved only if the old one is no longer given.
	wanted, complete := v.wantedEndpoints()
	for _, other := range v.volumePaths {
		if other.seniority() >= 0 && other.status().State == PathDown && (!complete || slices.Contains(wanted, other.endpoint())) {
			return unrelated(other, "the namespace is not shared between controllers")
		}
	}
	return nil
}

// waitsForAdmitted reports whether vp is new, and a path that it could be compared with is about to be live.
func (vp *volumePath) waitsForAdmitted() bool {
	return vp.seniority() < 0 && slices.ContainsFunc(vp.volume.volumePaths, func(other *volumePath) bool {
		return other.seniority() >= 0 && other.status().State == PathConnecting
	})
}

// exclude refuses the path for good. Its next controller may have another id, and would then pass for a true path.
func (vp *volumePath) exclude() {
	id := &vp.volume.identity
	id.Admitted = without(slices.Clone(id.Admitted), vp.endpoint())
	id.Excluded = append(slices.Clone(id.Excluded[max(len(id.Excluded)-maxPaths+1, 0):]), vp.endpoint())
}

// reviewAdmitted forgets the paths that the volume no longer has, and resumes those that need wait no more.
func (v *Volume) reviewAdmitted() {
	paths := slices.Concat(v.volumePaths, v.retired)
	v.identity.Admitted = slices.DeleteFunc(slices.Clone(v.identity.Admitted), func(endpoint Endpoint) bool {
		return !slices.ContainsFunc(paths, func(vp *volumePath) bool { return vp.endpoint() == endpoint })
	})
	for _, vp := range paths {
		if vp.deferred && !vp.waitsForAdmitted() {
			vp.deferred = false
			vp.path.work.raise()
		}
	}
}
