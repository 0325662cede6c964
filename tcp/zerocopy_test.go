package tcp

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

// zeroCopyRig is a rig on a loopback connection, where pinned bytes stay in the host's own pages until the target
// reads them.
type zeroCopyRig struct {
	*rig
	peer   Socket
	writes []*transfer // by LBA
	read   []uint16    // the ids of commands that the target has read, and not answered
	seen   map[*transfer]bool
}

func newZeroCopyRig(t *testing.T, s shape) *zeroCopyRig {
	t.Helper()
	near, far := loopbackPair(t)
	must(t, far.(*net.TCPConn).SetReadBuffer(192<<10))
	must(t, near.(*net.TCPConn).SetWriteBuffer(64<<10)) // so that it often takes only part of a batch
	host, err := detach(near)
	must(t, err)
	r := &zeroCopyRig{seen: map[*transfer]bool{}}
	r.peer, err = detach(far)
	must(t, err)
	t.Cleanup(r.peer.Close)
	s.depth, s.inCapsuleBytes, s.blockBytes, s.wrap = 64, maxTransferBytes, 4096, func(Socket) Socket { return host }
	r.rig = newRig(t, s)
	return r
}

func (r *zeroCopyRig) write(size int) *transfer {
	lba := uint64(len(r.writes))
	x := r.transfer(nvme.OpWrite, lba, randomBytes(lba, size))
	r.writes = append(r.writes, x)
	r.queue.Submit(&x.Command)
	return x
}

// serve has the target send what it owes, and read and check up to limit bytes.
func (r *zeroCopyRig) serve(limit int) {
	r.t.Helper()
	if out := &r.socket.toHost; out.Len() > 0 {
		n, _ := r.peer.Writev([][]byte{out.Bytes()})
		out.Next(n)
	}
	r.poller.Turn()
	if limit > 0 {
		arrived := make([]byte, limit)
		n, err := r.peer.Read(arrived)
		if err != nil && !errors.Is(err, unix.EAGAIN) && r.queue.Err() == nil {
			r.t.Fatal(err)
		}
		r.socket.toTarget.Write(arrived[:n])
	}
	for p, ok := r.take(); ok; p, ok = r.take() {
		lba := p.command.LBA()
		x := r.writes[lba]
		if r.seen[x] {
			r.t.Fatalf("write %d arrived twice, or after it was withdrawn", lba)
		}
		r.seen[x] = true
		wantBytes(r.t, fmt.Sprint("write ", lba), p.data, encrypted(x.memory.Bytes, lba, r.blockBytes))
		if len(x.results) == 0 {
			r.read = append(r.read, p.command.CID)
		}
	}
}

func (r *zeroCopyRig) answer(index int) {
	r.respond(r.read[index], nvme.Success)
	r.read = slices.Delete(r.read, index, index+1)
}

func (r *zeroCopyRig) until(what string, holds func() bool, step func()) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); step() {
		if r.failure != nil || time.Now().After(deadline) {
			r.t.Fatalf("never %s; the queue's failure: %v", what, r.failure)
		}
	}
}

func (r *zeroCopyRig) finish() {
	r.t.Helper()
	r.until("all done", func() bool { return r.queue.Outstanding() == 0 && len(r.seen) == len(r.writes) }, func() {
		for r.serve(1 << 20); len(r.read) > 0; {
			r.answer(0)
		}
	})
}

// pinOne leaves a write pinned, and unread. The first large batch is still copied.
func (r *zeroCopyRig) pinOne() *transfer {
	r.t.Helper()
	r.write(zeroCopyMinBytes)
	r.finish()
	x := r.write(zeroCopyMinBytes)
	r.until("pinned", func() bool { return x.slot != nil && x.slot.pinned.Len() > 0 }, func() { r.serve(0) })
	return x
}

func TestZeroCopyWritesReachASlowTargetIntact(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			pool := []int{64 << 20, 2 << 20, accel.MaxBufferBytes}[seed%3] // the last has no room for a zero-copy buffer
			r, random := newZeroCopyRig(t, shape{slow: seed%2 == 1, poolBytes: pool}), rand.New(rand.NewPCG(seed, 0))
			if pool > accel.MaxBufferBytes {
				r.pinOne()
			}
			largest := maxTransferBytes
			if pool < 64<<20 {
				largest = reserveDataBytes // This target sends no R2T, so every write must fit in its capsule.
			}
			for len(r.writes) < 400 {
				for burst := random.IntN(12); burst > 0 && r.queue.Outstanding() < 80; burst-- {
					r.write(min([]int{4096, 16384, maxTransferBytes}[random.IntN(3)], largest))
				}
				r.serve(random.IntN(200 << 10))
				for range random.IntN(len(r.read) + 1) {
					r.answer(random.IntN(len(r.read)))
				}
				if i := len(r.writes) - 1 - random.IntN(40); i >= 0 && r.queue.Abandon(&r.writes[i].Command) {
					r.seen[r.writes[i]] = true
				}
			}
			r.finish()
			if peak := r.poller.Accel().Pool().Stats().PeakBytes; peak > pool {
				t.Errorf("a pool of %d bytes held %d", pool, peak)
			}
		})
	}
}

func TestWriteThatIsRefusedUnreadKeepsItsBytes(t *testing.T) {
	r := newZeroCopyRig(t, shape{})
	x := r.pinOne()
	r.respond(x.slot.cid, nvme.LBAOutOfRange)
	r.until("refused", func() bool { return len(x.results) > 0 }, func() { r.serve(0) })
	for range 8 { // Each is copied, so the buffer is free after it.
		r.write(4096)
		r.serve(0)
	}
	r.finish()
}

func TestPinnedWriteOutlivesItsQueue(t *testing.T) {
	r := newZeroCopyRig(t, shape{})
	x := r.pinOne()
	r.queue.Close()
	r.wantIdlePool()
	r.until("read", func() bool { return r.seen[x] }, func() { r.serve(1 << 20) })
}

func TestIdleQueueGivesUpItsZeroCopyBuffers(t *testing.T) {
	r := newZeroCopyRig(t, shape{})
	idle := func() {
		for range 2 {
			r.now += zeroCopyIdleTime
			r.poller.Turn()
		}
	}
	for _, whilePinned := range []bool{true, false} {
		if r.pinOne(); whilePinned {
			idle()
		}
		r.finish()
		idle()
		r.wantIdlePool()
		if r.queue.zeroCopy.pipe != nil {
			t.Error("the pipe is still open")
		}
	}
}
