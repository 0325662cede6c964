package host_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
)

func openDisk(t *testing.T, way hosttest.Way) (*hosttest.Drive, *host.Disk) {
	drive := hosttest.Start(t, hosttest.Config{Way: way, BlockBytes: 4096})
	disk, err := drive.Open().OpenDisk(t.Context(), 0)
	hosttest.Must(t, err)
	return drive, disk
}

func TestDiskTakesAnyRangeOfBytes(t *testing.T) {
	const size = 600 << 10
	_, disk := openDisk(t, hosttest.Window)
	source := rand.NewChaCha8([32]byte{})
	random, want := rand.New(source), make([]byte, size)
	for i := range 60 {
		offset := random.IntN(size)
		chunk := want[offset:][:random.IntN(size-offset)>>random.IntN(12)]
		if i%3 == 0 {
			clear(chunk)
			hosttest.Must(t, disk.WriteZeroes(t.Context(), int64(offset), int64(len(chunk))))
		} else {
			_, _ = source.Read(chunk)
			hosttest.Must(t, disk.WriteAt(t.Context(), chunk, int64(offset)))
		}
	}
	hosttest.Must(t, disk.Deallocate(t.Context(), 1, 3*4096))
	clear(want[4096 : 3*4096])
	var got bytes.Buffer
	hosttest.Must(t, disk.CopyTo(t.Context(), &got, 5, size-9))
	if !bytes.Equal(got.Bytes(), want[5:size-4]) {
		t.Error("wrong data")
	}
	err := disk.ReadAt(t.Context(), make([]byte, 2), disk.Bytes()-1)
	if failure, _ := errors.AsType[nvme.StatusError](err); failure.Status.Code() != nvme.LBAOutOfRange {
		t.Errorf("reading past the end: %v", err)
	}
}

func TestWritersOfOneBlockKeepEachOthersBytes(t *testing.T) {
	const writers = 100 // more than the queue holds
	for _, way := range hosttest.Ways {
		_, disk := openDisk(t, way)
		var group errgroup.Group
		want := make([]byte, writers)
		for i := range want {
			want[i] = byte(i + 1)
			group.Go(func() error {
				return errors.Join(disk.ReadAt(t.Context(), make([]byte, 4096), 0), disk.WriteAt(t.Context(), want[i:i+1], int64(i)))
			})
		}
		hosttest.Must(t, group.Wait())
		got := make([]byte, writers)
		if err := disk.ReadAt(t.Context(), got, 0); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%s: got %v, %v", way.Name, got, err)
		}
	}
}

func TestACancelledReadLeavesItsBufferAlone(t *testing.T) {
	drive, disk := openDisk(t, hosttest.Shadow)
	drive.Gate.Hold()
	ctx, cancel := context.WithCancel(t.Context())
	buffer, result := bytes.Repeat([]byte{1}, 4096), make(chan error)
	go func() { result <- disk.ReadAt(ctx, buffer, 0) }()
	hosttest.Eventually(t, "the read is stalled", func() bool { return drive.Gate.Held() == 1 })
	cancel()
	if err := <-result; !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	drive.Gate.Release()
	hosttest.Must(t, disk.Flush(t.Context()))
	if buffer[0] != 1 {
		t.Error("the read finished into memory that its caller had back")
	}
}
