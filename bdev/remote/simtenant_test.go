package remote

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/nvme"
)

// healthyLatency is several times what the slowest request takes on a healthy namespace.
const healthyLatency = time.Second

// tenant is one volume of the simulation, and a host that checks every read against a model of it.
type tenant struct {
	*simulation
	number    int // also its NSID
	namespace *simNamespace
	spec      Spec
	drive     *drive
	encrypted bool
	updating  bool
	intents   *simIntents

	mustProgress bool      // no fault is its own, so each request must succeed within healthyLatency
	busyUntil    time.Time // the target runs none of its commands before this
	stallsNext   bool
	spacing      time.Duration // between its commands, while the target throttles it

	// possible lists the versions that each block may hold. Version 0 is zeroes.
	possible [simBlocks][]uint32
	version  uint32
	requests []*simRequest // those pending
	flooding []*hostIO     // reads outside the model
}

type simRequest struct {
	*hostIO
	version uint32
	expects []uint32 // the versions that a Compare and Write compares with
}

// addTenant attaches another namespace of the one subsystem, so all tenants share their connections.
func (s *simulation) addTenant() {
	n := &tenant{simulation: s, number: len(s.tenants) + 1, encrypted: s.random.IntN(2) == 0, spec: directSpec(s.ports...)}
	n.namespace = s.subsystem.namespaces[uint32(n.number)]
	for block := range n.possible {
		n.possible[block] = []uint32{0}
	}
	n.spec.ID, n.spec.Policy = volumeID(n.number), Policy(s.random.IntN(len(policyNames)))
	n.intents = new(simIntents)
	n.spec.Intents, n.spec.FlushInterval = n.intents, time.Second
	if n.spec.WriteThrough = s.random.IntN(3) == 0; n.spec.WriteThrough {
		n.namespace.withVolatileCache()
	}
	s.tenants = append(s.tenants, n)
	n.use(s.attach(n.spec).Volume)
}

func (n *tenant) use(v *Volume) {
	var top bdev.Device = v
	if n.encrypted {
		key, err := crypto.NewKey(bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32))
		if err == nil {
			top, err = crypto.NewDevice(v, key, crypto.Plain64)
		}
		if err != nil {
			n.t.Fatal(err)
		}
	}
	n.drive = n.open(v, top)
}

// die ends the tenant's part of a process. It returns the successor's part, which runs the unfinished requests again.
func (n *tenant) die(crashed bool) (restore func()) {
	n.count()
	identity, unfinished := n.drive.Identity(), n.requests
	left := n.intents.successor(true, identity.FenceTime)
	n.requests = nil
	for _, r := range unfinished {
		r.then = nil
		n.drive.cancel(r.hostIO)
	}
	n.endFlood()
	if !crashed { // Its cancellations have left fences.
		left = n.intents.successor(false, identity.FenceTime)
	}
	if n.off == storedFences {
		left.ranges = nil
	}
	return func() {
		n.intents, n.spec.Intents = left, left
		v, err := n.fabric.Restore(n.spec, identity, false)
		must(n.t, err)
		n.use(v)
		for _, r := range unfinished {
			n.issue(r.Op, r.LBA, r.Blocks, r.version).Replayed = n.off != replayFences
		}
	}
}

func (n *tenant) endFlood() {
	for _, io := range n.flooding {
		n.drive.cancel(io)
	}
	n.flooding = nil
}

func (n *tenant) count() {
	counters := n.drive.Status().Counters
	n.outcome.FencedWrites += counters.FencedWrites
	n.outcome.DigestErrors += counters.DigestErrors
	n.outcome.Retries += counters.Retries
}

// request submits something that overlaps no pending request, as a file system would.
func (n *tenant) request() {
	ops := []bdev.Op{
		bdev.OpRead, bdev.OpRead, bdev.OpRead, bdev.OpWrite, bdev.OpWrite, bdev.OpWrite, bdev.OpFlush, bdev.OpDeallocate, bdev.OpWriteZeroes,
		bdev.OpCompareAndWrite,
	}
	op := ops[n.random.IntN(len(ops))]
	if op == bdev.OpFlush || op == bdev.OpWriteZeroes && n.encrypted {
		n.issue(bdev.OpFlush, 0, 0, 0)
		return
	}
	for range 10 {
		blocks := uint32(1 + n.random.IntN(1+n.random.IntN(40)))
		if op == bdev.OpCompareAndWrite {
			blocks = min(blocks, simFusedBlocks)
		}
		lba := n.random.Uint64N(simBlocks - uint64(blocks) + 1)
		if !slices.ContainsFunc(n.requests, func(r *simRequest) bool { return r.LBA < lba+uint64(blocks) && lba < r.LBA+uint64(r.Blocks) }) {
			n.issue(op, lba, blocks, 0)
			return
		}
	}
}

// issue submits a request. A write gets a new version unless it is given one.
func (n *tenant) issue(op bdev.Op, lba uint64, blocks, version uint32) *simRequest {
	r := &simRequest{hostIO: newIO(op, lba, blocks).on(n.random.IntN(len(n.pollers))), version: version}
	hasData := op == bdev.OpWrite || op == bdev.OpCompareAndWrite
	if hasData && version == 0 {
		n.version++
		r.version = n.version
	}
	if op == bdev.OpCompareAndWrite {
		n.chooseExpected(r, version != 0)
	}
	for i := range uint64(blocks) {
		if hasData {
			copy(r.memory.Bytes[i*blockBytes:], blockContents(lba+i, r.version))
		}
		if op.Modifies() {
			n.possible[lba+i] = append(n.possible[lba+i], r.version)
		}
	}
	n.note("tenant %d submits op %d, blocks %d+%d, version %d, poller %d", n.number, op, lba, blocks, r.version, r.poller)
	r.then = func() { n.completed(r) }
	n.requests = append(n.requests, r)
	n.drive.submit(r.hostIO)
	return r
}

func blockContents(lba uint64, version uint32) []byte {
	stamp := binary.LittleEndian.AppendUint64(nil, uint64(version)*(1+lba<<32))
	return bytes.Repeat(stamp, blockBytes/len(stamp))
}

const poison = 0xdb

// completed updates the model. A write that failed may or may not have landed, until a read shows which.
func (n *tenant) completed(r *simRequest) {
	n.note("tenant %d completes op %d, blocks %d+%d: %v", n.number, r.Op, r.LBA, r.Blocks, r.status)
	n.requests = without(n.requests, r)
	if r.status.IsPathError() || r.took > DefaultIOTimeout+expiryInterval+tick {
		n.violated("the host saw %v after %v", r.status, r.took)
	}
	if r.Op == bdev.OpCompareAndWrite {
		n.checkPair(r)
	}
	if n.mustProgress && (r.status != nvme.Success && r.status.Code() != nvme.CompareFailure || r.took > healthyLatency) {
		n.violated("progress: a healthy tenant saw %v after %v", r.status, r.took)
	}
	if r.status == nvme.Success {
		n.outcome.succeeded++
		for i := range uint64(r.Blocks) {
			lba, version := r.LBA+i, r.version
			if r.Op == bdev.OpRead {
				block := r.memory.Bytes[i*blockBytes:][:blockBytes]
				version = binary.LittleEndian.Uint32(block)
				if !slices.Contains(n.possible[lba], version) || !bytes.Equal(block, blockContents(lba, version)) {
					n.violated("block %d read as version %d, not one of %v", lba, version, n.possible[lba])
				}
			}
			if r.Op != bdev.OpRead || n.namespace.flushed == nil { // A read may see a failed write that a cache then loses.
				n.possible[lba] = []uint32{version}
			}
		}
	}
	for i := range r.memory.Bytes {
		r.memory.Bytes[i] = poison
	}
	n.finished = append(n.finished, r.hostIO)
	if !n.stormy && r.Op.Modifies() && r.took > shortestStall { // Give a stalled copy something newer to land on.
		n.issue(bdev.OpWrite, r.LBA, r.Blocks, 0)
	}
}
