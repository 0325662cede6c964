package daemon_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestAReadOnlyVolumeIsAReadOnlyVirtioDisk(t *testing.T) {
	r := daemontest.New(t, 1).Start()
	volume, stored, found := r.Volume(0), textBlocks(1), make([]byte, 4096)
	fill(t, r, volume, stored)
	volume.ReadOnly = true
	disk, err := r.Host(r.Create(virtioBlk(), volume)).OpenDisk(t.Context(), 0)
	must(t, err)
	if !disk.ReadOnly {
		t.Error("the host is not told that the disk is read-only")
	}
	wantStatus(t, disk.WriteAt(t.Context(), found, 0), nvme.InternalError) // the driver's word for an I/O error
	if must(t, disk.ReadAt(t.Context(), found, 0)); !bytes.Equal(found, stored) {
		t.Errorf("the block starts with %q", found[:8])
	}
}

func TestALimitHoldsAVirtioDiskBackAndItsIOIsCounted(t *testing.T) {
	for _, owner := range []string{"volume", "device"} {
		t.Run(owner, func(t *testing.T) {
			r, ctx := daemontest.New(t, 1).Start(), t.Context()
			device := r.Create(virtioBlk(), r.Volume(0))
			disk, err := r.Host(device).OpenDisk(ctx, 0)
			must(t, err)
			limitWrites := func(bytesPerSecond uint64) {
				request := &npidv1.SetLimitsRequest{Device: device.Name, Limits: &npidv1.Limits{WriteBytesPerSecond: &bytesPerSecond}}
				if owner == "volume" {
					request.VolumeId = device.VolumeIds[0]
				}
				_, err := r.Control.SetLimits(ctx, request)
				must(t, err)
			}
			metric := func(name, labels string) string {
				_, text := get(t, r, "/metrics")
				_, rest, _ := strings.Cut(text, fmt.Sprintf("\nnpid_volume_%s{device=%q,%svolume=%q} ", name, device.Name, labels, device.VolumeIds[0]))
				value, _, _ := strings.Cut(rest, "\n")
				return value
			}
			first, second, found := textBlocks(2), randomBlocks(2), make([]byte, 4096)

			limitWrites(1) // The first write uses up hours of this.
			must(t, disk.WriteAt(ctx, first, 0))
			written := make(chan error, 1)
			go func() { written <- disk.WriteAt(ctx, second, 0); close(written) }()
			t.Cleanup(func() { <-written }) // before the host is closed
			daemontest.Eventually(t, "the second write waits or ends", func() bool { return metric("throttled_total", "") == "1" || len(written) > 0 })
			if must(t, disk.ReadAt(ctx, found, 0)); !bytes.HasPrefix(first, found) || len(written) > 0 || metric("commands_in_flight", "") != "1" {
				t.Fatal("the second write is not held back")
			}

			limitWrites(0)
			must(t, <-written)
			if must(t, disk.ReadAt(ctx, found, 0)); !bytes.HasPrefix(second, found) {
				t.Error("the second write was lost")
			}
			must(t, disk.Flush(ctx))
			for _, c := range []struct{ name, labels, want string }{
				{"operations_total", `op="write",`, "2"}, {"bytes_total", `op="write",`, "16384"},
				{"operations_total", `op="read",`, "2"}, {"bytes_total", `op="read",`, "8192"},
				{"operations_total", `op="flush",`, "1"}, {"throttled_total", "", "1"}, {"commands_in_flight", "", "0"},
			} {
				if got := metric(c.name, c.labels); got != c.want {
					t.Errorf("%s{%s} is %q, want %s", c.name, c.labels, got, c.want)
				}
			}
			if waited := metric("throttled_seconds_total", ""); waited == "" || waited == "0" {
				t.Errorf("the wait is counted as %q seconds", waited)
			}
		})
	}
}
