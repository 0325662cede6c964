package restart

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// openPair returns namespaces 1 and 2 of a drive.
func openPair(t *testing.T, path string) (disks [2]*host.Disk) {
	t.Helper()
	controller, err := host.Open(rig.Context(t), path, host.Options{})
	mustSucceed(t, err)
	t.Cleanup(controller.Abandon)
	for i := range disks {
		disks[i], err = controller.OpenDisk(rig.Context(t), uint32(i+1))
		mustSucceed(t, err)
	}
	return disks
}

// startCopier has a host copy within and between two volumes of a new drive, and check them by reading and by hashing.
// The second is compressed.
func (s *site) startCopier(t *testing.T) (stop func() (rounds int)) {
	t.Helper()
	device := s.daemon.CreateDevice(t, rig.Function(s.drives))
	for _, compress := range []bool{false, true} {
		s.daemon.Attach(t, device, s.volume(s.drives, compress))
		s.drives++
	}
	const imageBytes, slotBytes = 5 << 20, 1 << 20 // The hash of an image takes two commands.
	disks, images := openPair(t, device.GetPath()), [2][]byte{make([]byte, imageBytes), make([]byte, imageBytes)}
	noise := rand.NewChaCha8([32]byte{byte(*seed)})
	random, found := rand.New(noise), make([]byte, slotBytes)
	round := func() error {
		ctx, cancel := context.WithTimeout(context.Background(), rig.Patience)
		defer cancel()
		from, to, slots := random.IntN(2), random.IntN(2), random.Perm(imageBytes/slotBytes)
		source, destination := int64(slots[0]*slotBytes), int64(slots[1]*slotBytes)
		data := images[from][source:][:slotBytes]
		fillUnevenly(data, noise)
		copy(images[to][destination:], data)
		if err := disks[from].WriteAt(ctx, data, source); err != nil {
			return err
		}
		if _, err := disks[to].Copy(ctx, destination, disks[from].Namespace, host.Span{Offset: source, Length: slotBytes}); err != nil {
			return err
		}
		digest, err := disks[to].SHA256(ctx, host.Span{Length: imageBytes})
		if err = errors.Join(err, disks[to].ReadAt(ctx, found, destination)); err != nil {
			return err
		}
		if copied, hashed := bytes.Equal(found, data), digest == sha256.Sum256(images[to]); !copied || !hashed {
			return fmt.Errorf("the copy is right: %v; the digest is right: %v", copied, hashed)
		}
		return nil
	}
	return repeat(t, round)
}

// repeat runs round at least once, and until stop is called.
func repeat(t *testing.T, round func() error) (stop func() (rounds int)) {
	var stopping atomic.Bool
	rounds, ended := 0, make(chan error, 1)
	go func() {
		err := round()
		for rounds = 1; err == nil && !stopping.Load(); rounds++ {
			err = round()
		}
		ended <- err
	}()
	t.Cleanup(func() { stopping.Store(true) })
	return func() int {
		t.Helper()
		stopping.Store(true)
		if err := <-ended; err != nil {
			t.Fatalf("round %d: %v", rounds, err)
		}
		return rounds
	}
}

// A write of the dead process's Copy is still on its way, and may be for any block of the destination.
func TestCrashFencesACopysDestinationAndNothingElse(t *testing.T) {
	s := newSite(t, "fabric: {defaults: {fence_time: 1h}}", 2)
	relay, device := rig.StartRelay(t, s.target.Address), s.daemon.CreateDevice(t, rig.Function(0))
	for i, path := range []string{s.target.Address, relay.Address} {
		s.daemon.Attach(t, device, &npidv1.VolumeSpec{
			Id: s.target.VolumeIDs[i], Connection: &npidv1.Connection{Subnqn: target.DefaultNQN, Paths: []string{path}},
		})
	}
	const to, length = 1 << 20, 2 << 20
	disks, block := openPair(t, device.GetPath()), bytes.Repeat([]byte{'c'}, 4096)
	source, destination := disks[0], disks[1]
	mustSucceed(t, source.WriteAt(rig.Context(t), block, 0))
	mustSucceed(t, destination.WriteAt(rig.Context(t), make([]byte, 4096), 0))
	relay.Hold()
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 2)
	go func() {
		_, err := destination.Copy(ctx, to, source.Namespace, host.Span{Length: length})
		ended <- fmt.Errorf("the copy: %w", err)
	}()
	defer func() {
		cancel()
		<-ended
	}()
	rig.Eventually(t, "the copy's first write to be sent", func() bool { return relay.Holds([]byte{0x01, 0x40}) }) // Write, with an SGL

	for _, replace := range []func(testing.TB){s.daemon.Crash, s.daemon.Restart} {
		replace(t)
		mustSucceed(t, source.WriteAt(rig.Context(t), block, 0))
		mustSucceed(t, destination.WriteAt(rig.Context(t), block, to-4096))
		mustSucceed(t, destination.WriteAt(rig.Context(t), block, to+length))
		short, stop := context.WithTimeout(ctx, 100*time.Millisecond)
		err := destination.WriteAt(short, block, to+length-4096)
		if stop(); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("a write to the destination's last block gave %v", err)
		}
	}
	if len(ended) > 0 {
		t.Error("the copy did not wait for the fence")
	}
}
