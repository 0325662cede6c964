package remote

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/npid-project/npid/nvme"
)

// ErrReserved says that another host has the volume's reservation.
var ErrReserved = errors.New("the volume is reserved")

// Exclusive has the target refuse the writes of every other host.
type Exclusive struct {
	// Card names this daemon, as a host NQN. [CardName] gives what other cards see of it.
	Card string
	// Generation is the same for two processes only if the later one knows that the earlier has ended.
	Generation uint64

	// TakeOver makes Attach preempt the holder.
	TakeOver bool
	// Incoming makes Attach leave the holder alone. The volume can be read, and its first other request takes over.
	// With TakeOver too, Attach still preempts a holder that forbids reads.
	Incoming bool
}

// Claim is what is stored of an exclusive volume's reservation.
type Claim struct {
	// Epoch orders the attaches of a volume on all cards. It is the time of the attach in seconds, or later.
	Epoch uint32 `json:"epoch"`
	// Generation is that of the last process to hold the reservation.
	Generation uint64 `json:"generation"`
	Incoming   bool   `json:"incoming,omitempty"`
	// Lost says why the reservation is no longer this card's. The volume then never registers again.
	Lost string `json:"lost,omitempty"`
}

// The host identifier of an exclusive volume's session is the card, the generation and a number for the session.
// Its key is keyMark, the epoch and the low bits of that number. Other cards and later releases read both.
const (
	cardBytes   = 6
	prefixBytes = 12
	keyMark     = 0x6e
)

type hostPrefix [prefixBytes]byte

func prefixOf(card string, generation uint64) (prefix hostPrefix) {
	id := hostIDOf(card)
	copy(prefix[:], id[:cardBytes])
	copy(prefix[cardBytes:], binary.LittleEndian.AppendUint64(nil, generation))
	return prefix
}

func (p hostPrefix) has(r nvme.Registrant) bool { return hostPrefix(r.HostID[:prefixBytes]) == p }

func (p hostPrefix) sameCard(r nvme.Registrant) bool {
	return [cardBytes]byte(r.HostID[:]) == [cardBytes]byte(p[:]) && epochOf(r) != 0
}

func keyOf(epoch uint32, hostID [16]byte) uint64 {
	return keyMark<<56 | uint64(epoch)<<24 | uint64(binary.BigEndian.Uint32(hostID[prefixBytes:]))&(1<<24-1)
}

// epochOf is zero for a registrant that is not npid.
func epochOf(r nvme.Registrant) uint32 {
	if epoch := uint32(r.Key >> 24); r.Key == keyOf(epoch, r.HostID) {
		return epoch
	}
	return 0
}

// CardName is how refusals name the card that has this host NQN: the start of its UUID, if it has one.
func CardName(hostNQN string) string { return cardName(hostIDOf(hostNQN)) }

func cardName(hostID [16]byte) string { return fmt.Sprintf("%x-%x", hostID[:4], hostID[4:cardBytes]) }

// newHostID returns the host identifier for a path's next session, or zero for the usual one.
func (p *path) newHostID() (id [16]byte) {
	if prefix := p.settings.hostPrefix; prefix != (hostPrefix{}) {
		copy(id[:], prefix[:])
		binary.BigEndian.PutUint32(id[prefixBytes:], p.fabric.sessionNumber.Add(1))
	}
	return id
}

// apart keeps exclusive volumes to connections of their own.
func (e *Exclusive) apart(settings func(Target) Settings) func(Target) Settings {
	prefix := prefixOf(e.Card, e.Generation)
	return func(target Target) Settings {
		s := settings(target)
		if target.SubNQN != nvme.DiscoveryNQN {
			s.hostPrefix = prefix
		}
		return s
	}
}

// awaitClaim waits for the outcome of an attach. It needs the fabric's mutex.
func (k *keeper) awaitClaim(ctx context.Context) error {
	for !k.shown.serving {
		if k.shown.final {
			return k.shown.problem
		}
		if err := k.volume.fabric.await(ctx, &k.volume.updated); err != nil {
			return fmt.Errorf("%w: the reservation was not settled in time: %w", ErrUnreachable, errors.Join(k.shown.problem, err))
		}
	}
	return nil
}

// Incoming reports whether the volume has yet to begin its takeover, and so has taken no write.
func (v *Volume) Incoming() bool { return v.keeper != nil && v.keeper.incoming.Load() }

// TakeOver preempts the holder of a volume that was attached as incoming. If it fails, close the volume.
func (v *Volume) TakeOver(ctx context.Context) error {
	k := v.keeper
	k.arrived.Store(true)
	k.work.raise()
	v.fabric.mu.Lock()
	defer v.fabric.mu.Unlock()
	for v.identity.Claim.Incoming {
		if k.shown.problem != nil {
			return k.shown.problem
		}
		if err := v.fabric.await(ctx, &v.updated); err != nil {
			return fmt.Errorf("%w: the reservation was not settled in time: %w", ErrUnreachable, err)
		}
	}
	return nil
}

// releaseTimeout is how long Close waits for the target to release a reservation.
const releaseTimeout = 5 * time.Second

// release gives the reservation up, once it holds back no write. If no path answers, the target keeps it.
func (k *keeper) release(ctx context.Context) error {
	k.volume.fences.timersSuffice.Store(true)
	if err := k.volume.fences.wait(ctx); err != nil {
		return err
	}
	k.volume.fabric.mu.Lock()
	quiet := time.Until(k.shown.quietAt)
	k.volume.fabric.mu.Unlock()
	if quiet > 0 && !k.lost.Load() && !pause(ctx, quiet) {
		return fmt.Errorf("the reservation still holds back a preempted host's writes: %w", ctx.Err())
	}
	k.releasing.Store(true)
	k.work.raise()
	select {
	case <-k.ended:
	case <-time.After(releaseTimeout):
	case <-ctx.Done():
		return fmt.Errorf("release the reservation: %w", ctx.Err())
	}
	return nil
}

// holdsBack fails a request of a lost volume, or parks the write that ends a migration. It runs on a poller.
func (k *keeper) holdsBack(t *task, reads bool) bool {
	switch {
	case k.lost.Load():
		t.finish(nvme.ReservationConflict | nvme.DoNotRetry)
	case !reads && k.incoming.Load():
		if !k.arrived.Swap(true) {
			k.work.raise()
		}
		t.channel.park(t.request)
	default:
		return false
	}
	return true
}

// amend adds the state of the reservation to a status. It needs the fabric's mutex.
func (k *keeper) amend(status *Status) {
	switch shown := &k.shown; {
	case k.lost.Load():
		status.State, status.Err = Lost, shown.problem
	case status.State == Offline:
	case !shown.serving && shown.problem == nil:
		status.State, status.Err = Connecting, errors.New("checking that no other card has the reservation")
	case !shown.serving:
		status.State, status.Err = Offline, shown.problem
	case shown.problem != nil && status.State == Online:
		status.State, status.Err = Degraded, shown.problem
	}
}
