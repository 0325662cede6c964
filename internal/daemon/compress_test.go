package daemon_test

import (
	"bytes"
	"crypto/rand"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func withCompress(volume *npidv1.VolumeSpec) *npidv1.VolumeSpec {
	volume.Compress = true
	return volume
}

func randomBlocks(count int) []byte {
	data := make([]byte, count*4096)
	rand.Read(data)
	return data
}

func textBlocks(count int) []byte { return bytes.Repeat([]byte("any text"), count*512) }

// readBack is the opposite of fill.
func readBack(t *testing.T, r *daemontest.Rig, volume *npidv1.VolumeSpec, blocks int) ([]byte, error) {
	t.Helper()
	device, data := r.Create(daemontest.Function(7), volume), make([]byte, blocks*4096)
	defer detach(t, r, volume)
	controller := r.Host(device)
	defer func() { must(t, controller.Close(t.Context())) }()
	disk, err := controller.OpenDisk(t.Context(), 1)
	must(t, err)
	return data, disk.ReadAt(t.Context(), data, 0)
}

func wantContent(t *testing.T, r *daemontest.Rig, volume *npidv1.VolumeSpec, want []byte) {
	t.Helper()
	if got, err := readBack(t, r, volume, len(want)/4096); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the volume does not read back: %v", err)
	}
}

func TestMoveConvertsCompressionEitherWay(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	data := slices.Concat(textBlocks(3), randomBlocks(2), textBlocks(40))
	wantPadded := func(index, want int) {
		t.Helper()
		stored, err := readBack(t, r, withoutKey(r.Volume(index)), 45)
		if got := bytes.Count(stored, make([]byte, 3000)); err != nil || got != want {
			t.Errorf("%d blocks of volume %d are padded, want %d: %v", got, index, want, err)
		}
	}
	fill(t, r, r.Volume(0), data)
	r.Create(daemontest.Function(0), r.Volume(0))
	moveFirstVolume(t, r, withCompress(r.Volume(1)))
	r.Restart()
	if !awaitFirstVolume(t, r, npidv1.VolumeState_VOLUME_STATE_ONLINE).GetSpec().GetCompress() {
		t.Error("the moved volume is not compressed after a restart")
	}
	detach(t, r, r.Volume(0))
	wantPadded(1, 43)
	wantContent(t, r, withCompress(r.Volume(1)), data)

	// The destination is now left with compressed blocks under the same key.
	data = slices.Concat(textBlocks(44), randomBlocks(1))
	fill(t, r, withCompress(r.Volume(0)), data)
	r.Create(daemontest.Function(0), withCompress(r.Volume(0)))
	moveFirstVolume(t, r, r.Volume(1))
	detach(t, r, r.Volume(0))
	wantPadded(1, 0)
	wantContent(t, r, r.Volume(1), data)
}

func TestForgottenCompressIsNoticed(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	fill(t, r, withCompress(r.Volume(0)), textBlocks(4))
	wantRefusal(t, attach(t, r, r.Volume(0)), codes.FailedPrecondition, "attach it with compress")
	otherKey := withCompress(r.Volume(0))
	otherKey.Encryption.Key.Key = strings.Repeat("ab", 32)
	for want, volume := range map[string]*npidv1.VolumeSpec{
		"":                      withCompress(r.Volume(0)),
		"under another key":     otherKey,
		"make sense in plain64": withLayout(withCompress(r.Volume(0)), npidv1.TweakLayout_TWEAK_LAYOUT_SPDK_SOFTWARE),
	} {
		if got := warningsOf(t, r, volume); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("the warning is %q, want %q", got, want)
		}
	}
}

// changeStored edits a volume's first blocks as the target has them.
func changeStored(t *testing.T, r *daemontest.Rig, index, blocks int, change func(stored []byte)) {
	t.Helper()
	stored, err := readBack(t, r, withoutKey(r.Volume(index)), blocks)
	must(t, err)
	change(stored)
	fill(t, r, withoutKey(r.Volume(index)), stored)
}

func TestADamagedCompressedBlockHindersNoCheckAndNoMove(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	fill(t, r, withCompress(r.Volume(1)), textBlocks(4))
	changeStored(t, r, 1, 4, func(stored []byte) { stored[40]++ })
	wantRefusal(t, attach(t, r, r.Volume(1)), codes.FailedPrecondition, "attach it with compress")

	r.Config.Volumes.ContentCheck = config.ContentRefuse
	r.Restart()
	_, err := readBack(t, r, withCompress(r.Volume(1)), 1)
	wantStatus(t, err, nvme.UnrecoveredReadError)

	data := slices.Concat(make([]byte, 4096), randomBlocks(1), textBlocks(2))
	fill(t, r, r.Volume(0), data)
	r.Create(daemontest.Function(0), r.Volume(0))
	moveFirstVolume(t, r, withCompress(r.Volume(1)))
	detach(t, r, r.Volume(0))
	wantContent(t, r, withCompress(r.Volume(1)), data)
}

// A sector in which a compressed block's zeroes start is not noise, and its ciphertext has any two bytes by chance.
func TestACompressedBlockIsNotTakenForPlaintext(t *testing.T) {
	r := daemontest.New(t, 1).Start()
	fill(t, r, withCompress(r.Volume(0)), textBlocks(4))
	changeStored(t, r, 0, 1, func(stored []byte) { copy(stored[1080:], "\x53\xef") })
	if got := warningsOf(t, r, withCompress(r.Volume(0))); got != "" {
		t.Error(got)
	}
}

func TestATakeoverWithoutCompressLeavesTheHolderAlone(t *testing.T) {
	holder, rival := daemontest.New(t, 1), daemontest.New(t, 0)
	holder.Config.Volumes.Exclusive, rival.Config.Volumes.Exclusive = true, true
	disk, err := holder.Host(holder.Start().Create(daemontest.Function(0), withCompress(holder.Volume(0)))).OpenDisk(t.Context(), 0)
	must(t, err)
	must(t, disk.WriteAt(t.Context(), textBlocks(2), 0))
	spec := holder.Volume(0)
	spec.TakeOver = true
	wantRefusal(t, attach(t, rival.Start(), spec), codes.FailedPrecondition, "attach it with compress")
	must(t, disk.WriteAt(t.Context(), textBlocks(2), 0))
}

func TestSharersMustAgreeOnCompress(t *testing.T) {
	for _, first := range []bool{false, true} {
		r := daemontest.New(t, 1).Start()
		spec := sharedVolume(r)
		spec.Compress = first
		r.Create(daemontest.Function(1), spec)
		spec.Compress = !first
		wantRefusal(t, attach(t, r, spec), codes.InvalidArgument, "or compression")
		spec.Compress = first
		must(t, attach(t, r, spec))
	}
}

func TestCompressOnAnOrdinaryVolumeWarnsAndReads(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	fill(t, r, r.Volume(0), textBlocks(4))
	fill(t, r, withCompress(r.Volume(1)), randomBlocks(4))
	if got := warningsOf(t, r, withCompress(r.Volume(0))); !strings.Contains(got, "written without compress") {
		t.Errorf("the warning is %q", got)
	}
	if got := warningsOf(t, r, withCompress(r.Volume(1))); got != "" {
		t.Errorf("blocks that do not shrink gave %q", got)
	}
	wantContent(t, r, withCompress(r.Volume(0)), textBlocks(4))
	wantRefusal(t, attach(t, r, withoutKey(withCompress(r.Volume(1)))), codes.InvalidArgument, "needs encryption")
}

// This host is also shown the target's blocks, and may change them. So it can learn the plaintext of any ciphertext
// that is not marked, and XTS lets it join pieces of those into the plaintext of one that is.
func TestDataMadeToLookCompressedOrUnwrittenReadsBack(t *testing.T) {
	r := daemontest.New(t, 1)
	r.Config.Volumes.ContentCheck = config.ContentOff
	r.Start()
	fill(t, r, withCompress(r.Volume(0)), textBlocks(1))
	lookalikes, err := readBack(t, r, withoutKey(r.Volume(0)), 2) // one compressed, and one unwritten
	must(t, err)
	var crafted []byte
	for _, spoiled := range []int{0, 16} {
		stored := bytes.Clone(lookalikes)
		stored[spoiled]++
		stored[4096+spoiled]++
		fill(t, r, withoutKey(r.Volume(0)), stored)
		plain, err := readBack(t, r, withCompress(r.Volume(0)), 2)
		must(t, err)
		if crafted == nil {
			crafted = plain
		}
		copy(crafted[:16], plain)
		copy(crafted[4096:][:16], plain[4096:])
	}
	fill(t, r, r.Volume(0), crafted)
	wantContent(t, r, withoutKey(r.Volume(0)), lookalikes)
	wantContent(t, r, r.Volume(0), crafted[:4096])
	fill(t, r, withCompress(r.Volume(0)), crafted)
	wantContent(t, r, withCompress(r.Volume(0)), crafted)
}
