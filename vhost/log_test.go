package vhost

import (
	"testing"

	"github.com/npid-project/npid/internal/host/virtio"
)

// Such requests cost a guest nothing, and no limit slows them, so logging their whole buffers would starve the poller.
func TestABufferThatWasNotWrittenIsNotLogged(t *testing.T) {
	r := newRig(t)
	log := r.shareLog(logBytes)
	r.logAll()
	r.succeed(typeGetID, 0, writable(dataAt, 8), writable(0x20000, 0x20000), writable(0x50000, 0x20000))
	if r.do(typeRead, 0, writable(0x80000, 0x20001)) != statusIOError {
		t.Error("a read of part of a block succeeded")
	}
	<-r.stopInBackground()
	expectDirty(t, log, virtio.UsedAt(ringSize), statusesAt, dataAt, 0x20000)
}

func TestMarkSetsExactlyThePagesOfARange(t *testing.T) {
	const pages = 128
	for first := range pages {
		for last := first; last < pages; last++ {
			log := make(dirtyLog, pages/8)
			log.mark(uint64(first*pageBytes+1), (last-first)*pageBytes+1)
			for page := range pages {
				if dirty := log[page/8]>>(page%8)&1 != 0; dirty != (first <= page && page <= last) {
					t.Fatalf("after marking pages %d to %d, page %d is dirty: %v", first, last, page, dirty)
				}
			}
		}
	}
}

func TestASuspendCompletesNothingThatItCannotLog(t *testing.T) {
	r := newRig(t)
	r.storage.with(func() { r.storage.holding = true })
	r.send(0, typeRead, 0, writable(dataAt, 512))
	r.storage.await(t, "the read", func() bool { return len(r.storage.held) == 1 })
	r.logAll() // The log comes later, as after a reconnect in a migration.
	q := r.device.queues[0].Load()
	eventually(t, "the features", func() (set bool) { q.poller.Call(func() { set = q.awaitsLog() }); return set })
	r.storage.release()
	r.device.Suspend(t.Context())
	var err error
	r.store, err = r.store.Successor()
	must(t, err)
	r.serve()
	log := r.shareLog(logBytes)
	r.next()
	<-r.stopInBackground()
	expectDirty(t, log, virtio.UsedAt(ringSize), statusesAt, dataAt)
}
