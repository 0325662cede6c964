package daemon_test

import (
	"bytes"
	"testing"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestAReadOnlyVolumeServesSeveralDevices(t *testing.T) {
	r := daemontest.New(t, 1).Start()
	detach := func(device *npidv1.Device) {
		_, err := r.Control.DetachVolume(t.Context(), &npidv1.DetachVolumeRequest{VolumeId: r.IDs[0].String(), Device: device.GetName()})
		daemontest.Must(t, err)
	}
	image, writer := bytes.Repeat([]byte("gold"), 1024), r.Create(daemontest.Function(0), r.Volume(0))
	disk, err := r.Host(writer).OpenDisk(t.Context(), 0)
	daemontest.Must(t, err)
	daemontest.Must(t, disk.WriteAt(t.Context(), image, 0))
	detach(writer)

	spec := r.Volume(0)
	spec.ReadOnly = true
	var readers []*npidv1.Device
	var attaching errgroup.Group
	for number := range uint32(3) {
		device := r.Create(daemontest.Function(number+1), nil)
		readers = append(readers, device)
		for range 2 {
			attaching.Go(func() error {
				_, err := r.Control.AttachVolume(t.Context(), &npidv1.AttachVolumeRequest{Device: device.GetName(), Volume: spec})
				return err
			})
		}
	}
	daemontest.Must(t, attaching.Wait())
	r.Restart()
	for _, device := range readers {
		wantAttachRefused(t, r, r.Volume(0), codes.AlreadyExists, "attached to device")
		disk, err := r.Host(device).OpenDisk(t.Context(), 0)
		daemontest.Must(t, err)
		found := make([]byte, len(image))
		daemontest.Must(t, disk.ReadAt(t.Context(), found, 0))
		if !bytes.Equal(found, image) || disk.WriteAt(t.Context(), image, 0) == nil || disk.UUID != r.IDs[0] {
			t.Errorf("%s read %q from %v, or could write", device.GetName(), found[:4], disk.UUID)
		}
		detach(device)
	}
	r.Create(daemontest.Function(0), r.Volume(0))
}
