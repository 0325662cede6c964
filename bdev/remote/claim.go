package remote

import (
	"fmt"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

const (
	// reportInterval is how often a holder reads the reservation, and preempts any registrant that is not its own.
	reportInterval = 2 * time.Second
	// challengeTime is how long a claimant stays registered before it preempts. A holder that is alive removes it
	// meanwhile, and one that has to reconnect first shows itself.
	challengeTime = 3 * reportInterval
)

// claimKind is why a card wants a reservation that it does not hold.
type claimKind uint8

const (
	attaching claimKind = iota
	takingOver
	resuming // it held the reservation before a restart, its own or the target's
)

// claimant is a card that wants a reservation.
type claimant struct {
	kind    claimKind
	epoch   uint32
	current hostPrefix
	stored  hostPrefix // of the last process that is known to have held it
}

// judge says whether the claimant may preempt the other registrants, and after how long a challenge.
func (c *claimant) judge(state reservation.State, others []nvme.Registrant) (challenge time.Duration, refusal error) {
	some := func(is func(nvme.Registrant) bool) bool { return slices.ContainsFunc(others, is) }
	peer := func(r nvme.Registrant) bool { return epochOf(r) == c.epoch }
	earlier := func(r nvme.Registrant) bool { return peer(r) && (c.current.has(r) || c.stored.has(r)) }
	copied := func(r nvme.Registrant) bool { return peer(r) && !c.current.has(r) }
	switch {
	case some(func(r nvme.Registrant) bool { return epochOf(r) > c.epoch }):
	case c.kind == takingOver, c.kind == attaching && len(others) == 0:
		return 0, nil
	case c.kind == attaching:
		if !some(func(r nvme.Registrant) bool { return !c.current.sameCard(r) }) {
			return challengeTime, nil // It may be left from an attach or a detach that was cut short.
		}
	case len(state.Registrants) == 0 && state.Generation != 0:
		return 0, fmt.Errorf("%w no longer: another host has had it, or has cleared its reservation", ErrReserved)
	case state.Type == 0: // The target has forgotten, so a card that took over has yet to come back too.
		return challengeTime, nil
	case !some(earlier):
	case !some(copied):
		return 0, nil
	case c.stored != c.current: // Only time tells a reboot from a copy of the state file on another machine.
		return challengeTime, nil
	}
	return 0, c.reservedBy(others)
}

// reservedBy names the holder. If there are several, it is the one that came last.
func (c *claimant) reservedBy(others []nvme.Registrant) error {
	if len(others) == 0 {
		return fmt.Errorf("%w no longer: another host has had it", ErrReserved)
	}
	holder := others[0]
	for _, r := range others {
		if r.Holds&1 > holder.Holds&1 || r.Holds&1 == holder.Holds&1 && epochOf(r) > epochOf(holder) {
			holder = r
		}
	}
	switch since := time.Unix(int64(epochOf(holder)), 0).UTC().Format(time.RFC3339); {
	case c.current.sameCard(holder):
		return fmt.Errorf("%w by another daemon with this card's name, %s, since %s", ErrReserved, cardName(holder.HostID), since)
	case epochOf(holder) != 0:
		return fmt.Errorf("%w by card %s, since %s", ErrReserved, cardName(holder.HostID), since)
	}
	return fmt.Errorf("%w by the host with identifier %s and key %#x", ErrReserved, uuid.UUID(holder.HostID), holder.Key)
}

// nextEpoch is later than that of every registrant, even if this card's clock is behind.
func nextEpoch(state reservation.State) uint32 {
	epoch := max(uint32(time.Now().Unix()), 1)
	for _, r := range state.Registrants {
		epoch = max(epoch, epochOf(r)+1)
	}
	return epoch
}
