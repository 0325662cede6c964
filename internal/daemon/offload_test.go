package daemon_test

import (
	"strings"
	"testing"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestWorkOnTheCardIsNotCountedAsReadsOrWrites(t *testing.T) {
	r := daemontest.New(t, 1)
	device := r.Start().Create(daemontest.Function(0), r.Volume(0))
	disk, err := r.Host(device).OpenDisk(t.Context(), 0)
	must(t, err)
	_, err = disk.SHA256(t.Context(), host.Span{Length: 512 << 10})
	must(t, err)
	_, err = disk.Copy(t.Context(), 8192, disk.Namespace, host.Span{Length: 8192})
	must(t, err)

	_, text := get(t, r, "/metrics")
	for op, bytes := range map[string]string{"sha256": "524288", "copy": "8192", "read": "0", "write": "0"} {
		line := `npid_volume_bytes_total{device="pf0vf0",op="` + op + `",volume="` + device.VolumeIds[0] + `"} ` + bytes
		if !strings.Contains(text, "\n"+line+"\n") {
			t.Errorf("no line %s", line)
		}
	}
	stats, err := r.Control.GetStats(t.Context(), &npidv1.GetStatsRequest{})
	if must(t, err); stats.GetVolumes()[0].GetOther().GetOperations() != 2 {
		t.Errorf("the statistics are %v", stats.GetVolumes()[0])
	}
}

// A Copy between two such namespaces could overwrite its own source unnoticed.
func TestADriveDoesNotShowASharedVolumeTwice(t *testing.T) {
	r := daemontest.New(t, 1).Start()
	r.Create(daemontest.Function(0), sharedVolume(r))
	again := sharedVolume(r)
	again.Id, again.RemoteId = uuid.NewString(), again.Id
	wantAttachRefused(t, r, again, codes.AlreadyExists, "already has")
	r.Create(daemontest.Function(1), again)
	_, err := r.Control.AttachVolume(t.Context(), &npidv1.AttachVolumeRequest{Device: "pf1vf0", Volume: sharedVolume(r)})
	wantRefusal(t, err, codes.AlreadyExists, "already has")
}
