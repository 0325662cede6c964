package daemon_test

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func withLayout(volume *npidv1.VolumeSpec, layout npidv1.TweakLayout) *npidv1.VolumeSpec {
	volume.Encryption.Layout = layout
	return volume
}

func withoutKey(volume *npidv1.VolumeSpec) *npidv1.VolumeSpec {
	volume.Encryption = nil
	return volume
}

func detach(t *testing.T, r *daemontest.Rig, volume *npidv1.VolumeSpec) {
	t.Helper()
	_, err := r.Control.DetachVolume(t.Context(), &npidv1.DetachVolumeRequest{VolumeId: volume.Id})
	must(t, err)
}

func hostWrites(t *testing.T, r *daemontest.Rig, device *npidv1.Device, data []byte) {
	t.Helper()
	controller := r.Host(device)
	disk, err := controller.OpenDisk(t.Context(), 1)
	must(t, err)
	must(t, disk.WriteAt(t.Context(), data, 0))
}

// fill writes to the start of a volume through a device of its own, and deletes that again.
func fill(t *testing.T, r *daemontest.Rig, volume *npidv1.VolumeSpec, data []byte) {
	t.Helper()
	device := r.Create(daemontest.Function(9), volume)
	hostWrites(t, r, device, data)
	detach(t, r, volume)
	_, err := r.Control.DeleteDevice(t.Context(), &npidv1.DeleteDeviceRequest{Device: device.Name})
	must(t, err)
}

// warningsOf attaches a volume, and detaches it again.
func warningsOf(t *testing.T, r *daemontest.Rig, volume *npidv1.VolumeSpec) string {
	t.Helper()
	reply, err := r.Control.CreateDevice(t.Context(), &npidv1.CreateDeviceRequest{Spec: daemontest.Function(8), Volume: volume})
	must(t, err)
	detach(t, r, volume)
	return strings.Join(reply.Warnings, "\n")
}

func TestWrongLayoutIsNamed(t *testing.T) {
	r := daemontest.New(t, 1).Start()
	for _, written := range []npidv1.TweakLayout{npidv1.TweakLayout_TWEAK_LAYOUT_SPDK_SOFTWARE, npidv1.TweakLayout_TWEAK_LAYOUT_JOIN_NEG_LBA} {
		fill(t, r, withLayout(r.Volume(0), written), bytes.Repeat([]byte("some data "), 4096))
		name := strings.ReplaceAll(strings.ToLower(strings.TrimPrefix(written.String(), "TWEAK_LAYOUT_")), "_", "-")
		if got := warningsOf(t, r, r.Volume(0)); !strings.Contains(got, "noise in the layout plain64 and make sense in "+name) {
			t.Errorf("written in %s: %q", name, got)
		}
		if got := warningsOf(t, r, withLayout(r.Volume(0), written)); got != "" {
			t.Errorf("the right layout, %s: %q", name, got)
		}
	}
}

func TestNoiseWithAShortSignatureIsNoWarning(t *testing.T) {
	r := daemontest.New(t, 1).Start()
	noise := make([]byte, 8192)
	rand.Read(noise)
	copy(noise[510:], "\x55\xaa")
	copy(noise[1080:], "\x53\xef")
	fill(t, r, withoutKey(r.Volume(0)), noise)
	if got := warningsOf(t, r, r.Volume(0)); got != "" {
		t.Error(got)
	}
}

func TestContentCheckWarnsOrRefuses(t *testing.T) {
	r := daemontest.New(t, 2)
	log := captureLog(r)
	r.Start()
	header := append([]byte("LUKS\xba\xbe"), make([]byte, 4090)...)
	fill(t, r, withoutKey(r.Volume(0)), header)
	fill(t, r, withoutKey(r.Volume(1)), header)
	device := r.Create(daemontest.Function(1), r.Volume(0))
	for place, text := range map[string]string{"log": log.String(), "status": problemsOf(t, r), "volume": volumeOf(t, r, 0).String()} {
		if !strings.Contains(text, "LUKS header") {
			t.Errorf("the %s has no warning: %s", place, text)
		}
	}
	hostWrites(t, r, device, make([]byte, 4096))
	reply, err := r.Control.RescanVolume(t.Context(), &npidv1.RescanVolumeRequest{VolumeId: r.IDs[0].String()})
	if err != nil || len(reply.Volume.Warnings) > 0 {
		t.Errorf("after the header was overwritten: %v, %v", reply, err)
	}

	r.Stop()
	r.Config.Volumes.ContentCheck = config.ContentRefuse
	wantRefusal(t, attach(t, r.Start(), r.Volume(1)), codes.FailedPrecondition, "LUKS header")
	must(t, attach(t, r, withoutKey(r.Volume(1))))
}

func TestContentCheckGivesUpOnATargetThatHoldsReads(t *testing.T) {
	t.Parallel()
	slow := hosttest.Start(t, hosttest.Config{}).Volume
	r := daemontest.New(t, 1)
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: r.Target.NQN() + "-slow"})
	must(t, err)
	must(t, subsystem.AddNamespace(1, slow.UUID, slow.Gate))
	must(t, r.Target.Server.AddSubsystem(subsystem, tcptarget.Access{AnyHost: true}))
	r.IDs[0] = slow.UUID
	slow.Gate.Hold()
	defer slow.Gate.Release()

	log := captureLog(r)
	if got := warningsOf(t, r.Start(), r.Volume(0)); got != "" || !strings.Contains(log.String(), "without a check of its content") {
		t.Errorf("the warnings are %q, and the log is:\n%s", got, log)
	}
	r.Stop()
	slow.Gate.Release()
	slow.Gate.Fail(nvme.UnrecoveredReadError)
	r.Config.Volumes.ContentCheck = config.ContentRefuse
	wantRefusal(t, attach(t, r.Start(), r.Volume(0)), codes.Unavailable, "cannot read its first blocks")
}

func TestRequiredEncryptionSparesAttachedVolumes(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	must(t, attach(t, r, withoutKey(r.Volume(0))))
	r.Stop()
	r.Config.Volumes.RequireEncryption = true
	awaitOnline(t, r.Start(), 0)
	must(t, attach(t, r, withoutKey(r.Volume(0))))
	wantRefusal(t, attach(t, r, withoutKey(r.Volume(1))), codes.FailedPrecondition, "volumes.require_encryption")
	must(t, attach(t, r, r.Volume(1)))
}

func TestCheckValuePinsAKeyInEitherForm(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	must(t, attach(t, r, r.Volume(0)))
	pinned := func(index int, pin string) *npidv1.VolumeSpec {
		volume := r.Volume(index)
		raw, _ := hex.DecodeString(daemontest.Key)
		volume.Encryption.KeyCheck, volume.Encryption.Key.Key = pin, base64.StdEncoding.EncodeToString(raw)
		return volume
	}
	check := volumeOf(t, r, 0).KeyCheck
	for index := range 2 {
		wantRefusal(t, attach(t, r, pinned(index, "00000000")), codes.InvalidArgument, check)
		wantRefusal(t, attach(t, r, pinned(index, check[:7])), codes.InvalidArgument, "from 8 to 32")
		must(t, attach(t, r, pinned(index, strings.ToUpper(check[:8]))))
		must(t, attach(t, r, pinned(index, check)))
	}
}
