package host

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/npid-project/npid/nvme"
)

// fakeTransport has memory and no device. A test plays the device by hand.
type fakeTransport struct {
	transport
	offer    resources
	status   uint32
	notified int
	onAwait  func()
}

func (l *fakeTransport) resources() *resources               { return &l.offer }
func (l *fakeTransport) notify(_, _ uint32)                  { l.notified++ }
func (l *fakeTransport) route(context.Context, uint16) error { return nil }

func (l *fakeTransport) read(context.Context, uint32, int) (uint64, error) {
	return uint64(l.status), nil
}

func (l *fakeTransport) await(uint16, time.Duration) bool {
	if l.onAwait != nil {
		l.onAwait()
	}
	time.Sleep(time.Millisecond)
	return false
}

type fakeDevice struct {
	*Queue
	transport *fakeTransport
	posted    int
}

func newFakeDevice(t *testing.T, depth int, timeout time.Duration) *fakeDevice {
	l := &fakeTransport{offer: resources{memory: Buffer{Address: 1 << 32, Bytes: make([]byte, 1<<20)}, vectors: 2}}
	q, err := newController(l, Options{Timeout: timeout}).allocQueue(t.Context(), 1, depth)
	if err != nil {
		t.Fatal(err)
	}
	return &fakeDevice{Queue: q, transport: l}
}

func (d *fakeDevice) post(c nvme.Completion) {
	c.StatusPhase = uint16(1 - d.posted/len(d.CQ.entries)%2)
	d.CQ.entries[d.posted%len(d.CQ.entries)] = c
	d.posted++
}

func (d *fakeDevice) submit() uint16 { return d.Submit(&nvme.Command{}, Buffer{}, 0) }

func (d *fakeDevice) poll() error {
	_, err := d.Poll(func(int, nvme.Completion) {})
	return err
}

func TestBadCompletionsAreCaught(t *testing.T) {
	for name, bad := range map[string]func(d *fakeDevice, finished uint16) nvme.Completion{
		"twice": func(_ *fakeDevice, finished uint16) nvme.Completion { return nvme.Completion{SQID: 1, CID: finished} },
		"twice, after its slot is reused": func(d *fakeDevice, finished uint16) nvme.Completion {
			d.submit()
			return nvme.Completion{SQID: 1, CID: finished}
		},
		"no such slot":  func(*fakeDevice, uint16) nvme.Completion { return nvme.Completion{SQID: 1, CID: 7} },
		"another queue": func(d *fakeDevice, _ uint16) nvme.Completion { return nvme.Completion{SQID: 2, CID: d.submit()} },
		"wild head": func(d *fakeDevice, _ uint16) nvme.Completion {
			return nvme.Completion{SQID: 1, CID: d.submit(), SQHead: 6}
		},
	} {
		d := newFakeDevice(t, 5, time.Minute)
		finished := d.submit()
		d.post(nvme.Completion{SQID: 1, CID: finished})
		if err := d.poll(); err != nil {
			t.Fatal(err)
		}
		d.post(bad(d, finished))
		if first, second := d.poll(), d.poll(); !errors.Is(first, ErrBadCompletion) || !errors.Is(second, ErrBadCompletion) {
			t.Errorf("%s: got %v, then %v", name, first, second)
		}
	}
}

func TestWaitSaysWhatWentWrong(t *testing.T) {
	silent := newFakeDevice(t, 1, 10*time.Millisecond)
	mute := newFakeDevice(t, 1, 10*time.Millisecond)
	mute.transport.onAwait = func() { mute.CQ.entries[0].StatusPhase = 1 }
	failed := newFakeDevice(t, 1, time.Minute)
	failed.transport.status = nvme.CSTSFatal
	for d, want := range map[*fakeDevice]error{silent: ErrTimeout, mute: ErrLostInterrupt, failed: ErrFatal} {
		if err := d.Wait(t.Context()); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestABatchCostsTwoDoorbellsAndNoAllocation(t *testing.T) {
	const depth, runs = 8, 20000 // Identifiers and phases wrap round many times.
	d := newFakeDevice(t, depth, time.Minute)
	data, _ := d.controller.Alloc(128 << 10)
	completed := 0
	allocations := testing.AllocsPerRun(runs-1, func() {
		for !d.Full() {
			d.post(nvme.Completion{SQID: 1, CID: d.Submit(&nvme.Command{}, data, 1)})
		}
		d.Ring()
		if _, err := d.Poll(func(tag int, _ nvme.Completion) { completed += tag }); err != nil {
			t.Fatal(err)
		}
	})
	if allocations != 0 || d.transport.notified != 2*runs || completed != depth*runs {
		t.Errorf("%v allocations, %d doorbells and %d completions in %d batches", allocations, d.transport.notified, completed, runs)
	}
}

func TestTheDeviceIsNotifiedOnlyPastItsEventIndex(t *testing.T) {
	for _, c := range []struct {
		event, old, now uint32
		want            int
	}{{3, 3, 4, 1}, {3, 1, 7, 1}, {3, 4, 7, 0}, {3, 1, 3, 0}, {6, 6, 1, 1}, {0, 6, 1, 1}, {3, 6, 1, 0}} {
		l := &fakeTransport{}
		d := doorbell{transport: l, value: c.old, cell: new(uint32), event: &c.event}
		if d.ring(c.now); l.notified != c.want || *d.cell != c.now {
			t.Errorf("%+v: notified %d times, and stored %d", c, l.notified, *d.cell)
		}
	}
}

func TestArenaNeverOverlapsAndLosesNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 32 * nvme.PageBytes
		a := newArena(Buffer{Address: 1 << 32, Bytes: make([]byte, size)})
		var live []Buffer
		for range 60 {
			if b, err := a.alloc(rapid.IntRange(1, size/4).Draw(t, "size")); err == nil {
				for _, other := range live {
					if b.Address < other.Address+uint64(len(other.Bytes)) && other.Address < b.Address+uint64(len(b.Bytes)) {
						t.Fatalf("%#x overlaps %#x", b.Address, other.Address)
					}
				}
				live = append(live, b)
				continue
			}
			i := rapid.IntRange(0, len(live)-1).Draw(t, "victim")
			a.release(live[i])
			live = slices.Delete(live, i, i+1)
		}
		for _, b := range live {
			a.release(b)
		}
		if _, err := a.alloc(size); err != nil {
			t.Fatal(err)
		}
	})
}
