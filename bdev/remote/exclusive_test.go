package remote

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

const (
	conflict = nvme.ReservationConflict | nvme.DoNotRetry
	promptly = 500 * time.Millisecond
)

// withHolder runs a test in which card a has the volume, over two paths.
func withHolder(t *testing.T, test func(t *testing.T, w *world, a *simCard, ports []*simPort)) {
	simulate(t, func(t *testing.T, w *world) {
		ports := []*simPort{w.newPort(), w.newPort()}
		a := w.newCard("a", ports...).attach()
		w.run(time.Second)
		test(t, w, a, ports)
	})
}

func (c *simCard) portInUse() *simPort {
	return c.world.ports[(*c.routes.Load())[0].session.path.key.endpoint.Address]
}

func wantRefusal(t *testing.T, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want %v with %q", err, kind, text)
	}
}

func TestAnAttachNamesTheHolderUntilItDetaches(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, a *simCard, ports []*simPort) {
		b := w.newCard("b", ports...)
		wantRefusal(t, b.tryAttach(), ErrReserved, "card a0000000-0000")
		a.atOnce(write(0, 1, 'a'))
		if took := a.close(); took > promptly || len(w.disk.reservations.Registrants) != 0 {
			t.Fatalf("the detach took %v, and left %+v", took, w.disk.reservations.State)
		}
		b.attach().atOnce(write(0, 1, 'b'))
	})
}

func TestATargetWithoutReservationsRefusesAnExclusiveVolume(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a := w.newCard("a", w.newPort())
		w.disk.reservations = nil
		wantRefusal(t, a.tryAttach(), ErrUnsupported, "has no reservations")
	})
}

func TestAFrozenCardsWriteNeverLandsAfterATakeover(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, a *simCard, ports []*simPort) {
		a.frozen = true
		old := a.start(write(0, 1, 'a'))
		b := w.newCard("b", ports...).with(takeOver).attach()
		b.atOnce(write(0, 1, 'b'))
		a.frozen = false
		a.expect(old, conflict, 0, time.Second)
		wantRefusal(t, a.Status().Err, ErrReserved, "card b0000000-0000")
		if took := b.close(); took < fenceTime-time.Second {
			t.Errorf("the reservation was released after %v, while the preempted card could still have a controller", took)
		}

		w.forget(ports...)
		a.restore(a.Identity())
		w.run(2 * challengeTime)
		a.expect(a.start(read(0, 1)), conflict, 0, 0)
		if a.Status().State != Lost || w.disk.reservations.Generation != 0 {
			t.Errorf("after a restart the card is %v, and the target has %+v", a.Status().State, w.disk.reservations.State)
		}
		wantFilled(t, w.disk.data[:blockBytes], 'b')
	})
}

func TestATakeoverPreemptsAHostThatIsNotNpid(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a := w.newCard("a", w.newPort())
		w.disk.reservations.State = reservation.State{
			Type: reservation.ExclusiveAccess, Registrants: []nvme.Registrant{{Key: 7}, {Key: 0xabc, Holds: 1, HostID: [16]byte{0x12}}},
		}
		wantRefusal(t, a.tryAttach(), ErrReserved, "12000000-0000-0000-0000-000000000000 and key 0xabc")
		a.with(takeOverLater).attach().atOnce(read(0, 1)) // It cannot be later, since the holder forbids reads.
		a.atOnce(write(0, 1, 'a'))
		if registrants := w.disk.reservations.Registrants; len(registrants) != 1 {
			t.Errorf("the target has %+v", registrants)
		}
	})
}

func TestAWriteWaitsOnlyIfTheTargetCannotAbort(t *testing.T) {
	for name, interrupt := range map[string]func(*world, *simCard, *hostIO) *hostIO{
		"cut path": func(w *world, a *simCard, io *hostIO) *hostIO {
			w.cut(a.portInUse())
			return io
		},
		"crash": func(_ *world, a *simCard, io *hostIO) *hostIO {
			a.cancel(io)
			a.restore(a.Identity()).Hold()
			replay := write(0, 1, 'a')
			replay.Replayed = true
			return a.start(replay)
		},
	} {
		for refuses, wait := range map[uint32]time.Duration{0: 0, reservation.PreemptAndAbort: fenceTime, reservation.Preempt: fenceTime} {
			t.Run(name, func(t *testing.T) {
				withHolder(t, func(t *testing.T, w *world, a *simCard, _ []*simPort) {
					w.disk.reservations.refuses = refuses
					a.portInUse().once(nvme.OpWrite, landsAfter(2*time.Second))
					a.expect(interrupt(w, a, a.start(write(0, 1, 'a'))), nvme.Success, wait, wait+promptly)
					a.atOnce(write(0, 1, 'b'))
					w.run(3 * time.Second)
					wantFilled(t, w.disk.data[:blockBytes], 'b')
				})
			})
		}
	}
}

func TestATakeoverWaitsIfTheTargetCannotAbort(t *testing.T) {
	withHolder(t, func(_ *testing.T, w *world, _ *simCard, ports []*simPort) {
		w.disk.reservations.refuses = reservation.PreemptAndAbort
		b := w.newCard("b", ports...).with(takeOver).attach()
		b.expect(b.start(write(0, 1, 'b')), nvme.Success, fenceTime-promptly, fenceTime+promptly)
	})
}

func TestAHeadThatThawsLateCannotWrite(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, a *simCard, _ []*simPort) {
		w.freezeHead(a.portInUse(), time.Minute)
		a.expect(a.start(write(0, 1, 'a')), nvme.Success, 0, fenceTime)
		a.atOnce(write(0, 1, 'b'))
		w.run(time.Minute)
		wantFilled(t, w.disk.data[:blockBytes], 'b')
	})
}

func TestACopyOfACardGetsTheVolumeOnlyIfTheOriginalIsSilent(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, a *simCard, ports []*simPort) {
		backup, clone := a.Identity(), w.newCard("a", ports...).with(reboot)
		clone.processes = 10
		wantRefusal(t, clone.tryAttach(), ErrReserved, "this card's name")
		clone.restore(backup).expect(clone.start(write(0, 1, 'c')), conflict, 0, challengeTime)
		a.atOnce(write(0, 1, 'a'))

		a.frozen = true
		clone.restore(backup).expect(clone.start(write(0, 1, 'c')), nvme.Success, challengeTime, challengeTime+promptly)
		a.frozen, clone.frozen = false, true
		a.restore(backup).awaitState(Lost, time.Second)
	})
}

func TestABackupOfADetachedVolumeIsLost(t *testing.T) {
	withHolder(t, func(_ *testing.T, _ *world, a *simCard, _ []*simPort) {
		backup := a.Identity()
		a.close()
		a.with(reboot).restore(backup).awaitState(Lost, time.Second)
	})
}

func TestTheLastCardToAttachWinsATargetThatForgot(t *testing.T) {
	withHolder(t, func(_ *testing.T, w *world, a *simCard, ports []*simPort) {
		a.frozen = true
		old := a.start(write(0, 1, 'a'))
		b := w.newCard("b", ports...).with(takeOver).attach()
		w.forget(ports...)
		a.frozen, b.frozen = false, true
		w.run(challengeTime / 2)
		b.frozen = false
		b.expect(b.start(write(0, 1, 'b')), nvme.Success, 0, 2*challengeTime)
		a.expect(old, conflict, 0, 2*challengeTime)
	})
}

func TestAnIncomingVolumeTakesOverAtItsFirstWrite(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, a *simCard, ports []*simPort) {
		b := w.newCard("b", ports...).with(func(e *Exclusive) { e.Incoming = true }).attach()
		b.restore(b.Identity())
		w.run(2 * challengeTime)
		a.atOnce(write(0, 1, 'a'))
		wantFilled(t, b.atOnce(read(0, 1)).memory.Bytes, 'a')
		b.atOnce(write(0, 1, 'b'))
		a.awaitState(Lost, reportInterval+promptly)
		a.close()
		if b.atOnce(write(0, 1, 'b')); b.Identity().Claim.Incoming {
			t.Error("the volume is still stored as incoming")
		}
	})
}

func TestAnIncomingVolumeTakesOverWhenTold(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, a *simCard, ports []*simPort) {
		b := w.newCard("b", ports...).with(takeOverLater).attach()
		a.atOnce(write(0, 1, 'a'))
		var err error
		if w.call(func() { err = b.TakeOver(t.Context()) }); err != nil || b.Incoming() {
			t.Fatalf("the takeover gave %v", err)
		}
		a.awaitState(Lost, reportInterval+promptly)
		b.atOnce(write(0, 1, 'b'))
	})
}

func TestATakeoverThatWasNotStoredIsFoundAtTheTarget(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, _ *simCard, ports []*simPort) {
		b := w.newCard("b", ports...).with(func(e *Exclusive) { e.Incoming = true }).attach()
		stored := b.Identity()
		b.atOnce(write(0, 1, 'b'))
		b.restore(stored)
		if w.run(promptly); b.Incoming() || b.Identity().Claim.Incoming {
			t.Error("a volume that has been written is incoming")
		}
	})
}

func takeOverLater(e *Exclusive) { e.TakeOver, e.Incoming = true, true }

func TestAnExclusiveVolumeKeepsItsReservationThroughAnUpdate(t *testing.T) {
	withHolder(t, func(t *testing.T, w *world, a *simCard, _ []*simPort) {
		a.spec.Paths = directSpec(w.newPort()).Paths
		var err error
		w.call(func() { err = a.Update(t.Context(), a.spec, a.spec.Paths, func(Identity) error { return nil }) })
		must(t, err)
		a.atOnce(write(0, 1, 'a'))
		if w.run(2 * reportInterval); len(w.disk.reservations.Registrants) != 1 {
			t.Errorf("the target has %+v", w.disk.reservations.State)
		}
	})
}
