package daemon_test

import (
	"bytes"
	"context"
	"testing"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var must = daemontest.Must

func forEachTransport(t *testing.T, test func(*testing.T, *npidv1.DeviceSpec)) {
	for _, transport := range []npidv1.Transport{npidv1.Transport_TRANSPORT_VFIO_USER, npidv1.Transport_TRANSPORT_WINDOW} {
		spec := daemontest.Function(0)
		spec.GetPcie().Transport = transport
		t.Run(transport.String(), func(t *testing.T) { test(t, spec) })
	}
}

func TestEncryptedDataOutlivesTheDaemon(t *testing.T) {
	forEachTransport(t, func(t *testing.T, spec *npidv1.DeviceSpec) {
		r := daemontest.New(t, 1)
		r.Config.Pollers.Count = 2
		device := r.Start().Create(spec, r.Volume(0))
		verifier := workload.NewVerifier(workload.VerifyOptions{Seed: 1, Commands: 200, Range: workload.Range{Length: 1 << 20}})
		must(t, verifier.Run(t.Context(), r.Host(device)))
		stored := r.Target.Stored(1, 0, 1<<20)
		if bytes.Contains(stored, []byte(workload.BlockMagic)) || bytes.Equal(stored, make([]byte, len(stored))) {
			t.Error("the target does not hold ciphertext")
		}
		r.Restart()
		must(t, verifier.Check(t.Context(), r.Host(device)))
	})
}

func TestHostStaysAttachedThroughRestarts(t *testing.T) {
	forEachTransport(t, func(t *testing.T, spec *npidv1.DeviceSpec) {
		r := daemontest.New(t, 1)
		r.Options.Store = handover.NewMemory()
		device := r.Start().Create(spec, r.Volume(0))
		controller := r.Host(device)
		verifier := workload.NewVerifier(workload.VerifyOptions{Seed: 2, Range: workload.Range{Length: 1 << 20}})
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		result := make(chan error, 1)
		go func() { result <- verifier.Run(ctx, controller) }()
		for range 3 {
			awaitWrites(t, r)
			r.Restart()
		}
		awaitWrites(t, r)
		stop()
		must(t, <-result)
		must(t, verifier.Check(t.Context(), controller))

		// What a deleted device had stored goes with it.
		_, err := r.Control.DetachVolume(t.Context(), &npidv1.DetachVolumeRequest{VolumeId: device.VolumeIds[0]})
		must(t, err)
		_, err = r.Control.DeleteDevice(t.Context(), &npidv1.DeleteDeviceRequest{Device: device.Name})
		must(t, err)
		if left := r.Options.Store.(*handover.Memory).Len(); left != 2 { // the last good configuration and state
			t.Errorf("%d descriptors are left", left)
		}
	})
}

func awaitWrites(t *testing.T, r *daemontest.Rig) {
	t.Helper()
	daemontest.Eventually(t, "the host has written", func() bool {
		stats, err := r.Control.GetStats(t.Context(), &npidv1.GetStatsRequest{})
		must(t, err)
		return stats.Volumes[0].Write.Operations > 10
	})
}
