package tcp

import (
	"errors"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// drainPool takes all that the pool will give, until the test ends.
func (r *rig) drainPool() {
	pool := r.poller.Accel().Pool()
	for size := accel.MaxBufferBytes; size >= accel.MaxBlockBytes; size /= 2 {
		for buffer := pool.Get(size); buffer != nil; buffer = pool.Get(size) {
			taken := buffer
			r.t.Cleanup(func() { pool.Put(taken) })
		}
	}
}

// neighbour adds a connection to the rig's poller.
func (r *rig) neighbour() *rig {
	other := *r
	other.socket = &memorySocket{room: unlimited, readLimit: unlimited}
	config := r.queue.queueConfig
	config.socket = other.socket
	other.queue = newQueue(config)
	other.queue.start()
	r.t.Cleanup(other.queue.Close)
	return &other
}

func (r *rig) wantPeakWithinPool() {
	r.t.Helper()
	if stats := r.poller.Accel().Pool().Stats(); stats.PeakBytes > stats.LimitBytes {
		r.t.Errorf("%d bytes were in use, in a pool of %d", stats.PeakBytes, stats.LimitBytes)
	}
}

// wantLargeTransfers shows that the largest write and read both get through, whole.
func (r *rig) wantLargeTransfers() {
	r.t.Helper()
	plain := randomBytes(1, maxTransferBytes)
	write := r.submit(nvme.OpWrite, plain)
	capsule := r.expect(pdu.TypeCommand)
	stored := capsule.data
	if len(stored) == 0 {
		r.ask(capsule.command.CID, 0, 0, len(plain))
	}
	for len(stored) < len(plain) {
		stored = append(stored, r.expect(pdu.TypeH2CData).data...)
	}
	wantBytes(r.t, "ciphertext", stored, encrypted(plain, testLBA, r.blockBytes))
	r.respond(capsule.command.CID, nvme.Success)
	r.wantResult(write, Answered, nvme.Success)

	read, cid := r.start(nvme.OpRead, make([]byte, len(plain)))
	r.give(cid, 0, stored, lastAndSuccess)
	r.wantResult(read, Answered, nvme.Success)
	wantBytes(r.t, "plaintext", read.memory.Bytes, plain)
}

func TestReserveAloneCarriesIO(t *testing.T) {
	bothDrivers(t, shape{poolBytes: 1 << 20, blockBytes: 4096, inCapsuleBytes: maxTransferBytes}, func(_ *testing.T, r *rig) {
		r.drainPool()
		r.wantLargeTransfers()
		damaged, cid := r.start(nvme.OpRead, make([]byte, maxTransferBytes))
		r.give(cid, 0, make([]byte, maxTransferBytes), lastAndSuccess)[50000] ^= 1
		r.wantResult(damaged, BadDigest, nvme.TransientTransportError)
		r.wantPeakWithinPool()
	})
}

func TestSlowConnectionsCannotDrainThePool(t *testing.T) {
	r := newRig(t, shape{poolBytes: 32 << 20, blockBytes: 4096, depth: 16, inCapsuleBytes: maxTransferBytes})
	memory := make([]byte, maxTransferBytes)
	for range 128 { // Each stops half way through a read's data, and takes no more writes.
		slow := r.neighbour()
		_, cid := slow.start(nvme.OpRead, memory)
		slow.give(cid, 0, memory, lastAndSuccess)
		slow.socket.toHost.Truncate(maxTransferBytes / 2)
		slow.socket.room = 0
		for range 8 {
			slow.submit(nvme.OpWrite, memory)
		}
		slow.settle()
	}
	if !r.queue.pool.Has(bufferBytes) {
		t.Error("no receive buffer is left")
	}
	r.wantLargeTransfers()
	r.wantPeakWithinPool()
}

func TestAbandonedWritesStayWithinThePool(t *testing.T) {
	r := newRig(t, shape{poolBytes: 32 << 20, blockBytes: 4096, depth: 128})
	memory, failed := make([]byte, maxTransferBytes), 0
	for range 64 {
		tenant := r.neighbour()
		var writes []*transfer
		for range 128 {
			writes = append(writes, tenant.submit(nvme.OpWrite, memory))
		}
		tenant.settle()
		for _, x := range writes {
			tenant.queue.Abandon(&x.Command)
		}
		if errors.Is(tenant.queue.Err(), errWithheld) {
			failed++
		}
	}
	if failed != 63 {
		t.Errorf("%d connections had no room, though the pool holds the writes of just one", failed)
	}
	r.wantLargeTransfers()
	r.wantPeakWithinPool()
}

func TestWriteWithNoBounceBufferSendsNoData(t *testing.T) {
	bothDrivers(t, shape{poolBytes: 1 << 20}, func(t *testing.T, r *rig) {
		var reason error
		group := NewGroup(r.queue, GroupEvents{Failed: func(error) {}, Replace: func(err error) { reason = err }})
		r.drainPool()
		x, cid := r.start(nvme.OpWrite, randomBytes(1, 16384))
		r.abandon(x, false)
		r.ask(cid, 0, 0, 16384)
		r.expectSilence()
		r.wantLargeTransfers()
		if !errors.Is(reason, errWithheld) || !group.Withholding() || group.Writing(0) {
			t.Errorf("reason %v, withholding %v, writing %v", reason, group.Withholding(), group.Writing(0))
		}
		r.queue.Close()
		r.wantResult(x, Unknown, nvme.HostPathError)
	})
}
