package vhost

import (
	"testing"
	"time"
)

func TestAQueueMovesOnlyWhenQuietAndStillHearsKicks(t *testing.T) {
	r := newShuffledDevice(t, 512, Config{}, time.Millisecond).attach(usualFeatures).start(0)
	pollers, balancer, q := r.config.Pollers, r.config.Balancer, r.device.queues[0].Load()
	r.hold(2)
	r.send(6, typeGetID, 0, writable(dataAt+1024, serialBytes)) // Only a queue that completes requests is moved.
	r.next()
	eventually(t, "the move to be given up", func() bool { return balancer.Stats(pollers[0]).Abandoned > 0 })
	if r.storage.with(func() { r.storage.holding = false }); balancer.Stats(pollers[0]).Moved > 0 {
		t.Error("the queue moved with requests in flight")
	}
	r.send(6, typeFlush, 0)
	if head, _, _ := r.next(); head != 6 {
		t.Errorf("request %d completed, want the one behind those that hang", head)
	}
	r.storage.release()
	r.next()
	r.next()
	for balancer.Stats(pollers[1]).Moved < 3 {
		eventually(t, "sleep", func() (parked bool) { q.placement.Call(func() { parked = q.parked && !q.held }); return parked })
		r.succeed(typeRead, 0, writable(dataAt, 512))
	}
}
