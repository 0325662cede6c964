//go:build spdk

package restart

import (
	"bytes"
	"errors"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// registrant is a host of a shared volume.
type registrant struct {
	t          *testing.T
	controller *host.Controller
	disk       *host.Disk
	key        uint64
}

func (r registrant) do(opcode uint8, cdw10 uint32, data any) error {
	_, err := r.disk.Do(rig.Context(r.t), nvme.Command{Opcode: opcode, NSID: 1, CDW10: cdw10}, nvme.Marshal(data))
	return err
}

func (r registrant) register() {
	r.t.Helper()
	mustSucceed(r.t, r.do(nvme.OpReservationRegister, reservation.Register|reservation.Persist, &nvme.ReservationKeys{Other: r.key}))
}

func (r registrant) acquire(action, kind uint32, victim uint64) error {
	return r.do(nvme.OpReservationAcquire, action|kind<<reservation.TypeShift, &nvme.ReservationKeys{Current: r.key, Other: victim})
}

func (r registrant) write() error {
	return r.disk.WriteAt(rig.Context(r.t), bytes.Repeat([]byte{byte(r.key)}, 4096), 0)
}

func (r registrant) wantConflict(what string, err error) {
	r.t.Helper()
	if got, _ := errors.AsType[nvme.StatusError](err); got.Status.Code() != nvme.ReservationConflict {
		r.t.Fatalf("%s of host %d gave %v", what, r.key, err)
	}
}

func (r registrant) shutsOut(other registrant) {
	r.t.Helper()
	mustSucceed(r.t, errors.Join(r.write(), r.disk.Flush(rig.Context(r.t))))
	other.wantConflict("a write", other.write())
	block := make([]byte, 4096)
	if mustSucceed(r.t, r.disk.ReadAt(rig.Context(r.t), block, 0)); block[0] != byte(r.key) {
		r.t.Fatalf("host %d reads %d", r.key, block[0])
	}
}

func (r registrant) wantReport(registrants int, holder uint64) {
	r.t.Helper()
	report := make([]byte, 256)
	_, err := r.disk.Do(rig.Context(r.t), nvme.Command{Opcode: nvme.OpReservationReport, NSID: 1, CDW10: 256/4 - 1, CDW11: reservation.Extended}, report)
	mustSucceed(r.t, err)
	state, err := reservation.ParseReport(report)
	if found := state.Holder(); err != nil || len(state.Registrants) != registrants || (found == nil) != (holder == 0) || found != nil && found.Key != holder {
		r.t.Fatalf("the report is %+v: %v", state, err)
	}
	for _, entry := range state.Registrants {
		if own := entry.CNTLID == r.controller.Identity().CNTLID; own != (entry.Key == r.key) {
			r.t.Errorf("host %d sees the entry %+v", r.key, entry)
		}
	}
	_, err = r.disk.Do(rig.Context(r.t), nvme.Command{Opcode: nvme.OpReservationReport, NSID: 1, CDW10: 256/4 - 1}, report)
	mustSucceed(r.t, err) // SPDK itself refuses the short form.
}

func (r registrant) awaitPreemptNotice() {
	r.t.Helper()
	rig.Eventually(r.t, "a notification", func() bool {
		var page [64]byte
		mustSucceed(r.t, r.controller.Log(rig.Context(r.t), reservation.Log, &page))
		return page[8] == reservation.RegistrationPreempted
	})
}

func TestSPDKKeepsTheHostsOfASharedVolumeApart(t *testing.T) {
	address, id, _ := startSPDK(t)
	daemon, spec := rig.StartDaemon(t, rig.Options{Supervised: true, Config: shortFence}), rig.Volume(id)
	spec.Shared, spec.Connection = true, &npidv1.Connection{Subnqn: spdkNQN, Paths: []string{address}}
	join := func(function int) registrant {
		device := daemon.CreateDevice(t, rig.Function(function))
		daemon.Attach(t, device, spec)
		controller, err := host.Open(rig.Context(t), device.GetPath(), host.Options{})
		mustSucceed(t, err)
		t.Cleanup(controller.Abandon)
		disk, err := controller.OpenDisk(rig.Context(t), 0)
		mustSucceed(t, err)
		return registrant{t, controller, disk, uint64(10 + function)}
	}
	a, b := join(0), join(1)
	a.register()
	b.register()
	mustSucceed(t, a.acquire(reservation.Acquire, reservation.WriteExclusive, 0))
	b.wantConflict("an acquire", b.acquire(reservation.Acquire, reservation.WriteExclusive, 0))
	a.shutsOut(b)
	b.wantReport(2, a.key)

	mustSucceed(t, b.acquire(reservation.PreemptAndAbort, reservation.WriteExclusive, a.key))
	b.shutsOut(a)
	a.awaitPreemptNotice()
	daemon.Crash(t)
	b.shutsOut(a)
	a.wantReport(1, b.key)

	a.register()
	mustSucceed(t, a.acquire(reservation.Preempt, reservation.ExclusiveAccess, b.key))
	a.shutsOut(b)
	b.wantConflict("a read", b.disk.ReadAt(rig.Context(t), make([]byte, 4096), 0))
	b.awaitPreemptNotice()
	mustSucceed(t, a.do(nvme.OpReservationRelease, reservation.Release|reservation.ExclusiveAccess<<reservation.TypeShift, &a.key))
	mustSucceed(t, b.write())
	a.wantReport(1, 0)
}
