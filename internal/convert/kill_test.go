package convert

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/poller"
)

var kills = flag.Int("kills", 100, "how many times TestKillsAtRandom kills a rekey, and a move")

const headerBytes = 16 << 20

var passphrase = []byte("passphrase")

// world is what outlasts a process: the targets, the host, and the state that the daemon stores.
type world struct {
	t        *testing.T
	poller   *poller.Poller
	faults   *faults
	host     *host
	volume   *target // a LUKS2 volume: the one to rekey, or the destination
	source   *target // nil in a rekey
	layout   luks.Layout
	keys     luks.Keys
	copied   uint64
	switched bool
	streams  bool // a step of a rekey goes on to the end
}

func (w *world) storage() Storage { return Storage{Device: w.volume, Poller: w.poller} }

func (w *world) device(key []byte) *LUKSDevice {
	device, err := NewLUKSDevice(w.volume, w.layout, key)
	must(w.t, err)
	return device
}

func newWorld(t *testing.T, p *poller.Poller, move bool, seed uint64) *world {
	w := &world{t: t, poller: p, faults: &faults{random: rand.New(rand.NewPCG(seed, 0))}}
	sizes := [][2]int{{512, 512}, {512, 4096}, {4096, 4096}, {4096, 512}}[seed%4]
	w.volume = newTarget(t, w.faults, sizes[0], headerBytes+dataBytes)
	header, keys, err := luks.Format(t.Context(), w.storage(), passphrase, sizes[1], luks.Random)
	must(t, err)
	w.layout, w.keys = header.Layout(), keys
	var first bdev.Device = w.device(keys.Key)
	if move {
		w.source = newTarget(t, w.faults, first.Info().BlockBytes, dataBytes)
		first = w.source
	} else {
		w.keys.Next = luks.NewKey()
		w.beginRekey()
	}
	disk := bdev.NewDisk(first, bdev.DiskOptions{})
	defer disk.Close()
	w.host = newHost(t, p, disk, seed)
	return w
}

func (w *world) beginRekey() {
	header, err := luks.Read(w.t.Context(), w.storage())
	must(w.t, err)
	begin, err := header.PrepareRekey(w.t.Context(), w.keys, [][]byte{passphrase}, false, w.volume.blockBytes)
	must(w.t, err)
	must(w.t, begin(w.t.Context()))
}

// start is a new process. finish is as for Job.Run.
func (w *world) start() (disk *bdev.Disk, task Task, finish func(context.Context) (bool, error)) {
	device := w.device(w.keys.Key)
	if w.source == nil {
		disk = bdev.NewDisk(device, bdev.DiskOptions{})
		rekey, err := NewRekey(w.t.Context(), disk, device, w.storage(), w.keys, true)
		must(w.t, err)
		return disk, rekey, func(context.Context) (bool, error) { return true, nil }
	}
	copied := new(atomic.Uint64)
	copied.Store(w.copied)
	w.faults.atKill = func() { w.copied = copied.Load() }
	mirror := NewMirror(w.source, device, copied)
	disk = bdev.NewDisk(mirror, bdev.DiskOptions{})
	move := NewMove(disk, mirror, w.poller, time.Time{}, false)
	if replay := w.host.failed; replay != nil {
		w.host.failed = nil
		replay(disk)
	}
	return disk, move, func(ctx context.Context) (bool, error) {
		return move.Switch(ctx, func() (err error) {
			w.poller.Call(func() {
				if w.faults.dead {
					err = context.Canceled
				}
			})
			return err
		})
	}
}

func (w *world) step(ctx context.Context, task Task) (bytes int, complete bool, err error) {
	if rekey, ok := task.(streamer); ok && w.streams {
		return rekey.stream(ctx, minZoneBytes, func() bool { return true })
	}
	return task.Step(ctx, minZoneBytes)
}

// live runs one process until it is killed or the job ends. With busy, the host works during the steps too.
func (w *world) live(untilKill, cutOneIn int, busy bool) (killed bool) {
	disk, task, finish := w.start()
	ctx, cancel := context.WithCancel(w.t.Context())
	defer cancel()
	w.poller.Call(func() {
		remember := w.faults.atKill
		w.faults.untilKill, w.faults.cutOneIn, w.faults.atKill = untilKill, cutOneIn, func() {
			if cancel(); remember != nil {
				remember()
			}
		}
	})
	var working sync.WaitGroup
	for ended := false; !ended && ctx.Err() == nil; {
		if !task.Holding() {
			working.Wait()
			working.Go(func() {
				for i := 0; i < 3 && ctx.Err() == nil; i++ {
					w.host.work(ctx, disk)
				}
			})
			if !busy {
				working.Wait()
			}
		}
		_, complete, err := w.step(ctx, task)
		if complete {
			ended, err = finish(ctx)
			w.switched = ended && w.source != nil
		}
		if err != nil && ctx.Err() == nil && cutOneIn == 0 {
			w.t.Fatal(err)
		}
	}
	working.Wait()
	disk.Close()
	w.poller.Call(func() {
		killed, *w.faults = w.faults.dead, faults{random: w.faults.random}
		if w.volume.losePower(); w.source != nil {
			w.source.losePower()
		}
	})
	clear(w.host.unflushed)
	return killed
}

// verify opens the volume with nothing but its passphrase.
func (w *world) verify() {
	t := w.t
	header, err := luks.Read(t.Context(), w.storage())
	must(t, err)
	keys, err := header.Unlock(t.Context(), passphrase)
	must(t, err)
	if keys.Next != nil || w.source == nil && !bytes.Equal(keys.Key, w.keys.Next) {
		t.Error("the header does not have the new key alone")
	}
	disk := bdev.NewDisk(w.device(keys.Key), bdev.DiskOptions{})
	defer disk.Close()
	if w.host.failed != nil { // Its sector may be torn.
		w.host.failed(disk)
	}
	w.host.check(t.Context(), disk, 0, dataBytes)
	if !isZero(w.volume.data[headerBytes:][holeStart:holeEnd]) {
		t.Error("unwritten blocks were written")
	}
}

func everyJob(t *testing.T, test func(t *testing.T, newWorld func(t *testing.T, seed uint64) *world)) {
	for _, name := range []string{"rekey", "unlimited rekey", "move"} {
		t.Run(name, func(t *testing.T) {
			p := pollertest.Start(t, 1)[0]
			test(t, func(t *testing.T, seed uint64) *world {
				w := newWorld(t, p, name == "move", seed)
				w.streams = name == "unlimited rekey"
				return w
			})
		})
	}
}

// TestKillAtEveryStep kills the process at its first request to a target, then at its second, and so on to the end.
func TestKillAtEveryStep(t *testing.T) {
	everyJob(t, func(t *testing.T, newWorld func(*testing.T, uint64) *world) {
		for step, killed := 1, true; killed; step++ {
			w := newWorld(t, 1) // Sectors of 4096 bytes can tear on its blocks of 512.
			if killed = w.live(step, 0, false); killed && !w.switched {
				w.live(0, 0, false)
			}
			if w.verify(); t.Failed() {
				t.Fatalf("after a kill at request %d", step)
			}
			if !killed {
				t.Log(step-1, "kills")
			}
		}
	})
}

// TestKillsAtRandom also kills recoveries, and gives requests up as when all paths are cut.
func TestKillsAtRandom(t *testing.T) {
	everyJob(t, func(t *testing.T, newWorld func(*testing.T, uint64) *world) {
		for seed, count := uint64(0), 0; count < *kills && !t.Failed(); seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				w, random := newWorld(t, seed), rand.New(rand.NewPCG(seed, 2))
				for w.live(1+random.IntN(50), 40, true) && !w.switched {
					count++
				}
				w.verify()
			})
		}
	})
}
