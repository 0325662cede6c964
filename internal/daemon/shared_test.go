package daemon_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"testing"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func sharedVolume(r *daemontest.Rig) *npidv1.VolumeSpec {
	spec := r.Volume(0)
	spec.Shared = true
	return spec
}

// sharer is a host whose first namespace is shared.
type sharer struct {
	*host.Disk
	t          *testing.T
	controller *host.Controller
}

func newSharer(t *testing.T, r *daemontest.Rig, function uint32, spec *npidv1.VolumeSpec) sharer {
	t.Helper()
	controller := r.Host(r.Create(daemontest.Function(function), spec))
	disk, err := controller.OpenDisk(t.Context(), 0)
	daemontest.Must(t, err)
	return sharer{disk, t, controller}
}

func (s sharer) reserve(opcode uint8, cdw10 uint32, current, other uint64) error {
	_, err := s.Do(s.t.Context(), nvme.Command{Opcode: opcode, NSID: 1, CDW10: cdw10}, nvme.Marshal(&nvme.ReservationKeys{Current: current, Other: other}))
	return err
}

func (s sharer) report(cdw11 uint32) []byte {
	s.t.Helper()
	data := make([]byte, 512)
	_, err := s.Do(s.t.Context(), nvme.Command{Opcode: nvme.OpReservationReport, NSID: 1, CDW10: 512/4 - 1, CDW11: cdw11}, data)
	daemontest.Must(s.t, err)
	return data
}

func (s sharer) notification() (entry reservation.Notification) {
	s.t.Helper()
	daemontest.Must(s.t, s.controller.Log(s.t.Context(), reservation.Log, &entry))
	return entry
}

func wantStatus(t *testing.T, err error, code nvme.Status) {
	t.Helper()
	if got, _ := errors.AsType[nvme.StatusError](err); got.Status.Code() != code || got.Status&nvme.DoNotRetry == 0 {
		t.Fatalf("got %v, want %v with DNR", err, code)
	}
}

const (
	writeExclusive = reservation.WriteExclusive << reservation.TypeShift
	featureHostID  = 0x81
	featureMask    = 0x82
)

func TestHostsOfASharedVolumePreemptEachOther(t *testing.T) {
	card, far := daemontest.New(t, 1), daemontest.New(t, 0)
	card.Options.Store, card.Config.Volumes.Exclusive = handover.NewMemory(), true // A default gives way.
	a, b := newSharer(t, card.Start(), 0, sharedVolume(card)), newSharer(t, card, 1, sharedVolume(card))
	c := newSharer(t, far.Start(), 0, sharedVolume(card))
	ctx, block, found := t.Context(), bytes.Repeat([]byte{'a'}, 4096), make([]byte, 4096)
	for key, s := range []sharer{a, b, c} {
		data, err := s.controller.Identify(ctx, nvme.CNSNamespace, 1)
		if daemontest.Must(t, err); data[31] != reservation.Capabilities || s.controller.Identity().ONCS&nvme.ONCSReservations == 0 {
			t.Errorf("RESCAP is %#x, and ONCS %#x", data[31], s.controller.Identity().ONCS)
		}
		daemontest.Must(t, s.reserve(nvme.OpReservationRegister, reservation.Register, 0, uint64(key+1)))
	}
	daemontest.Must(t, a.reserve(nvme.OpReservationAcquire, reservation.Acquire|writeExclusive, 1, 0))
	wantStatus(t, b.reserve(nvme.OpReservationAcquire, reservation.Acquire|writeExclusive, 2, 0), nvme.ReservationConflict)

	card.Restart() // Each device must be the same host afterwards.
	daemontest.Must(t, a.WriteAt(ctx, block, 0))
	for _, s := range []sharer{b, c} {
		wantStatus(t, s.WriteAt(ctx, found, 0), nvme.ReservationConflict)
		if daemontest.Must(t, s.ReadAt(ctx, found, 0)); !bytes.Equal(found, block) {
			t.Fatal("a sharer reads other data than the holder wrote")
		}
	}

	event, err := a.controller.StartAdmin(ctx, nvme.Command{Opcode: nvme.AdminAsyncEvent})
	daemontest.Must(t, err)
	daemontest.Must(t, b.reserve(nvme.OpReservationAcquire, reservation.PreemptAndAbort|writeExclusive, 2, 1))
	wantStatus(t, a.WriteAt(ctx, block, 0), nvme.ReservationConflict)
	daemontest.Must(t, b.WriteAt(ctx, block, 0))
	patient, cancel := context.WithTimeout(ctx, daemontest.Patience)
	defer cancel()
	if completion, err := event.Wait(patient); err != nil || completion.Result != 0x800006 {
		t.Errorf("the event is %+v: %v", completion, err)
	}
	if first, second := a.notification(), a.notification(); first.Type != reservation.RegistrationPreempted || first.NSID != 1 || second.Type != 0 {
		t.Errorf("the log has %+v, and then %+v", first, second)
	}

	var own [16]byte
	_, err = b.controller.Admin(ctx, nvme.Command{Opcode: nvme.AdminGetFeatures, CDW10: featureHostID, CDW11: 1}, own[:])
	daemontest.Must(t, err)
	_, err = a.controller.Admin(ctx, nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: featureHostID, CDW11: 1}, own[:])
	wantStatus(t, err, nvme.CommandSequenceError)
	state, err := reservation.ParseReport(b.report(reservation.Extended))
	if holder := state.Holder(); err != nil || len(state.Registrants) != 2 || holder == nil ||
		holder.Key != 2 || holder.HostID != own || holder.CNTLID != b.controller.Identity().CNTLID {
		t.Errorf("the report is %+v: %v", state, err)
	}
	if short := c.report(0); short[5] != 2 || short[24+2] != 1 || binary.LittleEndian.Uint64(short[24+16:]) != 2 || binary.LittleEndian.Uint64(short[48+16:]) != 3 {
		t.Errorf("the report with short identifiers is %x", short[:72])
	}

	// The far host masks the first of two notifications.
	_, err = c.controller.Admin(ctx, nvme.Command{Opcode: nvme.AdminSetFeatures, NSID: 1, CDW10: featureMask, CDW11: 1 << reservation.ReservationReleased}, nil)
	daemontest.Must(t, err)
	const registrantsOnly = reservation.WriteExclusiveRegistrantsOnly << reservation.TypeShift
	daemontest.Must(t, b.reserve(nvme.OpReservationAcquire, reservation.Preempt|registrantsOnly, 2, 2))
	daemontest.Must(t, b.reserve(nvme.OpReservationRelease, reservation.Clear, 2, 0))
	var heard uint8
	daemontest.Eventually(t, "the far host hears of the clear", func() bool { heard = c.notification().Type; return heard != 0 })
	if heard != reservation.ReservationPreempted {
		t.Errorf("the far host heard of type %d", heard)
	}
	daemontest.Must(t, a.WriteAt(ctx, block, 0))
}

func TestOnlySharedVolumesTakeReservations(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	plain := newSharer(t, r, 0, r.Volume(1))
	if plain.controller.Identity().ONCS&nvme.ONCSReservations != 0 {
		t.Error("a device with no shared volume offers reservations")
	}
	wantStatus(t, plain.reserve(nvme.OpReservationRegister, reservation.Register, 0, 1), nvme.InvalidOpcode)
	_, err := r.Control.AttachVolume(t.Context(), &npidv1.AttachVolumeRequest{Device: "pf0vf0", Volume: sharedVolume(r)})
	daemontest.Must(t, err)
	wantStatus(t, plain.reserve(nvme.OpReservationRegister, reservation.Register, 0, 1), nvme.InvalidOpcode)
}

func TestWhatASharedVolumeRefuses(t *testing.T) {
	r := daemontest.New(t, 65).Start()
	r.Create(daemontest.Function(0), r.Volume(1))
	r.Create(daemontest.Function(1), sharedVolume(r))
	for _, c := range []struct {
		change func(*npidv1.VolumeSpec)
		code   codes.Code
		text   string
	}{
		{func(s *npidv1.VolumeSpec) { s.Exclusive = new(true) }, codes.InvalidArgument, "cannot go with exclusive"},
		{func(s *npidv1.VolumeSpec) { s.ReadOnly = true }, codes.InvalidArgument, "cannot go with read_only"},
		{func(s *npidv1.VolumeSpec) { s.Shared = false }, codes.AlreadyExists, "is attached to device"},
		{func(s *npidv1.VolumeSpec) { s.Encryption = nil }, codes.InvalidArgument, "another key"},
		{func(s *npidv1.VolumeSpec) { s.Encryption.Key = &npidv1.Key{Key: daemontest.Key2, Key2: daemontest.Key} }, codes.InvalidArgument, "another key"},
		{func(s *npidv1.VolumeSpec) { s.Id = r.IDs[64].String() }, codes.FailedPrecondition, "has no reservations"},
	} {
		spec := sharedVolume(r)
		c.change(spec)
		wantAttachRefused(t, r, spec, c.code, c.text)
	}
	ctx, id := t.Context(), r.IDs[0].String()
	virtio := &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: &npidv1.VirtioBlkSpec{PhysicalId: 2}}}
	_, err := r.Control.CreateDevice(ctx, &npidv1.CreateDeviceRequest{Spec: virtio, Volume: sharedVolume(r)})
	wantRefusal(t, err, codes.InvalidArgument, "virtio-blk has no reservation")
	tcp := &npidv1.TcpSpec{Subnqn: "nqn.2026-12.test:shared", Listeners: []string{"127.0.0.1:0"}, AllowAnyHost: true}
	_, err = r.Control.CreateDevice(ctx, &npidv1.CreateDeviceRequest{Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Tcp{Tcp: tcp}}, Volume: sharedVolume(r)})
	wantRefusal(t, err, codes.InvalidArgument, "all hosts of an NVMe/TCP device")
	_, err = r.Control.MoveVolume(ctx, &npidv1.MoveVolumeRequest{VolumeId: r.IDs[1].String(), Destination: sharedVolume(r)})
	wantRefusal(t, err, codes.InvalidArgument, "shared")
	_, err = r.Control.RekeyVolume(ctx, &npidv1.RekeyVolumeRequest{VolumeId: id})
	wantRefusal(t, err, codes.FailedPrecondition, "is shared")
	_, err = r.Control.MoveVolume(ctx, &npidv1.MoveVolumeRequest{VolumeId: id, Destination: r.Volume(1)})
	wantRefusal(t, err, codes.FailedPrecondition, "is shared")

	// A further attachment alone keeps out a volume that is not shared, and is detached by the namespace's id.
	for range 2 {
		reply, err := r.Control.AttachVolume(ctx, &npidv1.AttachVolumeRequest{Device: "pf0vf0", Volume: sharedVolume(r)})
		if daemontest.Must(t, err); reply.GetVolume().GetSpec().GetId() != uuid.NewSHA1(r.IDs[0], []byte("pf0vf0")).String() {
			t.Errorf("the further attachment is %v", reply.GetVolume())
		}
	}
	_, err = r.Control.DetachVolume(ctx, &npidv1.DetachVolumeRequest{VolumeId: id, Device: "pf1vf0"})
	daemontest.Must(t, err)
	wantAttachRefused(t, r, r.Volume(0), codes.AlreadyExists, "is attached to device")
	_, err = r.Control.DetachVolume(ctx, &npidv1.DetachVolumeRequest{VolumeId: id, Device: "pf0vf0"})
	daemontest.Must(t, err)
	r.Create(daemontest.Function(0), r.Volume(0))
}
