package remote

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// reservationType lets each of a card's sessions write, and outlasts any one of them. With the other types, Linux's
// target also answers a holder's preempt with success, and preempts nobody.
const reservationType = reservation.WriteExclusiveAllRegistrants

var errCannotPreempt = fmt.Errorf("%w: the target cannot preempt", ErrUnsupported)

func hasStatus(err error, code nvme.Status) bool {
	refusal, ok := errors.AsType[nvme.StatusError](err)
	return ok && refusal.Status.Code() == code
}

// submit sends one command, once.
func (r *route) submit(command nvme.Command, data []byte) <-chan tcp.Result {
	p, done := r.session.path.fabric.pollGroups[0].poller, make(chan tcp.Result, 1)
	command.NSID = r.nsid
	p.Post(func() {
		sequence := new(accel.Sequence)
		sequence.Begin(p.Accel(), len(data))
		sequence.AppendCopy(&accel.Region{Bytes: data})
		r.shares[0].Submit(&tcp.Command{NVMe: command, Data: sequence, Size: len(data), Done: func(result tcp.Result) { done <- result }})
	})
	return done
}

// execute is submit that waits. No poller may call it.
func (r *route) execute(ctx context.Context, name string, command nvme.Command, data []byte) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case result := <-r.submit(command, data):
		err := result.Status.Err()
		if result.Outcome != tcp.Answered {
			err = fmt.Errorf("%w: its outcome is %q", ErrUnreachable, result.Outcome)
		} else if isRouteError(result.Status.Code()) {
			r.requestRevalidation()
		}
		if err != nil {
			return fmt.Errorf("%s at %s: %w", name, r.session.path.key.endpoint.Name(), err)
		}
		return nil
	}
}

func (r *route) report(ctx context.Context) (reservation.State, error) {
	switch at := r.session.path.key.endpoint.Name(); {
	case r.session.controller.Info().Identify.ONCS&nvme.ONCSReservations == 0 || r.rescap == 0:
		return reservation.State{}, errNoReservations("exclusive", r.session.path.key.endpoint)
	case r.rescap&(1<<reservationType) == 0:
		return reservation.State{}, fmt.Errorf("%w as exclusive: the target at %s lacks the reservation type Write Exclusive, All Registrants",
			ErrUnsupported, at)
	}
	data := make([]byte, nvme.PageBytes)
	command := nvme.Command{Opcode: nvme.OpReservationReport, CDW10: nvme.PageBytes/4 - 1, CDW11: reservation.Extended}
	if err := r.execute(ctx, "read the reservation", command, data); err != nil {
		return reservation.State{}, err
	}
	return reservation.ParseReport(data)
}

func (r *route) register(ctx context.Context, m *member) error {
	command := nvme.Command{Opcode: nvme.OpReservationRegister, CDW10: reservation.Register}
	if r.rescap&reservation.CanPersist != 0 { // SPDK fails the command if it cannot.
		command.CDW10 |= reservation.Persist
	}
	err := r.execute(ctx, "register", command, nvme.Marshal(&nvme.ReservationKeys{Other: m.key}))
	if err == nil {
		m.registeredAt = time.Now()
	}
	return err
}

func (r *route) unregister(ctx context.Context, m *member) error {
	command := nvme.Command{Opcode: nvme.OpReservationRegister, CDW10: reservation.Unregister}
	return r.execute(ctx, "unregister", command, nvme.Marshal(&nvme.ReservationKeys{Current: m.key}))
}

func (r *route) acquire(ctx context.Context, m *member, action uint32, victim uint64) error {
	command := nvme.Command{Opcode: nvme.OpReservationAcquire, CDW10: action | reservationType<<reservation.TypeShift}
	return r.execute(ctx, "acquire the reservation", command, nvme.Marshal(&nvme.ReservationKeys{Current: m.key, Other: victim}))
}

// preempt unregisters the hosts that have a key, and reports whether their writes have ended too.
func (r *route) preempt(ctx context.Context, m *member, victim uint64) (aborted bool, err error) {
	if err = r.acquire(ctx, m, reservation.PreemptAndAbort, victim); !lacksAction(err) {
		return err == nil, err
	}
	if err = r.acquire(ctx, m, reservation.Preempt, victim); lacksAction(err) {
		err = errCannotPreempt
	}
	return false, err
}

func lacksAction(err error) bool {
	return hasStatus(err, nvme.InvalidField) || hasStatus(err, nvme.InvalidOpcode)
}

// resign removes every registration, which ends the reservation. Like a preempt, it fails if m has been preempted.
func (r *route) resign(ctx context.Context, m *member) error {
	command := nvme.Command{Opcode: nvme.OpReservationRelease, CDW10: reservation.Clear}
	return r.execute(ctx, "clear the reservation", command, nvme.Marshal(&m.key))
}
