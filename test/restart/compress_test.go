package restart

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func (s *site) volume(index int, compress bool) *npidv1.VolumeSpec {
	spec := rig.Volume(s.target.VolumeIDs[index], s.target.Address)
	spec.Compress = compress
	return spec
}

// fillUnevenly makes blocks of every compressed length, and some that do not shrink.
func fillUnevenly(data []byte, noise *rand.ChaCha8) {
	_, _ = noise.Read(data) // It never fails.
	for block := range slices.Chunk(data, 4096) {
		clear(block[noise.Uint64()%4096:])
	}
}

// TestKillsInMovesThatConvertCompression moves a volume to and fro, while a host rewrites and checks half of it.
func TestKillsInMovesThatConvertCompression(t *testing.T) {
	const dataBytes, writeBytes = 1 << 20, 32 << 10
	s := &site{target: rig.StartTargetSized(t, dataBytes, dataBytes)}
	s.daemon = rig.StartDaemon(t, rig.Options{Pollers: 2, Supervised: true, Config: shortFence})
	id, device := s.target.VolumeIDs[0], s.daemon.CreateDevice(t, rig.Function(0))
	s.daemon.Attach(t, device, s.volume(0, true))
	noise, data, found := rand.NewChaCha8([32]byte{byte(*seed)}), make([]byte, dataBytes), make([]byte, dataBytes)
	fillUnevenly(data, noise)
	withDisk(t, device, func(_ *host.Controller, disk *host.Disk) {
		mustSucceed(t, disk.WriteAt(rig.Context(t), data, 0))
		stop := repeat(t, func() error {
			ctx, cancel := context.WithTimeout(context.Background(), rig.Patience)
			defer cancel()
			offset := int64(noise.Uint64() % (dataBytes / 2) &^ 4095)
			fillUnevenly(data[offset:][:writeBytes], noise)
			err := errors.Join(disk.WriteAt(ctx, data[offset:][:writeBytes], offset), disk.ReadAt(ctx, found, 0))
			if err == nil && !bytes.Equal(found, data) {
				return errors.New("the data has changed")
			}
			return err
		})
		for _, to := range []*npidv1.VolumeSpec{s.volume(1, false), s.volume(0, true)} {
			s.daemon.Move(t, id, to, new(uint64(1))) // too slow to end before the crash
			rig.Eventually(t, "the first step", func() bool { return s.daemon.Describe(t, id).GetJob().GetDoneBytes() > 0 })
			s.daemon.Crash(t)
			_, err := s.daemon.Control.UpdateJob(rig.Context(t), &npidv1.UpdateJobRequest{VolumeId: id, BytesPerSecond: new(uint64(4 << 20))})
			mustSucceed(t, err)
			time.Sleep(100 * time.Millisecond)
			s.daemon.Crash(t)
			if got := s.daemon.AwaitJob(t, id).GetSpec(); got.GetCompress() != to.Compress {
				t.Fatalf("the move ended with %v", got)
			}
		}
		stop()
	})
	s.daemon.UpgradeCold(t)
	expectData(t, device, data, 0)
}
