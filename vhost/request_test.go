package vhost

import (
	"bytes"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/faulttest"
	"github.com/npid-project/npid/internal/host/virtio"
	"github.com/npid-project/npid/nvme"
)

func TestRequests(t *testing.T) {
	for name, features := range map[string]uint64{"event index": usualFeatures, "flags": virtio.Flush} {
		t.Run(name, func(t *testing.T) {
			r := newDevice(t, 512, Config{}).attach(features).start(0)
			const long = 300 << 10 // more than one request of the stack
			data := r.fill(dataAt, long, 1)
			r.succeed(typeWrite, 3, readable(dataAt, 100), readable(0, 0), readable(dataAt+100, long-100))
			r.send(0, typeRead, 3, writable(dataAt+long, long))
			if _, status, written := r.next(); status != statusOK || written != long+1 || !bytes.Equal(r.memory[dataAt+long:][:long], data) {
				t.Errorf("a read ended with status %d after %d bytes, or with other data", status, written)
			}
			copy(r.memory[0x6000:], virtio.Pack(uint64(4), uint32(2), uint32(rangeUnmap)))
			r.succeed(typeWriteZeroes, 0, readable(0x6000, 16))
			clear(data[512:][:1024])
			if !bytes.Equal(r.storage.Bytes()[3*512:][:long], data) {
				t.Error("the disk has other data")
			}
			r.memory[0x600c] = 0
			r.succeed(typeDiscard, 0, readable(0x6000, 16))
			r.succeed(typeFlush, 0)
			if r.succeed(typeGetID, 0, writable(0x6000, 20)); string(r.memory[0x6000:][:20]) != testSerial[:20] {
				t.Errorf("the serial is %q", r.memory[0x6000:][:20])
			}
		})
	}
}

func TestAHeaderAndAStatusMayShareDescriptorsWithData(t *testing.T) {
	r := newRig(t)
	data := r.fill(dataAt+16, 512, 9)
	copy(r.memory[dataAt:], virtio.Pack(uint64(typeWrite), uint64(1)))
	r.offer(0, readable(dataAt, 5), readable(dataAt+5, 11+512), writable(statusesAt, 1))
	r.next()
	r.memory[dataAt], r.memory[statusesAt] = typeRead, 0xff
	r.offer(0, readable(dataAt, 16), writable(statusesAt-512, 513))
	if _, status, _ := r.next(); status != statusOK || !bytes.Equal(r.memory[statusesAt-512:statusesAt], data) {
		t.Errorf("status %d, or other data", status)
	}
}

func TestBadRequestsFailAlone(t *testing.T) {
	r := newDevice(t, 4096, Config{}).attach(usualFeatures).start(0)
	copy(r.memory[0x6000:], virtio.Pack(uint64(0), uint32(8), uint32(rangeUnmap), uint64(0), uint32(maxZeroSectors+8), uint32(0)))
	for name, c := range map[string]struct {
		kind   uint32
		sector uint64
		data   virtio.Descriptor
		want   byte
	}{
		"past the end":         {typeWrite, diskBytes / 512, readable(dataAt, 4096), statusIOError},
		"a sector that wraps":  {typeWrite, 1 << 55, readable(dataAt, 4096), statusIOError},
		"within a block":       {typeWrite, 1, readable(dataAt, 4096), statusIOError},
		"part of a block":      {typeRead, 0, writable(dataAt, 512), statusIOError},
		"outside memory":       {typeRead, 0, writable(memoryBytes-2048, 4096), statusIOError},
		"the wrong way":        {typeRead, 0, readable(dataAt, 4096), statusIOError},
		"an unknown type":      {99, 0, readable(dataAt, 4096), statusUnsupported},
		"unmap in a discard":   {typeDiscard, 0, readable(0x6000, 16), statusUnsupported},
		"more zeroes than fit": {typeWriteZeroes, 0, readable(0x6010, 16), statusIOError},
	} {
		if got := r.do(c.kind, c.sector, c.data); got != c.want {
			t.Errorf("%s: status %d, want %d", name, got, c.want)
		}
	}
	r.succeed(typeRead, 8, writable(dataAt, 4096))
}

func TestABadChainStopsItsQueueUntilAReset(t *testing.T) {
	header, status := readable(headersAt, 16), writable(statusesAt, 1)
	for want, chain := range map[error][]virtio.Descriptor{
		errChainLength:   {{Address: headersAt, Length: 16, Flags: virtio.FlagNext}},
		errChainIndex:    {{Address: headersAt, Length: 16, Flags: virtio.FlagNext, Next: ringSize}},
		errChainOrder:    {status, header},
		errChainShort:    {header},
		errChainAddress:  {header, writable(memoryBytes, 1)},
		errChainIndirect: {{Length: 16, Flags: virtio.FlagIndirect}},
	} {
		r := newRig(t)
		r.offer(0, chain...)
		eventually(t, want.Error(), func() bool { return strings.Contains(r.device.Status().Failure, want.Error()) })
		_, err := r.conn.Stop(r.ring)
		must(t, err)
		r.start(1).succeed(typeFlush, 0)
		if failure := r.device.Status().Failure; failure != "" {
			t.Errorf("after a reset: %s", failure)
		}
	}
}

func TestTruncatedMemoryEndsOnlyTheConnection(t *testing.T) {
	if !faulttest.BusErrorsHaveAddresses(t) {
		t.Skip("qemu-user gives a SIGBUS no address")
	}
	r := newRig(t)
	must(t, r.file.Truncate(0))
	_, err := unix.Write(r.ring.KickFD, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	must(t, err)
	eventually(t, "a disconnection", func() bool { return r.conn.Err() != nil })
	must(t, r.file.Truncate(memoryBytes))
	r.attach(usualFeatures).start(0).succeed(typeFlush, 0)
}

func TestAnOutageMakesTheGuestWait(t *testing.T) {
	r := newRig(t)
	r.storage.with(func() { r.storage.failWith = nvme.NamespaceNotReady })
	r.send(0, typeWrite, 0, readable(dataAt, 512))
	r.storage.await(t, "retries", func() bool { return r.storage.seen.requests >= 3 })
	r.storage.with(func() { r.storage.failWith = nvme.Success })
	if _, status, _ := r.next(); status != statusOK {
		t.Errorf("status %d after an outage", status)
	}
	r.storage.with(func() { r.storage.failWith = nvme.WriteFault })
	if status := r.do(typeWrite, 0, readable(dataAt, 512)); status != statusIOError {
		t.Errorf("status %d after a write fault", status)
	}
}

func TestRequestsFailOnceTheDiskIsRemoved(t *testing.T) {
	r := newRig(t)
	r.hold(1)
	r.device.RemoveDisk()
	if _, status, _ := r.next(); status != statusIOError || r.do(typeFlush, 0) != statusIOError {
		t.Errorf("status %d", status)
	}
}

func TestADriverThatCannotFlushGetsDurableWrites(t *testing.T) {
	r := newDevice(t, 512, Config{}).attach(0).start(0)
	r.succeed(typeWrite, 0, readable(dataAt, 512))
	r.storage.await(t, "a durable write", func() bool { return r.storage.seen.durable == 1 })
}

func TestAQueueAsksForKicksOnlyWhileItSleeps(t *testing.T) {
	for _, features := range []uint64{usualFeatures, virtio.Flush} {
		r := newDevice(t, 512, Config{}).attach(features).start(0)
		q := r.device.queues[0].Load()
		eventually(t, "sleep", func() (parked bool) { q.poller.Call(func() { parked = q.parked }); return parked })
		q.poller.Call(func() { // Within one turn, it cannot fall asleep.
			r.send(0, typeFlush, 0)
			q.task.Activate()
			q.poll()
			r.send(3, typeFlush, 0)
		})
		r.next()
		if r.next(); r.ring.Kicks != 1 {
			t.Errorf("features %#x: %d kicks, want one to wake it and none after", features, r.ring.Kicks)
		}
	}
}

// watchConfig returns a function that takes the device's next announcement of a change, if there is one.
func (r *rig) watchConfig() (announced func() bool) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(r.t, err)
	r.t.Cleanup(func() { closeAll(pair[:]...) })
	must(r.t, r.conn.Tell(virtio.SetBackendReqFD, nil, pair[1]))
	return func() bool {
		header := make([]byte, headerBytes)
		n, _, _ := unix.Recvfrom(pair[0], header, unix.MSG_DONTWAIT)
		return n == headerBytes && le.Uint32(header) == backendConfigChange
	}
}

func TestAResizeIsAnnounced(t *testing.T) {
	r := newDevice(t, 512, Config{}).attach(usualFeatures)
	announced := r.watchConfig()
	grow := func() {
		_, _, err := r.conn.Size()
		must(t, err)
		r.change(func() { r.storage.blocks += 8 })
	}
	if grow(); announced() {
		t.Error("a stopped device sent a message")
	}
	if r.start(0); !announced() {
		t.Error("a start did not make up for it")
	}
	if grow(); !announced() {
		t.Error("a running device sent nothing")
	}
	if size, _, err := r.conn.Size(); size != diskBytes+16*512 {
		t.Errorf("the size is %d: %v", size, err)
	}
	r.succeed(typeRead, diskBytes/512+15, writable(dataAt, 512))
}

func TestAResizeLeavesRequestsInFlightAlone(t *testing.T) {
	const writes, added = 3, diskBytes / 512
	r := newDevice(t, 512, Config{}).attach(usualFeatures)
	announced := r.watchConfig()
	_, _, err := r.conn.Size()
	must(t, err)
	data := r.start(0).fill(dataAt+512*writes, 512, 9)
	if status := r.do(typeWrite, added, readable(dataAt+512*writes, 512)); status != statusIOError {
		t.Fatalf("a write past the end has status %d", status)
	}
	r.hold(writes)

	r.change(func() { r.storage.blocks, r.storage.holding = added+1, false })
	if size, _, err := r.conn.Size(); size != diskBytes+512 || !announced() {
		t.Errorf("the size is %d, or was not announced: %v", size, err)
	}
	r.send(3*writes, typeWrite, added, readable(dataAt+512*writes, 512))
	if head, status, _ := r.next(); head != 3*writes || status != statusOK {
		t.Fatalf("request %d ended with status %d, want the write of the new block to pass those that hang", head, status)
	}

	r.storage.release()
	for range writes {
		if head, status, _ := r.next(); status != statusOK {
			t.Errorf("request %d ended with status %d", head, status)
		}
	}
	if stored := r.storage.Bytes(); !bytes.HasPrefix(stored, r.memory[dataAt:][:512*writes]) || !bytes.HasPrefix(stored[diskBytes:], data) {
		t.Error("a write was lost")
	}
	r.storage.with(func() {
		if got := r.storage.seen.requests; got != writes+1 {
			t.Errorf("the disk got %d requests for %d writes", got, writes+1)
		}
	})
}
