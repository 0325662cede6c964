package restart

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

var (
	increments    = flag.Int("increments", 100, "how far each queue of TestTwoCardsLoseNoUpdate takes the counter")
	outsideTarget = flag.String("target", "", "the discovery address of another target for TestTwoCardsLoseNoUpdate")
	outsideVolume = flag.String("target-volume", "", "the id of a volume there, whose first block the test overwrites")
)

// counter is one queue's view of a number in a volume's first block. Zero is a block of zeroes.
type counter struct {
	*host.Disk
	queue          *host.Queue
	expected, next host.Buffer
}

// openCounters connects a host, with a queue for each counter.
func openCounters(t *testing.T, device *npidv1.Device, count int) (counters []*counter) {
	t.Helper()
	ctx := rig.Context(t)
	controller, err := host.Open(ctx, device.GetPath(), host.Options{})
	mustSucceed(t, err)
	t.Cleanup(controller.Abandon)
	if controller.Identity().FUSES&nvme.FUSESCompareAndWrite == 0 {
		t.Fatal("the drive does not offer Compare and Write")
	}
	disk, err := controller.OpenDisk(ctx, 0)
	mustSucceed(t, err)
	for range count {
		queue, err := controller.NewQueue(ctx, 5)
		mustSucceed(t, err)
		memory, err := controller.Alloc(2 * nvme.PageBytes)
		mustSucceed(t, err)
		counters = append(counters, &counter{disk, queue, memory.Slice(0, disk.BlockBytes), memory.Slice(nvme.PageBytes, disk.BlockBytes)})
	}
	return counters
}

func (c *counter) read(ctx context.Context) (uint64, error) {
	block := make([]byte, c.BlockBytes)
	err := c.ReadAt(ctx, block, 0)
	return binary.LittleEndian.Uint64(block), err
}

func (c *counter) submit(from uint64) {
	binary.LittleEndian.PutUint64(c.expected.Bytes, from)
	binary.LittleEndian.PutUint64(c.next.Bytes, from+1)
	compare, write := c.Command(nvme.OpCompare, 0, 1), c.Command(nvme.OpWrite, 0, 1)
	compare.Flags, write.Flags = nvme.FlagsFuseFirst, nvme.FlagsFuseSecond
	c.queue.Submit(&compare, c.expected, 0)
	c.queue.Submit(&write, c.next, 1)
	c.queue.Ring()
}

func (c *counter) await(ctx context.Context) (statuses [2]nvme.Status, err error) {
	for err == nil && c.queue.Outstanding() > 0 {
		if err = c.queue.Wait(ctx); err == nil {
			_, err = c.queue.Poll(func(tag int, completion nvme.Completion) { statuses[tag] = completion.Status() &^ nvme.More })
		}
	}
	return statuses, err
}

// tryIncrement reads the counter, and reports whether it was the one to move it on.
func (c *counter) tryIncrement(ctx context.Context) (won bool, err error) {
	value, err := c.read(ctx)
	if err != nil {
		return false, err
	}
	c.submit(value)
	statuses, err := c.await(ctx)
	won = statuses == [2]nvme.Status{}
	if err == nil && !won && (statuses[0].Code() != nvme.CompareFailure || statuses[1].Code() != nvme.AbortedFailedFused) {
		err = fmt.Errorf("the pair gave %v", statuses)
	}
	return won, err
}

// race has every counter increment while more says so. The number must then have grown by as much as they won.
func race(t *testing.T, counters []*counter, more func(won int) bool) (lost int64) {
	t.Helper()
	ctx := rig.Context(t)
	start, err := counters[0].read(ctx)
	mustSucceed(t, err)
	var wins, losses atomic.Int64
	var racers sync.WaitGroup
	failures := make([]error, len(counters))
	for i, c := range counters {
		racers.Go(func() {
			for own := 0; failures[i] == nil && more(own); {
				var won bool
				if won, failures[i] = c.tryIncrement(ctx); won {
					own++
					wins.Add(1)
				} else {
					losses.Add(1)
				}
			}
		})
	}
	racers.Wait()
	end, err := counters[0].read(ctx)
	mustSucceed(t, errors.Join(append(failures, err)...))
	t.Logf("%d pairs won and %d lost, and the counter went from %d to %d", wins.Load(), losses.Load(), start, end)
	if end != start+uint64(wins.Load()) {
		t.Error("updates were lost")
	}
	return losses.Load()
}

func raceTwoCards(t *testing.T, discovery, volumeID string) {
	var counters []*counter
	for range 2 {
		daemon := rig.StartDaemon(t, rig.Options{Pollers: 2})
		device, spec := daemon.CreateDevice(t, rig.Function(0)), rig.Volume(volumeID, discovery)
		spec.Deallocate = new(true)
		daemon.Attach(t, device, spec)
		counters = append(counters, openCounters(t, device, 2)...)
	}
	ctx, first := rig.Context(t), counters[0]
	for _, zero := range []func(context.Context, int64, int64) error{first.WriteZeroes, first.Deallocate} {
		mustSucceed(t, first.WriteZeroes(ctx, 0, int64(first.BlockBytes))) // in case the target ignores a deallocation
		mustSucceed(t, zero(ctx, 0, int64(first.BlockBytes)))
		if race(t, counters, func(won int) bool { return won < *increments/2 }) == 0 {
			t.Error("no pair lost, so there was no race")
		}
	}
}

func TestTwoCardsLoseNoUpdate(t *testing.T) {
	if *outsideTarget != "" {
		raceTwoCards(t, *outsideTarget, *outsideVolume)
		return
	}
	// With no room in a capsule, both commands wait for an R2T.
	for blockBytes, inCapsuleBytes := range map[int]int{512: 0, 4096: 16} {
		t.Run(fmt.Sprint(blockBytes), func(t *testing.T) {
			remote, err := target.Start(target.Config{
				Pollers: 2, InCapsuleBytes: inCapsuleBytes, Namespaces: []target.Namespace{{Bytes: 1 << 20, BlockBytes: blockBytes}},
			})
			mustSucceed(t, err)
			t.Cleanup(func() { mustSucceed(t, remote.Close()) })
			raceTwoCards(t, remote.Address(), remote.Namespaces[0].UUID.String())
		})
	}
}

// Each of the host's blocks is eight of the target's.
func TestNoUpdateIsLostInARekeyOrAMove(t *testing.T) {
	remote, err := target.Start(target.Config{Namespaces: []target.Namespace{
		{Bytes: luksHeaderBytes + 1<<20, BlockBytes: 512}, {Bytes: luksHeaderBytes + 1<<20, BlockBytes: 512},
	}})
	mustSucceed(t, err)
	t.Cleanup(func() { mustSucceed(t, remote.Close()) })
	volume := func(index int) *npidv1.VolumeSpec {
		spec := rig.LUKSVolume(remote.Namespaces[index].UUID.String(), remote.Address(), true)
		spec.Encryption.Luks2.SectorBytes = 4096
		return spec
	}
	daemon, id := rig.StartDaemon(t, rig.Options{Pollers: 2}), volume(0).GetId()
	device := daemon.CreateDevice(t, rig.Function(0))
	daemon.Attach(t, device, volume(0))
	counters, rate := openCounters(t, device, 3), new(uint64(4<<20))
	var ended atomic.Bool
	var racing sync.WaitGroup
	defer racing.Wait()
	defer ended.Store(true)
	racing.Go(func() { race(t, counters, func(won int) bool { return !ended.Load() || won == 0 }) })
	daemon.Rekey(t, id, rate)
	daemon.AwaitJob(t, id)
	daemon.Move(t, id, volume(1), rate)
	daemon.AwaitJob(t, id)
}

func TestAFusedPairOfUnknownFateIsFencedAndNotSentAgain(t *testing.T) {
	for _, fault := range []string{"cut", "crash"} {
		t.Run(fault, func(t *testing.T) {
			remote, ctx := rig.StartTarget(t, 1), rig.Context(t)
			relay := rig.StartRelay(t, remote.Address)
			daemon := rig.StartDaemon(t, rig.Options{Supervised: true, Config: endlessFence})
			device := daemon.CreateDevice(t, rig.Function(0))
			daemon.Attach(t, device, &npidv1.VolumeSpec{
				Id: remote.VolumeIDs[0], Connection: &npidv1.Connection{Subnqn: target.DefaultNQN, Paths: []string{relay.Address}},
			})
			c, block := openCounters(t, device, 1)[0], make([]byte, 4096)
			copy(c.next.Bytes[8:], "the second command")
			relay.Hold()
			c.submit(0)
			rig.Eventually(t, "the pair to be sent", func() bool { return relay.Holds(c.next.Bytes) })
			if fault == "cut" {
				relay.Cut()
			} else {
				daemon.Crash(t)
			}
			if statuses, err := c.await(ctx); err != nil || statuses != [2]nvme.Status{bdev.UnknownFate, bdev.UnknownFate} {
				t.Fatalf("the pair gave %v: %v", statuses, err)
			}
			mustSucceed(t, c.ReadAt(ctx, block, 4096))
			brief, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
			defer cancel()
			if _, err := c.read(brief); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("while the pair may still run, a read of its block gave %v", err)
			}
		})
	}
}
