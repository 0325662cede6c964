package vhost

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/npid-project/npid/internal/host/virtio"
)

// replace hands the device to a successor without waiting for any request.
func (r *rig) replace() {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	r.device.Suspend(ended)
	var err error
	r.store, err = r.store.Successor()
	must(r.t, err)
	r.serve()
}

func (r *rig) expectHeldWrites(count int) {
	r.t.Helper()
	r.storage.await(r.t, "the replay", func() bool { return len(r.storage.held) == count && r.storage.seen.replayed >= count })
	r.storage.release()
	for range count {
		if _, status, _ := r.next(); status != statusOK {
			r.t.Errorf("a replayed write has status %d", status)
		}
	}
	r.succeed(typeFlush, 0)
	if r.ring.Ready() || !bytes.Equal(r.storage.Bytes()[:512*count], r.memory[dataAt:][:512*count]) {
		r.t.Error("a write was lost, or completed twice")
	}
}

func TestASuccessorTakesTheConnectionAndReplays(t *testing.T) {
	r := newRig(t)
	r.succeed(typeFlush, 0)
	r.hold(3)
	r.replace()
	r.replace()
	if status := r.device.Status(); !status.Replays || status.Replayed != 3 {
		t.Errorf("the successor is %+v", status)
	}
	r.expectHeldWrites(3)
}

func TestASuccessorAnswersAStopThatWasWaiting(t *testing.T) {
	r := newRig(t)
	r.hold(2)
	stopped := r.stopInBackground()
	q := r.device.queues[0].Load()
	eventually(t, "the stop", func() (draining bool) { q.poller.Call(func() { draining = q.draining }); return draining })
	r.replace()
	r.storage.release()
	if base := <-stopped; base != 2 {
		t.Errorf("the ring stopped at %d", base)
	}
}

func TestASuccessorDropsAConnectionThatIsWithinAMessage(t *testing.T) {
	r := newRig(t)
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	r.device.end(func(s *session) { s.record.inMessage = 1; s.suspend(ended) })
	var err error
	r.store, err = r.store.Successor()
	must(t, err)
	if r.serve(); r.device.Status().Replays || r.conn.Err() == nil {
		t.Error("the connection was kept")
	}
}

func TestAFrontEndThatReconnectsGetsItsRequestsReplayed(t *testing.T) {
	r := newDevice(t, 512, Config{}).attach(usualFeatures)
	region, fd, err := r.conn.Ask(virtio.GetInflightFD, virtio.Pack(uint64(0), uint64(0), uint16(2), uint16(ringSize), uint32(0)))
	must(t, err)
	defer closeAll(fd)
	must(t, r.conn.Tell(virtio.SetInflightFD, region, fd))
	r.start(0).succeed(typeFlush, 0)
	r.hold(3)
	r.conn.Close()
	must(t, r.attach(usualFeatures).conn.Tell(virtio.SetInflightFD, region, fd))
	r.start(1).expectHeldWrites(3) // QEMU knows only the used index.
}

func TestRecoveryFromEveryStepOfACompletion(t *testing.T) {
	const start = 0xffff // as after a migration, and about to wrap
	for steps := range 7 {
		f, used := inflight{header: new(inflightHeader), entries: make([]inflightEntry, 8)}, uint16(start)
		if _, fresh, err := f.recover(used); !fresh || err != nil {
			t.Fatal(fresh, err)
		}
		want := []uint16{5, 2, 7, 0}
		for _, head := range want {
			f.mark(head)
		}
		for _, step := range []func(){
			func() { f.link(7) }, func() { f.link(5) }, func() { used, want = used+2, []uint16{2, 0} },
			func() { f.unmark(7) }, func() { f.unmark(5) }, func() { f.noteUsed(used) },
		}[:steps] {
			step()
		}
		if heads, _, err := f.recover(used); !slices.Equal(heads, want) {
			t.Errorf("after %d steps, %v are in flight, want %v: %v", steps, heads, want, err)
		}
	}
}
