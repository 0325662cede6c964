package restart

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

const endlessFence = "fabric: {defaults: {keep_alive_timeout: 1m, admin_timeout: 1m, command_timeout: 1m}}"

// sharers is two hosts of one card and one volume. The first reaches it through a relay. No fence ends by time.
type sharers struct {
	daemon      *rig.Daemon
	volumeID    string
	relay       *rig.Relay
	controllers [2]*host.Controller
	disks       [2]*host.Disk
}

func startSharers(t *testing.T) *sharers {
	t.Helper()
	remote := rig.StartTarget(t, 1)
	s := &sharers{volumeID: remote.VolumeIDs[0], relay: rig.StartRelay(t, remote.Address)}
	s.daemon = rig.StartDaemon(t, rig.Options{Supervised: true, Config: endlessFence})
	for i, address := range []string{s.relay.Address, remote.Address} {
		device, spec := s.daemon.CreateDevice(t, rig.Function(i)), rig.Volume(s.volumeID)
		spec.Shared, spec.Connection = true, &npidv1.Connection{Subnqn: target.DefaultNQN, Paths: []string{address}}
		s.daemon.Attach(t, device, spec)
		var err error
		if s.controllers[i], err = host.Open(rig.Context(t), device.GetPath(), host.Options{}); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(s.controllers[i].Abandon)
		if s.disks[i], err = s.controllers[i].OpenDisk(rig.Context(t), 0); err != nil {
			t.Fatal(err)
		}
	}
	return s
}

func TestAReservationCommandOfUnknownFateIsNotSentAgain(t *testing.T) {
	for _, fault := range []string{"cut", "crash"} {
		t.Run(fault, func(t *testing.T) {
			s, ctx := startSharers(t), rig.Context(t)
			keys, outcome := nvme.Marshal(&nvme.ReservationKeys{Other: 0x1122334455667788}), make(chan error, 1)
			s.relay.Hold()
			go func() {
				_, err := s.disks[0].Do(ctx, nvme.Command{Opcode: nvme.OpReservationRegister, NSID: 1}, keys)
				outcome <- err
			}()
			rig.Eventually(t, "the keys to be sent, unencrypted", func() bool { return s.relay.Holds(keys) })
			if fault == "cut" {
				s.relay.Cut()
			} else {
				s.daemon.Crash(t)
			}
			err := <-outcome
			if got, _ := errors.AsType[nvme.StatusError](err); got.Status&^nvme.More != nvme.InternalError|nvme.DoNotRetry {
				t.Fatalf("the command gave %v", err)
			}
			report := make([]byte, 128)
			reportCommand := nvme.Command{Opcode: nvme.OpReservationReport, NSID: 1, CDW10: 128/4 - 1, CDW11: reservation.Extended}
			err = s.disks[0].ReadAt(ctx, make([]byte, 4096), 0) // The first host is connected again.
			_, reportErr := s.disks[1].Do(ctx, reportCommand, report)
			if state, _ := reservation.ParseReport(report); err != nil || reportErr != nil || len(state.Registrants) != 0 {
				t.Errorf("the report is %+v: %v, %v", state, err, reportErr)
			}
			brief, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
			defer cancel()
			if _, err := s.disks[0].Do(brief, reportCommand, report); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("while the command may still run, its own host's report gave %v", err)
			}
			if err := s.controllers[0].Disable(ctx); err != nil { // A reset does not wait for the report.
				t.Error(err)
			}
		})
	}
}

// strandWrite returns once the relay holds the first host's write of the first block.
func (s *sharers) strandWrite(t *testing.T) (giveUp func()) {
	t.Helper()
	s.relay.Hold()
	ctx, cancel := context.WithCancel(rig.Context(t))
	ended := make(chan error, 1)
	go func() { ended <- s.disks[0].WriteAt(ctx, make([]byte, 4096), 0) }()
	rig.Eventually(t, "the write to be sent", func() bool { return s.relay.Holds([]byte{0}) })
	stop := func() { cancel(); ended <- <-ended }
	t.Cleanup(stop)
	return func() {
		stop()
		if err := s.controllers[0].Disable(rig.Context(t)); err != nil {
			t.Fatal(err)
		}
	}
}

// wantWriteHeld starts the second host's write of the first block, which must not complete yet.
func (s *sharers) wantWriteHeld(t *testing.T, block []byte) <-chan error {
	t.Helper()
	ctx, cancel := context.WithCancel(rig.Context(t))
	written := make(chan error, 1)
	go func() { written <- s.disks[1].WriteAt(ctx, block, 0); close(written) }()
	t.Cleanup(func() { cancel(); <-written })
	select {
	case err := <-written:
		t.Fatalf("a write overtook another device's, with %v", err)
	case <-time.After(200 * time.Millisecond):
	}
	return written
}

func TestAWriteThatOneSharerGaveUpFencesTheOthers(t *testing.T) {
	s, ctx := startSharers(t), rig.Context(t)
	block, found := bytes.Repeat([]byte{'n'}, 4096), make([]byte, 4096)
	s.strandWrite(t)()
	written := s.wantWriteHeld(t, block)
	if err := s.disks[1].WriteAt(ctx, block, 4096); err != nil {
		t.Fatalf("a write of another block: %v", err)
	}
	s.relay.Deliver()
	if err := errors.Join(<-written, s.disks[1].ReadAt(ctx, found, 0)); err != nil || !bytes.Equal(found, block) {
		t.Errorf("the block starts with %q: %v", found[:4], err)
	}
}

func TestASharersWriteFencesTheOthersAfterACrash(t *testing.T) {
	for _, first := range []string{"replays it", "is being detached"} {
		t.Run("the first "+first, func(t *testing.T) {
			s, ctx := startSharers(t), rig.Context(t)
			if s.strandWrite(t); first == "is being detached" {
				go func() { _, _ = s.daemon.Control.DetachVolume(ctx, &npidv1.DetachVolumeRequest{VolumeId: s.volumeID}) }() // The crash fails it.
				rig.Eventually(t, "the detach to begin", func() bool {
					return s.daemon.Describe(t, s.volumeID).GetState() == npidv1.VolumeState_VOLUME_STATE_DETACHING
				})
			}
			s.daemon.Crash(t)
			s.wantWriteHeld(t, make([]byte, 4096))
		})
	}
}
