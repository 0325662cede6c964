package accel_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/npid-project/npid/accel"
)

func TestPoolIsBoundedAndNeverSharesABuffer(t *testing.T) {
	const limit = 4 * accel.MaxBufferBytes
	pool := newChannel(t, accel.Inline(), limit).Pool()
	r := rand.New(rand.NewPCG(1, 2))
	var inUse [][]byte
	used, peak := 0, 0
	for range 3000 {
		if len(inUse) > 0 && r.IntN(5) < 2 {
			at := r.IntN(len(inUse))
			used -= cap(inUse[at])
			pool.Put(inUse[at][:r.IntN(len(inUse[at]))])
			inUse = slices.Delete(inUse, at, at+1)
			continue
		}
		class := 4096 << r.IntN(7)
		size := class - r.IntN(class/2)
		buffer := pool.Get(size)
		if (buffer == nil) != (used+class > limit) {
			t.Fatalf("with %d bytes in use, Get(%d) gave %d", used, size, len(buffer))
		}
		if buffer == nil {
			continue
		}
		if len(buffer) != size || slices.ContainsFunc(inUse, func(b []byte) bool { return &b[0] == &buffer[0] }) {
			t.Fatalf("Get(%d) gave %d bytes, or a buffer in use", size, len(buffer))
		}
		inUse, used = append(inUse, buffer), used+class
		peak = max(peak, used)
	}
	if got, want := pool.Stats(), (accel.PoolStats{LimitBytes: limit, UsedBytes: used, PeakBytes: peak}); got != want {
		t.Errorf("stats are %+v, want %+v", got, want)
	}
}

func TestPoolResumesWaitersInOrder(t *testing.T) {
	channel := newChannel(t, accel.Inline(), accel.MaxBufferBytes)
	pool := channel.Pool()
	buffer := pool.Get(accel.MaxBufferBytes)
	var served []int
	waiters := make([]accel.Waiter, 4)
	for i := range waiters {
		waiters[i].Resume = func() {
			if b := pool.Get(accel.MaxBufferBytes); b != nil {
				buffer, served = b, append(served, i)
			} else {
				pool.Wait(&waiters[i])
			}
		}
		pool.Wait(&waiters[i])
		pool.Wait(&waiters[i])
	}
	pool.Leave(&waiters[1])
	for range 3 {
		if channel.Poll() != 0 {
			t.Fatal("waiters ran though nothing came back")
		}
		pool.Put(buffer)
		channel.Poll()
	}
	if !slices.Equal(served, []int{0, 2, 3}) {
		t.Errorf("served %v", served)
	}
}

func TestPoolReusesItsWarmestBufferWithoutAllocating(t *testing.T) {
	pool := newChannel(t, accel.Inline(), accel.MaxBufferBytes).Pool()
	cold, warm := pool.Get(4096), pool.Get(4096)
	pool.Put(cold)
	pool.Put(warm)
	allocations := testing.AllocsPerRun(100, func() {
		buffer := pool.Get(512)
		if &buffer[0] != &warm[0] {
			t.Error("got a colder buffer")
		}
		pool.Put(buffer)
	})
	if allocations != 0 {
		t.Errorf("allocated %v times", allocations)
	}
}

func TestPoolMustHoldTheLargestBuffer(t *testing.T) {
	if _, err := accel.NewChannel(accel.Inline(), accel.MaxBufferBytes-1, nil); err == nil {
		t.Error("accepted a pool that could leave a request waiting for ever")
	}
}

func TestReservationsLeaveHalfThePool(t *testing.T) {
	channel, err := accel.NewChannel(accel.Inline(), 4*accel.MaxBufferBytes, nil)
	if err != nil {
		t.Fatal(err)
	}
	pool := channel.Pool()
	if !pool.Reserve(2*accel.MaxBufferBytes) || pool.Reserve(1) {
		t.Fatal("reservations do not stop at half")
	}
	if first, second := pool.Get(accel.MaxBufferBytes), pool.Get(accel.MaxBufferBytes); first == nil || second == nil || pool.Get(1) != nil {
		t.Fatal("buffers do not fill just the other half")
	}
	resumed := false
	pool.Wait(&accel.Waiter{Resume: func() { resumed = pool.Get(1) != nil }})
	pool.Unreserve(accel.MaxBufferBytes)
	if channel.Poll(); !resumed {
		t.Error("the waiter got no buffer")
	}
}
